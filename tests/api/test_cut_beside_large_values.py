"""Data with values so large that their rounding would hide all that the cut does to the rest."""

import functools
from fractions import Fraction

import numpy as np
import pytest
from api.test_cut import run
from api.test_cut_at_borders import despiked
from scipy import ndimage, signal

import gapless as gl
from gapless._arrays.cut import detail, symptoms
from gapless._frameworks import agreement

pytestmark = pytest.mark.usefixtures("alone")


def frames(rng):
    x = rng.poisson(20, (400, 32, 32)).astype("u4")
    x[:, 5, 7] = 2**32 - 1
    return x, 64


def terrain(rng, where):
    x = rng.uniform(500, 600, (2000, 200)).astype("f4")
    x[where(rng)] = -3.4e38
    return x, 300


def times(rng):
    return 1.7e9 + np.cumsum(rng.exponential(1e-3, 40_000))


DATA = {
    "dead pixel": frames,
    "no data at an edge": lambda rng: terrain(rng, lambda _: np.s_[:, :30]),
    "mostly no data": lambda rng: terrain(rng, lambda _: np.s_[:, :190]),
    "times and values": lambda rng: (np.stack([times(rng), rng.normal(size=40_000)], 1), 6000),
    "pedestal": lambda rng: (1e8 + rng.normal(size=(40_000, 1)), 6000),
    "unlike columns": lambda rng: (
        (rng.normal(size=(40_000, 3)) * [1e7, 1, 1e-3]).astype("f4"),
        6000,
    ),
}


def floats(x):
    return x.astype(np.result_type("f4", x.dtype if x.dtype.kind == "f" else "f4"))


def on(name, fn, **options):
    x, step = DATA[name](np.random.default_rng(0))
    return run(lambda x: fn(floats(x)), x, step=step, **{"device": "cpu", **options}), floats(x)


def blurred(x):
    return ndimage.correlate1d(x, [0.25, 0.5, 0.25], axis=0)


WRONG = {
    "blurred": blurred,
    "median": lambda x: ndimage.median_filter(x, 3, axes=0),
    "centred": lambda x: x - x[len(x) // 2] + x[:1] * (abs(x[:1]) > 1e6),
    "highest so far": np.maximum.accumulate,
    "rolled": lambda x: np.roll(x, 1, 0),
}


def in_the_last_column(fn):
    return lambda x: np.concatenate([x[..., :-1], fn(x[..., -1:])], -1)


@pytest.mark.parametrize("where", [lambda fn: fn, in_the_last_column], ids=["all", "last"])
@pytest.mark.parametrize("fn", WRONG)
@pytest.mark.parametrize("name", DATA)
def test_a_dependence_on_the_cut_is_refused(name, fn, where):
    with pytest.raises(gl.CutError):
        on(name, where(WRONG[fn]))


def test_so_on_each_device(device):
    with pytest.raises(gl.CutError):
        on("dead pixel", lambda x: x + 0.5 * x[[0, *range(len(x) - 1)]], device=device)


@pytest.mark.parametrize("fn", [lambda x: blurred(blurred(x)), np.maximum.accumulate])
def test_so_with_a_halo(fn):
    with pytest.raises(gl.CutError):
        on("dead pixel", fn, halo=1)


FILTERS = {
    "median": (lambda x: ndimage.median_filter(x, 3, axes=0), 0),
    "gradient": (lambda x: np.gradient(x, axis=0), 0),
    "flipped": (lambda x: x[::-1], 0),
    "wide": (lambda x: ndimage.gaussian_filter1d(x, 1.5, axis=0), 2),
}


@pytest.mark.parametrize("step", [2, 4, 7, 16, 24])
@pytest.mark.parametrize("name", FILTERS)
def test_so_in_chunks_of_a_few_frames(name, step):
    (fn, halo), x = FILTERS[name], floats(frames(np.random.default_rng(0))[0][: 5 * step + 20])
    with pytest.raises(gl.CutError):
        run(fn, x, step=step + 2 * halo, halo=halo, device="cpu")


@pytest.mark.parametrize("options", [{"finish": abs}, {"blend": "mean"}], ids=str)
def test_tiles_that_shrink_for_their_results_keep_enough_rows_to_show_it(options):
    x = np.random.default_rng(0).random((40, 64, 64), "f4")
    with pytest.raises(gl.CutError):
        run(FILTERS["median"][0], x, step=16, device="cpu", **options)


RESAMPLED = {
    "every third": lambda x: x[::3],
    "blurred and halved": lambda x: ndimage.gaussian_filter1d(x, 1, axis=0)[::2],
    "pooled": lambda x: ndimage.maximum_filter1d(x, 3, axis=0)[::2],
    "zoomed": lambda x: ndimage.zoom(x, (2, 1, 1), order=1),
}


@pytest.mark.parametrize("step", [16, 64, 256])
@pytest.mark.parametrize("name", RESAMPLED)
def test_so_is_resampling_of_frames_that_are_nearly_alike(name, step):
    x = np.random.default_rng(0).normal(280, 1, (5 * step, 16, 16)).astype("f4")
    with pytest.raises(gl.CutError):
        run(RESAMPLED[name], x, step=step, device="cpu")
    np.testing.assert_equal(run(lambda x: x[::4], x, step=step, device="cpu"), x[::4])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: signal.oaconvolve(x, np.ones((9, 9), "f4") / 81, "same"),
        lambda x: ndimage.uniform_filter(x.astype("f8"), 9),
        lambda x: ndimage.shift(x, 0.5),
    ],
    ids=["blocks of a transform", "running sums", "spline"],
)
@pytest.mark.parametrize("axis", [0, (0, 1)], ids=["rows", "tiles"])
def test_what_a_filter_leaves_around_masked_objects_is_no_fault(fn, axis):
    rng = np.random.default_rng(0)
    x = ndimage.gaussian_filter(rng.normal(size=(700, 700)), 12)
    x = ((x > 0.03) * rng.poisson(900, x.shape)).astype("f4")
    y = run(fn, x, step=200, axis=axis, halo=20, device="cpu")
    np.testing.assert_allclose(y, fn(x), atol=0.01)


@pytest.mark.parametrize("step", [12, 22, 24, 50])
def test_nor_is_a_peaks_rounding_in_the_quiet_rows_behind_it(step):
    def slope(x):
        return signal.fftconvolve(x, np.float32([[1], [0], [-1]]), "same", axes=0)

    heights = 1 + 6 * np.random.default_rng(0).random(6)
    x = (np.exp(-(np.arange(900)[:, None] % 150) / 10) * heights).astype("f4")
    np.testing.assert_allclose(run(slope, x, step=step, halo=1, device="cpu"), slope(x), atol=1e-5)


def test_nor_that_of_a_running_sum_over_a_few_frames_on_a_pedestal():
    def rough(x):
        sums = np.pad(x, [(3, 2), (0, 0), (0, 0)]).cumsum(0)
        return x - (sums[5:] - sums[:-5]) / 5

    x = np.random.default_rng(0).normal(1000, 1, (400, 8, 10)).astype("f4")
    y = run(rough, x, step=12, halo=2, device="cpu")
    np.testing.assert_allclose(y, rough(x.astype("f8")), atol=1e-3)


def test_a_few_flips_by_a_statistic_that_cancels_are_no_fault():
    def fn(x):
        powers = np.exp(x - x.max())
        return np.rint(powers / powers.sum(-1, keepdims=True) * 65_535)

    x = np.random.default_rng(0).normal(10, 1, (40, 1024, 8)).astype("f4")
    np.testing.assert_allclose(run(fn, x, step=8, device="cpu"), fn(x), atol=1)


def test_scattered_no_data_values_are_no_part_of_how_the_input_varies():
    x, _ = terrain(np.random.default_rng(0), lambda rng: rng.random((2000, 200)) < 0.02)
    np.testing.assert_equal(detail.stands_out(x, x + 1, [x], 0), x > 0)


def test_so_is_one_at_a_single_cut(device):
    x = np.random.default_rng(0).random((40 * 2048, 8), "f4")
    x[:, 3], x[17 * 2048, 0] = -(2.0**32), 50
    with pytest.raises(gl.CutError, match=f"around the cut at {17 * 2048},"):
        run(despiked, x, step=2048, device=device)


WRONG_TOTALS = {
    "deviation": (lambda x: x.std(0, dtype="f8"), np.add),
    "quantile": (lambda x: np.quantile(x, 0.9, axis=0), np.maximum),
    "mean of means": (lambda x: x.mean(0, dtype="f8"), lambda a, b: (a + b) / 2),
    "least maximum": (lambda x: x.max(0), np.minimum),
}


@pytest.mark.parametrize("total", WRONG_TOTALS)
@pytest.mark.parametrize("name", DATA)
def test_so_is_a_combine_that_does_not_suit(name, total):
    fn, combine = WRONG_TOTALS[total]
    with pytest.raises(gl.CutError):
        on(name, fn, verb=gl.reduce, combine=combine)


def test_a_no_data_value_excuses_only_totals_that_have_been_near_it():
    x = np.float32([1, 2, 3, -3e38] * 16)
    assert symptoms.beyond_doubt(np.float32([96]), np.float32([48]), [x], len(x)).all()
    assert not symptoms.beyond_doubt(np.float32([2e31]), np.float32([0]), [x], len(x)).any()


def by_fft(x):
    return signal.fftconvolve(x, np.ones((3,) * x.ndim, x.dtype) / 9, "same")


RIGHT = {
    "blurred": (blurred, 1),
    "wide": (lambda x: ndimage.gaussian_filter1d(x, 2, axis=0), 8),
    "transform": (by_fft, 1),
    "there and back": (lambda x: np.fft.irfft(np.fft.rfft(x, axis=0), len(x), axis=0), 0),
    "product": (lambda x: x @ np.eye(x.shape[-1], dtype="f4")[::-1] / 2, 0),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fn", RIGHT)
@pytest.mark.parametrize("name", DATA)
def test_their_rounding_is_not_held_against_fn(name, fn):
    fn, halo = RIGHT[fn]
    y, x = on(name, fn, halo=halo)
    np.testing.assert_allclose(y, fn(x), 0, 1e-5 * float(abs(x).max()))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_nor_is_what_a_transform_leaves_in_a_blank_background(dtype):
    z, y, x = np.ogrid[:400, :32, :32]
    volume = np.exp(-(((z - 150) / 40) ** 2) - ((y - 16) / 3) ** 2 - ((x - 16) / 3) ** 2)
    volume = volume.astype(dtype)
    result = run(by_fft, volume, step=64, halo=1, device="cpu")
    np.testing.assert_allclose(result, by_fft(volume), atol=1e-5)


@pytest.mark.usefixtures("_finish_check")
def test_a_finish_that_looks_at_other_frames_is_refused():
    x, step = frames(np.random.default_rng(0))
    with pytest.raises(gl.CutError, match="finish depends on the part"):
        gl.map(floats, x, axis=(0, 1), chunk=(step, 12), finish=lambda y: y[::-1], device="cpu")


def test_two_results_differ_beside_a_dead_pixel():
    x = frames(np.random.default_rng(0))[0][:2].astype("f4")
    assert agreement.difference(x, np.nextafter(x, np.inf), [x]) is None
    assert "2046 of 2048 values differ" in agreement.difference(x, x + 99, [x])


KELVIN = (290 + np.random.default_rng(0).normal(0, 0.1, 8 * 37_500)).astype("f4")
BINS = {
    "every": lambda x, size: x[::size],
    "peaks": lambda x, size: np.maximum.reduceat(x, range(0, len(x), size)),
    "means": lambda x, size: x[: len(x) // size * size].reshape(-1, size).mean(1),
}


@pytest.mark.parametrize("size", [7, 8, 24, 365])
@pytest.mark.parametrize("name", BINS)
def test_bins_that_do_not_divide_the_chunk_are_refused_on_a_pedestal(name, size):
    fn = functools.partial(BINS[name], size=size)
    with pytest.raises(gl.CutError, match="multiple_of"):
        run(fn, KELVIN, step=37_500, device="cpu")
    found = run(fn, KELVIN, step=37_500, multiple_of=size, device="cpu")
    np.testing.assert_array_equal(found, fn(KELVIN))


def test_bins_that_do_divide_it_may_round():
    def sums(x):
        return np.diff(np.cumsum(x)[49::50], prepend=np.float32(0))

    found = run(sums, KELVIN, step=37_500, device="cpu")
    np.testing.assert_allclose(found, KELVIN.reshape(-1, 50).sum(1), rtol=0.01)


@pytest.mark.parametrize("shape", [(-1,), (-1, 2)], ids=["signal", "stereo"])
@pytest.mark.parametrize("pedestal", [0, 290])
def test_a_filter_in_front_of_a_decimation_needs_its_halo(pedestal, shape):
    def decimated(x):
        return ndimage.uniform_filter1d(x, 9, 0)[::4]

    x, options = (KELVIN - 290 + pedestal).reshape(shape), {"step": 16_384, "device": "cpu"}
    with pytest.raises(gl.CutError, match="halo"):
        run(decimated, x, multiple_of=4, **options)
    found = run(decimated, x, scale=Fraction(1, 4), halo=4, **options)
    np.testing.assert_allclose(found, decimated(x), atol=1e-4)
