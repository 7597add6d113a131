"""Functions that take a statistic of their chunk, on data whose chunks nearly share it or drift."""

import os
from unittest import mock

import numpy as np
import pytest
from api.test_cut import by_length, memory_for, run
from api.test_cut_at_borders import Sliceable
from api.test_cut_by_chance import by_fft, held, holding_state, noise
from scipy import ndimage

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


def shaped(name, course, noise=0.1):
    """Return slight noise on a course from 0 to 1, which no one chunk follows far."""
    x, step = steady(name, chunks=16)
    t = np.linspace(0, 1, len(x)).reshape(-1, *[1] * (x.ndim - 1))
    return (1 + (x - 100) / 10 * noise + 100 * course(t)).astype("f4"), step


def hill(t):
    return 1 - 1.4 * abs(t - 0.5)


def outliers(x):
    return x > x.mean() + 3 * x.std()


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


def dim(x):
    return x < x.max() / 2


COURSES = {
    "fade": lambda t: 1 - 0.7 * t,
    "rise": lambda t: 0.3 + 0.7 * t,
    "dip": lambda t: 0.3 + 1.4 * abs(t - 0.5),
}
FAR = {
    "mask": (dim, {}),
    "selected": (lambda x: x[dim(x)], {}),
    "counted": (lambda x: dim(x).sum(), {"verb": gl.reduce}),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("course", COURSES)
@pytest.mark.parametrize("name", FAR)
def test_a_dependence_on_rows_many_chunks_away_is_refused(shape, course, name):
    (fn, options), (x, step) = FAR[name], shaped(shape, COURSES[course])
    assert dim(x).any()
    assert not any(dim(x[at : at + step]).any() for at in range(0, len(x), step // 2))
    with pytest.raises(gl.CutError, match="from far off"):
        run(fn, x, step=step, device="cpu", **options)


def bleached(x):
    return x < x[0] / 2


FROM_AN_END = {
    "mask": (bleached, "fade", {}),
    "selected": (lambda x: x[bleached(x)], "fade", {}),
    "counted": (lambda x: bleached(x).sum(), "fade", {"verb": gl.reduce}),
    "just over a chunk": (lambda x: x < x[0] - 7, "fade", {}),
    "clipped": (lambda x: np.minimum(x, x[0] + 20), "rise", {}),
    "drawdown": (lambda x: x < np.maximum.accumulate(x) - 40, "hill", {}),
    "the last": (lambda x: x > x[-1] + 40, "fade", {}),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", FROM_AN_END)
def test_so_is_one_on_earlier_rows_alone_or_on_the_last(shape, name):
    fn, course, options = FROM_AN_END[name]
    x, step = shaped(shape, (COURSES | {"hill": hill})[course], noise=0.3)
    with pytest.raises(gl.CutError, match="from far off"):
        run(fn, x, step=step, device="cpu", **options)


@pytest.mark.parametrize("dtype", ["f8", "i4"])
@pytest.mark.parametrize("fn", [dim, bleached])
def test_so_in_a_long_signal_of_a_type_that_could_hold_times(fn, dtype):
    x = 1000 - np.linspace(0, 600, 100 * 2048) + 4 * noise(100 * 2048)
    with pytest.raises(gl.CutError, match="from far off"):
        run(fn, x.astype(dtype), step=2048, device="cpu")


@pytest.mark.parametrize("using", [None, "torch"])
@pytest.mark.parametrize("fn", [dim, bleached])
@pytest.mark.parametrize("options", [{}, {"halo": 2}, {"halo": 1, "boundary": "edge"}], ids=str)
def test_so_on_each_device_and_nothing_is_published(device, using, fn, options, tmp_path):
    x, step = shaped("table", COURSES["fade"])
    options = {"step": step, "device": device, "using": using, **options}
    with pytest.raises(gl.CutError, match="from far off"):
        run(holding_state(fn), x, out=tmp_path / "y.npy", **options)
    assert os.listdir(tmp_path) == []
    np.testing.assert_equal(run(lambda x: x < 50, x, **options), x < 50)


@pytest.mark.parametrize("given", [lambda x: "x.npy", Sliceable], ids=["file", "own class"])
def test_to_resume_does_not_get_past_it(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, step = shaped("table", COURSES["fade"])
    np.save("x.npy", x)
    options = {"out": "y.npy", "resume": True, "memory": memory_for(x, step), "device": "cpu"}
    for _ in range(3):
        with pytest.raises(gl.CutError, match="from far off"):
            gl.map(dim, given(x), **options)


def test_nor_does_a_run_that_was_interrupted_near_its_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, step = shaped("table", COURSES["fade"])
    np.save("x.npy", x)
    options = {"out": "y.npy", "resume": "unchecked", "memory": memory_for(x, step)}

    def failing(x):
        if gl.current().start == 14 * step:
            raise ZeroDivisionError
        return dim(x)

    with pytest.raises(ZeroDivisionError):
        gl.map(failing, "x.npy", device="cpu", **options)
    for _ in range(2):
        with pytest.raises(gl.CutError, match="from far off"):
            gl.map(dim, "x.npy", device="cpu", **options)


@pytest.mark.parametrize("stub", [0, 100])
def test_nor_one_that_was_interrupted_during_the_last_verdict(stub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, step = shaped("table", COURSES["fade"])
    np.save("x.npy", x[: 15 * step + stub])
    options = {"out": "y.npy", "resume": True, "memory": memory_for(x, step), "device": "cpu"}
    interrupted = mock.patch.object(FarRows, "behind", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        gl.map(dim, "x.npy", **options)
    with pytest.raises(gl.CutError, match="from far off"):
        gl.map(dim, "x.npy", **options)


def despiked(x):
    return np.where(abs(np.diff(x, axis=0, prepend=x[:1])) > 5, 0, x)


RIGHT_ON_THIS_DATA = {
    "no jump": (despiked, {}),
    "no jump counted": (lambda x: (abs(np.diff(x, axis=0)) > 5).sum(), {"verb": gl.reduce}),
    "any jump": (
        lambda x: (abs(np.diff(x, axis=0)) > 5).any(),
        {"verb": gl.reduce, "combine": np.logical_or},
    ),
    "in blocks": (lambda x: np.concatenate(list(map(dim, np.split(x, range(8, len(x), 8))))), {}),
    "no wrap": (lambda x: np.unwrap(x / 2, axis=0), {}),
    "no wrap in a short step": (lambda x: np.unwrap(x / 8, axis=0), {}),
    "no wrap below a level": (lambda x: np.unwrap(x / 2, axis=0) > 30, {}),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", RIGHT_ON_THIS_DATA)
def test_the_gaps_between_far_rows_are_not_held_against_fn(shape, name):
    (fn, options), (x, step) = RIGHT_ON_THIS_DATA[name], shaped(shape, COURSES["fade"])
    x = x[: 16 * min(step, 800)]
    np.testing.assert_equal(run(fn, x, step=len(x) // 16, device="cpu", **options), fn(x))


@pytest.mark.parametrize(
    "fn",
    [lambda x: bleached(x).sum(), lambda x: ((abs(np.diff(x, axis=0)) > 5).cumsum(0) > 1).sum()],
    ids=["the first rows are the lowest", "no second jump"],
)
@pytest.mark.parametrize("shape", SHAPES)
def test_nor_is_a_peak_that_was_put_first(shape, fn):
    x, step = shaped(shape, hill)
    assert run(fn, x, verb=gl.reduce, step=step, device="cpu") == fn(x) == 0


def test_a_statistic_of_blocks_that_divide_the_chunk_may_give_a_sparse_mask():
    def fn(x):
        return np.concatenate(list(map(bleached, np.split(x, range(1000, len(x), 1000)))))

    for seed in range(8):
        x = np.random.default_rng(seed).poisson(25, (12_000, 8))
        np.testing.assert_equal(run(fn, x, step=2000, device="cpu"), fn(x))


def counted_gaps(t):
    return (np.diff(t, prepend=t[0]) > 30).cumsum()


ON_EVEN_TIMES = {
    "gaps so far": (counted_gaps, {}),
    "renumbered": (lambda t: t[0] + np.arange(len(t)), {}),
    "mean interval": (lambda t: (t % 7 > np.diff(t).mean()).sum(), {"verb": gl.reduce}),
    "least interval": (lambda t: t[t % 7 > np.diff(t).min()], {}),
    "range by length": (lambda t: t[t % 7 / 3 > np.ptp(t) / (len(t) - 1)], {}),
}


@pytest.mark.parametrize("name", ON_EVEN_TIMES)
def test_nor_against_one_that_relies_on_even_times(name):
    (fn, options), t = ON_EVEN_TIMES[name], np.arange(12 * 8000)
    np.testing.assert_equal(run(fn, t, step=8000, device="cpu", **options), fn(t))


def test_times_that_fn_gets_together_are_never_far_apart():
    def on_a_grid(t):
        np.longest.append(t[-1] - t[0])
        return t

    spans = []
    with mock.patch.object(np, "longest", spans, create=True):
        run(on_a_grid, np.arange(100 * 2048), step=2048, device="cpu")
    assert 2048 < max(spans) < 17 * 2048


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
    for kind, name in ((Rereading, "sample"), (FarRows, "behind")):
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


def test_a_short_run_needs_no_call_for_its_overview(extra_calls):
    x, step = steady("signal")
    run(lambda x: x * 2, x, step=step, device="cpu")
    assert extra_calls.count((8 * 1920,)) == 0
    run(lambda x: x * 2, np.tile(x, 2), step=step, device="cpu")
    assert extra_calls.count((8 * 1920,)) == 1


def test_a_period_has_few_read_again(reread):
    x = noise(60_000)
    np.testing.assert_equal(run(lambda x: held(x, 1000), x, step=6000, device="cpu"), held(x, 1000))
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
