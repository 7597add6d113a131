"""Runs cover the chunks exactly, whatever the clock says."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from gapless._cluster.pacing import Pace


def runs_at(rate, missing, workers):
    pace, now = Pace(missing, 0.0), 0.0
    while pace.left:
        yield (run := pace.take(workers))
        now += len(run) / rate / workers
        pace.finished(run, now, workers)


@given(st.lists(st.integers(0, 500)), st.integers(1, 20), st.floats(0.01, 1e6))
def test_runs_cover_what_is_missing_once_and_in_order(bounds, workers, rate):
    missing = list(itertools.starmap(range, itertools.pairwise(sorted(bounds))))[::2]
    runs = list(runs_at(rate, missing, workers))
    assert all(runs)
    assert list(itertools.chain(*runs)) == list(itertools.chain(*missing))


def test_runs_take_a_second_and_shorten_towards_the_end():
    lengths = [len(run) for run in runs_at(400, [range(100_000)], workers=4)]
    assert lengths[0] == 8
    assert 399 <= lengths[len(lengths) // 2] <= max(lengths) <= 400
    assert lengths[-1] <= 50


def test_a_trillion_chunks_are_not_listed_ahead():
    assert next(runs_at(400, [range(10**12)], workers=800)) == range(8)
