"""Functions that take a statistic of their chunk, on data whose chunks nearly share it."""

import os

import numpy as np
import pytest
from api.test_cut import by_length, memory_for, run
from api.test_cut_by_chance import by_fft, held, noise
from scipy import ndimage, signal

import gapless as gl
from gapless._arrays.cut.far_rows import FarRows
from gapless._arrays.cut.rereading import Rereading
from gapless._arrays.cut.trials import Trials
from gapless._native import Sim

pytestmark = pytest.mark.usefixtures("alone")

SHAPES = {"frames": (16, 64, 64), "table": (8000, 8), "signal": (64_000,)}
HIGHEST = {"verb": gl.reduce, "combine": np.maximum}


def steady(name, seed=0, chunks=10):
    step, *row = SHAPES[name]
    x = np.random.default_rng(seed).normal(100, 10, (chunks * step, *row))
    return x.astype("f4"), step


def shaped(name, course, noise=0.1, chunks=16):
    """Return slight noise on a course from 0 to 1, which no one chunk follows far."""
    x, step = steady(name, chunks=chunks)
    t = np.linspace(0, 1, len(x)).reshape(-1, *[1] * (x.ndim - 1))
    return (1 + (x - 100) / 10 * noise + 100 * course(t)).astype("f4"), step


def outliers(x, sigmas=3):
    return x > x.mean() + sigmas * x.std()


SLIGHT = {
    "above the median": (lambda x: x > np.median(x), {}),
    "outliers": (outliers, {}),
    "clipped": (lambda x: np.minimum(x, x.mean() + 3 * x.std()), {}),
    "filled": (lambda x: np.where(x > 130, x.mean(), x), {}),
    "selected": (lambda x: x[outliers(x)], {}),
    "counted": (lambda x: outliers(x).sum(), {"verb": gl.reduce}),
    "range": (np.ptp, HIGHEST),
    "quantile": (lambda x: np.quantile(x, 0.99), HIGHEST),
    "mean of means": (np.mean, {"verb": gl.reduce, "combine": lambda a, b: (a + b) / 2}),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", SLIGHT)
def test_a_statistic_that_the_chunks_nearly_share_is_refused(shape, name):
    fn, options = SLIGHT[name]
    for seed in range(4):
        x, step = steady(shape, seed)
        with pytest.raises(gl.CutError):
            run(fn, x, step=step, device="cpu", **options)


def test_so_is_a_count_of_events_that_are_too_rare_to_raise_a_doubt():
    for seed in (1, 2, 3):
        x, step = steady("signal", seed)
        with pytest.raises(gl.CutError):
            run(lambda x: outliers(x, 4).sum(), x, verb=gl.reduce, step=step, device="cpu")


@pytest.mark.usefixtures("_review")
def test_a_mask_of_a_signal_needs_no_more_than_the_glances():
    for seed in range(16):
        x, step = steady("signal", seed, chunks=3)
        with pytest.raises(gl.CutError):
            run(outliers, x, step=step, device="cpu", before=abs)


def test_so_is_one_behind_a_filter():
    x, step = steady("frames")

    def fn(x):
        smooth = ndimage.uniform_filter1d(x, 3, 0)
        return smooth > smooth.mean()

    with pytest.raises(gl.CutError):
        run(fn, np.tile(x, (1, 4, 4)), step=step, halo=1, device="cpu")


def test_an_outlier_hides_no_slight_offset():
    x, step = steady("frames")
    x[:, 0, 0] = 1000
    with pytest.raises(gl.CutError):
        run(lambda x: x - x.mean(), x, step=step, device="cpu")


def test_the_highest_quantile_of_a_drift_is_not_that_of_the_whole():
    x, step = shaped("signal", lambda t: 1 + t / 2)
    with pytest.raises(gl.CutError):
        run(lambda x: np.quantile(x, 0.99), x, step=step, device="cpu", **HIGHEST)


def test_a_sum_that_loses_one_term_at_each_cut_is_refused():
    x, step = steady("signal")
    with pytest.raises(gl.CutError):
        run(lambda x: abs(np.diff(x)).sum(dtype="f8"), x, verb=gl.reduce, step=step, device="cpu")


def test_a_statistic_of_blocks_that_divide_the_chunk_may_give_a_sparse_mask():
    def fn(x):
        return np.concatenate([b < b[0] / 2 for b in np.split(x, range(6000, len(x), 6000))])

    for seed in range(8):
        x = np.random.default_rng(seed).poisson(25, 144_000)
        x[::6000] = np.resize([27, 29, 31], 24)
        np.testing.assert_equal(run(fn, x, step=12_000, device="cpu"), fn(x))


@pytest.mark.parametrize(
    ("fn", "shape", "seed"),
    [
        (lambda x: x / (x.max() + 1e-9), (40_960,), 13),
        (lambda x: np.cumsum(x > 0, 0) * (x > 0), (30_000, 3), 4),
        (lambda x: signal.lfilter([0.002], [1, -0.998], x, 0), (30_000, 3), 6),
    ],
    ids=["scaled", "numbered", "smoothed"],
)
def test_but_a_place_with_no_event_on_one_side_excuses_nothing(fn, shape, seed):
    rng = np.random.default_rng(seed)
    x = ((rng.random(shape) < 3e-4) * rng.uniform(1, 2, shape)).astype("f4")
    with pytest.raises(gl.CutError):
        run(fn, x, step=len(x) // 10, device="cpu")


@pytest.mark.parametrize("levels", [1000, 10_000, 65_535])
def test_a_statistic_that_cancels_may_flip_the_last_digit(levels):
    def softmax(x):
        powers = np.exp(x - x.max())
        return powers / powers.sum(1, keepdims=True)

    for seed in range(6):
        x = steady("table", seed)[0] / 10
        y = run(lambda x: np.rint(softmax(x) * levels), x, step=8000, device="cpu")
        np.testing.assert_allclose(y, softmax(x) * levels, atol=0.6)


def test_a_maximum_that_every_part_of_a_chunk_shares_is_no_fault():
    x, step = steady("signal")
    x[5000::6400] = 255
    np.testing.assert_equal(run(lambda x: x / x.max(), x, step=step, device="cpu"), x / 255)


@pytest.fixture
def reread(monkeypatch):
    """The whole chunks that are read again."""
    items = []
    for kind, name in ((Rereading, "sample"), (FarRows, "_sample")):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *it, f=method: items.append(it[1]) or f(*it))
    return items


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (by_length, {}),
        (lambda x: by_length(x).argmax(1), {}),
        (lambda x: (by_length(x) > 0).sum(), {"verb": gl.reduce}),
        (lambda x: by_length(x).max(), HIGHEST),
        (lambda x: x[by_length(x)[:, 0] > 0], {}),
        (lambda x: np.rint(by_fft(x[:, 0] + 3000) * 10), {"halo": 1}),
    ],
)
def test_rounding_has_no_chunk_read_again(fn, options, reread):
    run(fn, noise((6000, 16)), device="cpu", **options)
    assert not reread


@pytest.fixture
def extra_calls(monkeypatch):
    calls, call = [], Trials.call
    monkeypatch.setattr(Trials, "call", lambda *it: calls.append(it[1][0].shape) or call(*it))
    return calls


def test_the_default_combine_takes_no_more_calls_than_a_ufunc(extra_calls):
    (x, step), counts = steady("signal"), []
    for options in ({}, {"combine": np.add}):
        extra_calls.clear()
        run(lambda x: (x > 100).sum(), x, verb=gl.reduce, step=step, device="cpu", **options)
        counts.append(len(extra_calls))
    assert counts[0] == counts[1] > 0


def test_a_short_run_needs_only_its_ends_for_an_overview(extra_calls):
    x, step = steady("signal")
    run(lambda x: x * 2, x, step=step, device="cpu")
    assert [extra_calls.count((pieces * 1920,)) for pieces in (2, 8)] == [1, 0]
    run(lambda x: x * 2, np.tile(x, 2), step=step, device="cpu")
    assert extra_calls.count((8 * 1920,)) == 1


def test_a_period_has_few_read_again(reread):
    x = noise(240_000)
    y = run(lambda x: held(x, 1000), x, step=24_000, device="cpu")
    np.testing.assert_equal(y, held(x, 1000))
    assert len(reread) <= 6


@pytest.mark.parametrize("copies", [1, 4])
def test_an_overview_of_frames_stays_within_the_memory(copies):
    x = noise((512, 128, 128))
    Sim.set_memory(16 << 30)
    before = Sim.census()["used"]
    y = run(lambda x: np.stack([x] * copies, 1), x, step=16, depth=50, device="sim")
    np.testing.assert_equal(y[:, -1], x)
    assert Sim.census()["peak"] - before <= memory_for(x, 16)


def test_a_rare_flip_that_is_random_is_no_fault():
    def fn(x):
        flips = np.random.default_rng(int.from_bytes(os.urandom(4))).random(x.shape) < 1e-3
        return (x > 0.5) ^ flips

    x = noise(64_000)
    assert np.mean(run(fn, x, step=16_000, device="cpu") == (x > 0.5)) > 0.99
