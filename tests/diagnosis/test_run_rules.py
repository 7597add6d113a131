import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gapless._core.sizes import KIB, MIB
from gapless._diagnosis import run_rules
from gapless._diagnosis.runs import Cutting, RunLog

BALANCED = {"upload": 0.9, "issue": 0.01, "compute": 0.95, "download": 0.9}


def run(wall=1.0, busy=BALANCED, depth=6, items=100, start=0.0, **more):
    return RunLog("map", "cuda:0", depth, start, start + wall, items=items, busy=busy, **more)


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
        ("fn-waits", run(1.5, BALANCED | {"issue": 1.0}, waits=99, waited=1.0)),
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


def test_a_first_call_that_compiles_is_not_taken_for_waiting():
    assert report(run(3, BALANCED | {"issue": 2.0}, waits=1, waited=2.0)).findings == []


def test_a_stage_with_many_workers_is_judged_by_one_worker_s_share():
    shared = report(run(busy=BALANCED | {"before": 4.0}, workers={"before": 8}))
    assert (shared.bottleneck, shared.stages["before"]) == ("compute", 4.0)


def test_fn_and_the_consumer_cannot_overlap_on_the_cpu():
    assert report(run(busy={"compute": 0.5, "consumer": 0.4})).best == pytest.approx(0.9)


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
