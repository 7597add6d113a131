import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gapless._core.sizes import KIB, MIB
from gapless._diagnosis import run_rules
from gapless._diagnosis.runs import Cutting, RunLog

BALANCED = {"upload": 0.9, "issue": 0.01, "compute": 0.95, "download": 0.9}
LAUNCHING = {"upload": 0.02, "issue": 0.7, "compute": 0.72, "download": 0.02}


def run(wall=1.0, busy=BALANCED, depth=6, items=100, start=0.0, verb="map", on="cuda:0", **more):
    return RunLog(verb, on, depth, start, start + wall, items=items, busy=busy, **more)


def cutting(chunks=100, chunk_bytes=64 * MIB, chunk=16, storage=()):
    return Cutting(chunks, chunk_bytes, [chunk], [chunk * chunks], [[size] for size in storage])


def report(*logs):
    return run_rules.report_on(logs)


def test_a_run_that_overlaps_has_no_finding():
    good = report(run(cutting=cutting(storage=[8])))
    assert (good.findings, good.bottleneck, good.best) == ([], "compute", 0.95)
    assert good.serial == pytest.approx(2.75)


@pytest.mark.parametrize(
    ("code", "log"),
    [
        ("plain-loop", run(2.8, depth=1)),
        ("small-depth", run(1.9, depth=2)),
        ("small-depth", run(2.1, {"after": 4, "compute": 0.1}, depth=2, workers={"after": 8})),
        ("fn-waits", run(1.5, BALANCED | {"issue": 1.0}, waits=99, waited=1.0)),
        ("launch-bound", run(1, LAUNCHING, items=6000, nbytes={"upload": 24 * MIB})),
        ("gil-bound", run(3, {"after": 2.9}, gil={"after": 2, "read": 1}, waits=99, waited=2)),
        ("slow-callback", run(3, BALANCED | {"before": 2.9})),
        ("small-chunks", run(3, items=20_000, cutting=cutting(20_000, 4 * KIB))),
        ("few-chunks", run(1.9, items=2, cutting=cutting(2))),
        ("storage-chunks", run(3, BALANCED | {"read": 2.9}, cutting=cutting(storage=[64]))),
    ],
)
def test_each_fault_gets_its_finding_and_no_other(code, log):
    [finding] = report(log).findings
    assert finding.code == code
    assert 0 < finding.cost <= log.wall
    assert "To go faster" not in report(log).verdict  # more workers, say, beside gil-bound


@pytest.mark.parametrize("depth", [1, 6])
def test_a_line_that_keeps_up_with_its_frames_has_no_finding(depth):
    busy = {"read": 0.01, "compute": 0.2, "after": 0.52}
    paced = report(run(busy=busy, depth=depth, verb="stream", live=True))
    assert (paced.findings, paced.bottleneck) == ([], "read")
    assert "The source sets the pace" in paced.verdict


def test_a_small_depth_is_told_a_number_since_it_may_be_the_automatic_one():
    assert "depth=5," in report(run(1.9, depth=2)).findings[0].fix


def test_a_callback_that_holds_frames_back_is_found():
    behind = report(run(busy={"read": 0.01, "after": 0.98}, verb="stream", live=True))
    assert (behind.findings[0].code, behind.bottleneck) == ("slow-callback", "after")


@pytest.mark.parametrize(
    ("callbacks", "workers"),
    [
        ({"before": 2.8}, "workers=3,"),
        ({"before": 2.8, "after": 0.1}, "workers=(3, 1),"),
        ({"before": 0.1, "after": 2.8}, "workers=(1, 3),"),
    ],
)
def test_more_workers_are_advised_for_the_slow_callback_alone(callbacks, workers):
    assert workers in report(run(3, BALANCED | callbacks)).findings[0].fix


@pytest.mark.parametrize(("storage", "finer"), [([], 125), ([50], 100), ([500], 500), ([1000], 0)])
def test_few_chunks_names_a_chunk_that_cuts_no_storage_chunk(storage, finer):
    found = report(run(1.9, items=2, cutting=cutting(2, chunk=1000, storage=storage))).findings
    expected = [f"Pass a smaller chunk, such as chunk={finer}."] if finer else []
    assert [finding.fix for finding in found] == expected


def test_a_run_of_milliseconds_is_not_told_to_cut_its_chunks_smaller():
    busy = {"upload": 0.0045, "compute": 0.004}
    assert report(run(0.009, busy, items=4, cutting=cutting(4))).findings == []


def test_a_second_reader_does_not_halve_the_time_of_a_single_chunk():
    one = report(run(busy={"read": 0.95}, items=1, workers={"read": 2}, cutting=cutting(1)))
    assert (one.best, one.findings) == (0.95, [])


@pytest.mark.parametrize(
    ("stage", "verb", "on", "absent"),
    [
        ("consumer", "prefetch", "cuda:0", "after"),
        ("upload", "map", "cpu", "pinned"),
        ("download", "stream", "cuda:0", " out "),
        ("read", "map", "cuda:0", "before"),
    ],
)
def test_advice_names_nothing_that_the_call_cannot_use(stage, verb, on, absent):
    verdict = report(run(busy={stage: 0.99}, verb=verb, on=on)).verdict
    assert "To go faster" in verdict
    assert absent not in verdict


@pytest.mark.parametrize("stage", ["read", "upload"])
def test_more_compression_is_advised_only_where_the_card_decodes(stage):
    def verdict(decoding, **workers):
        busy = {stage: 0.99, "issue": 0.01, "decode": decoding}
        return report(run(busy=busy, workers={"read": 1} | workers)).verdict

    assert "more compression" in verdict(0.1)
    assert "compression" not in verdict(0) + verdict(0.1, decode=1)


def test_a_stream_of_tiny_items_is_told_to_use_larger_ones():
    tiny = run(busy={"compute": 0.3}, items=20_000, verb="stream")
    assert "50 µs, much of which is the same for any size" in report(tiny).verdict


@pytest.mark.parametrize("runs", [1, 2])
def test_an_empty_source_has_no_bottleneck(runs):
    empty = report(*[run(busy={"read": 1e-5}, items=0)] * runs)
    assert (empty.bottleneck, empty.verdict) == (None, "No item went through.")


def test_runs_too_many_to_print_still_get_advice():
    assert "speed up fn" in str(report(*(run(start=n) for n in range(9))))


def test_a_first_call_that_compiles_is_not_taken_for_waiting():
    assert report(run(3, BALANCED | {"issue": 2.0}, waits=1, waited=2.0)).findings == []


def test_a_stage_with_many_workers_is_judged_by_one_worker_s_share():
    shared = report(run(busy=BALANCED | {"before": 4.0}, workers={"before": 8}))
    assert (shared.bottleneck, shared.stages["before"]) == ("compute", 4.0)


def test_fn_and_the_consumer_cannot_overlap_on_the_cpu():
    in_turn = report(run(busy={"compute": 0.5, "consumer": 0.4}, verb="stream", on="cpu"))
    assert in_turn.best == pytest.approx(0.9)
    assert all(words in in_turn.verdict for words in ("take turns", "move it into after"))


def test_it_says_where_overlap_cannot_help():
    assert "overlap cannot help" in report(run(busy={"compute": 0.98, "upload": 0.02})).verdict
    assert "overlap cannot help" not in report(run()).verdict


def test_runs_add_up_and_a_finding_is_given_once_with_its_whole_cost():
    total = report(run(), run(2.8, depth=1, start=5), run(2.8, depth=1, start=10))
    [finding] = total.findings
    assert finding.message.startswith("Run 2 and 1 other:")
    assert finding.cost == pytest.approx(2 * (2.75 - 0.96), abs=0.03)
    assert total.wall == pytest.approx(6.6)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 300))
def test_reads_of_a_storage_chunk_are_counted_as_a_reader_would(step, size, length):
    chunks = (range(at, min(at + step, length)) for at in range(0, length, step))
    reads = sum(len({index // size for index in chunk}) for chunk in chunks)
    assert run_rules._reads(step, size, length) == pytest.approx(reads / math.ceil(length / size))


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({}, ["batch=64", "graph=True"]),
        ({"graph": True}, ["batch=64"]),
        ({"batched": 800}, ["larger batch", "graph=True"]),
    ],
)
def test_a_run_that_is_bound_by_launches_is_told_the_options_that_it_lacks(given, named):
    log = run(1, LAUNCHING, verb="stream", nbytes={"upload": 30 * MIB}, **given)
    [finding] = report(log).findings
    assert [o for o in ("batch=64", "larger batch", "graph=True") if o in finding.fix] == named


def test_small_items_with_long_kernels_are_not_bound_by_launches():
    busy = LAUNCHING | {"issue": 0.5, "compute": 0.98}
    assert report(run(1, busy, verb="stream", nbytes={"upload": MIB})).findings == []


@pytest.mark.parametrize("verb", ["map", "reduce"])
def test_a_verb_without_a_loop_is_not_told_to_speed_up_its_body(verb):
    verdict = report(run(busy={"compute": 0.6, "consumer": 0.4}, verb=verb, on="cpu")).verdict
    assert "check of the cut" in verdict
    assert "pass a chunk" in verdict
    assert "loop" not in verdict


def test_combine_counts_as_compute():
    assert "speed up fn or combine" in report(run(verb="reduce")).verdict
