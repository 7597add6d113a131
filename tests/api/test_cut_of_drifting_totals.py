"""Totals of floats that lose little to a cut within a chunk, and much to a drift between chunks."""

from unittest import mock

import numpy as np
import pytest
from api.test_cut import fold
from api.test_cut_by_chance import holding_state, noise

import gapless as gl
from gapless._arrays.cut.border_check import BorderCheck

pytestmark = pytest.mark.usefixtures("alone")

STEP, CHUNKS = 24_000, 48
TIME = np.linspace(0, 1, STEP * CHUNKS)
COURSES = {"drift": 3 * TIME, "step": 2 * (TIME > 0.51), "hill": 3 * np.sin(np.pi * TIME)}
SIGNALS = {name: (10 + noise(len(TIME)) + course).astype("f4") for name, course in COURSES.items()}
DRIFT = SIGNALS["drift"]


def squares(x):
    return ((x - x.mean()) ** 2).sum()


ABOUT_A_STATISTIC = {
    "squares": squares,
    "deviations": lambda x: abs(x - np.median(x)).sum(),
    "chi square": lambda x: ((x - x.mean()) ** 2 / x.mean()).sum(),
    "above the mean": lambda x: x[x > x.mean()].sum(),
    "likelihood": lambda x: (0.9 + (x - x.mean()) ** 2 / 2).sum(),
    "with a count": lambda x: {"count": len(x), "squares": float(squares(x))},
}


@pytest.mark.parametrize("course", COURSES)
@pytest.mark.parametrize("name", ABOUT_A_STATISTIC)
def test_a_sum_about_a_statistic_of_the_chunk_is_refused(name, course):
    with pytest.raises(gl.CutError, match="get that from an earlier reduce"):
        fold(ABOUT_A_STATISTIC[name], SIGNALS[course], step=STEP, device="cpu")


@pytest.mark.parametrize("using", [None, "torch"])
@pytest.mark.parametrize(
    "options", [{}, {"chunk": 20}, {"before": abs}], ids=["auto", "chunk", "before"]
)
def test_so_in_frames_whose_noise_averages_out(device, using, options):
    x = SIGNALS["step"].reshape(-1, 30, 40)
    options = {"step": 20, "device": device, "using": using, **options}
    with pytest.raises(gl.CutError, match="from far off"):
        fold(holding_state(squares), x, **options)
    total = fold(lambda x: ((x - 11) ** 2).sum(), x, **options)
    assert float(total) == pytest.approx(((x - 11) ** 2).sum(dtype="f8"), rel=1e-5)


@pytest.mark.parametrize("absent", [slice(100), slice(None, None, 7)], ids=["start", "scattered"])
def test_so_where_values_are_marked_as_absent(absent):
    x = SIGNALS["step"].reshape(-1, 1200).copy()
    x[absent, : absent.step and 1] = 1e9
    with pytest.raises(gl.CutError, match="from far off"):
        fold(
            lambda x: squares(x[x < 1e9]) if (x < 1e9).any() else x.dtype.type(0),
            x,
            step=20,
            device="cpu",
        )


def variance(x, weight):
    def merge(a, b):
        count, gap = a[0] + b[0], b[1] - a[1]
        between = weight * gap**2 * a[0] * b[0] / count
        return count, a[1] + gap * b[0] / count, a[2] + b[2] + between

    options = {"combine": gl.whole(merge), "step": STEP, "device": "cpu"}
    return fold(lambda x: (len(x), x.mean(), squares(x)), x, **options)[2] / len(x)


def test_moments_must_be_merged_with_the_distance_of_their_means():
    assert variance(DRIFT.astype("f8"), 1) == pytest.approx(DRIFT.var(dtype="f8"))
    with pytest.raises(gl.CutError, match="from far off"):
        variance(DRIFT.astype("f8"), 0)


def test_that_distance_may_be_off_by_the_rounding_of_the_means():
    assert variance(DRIFT, 1.01) == pytest.approx(DRIFT.var(dtype="f8"), 0.01)


def test_small_chunks_of_ones_own_are_not_each_tried_again():
    with mock.patch.object(BorderCheck, "proceed") as proceed:
        assert gl.reduce(len, DRIFT, chunk=STEP, device="cpu") == len(DRIFT)
        assert gl.reduce(lambda x: (x > 0).sum(), DRIFT, chunk=STEP, device="cpu") == len(DRIFT)
    proceed.assert_not_called()


def in_blocks(size, fn=squares):
    return lambda x: sum(map(fn, np.split(x, range(size, len(x), size))))


def dead_time(table):
    gaps = np.diff(table[:, 0])
    return gaps[gaps > 100].sum() + table[:, 1].sum()


def integral(table):
    return table[:, 1].sum() * np.diff(table[:, 0]).mean()


TABLE = np.column_stack([np.arange(len(DRIFT)), DRIFT])
RIGHT = {
    "in blocks": (in_blocks(1000), DRIFT, STEP),
    "in halves": (in_blocks(STEP // 2, lambda x: (x - x.min()).sum()), DRIFT / 100 + TIME, STEP),
    "in blocks as long as the chunk": (in_blocks(250), DRIFT[::96], 250),
    "unwrapped": (lambda x: np.unwrap(x).sum(), 2 * DRIFT.astype("f8") + 20 * TIME, STEP),
    "lock-in": (lambda t: np.exp(1e-5j * (t[0, 0] + np.arange(len(t)))) @ t[:, 1], TABLE, STEP),
    "dead time": (dead_time, TABLE, STEP),
    "integral": (integral, TABLE, STEP),
    "from a time on": (lambda t: t[np.searchsorted(t[:, 0], 9e5) :, 1].sum(), TABLE, STEP),
    "by a peak that all reach": (lambda x: (x / x.max()).sum(), np.minimum(DRIFT, 11), STEP),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_sum_that_only_feels_the_rows_being_moved_is_not_refused(name):
    fn, x, step = RIGHT[name]
    assert fold(fn, x, step=step, device="cpu") == pytest.approx(fn(x), rel=1e-5)


def rounding(by):
    """A long sum in low precision loses more the longer it is."""
    return lambda x: x.sum() * (1 - by * np.log2(len(x)))


def test_rounding_that_is_no_larger_between_far_rows_is_not_refused():
    assert fold(rounding(0.002), DRIFT, step=STEP, device="cpu") == pytest.approx(DRIFT.sum(), 0.04)


def test_slight_rounding_reads_nothing_again():
    with mock.patch("gapless._arrays.cut.far_totals.mix") as mix:
        total = fold(rounding(1e-4), DRIFT, step=STEP, device="cpu")
    assert total == pytest.approx(DRIFT.sum(), 0.002)
    mix.assert_not_called()
