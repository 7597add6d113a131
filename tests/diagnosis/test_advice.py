"""A finding on a run costs no more than its fix could save, and the fix is a call that works."""

import ast
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Sliceable

import gapless as gl
from gapless._core.sizes import KIB, MIB
from gapless._core.spans import STAGES
from gapless._diagnosis import chunk_advice
from gapless._diagnosis.run_rules import report_on
from gapless._diagnosis.runs import Cutting, RunLog

# The stages whose own work a fix can shorten. The other fixes only overlap the work better.
SHORTENS = {
    "slow-callback": {"before", "after"},
    "storage-chunks": {"read", "decode"},
    "launch-bound": {"upload", "compute", "download"},
    "gil-bound": set(STAGES) - {"upload", "download"},
}


@st.composite
def runs(draw):
    start, wall = draw(st.integers(0, 5)), draw(st.sampled_from([0.01, 1.0, 4.0]))
    times = st.integers(0, 20).map(lambda n: n * wall / 20)
    workers = draw(st.dictionaries(st.sampled_from(["read", "before", "after"]), st.integers(1, 4)))
    loads = draw(st.dictionaries(st.sampled_from([*STAGES, "issue"]), times, min_size=1))
    items, step = draw(st.sampled_from([1, 2, 7, 100, 20_000])), draw(st.integers(1, 99))
    sharing = workers | {"read": 1} if items == 1 else workers  # one chunk has one reader
    storage = draw(st.lists(st.tuples(st.integers(1, 200)).map(list), max_size=2))
    nbytes = draw(st.sampled_from([4 * KIB, 64 * MIB]))
    return RunLog(
        "map", draw(st.sampled_from(["cpu", "cuda:0"])), draw(st.integers(1, 8)), start,
        start + wall, workers, Cutting(items, nbytes, [step], [step * items], storage), items,
        busy={stage: load * sharing.get(stage, 1) for stage, load in loads.items()},
        nbytes={"upload": items * nbytes}, waits=draw(st.sampled_from([0, items])),
        waited=draw(times), gil=draw(st.dictionaries(st.sampled_from(["read", "after"]), times)),
    )  # fmt: skip


@given(st.lists(runs(), min_size=1, max_size=3))
def test_no_finding_costs_more_than_its_fix_could_save(logs):
    total = report_on(logs)
    for report in total.parts or [total]:
        for finding in report.findings:
            kept = set(STAGES) - SHORTENS.get(finding.code, set())
            assert 0 <= finding.cost <= report.wall - max(map(report.load, kept)) + 1e-9
    for finding in total.findings:
        most = total.wall if finding.code in SHORTENS else total.wall - min_wall(total)
        assert finding.cost <= most + 1e-9


def min_wall(total):
    """The slowest stages' share of the runs' time, which no better overlap removes."""
    parts = total.parts or [total]
    return total.wall * sum(part.slowest for part in parts) / sum(part.wall for part in parts)


def test_rereading_that_hides_behind_the_kernels_costs_nothing():
    cut = Cutting(100, 64 * MIB, [16], [1600], [[64]])
    log = RunLog("map", "cpu", 6, 0, 1, {}, cut, 100, {"read": 0.8, "compute": 1.0})
    assert [(f.code, f.cost) for f in report_on([log]).findings] == [("storage-chunks", 0)]


def advised(call, code, busy, **options):
    """Trace a call, give its log the times that make a finding, and return the fix's options."""
    with gl.trace() as trace:
        call(**options)
    [log] = trace._read()
    report = report_on([replace(log, end=log.start + sum(busy.values()), busy=busy, gil={})])
    fix = next((finding.fix for finding in report.findings if finding.code == code), None)
    return fix and {
        name: ast.literal_eval(value) for name, value in re.findall(r"(\w+)=(\(.*?\)|\d+)", fix)
    }


X = np.arange(256 * 256.0).reshape(256, 256)
EVEN = {"upload": 1.0, "compute": 1.0, "download": 1.0}


@pytest.mark.parametrize(
    ("code", "busy", "options"),
    [
        ("plain-loop", EVEN, {"chunk": 16, "depth": 1}),
        ("small-depth", EVEN, {"chunk": 16, "depth": 2}),
        ("few-chunks", EVEN, {"chunk": 128}),
        ("few-chunks", EVEN, {"chunk": (128, 128), "axis": (0, 1)}),
        ("small-chunks", {"compute": 0.01}, {"chunk": 4}),
        ("small-chunks", {"compute": 0.01}, {"chunk": (128, 8), "axis": (0, 1)}),
        ("slow-callback", {"before": 3.0, "compute": 1.0}, {"chunk": 16, "before": abs}),
    ],
)
def test_the_call_that_a_fix_names_works(code, busy, options):
    def call(**options):
        assert np.array_equal(gl.map(np.negative, X, device="sim", **options), -X)

    change = advised(call, code, busy, **options)
    assert change
    assert options | change != options
    call(**options | change)


def test_a_chunk_that_is_advised_for_a_file_ends_the_rereading(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(128, 16))

    def call(**options):
        gl.map(np.negative, Sliceable(gl.open(tmp_path / "x.h5")), device="cpu", **options)

    assert advised(call, "small-chunks", {"compute": 0.001}, chunk=2) == {"chunk": 256}
    change = advised(call, "storage-chunks", {"read": 1.0}, chunk=48)
    assert change == {"chunk": 128}
    assert advised(call, "storage-chunks", {"read": 1.0}, **change) is None


@given(runs())
def test_no_fix_asks_for_an_option_to_be_left_out(log):
    for finding in report_on([log]).findings:
        assert not re.search(r"[Ll]eave \w+ out", finding.fix)


def test_an_advised_chunk_suits_every_input_and_the_scale():
    cut = Cutting(2, MIB, [1000], [2000], [[4], [6]], units=[10])
    for chunk in (chunk_advice.finer(cut, 16), chunk_advice.aligned(cut)):
        assert chunk[0] % 60 == 0
