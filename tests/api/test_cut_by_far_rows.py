"""Functions that depend on rows many chunks away, and right ones that feel a jump to such rows."""

import os
from unittest import mock

import numpy as np
import pytest
from api.test_cut import memory_for, run
from api.test_cut_at_borders import Sliceable
from api.test_cut_by_chance import holding_state, noise
from api.test_cut_by_statistics import SHAPES, shaped
from scipy import ndimage, signal

import gapless as gl
from gapless._arrays.cut.far_rows import FarRows

pytestmark = pytest.mark.usefixtures("alone")


def hill(t):
    return 0.1 + 0.9 * np.sin(np.pi * t)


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


ROUNDING_ANEW = {
    "transform": lambda x: signal.fftconvolve(x, np.ones((31, 1)) / 31, "same", axes=0),
    "running sum": lambda x: ndimage.uniform_filter1d(x, 31, axis=0),
    "recursive": lambda x: signal.filtfilt(*signal.butter(6, 0.04), x, axis=0),
}


@pytest.mark.parametrize("name", ROUNDING_ANEW)
@pytest.mark.parametrize("course", COURSES)
def test_so_beside_a_filter_whose_rounding_changes_with_any_cut(name, course):
    smooth, options = ROUNDING_ANEW[name], {"halo": 600, "step": 20_000, "device": "cpu"}
    x = COURSES[course](np.linspace(0, 1, 300_000))[:, None] + 0.005 * noise((300_000, 2))
    for mask in (dim, bleached) if course != "rise" else (dim,):
        with pytest.raises(gl.CutError, match="from far off"):
            run(lambda x, mask=mask: np.where(mask(x), 0, smooth(x)), x, **options)

    def by_a_constant(x):
        return np.where(x < 0.5, 0, smooth(x))

    np.testing.assert_allclose(run(by_a_constant, x, **options), by_a_constant(x), atol=1e-6)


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


@pytest.mark.parametrize("chunks", [8, 10, 12])
def test_so_where_the_last_chunk_nearly_shows_it_by_itself(chunks):
    x = np.linspace(100, 10, chunks * 4096) + np.random.default_rng(0).normal(0, 0.2, chunks * 4096)
    x = x.astype("f4")
    with pytest.raises(gl.CutError):
        run(bleached, x, step=4096, device="cpu")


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
    interrupted = mock.patch.object(FarRows, "spans", side_effect=KeyboardInterrupt)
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
    "no wrap from the end": (lambda x: np.unwrap(x[::-1] / 4, axis=0)[::-1], {}),
    "no wrap": (lambda x: np.unwrap(x / 2, axis=0), {}),
    "no wrap in a short step": (lambda x: np.unwrap(x / 8, axis=0), {}),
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
    x, step = shaped(shape, hill, noise=0.3, chunks=40)
    assert run(fn, x, verb=gl.reduce, step=step, device="cpu") == fn(x) == 0


@pytest.mark.parametrize("rows", [100_000, 148_000])
def test_nor_a_threshold_that_two_wraps_would_cross(rows):
    x = np.linspace(50, 15, rows)
    np.testing.assert_equal(run(lambda x: np.unwrap(x) > 30, x, step=12_000, device="cpu"), x > 30)


def test_nor_a_steep_end_that_a_few_frames_cannot_fade_over():
    x, step = shaped("frames", lambda t: t**4)
    y = run(lambda x: np.unwrap(x / 4, axis=0), x, step=step, device="cpu")
    np.testing.assert_equal(y, x / 4)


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


@pytest.mark.parametrize("dtype", ["i8", "f4"])
def test_times_that_fn_gets_together_are_never_far_apart(dtype):
    def on_a_grid(t):
        np.longest.append(t[-1] - t[0])
        return t

    spans = []
    with mock.patch.object(np, "longest", spans, create=True):
        run(on_a_grid, np.arange(100 * 2048, dtype=dtype), step=2048, device="cpu")
    assert 2048 < max(spans) < 17 * 2048
