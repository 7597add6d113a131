"""`map` against the plain loop and against SciPy, for random arrays, options and schedules."""

import contextlib
import math
import os
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st
from scipy import ndimage
from support import assert_same, random_array

import gapless as gl
from gapless._devices import device as devices
from gapless._engine import gpu_link

DTYPES = ["?", "u1", "i2", ">i2", "f2", "f4", ">f4", "f8", "i8", "c8", ">c16"]
LAYOUTS = ["c", "fortran", "reversed", "stepped", "broadcast", "unaligned", "read-only", "pinned"]
MODES = {
    "constant": "constant",
    "edge": "nearest",
    "reflect": "mirror",
    "symmetric": "reflect",
    "wrap": "wrap",
}


def laid_out(values, layout, device):
    if layout == "fortran":
        return np.asfortranarray(values)
    if layout == "reversed":
        return np.flip(np.flip(values).copy())
    if layout == "stepped":
        return np.repeat(values, 2, axis=-1)[..., ::2]
    if layout == "broadcast":
        return np.broadcast_to(values[:1], values.shape)
    array = values.copy()
    if layout == "unaligned":
        array = np.ndarray(values.shape, values.dtype, bytearray(values.nbytes + 1), 1)
    if layout == "pinned":
        array = gl.pinned_empty(values.shape, values.dtype, device=device)
    array[...] = values
    array.flags.writeable = layout != "read-only"
    return array


@contextlib.contextmanager
def schedule(draw):
    """A random order for the simulator, and a random size from which copies count as large."""
    seed, small = draw(st.integers(0, 2**32)), draw(st.sampled_from([0, 0, 48, devices.SMALL]))
    note(f"GAPLESS_SIM_SEED={seed}, SMALL={small}")
    with (
        mock.patch.dict(os.environ, GAPLESS_SIM_SEED=str(seed)),
        mock.patch.object(devices, "SMALL", small),
        mock.patch.object(gpu_link, "SMALL", small),
    ):
        yield


def arrays(draw, device, dtypes=DTYPES, layouts=LAYOUTS, shortest=0, least_ndim=1):
    shape = draw(st.lists(st.integers(shortest, 9), min_size=least_ndim, max_size=3))
    values = random_array(shape, draw(st.sampled_from(dtypes)), draw(st.integers(0, 99)))
    return laid_out(values, draw(st.sampled_from(layouts)), device)


def line_options(draw):
    options = {
        "depth": draw(st.sampled_from([None, 1, 2, 3, 8])),
        "workers": draw(st.integers(1, 3)),
    }
    if draw(st.booleans()):
        options["before"] = lambda x: x
    if draw(st.booleans()):
        options["after"] = lambda y: y
    return options


def plain_chunks(x, axis, chunk, halo, boundary, tail):
    """Yield each chunk with its halo and padding, and the slice of it that is its own."""
    x = np.moveaxis(x.astype(x.dtype.newbyteorder("=")), axis, 0)
    n, (low, high) = len(x), halo
    if n == 0:
        yield np.moveaxis(x, 0, axis), slice(0, 0)
        return
    pad = -n % chunk if tail == "pad" else 0
    margin = (low, high) if boundary else (0, 0)
    widths = [(margin[0], margin[1] + pad)] + [(0, 0)] * (x.ndim - 1)
    padded = np.pad(x, widths, boundary or "constant")
    for start in range(0, n, chunk):
        first = max(0, start + margin[0] - low)
        part = padded[first : start + margin[0] + chunk + high]
        own = start + margin[0] - first
        yield np.moveaxis(part, 0, axis), slice(own, own + min(chunk, n - start))


def cutting(draw, ndim):
    boundary = draw(st.sampled_from([None, *MODES]))
    halo = draw(st.sampled_from([(0, 0)]) | st.tuples(st.integers(0, 12), st.integers(0, 12)))
    tails = ["short", "pad"] if boundary or halo == (0, 0) else ["short"]
    return {
        "axis": draw(st.integers(-ndim, ndim - 1)),
        "chunk": draw(st.integers(1, 10)),
        "halo": halo,
        "boundary": boundary,
        "tail": draw(st.sampled_from(tails)),
    }


def mirrored(x, axis, **cut):
    """The plain loop for an `fn` that reverses its chunk, and so shows all of its halo."""
    parts = [
        np.flip(part, axis).swapaxes(axis, 0)[own].swapaxes(axis, 0)
        for part, own in plain_chunks(x, axis, **cut)
    ]
    return np.concatenate(parts, axis)


def flip(x, axis):
    return x[(slice(None),) * (axis % x.ndim) + (slice(None, None, -1),)]


@given(choices=st.data())
def test_fn_gets_the_chunks_of_the_plain_loop_and_its_results_are_joined(device, choices):
    draw = choices.draw
    x = arrays(draw, device)
    cut, seen = cutting(draw, x.ndim), []

    def fn(chunk):
        assert chunk.flags.c_contiguous
        seen.append((chunk, gl.current().core))
        return flip(chunk, cut["axis"])

    with schedule(draw):
        y = gl.map(fn, x, **cut, **line_options(draw), device=device)

    assert_same(y, mirrored(x, **cut))
    for (chunk, core), (part, own) in zip(seen, plain_chunks(x, **cut), strict=True):
        assert_same(chunk if device != "cuda" else chunk.get(), part)
        assert core[cut["axis"] % x.ndim] == own


@given(choices=st.data())
def test_results_reach_an_out_of_any_layout(device, choices):
    draw = choices.draw
    x = arrays(draw, device, dtypes=["i2", ">f4"])
    cut = cutting(draw, x.ndim)
    layout = draw(st.sampled_from(["c", "fortran", "reversed", "stepped", "unaligned", "pinned"]))
    out = laid_out(np.full(x.shape, -1, draw(st.sampled_from(["f4", ">f4", "f8"]))), layout, device)

    with schedule(draw):
        y = gl.map(
            lambda c: flip(c, cut["axis"]), x, out=out, **cut, **line_options(draw), device=device
        )

    assert y is out
    assert np.array_equal(out, mirrored(x, **cut))


@given(choices=st.data())
def test_work_in_place_equals_work_on_a_copy(device, choices):
    draw = choices.draw
    x = arrays(draw, device, layouts=["c", "fortran", "reversed", "stepped", "pinned"])
    cut = cutting(draw, x.ndim)
    expected = mirrored(x, **cut)

    with schedule(draw):
        gl.map(lambda c: flip(c, cut["axis"]), x, out=x, **cut, **line_options(draw), device=device)

    assert np.array_equal(x, expected)


@given(choices=st.data())
def test_results_of_any_length_and_dtype_are_joined_as_concatenate_would(device, choices):
    draw = choices.draw
    x = arrays(draw, device, dtypes=["i2"], shortest=1)
    axis, chunk = draw(st.integers(0, x.ndim - 1)), draw(st.integers(1, 4))
    count = math.ceil(x.shape[axis] / chunk)
    repeats = draw(st.lists(st.integers(0, 3), min_size=count, max_size=count))
    kinds = draw(
        st.lists(st.sampled_from(["i2", "i2", "i2", "u1", "f4"]), min_size=count, max_size=count)
    )

    def fn(part, i):
        return part.repeat(repeats[i], axis).astype(kinds[i])

    with schedule(draw):
        y = gl.map(
            lambda c: fn(c, gl.current().index),
            x,
            axis=axis,
            chunk=chunk,
            **line_options(draw),
            device=device,
        )

    parts = plain_chunks(x, axis, chunk, (0, 0), None, "short")
    assert_same(y, np.concatenate([fn(part, i) for i, (part, _) in enumerate(parts)], axis))


@pytest.mark.parametrize("device", ["cpu", "sim"])
@given(choices=st.data())
def test_a_stencil_equals_scipy_on_the_whole_array(device, choices):
    draw = choices.draw
    x = arrays(draw, device, dtypes=["f8"], shortest=1)
    axes = draw(st.permutations(range(x.ndim)))[: draw(st.integers(1, x.ndim))]
    radii = [draw(st.integers(0, min(3, x.shape[axis] - 1))) for axis in axes]
    shape = [2 * radii[axes.index(axis)] + 1 if axis in axes else 1 for axis in range(x.ndim)]
    weights, boundary = random_array(shape), draw(st.sampled_from([None, *MODES]))
    mode = MODES.get(boundary, "reflect")
    chunks = [draw(st.integers(1, 6)) for _ in axes]
    tiled = len(axes) > 1 or draw(st.booleans())
    cut = {"axis": axes, "halo": radii, "chunk": chunks}
    cut = {name: tuple(values) if tiled else values[0] for name, values in cut.items()}
    tail = draw(st.sampled_from(["short", "pad"])) if boundary else "short"

    def fn(chunk):
        return ndimage.correlate(chunk, weights, mode=mode)

    with schedule(draw):
        y = gl.map(fn, x, **cut, boundary=boundary, tail=tail, **line_options(draw), device=device)

    np.testing.assert_allclose(y, fn(np.array(x)), rtol=1e-12)


@given(choices=st.data())
def test_resampling_equals_resampling_the_whole_array(device, choices):
    draw = choices.draw
    x = random_array(draw(st.integers(0, 60)))
    up, down = draw(st.sampled_from([(1, 1), (2, 1), (1, 3), (3, 2), (2, 5)]))
    cut = cutting(draw, 1) | {"chunk": draw(st.sampled_from(["auto", down, 4 * down]))}

    with schedule(draw):
        y = gl.map(
            lambda c: c.repeat(up)[::down], x, scale=Fraction(up, down), **cut, device=device
        )

    assert_same(y, x.repeat(up)[::down])


@given(choices=st.data())
def test_reduce_equals_the_plain_fold(device, choices):
    draw = choices.draw
    x = arrays(draw, device, dtypes=["i8", ">i8"])
    axis, chunk = draw(st.integers(-x.ndim, x.ndim - 1)), draw(st.integers(1, 10))

    def combine(total, part):  # neither commutative nor associative
        return total * 3 - part

    with schedule(draw):
        total = gl.reduce(
            lambda c: c.sum(axis),
            x,
            combine=combine,
            axis=axis,
            chunk=chunk,
            **line_options(draw),
            device=device,
        )

    expected, *rest = (c.sum(axis) for c, _ in plain_chunks(x, axis, chunk, (0, 0), None, "short"))
    for part in rest:
        expected = combine(expected, part)
    assert_same(total, np.asarray(expected))
