import collections
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gapless as gl
from gapless._diagnosis import intervals, run_rules
from gapless._diagnosis.readers import files
from gapless._diagnosis.runs import Span

VERSION_1 = Path(__file__).parent / "fixtures" / "trace-v1.json"


@pytest.fixture(scope="module")
def trace():
    with gl.trace() as t:
        for depth in (1, 8):
            x = np.ones((8, 50_000))
            gl.map(abs, x, chunk=1, before=np.sin, workers=3, depth=depth, device="sim")
    return t


@pytest.mark.parametrize("name", ["run.json", "run.json.gz"])
def test_a_saved_trace_gives_the_same_report_and_spans(trace, tmp_path, name):
    trace.save(tmp_path / name)
    logs, omitted = files.load(tmp_path / name)
    read, live = run_rules.report_on(logs, omitted), trace.report()
    assert (read.stages, read.counts, read.bottleneck) == (
        live.stages,
        live.counts,
        live.bottleneck,
    )
    assert read.wall == pytest.approx(live.wall, abs=1e-8)
    for saved, kept in zip(logs, trace._read(), strict=True):
        assert sorted(s[:2] for s in saved.spans) == sorted(s[:2] for s in kept.spans)


def test_every_slice_is_on_a_named_thread_and_overlaps_none_there(trace, tmp_path):
    trace.save(tmp_path / "run.json")
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    named = {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"}
    threads = collections.defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            threads[event["pid"], event["tid"]].append(event)
    assert set(threads) == named
    for slices in threads.values():
        for first, then in itertools.pairwise(slices):
            assert 0 <= first["ts"] <= round(first["ts"] + first["dur"], 3) <= then["ts"]


def test_a_trace_of_version_1_still_reads():
    report = run_rules.report_on(*files.load(VERSION_1))
    assert report.counts == {"runs": 2, "items": 8}
    assert report.nbytes == {"upload": 256, "download": 256}
    assert report.bottleneck == "before"
    assert "plain-loop" in [finding.code for finding in report.findings]


def test_a_trace_of_a_later_version_is_refused_with_the_fix(tmp_path):
    (tmp_path / "new.json").write_text(VERSION_1.read_text().replace('"version":1', '"version":2'))
    with pytest.raises(ValueError, match=r"new\.json.*version 2.*upgrade"):
        files.load(tmp_path / "new.json")


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 10))))
def test_spans_take_as_many_rows_as_are_ever_open_at_once(times):
    spans = [Span("before", item, start, start + n) for item, (start, n) in enumerate(times)]
    rows = intervals.rows_of(spans)
    assert sorted(itertools.chain(*rows)) == spans
    assert all(a.end <= b.start for row in rows for a, b in itertools.pairwise(row))
    assert len(rows) == max(sum(s.start <= t < s.end for s in spans) for t in range(40))
