"""Functions that go wrong only for a few rows of a steady array: at an end, or in a burst."""

import numpy as np
import pytest
from api.test_cut import run
from api.test_cut_by_far_rows import FAR

import gapless as gl
from gapless._arrays.cut.odd_total import OddTotal
from gapless._arrays.cut.trials import Trials
from gapless._engine.options import make_link

pytestmark = pytest.mark.usefixtures("alone")

SHAPES = {"signal": (4096,), "table": (2048, 6), "frames": (256, 24, 24)}


def levelled(shape, chunks, level):
    """Return noise from 0.8 to 1 times the `level` of each row's place, which counts in chunks."""
    step, *row = SHAPES[shape]
    places = (np.arange(int(step * chunks)) + 0.5) / step
    noise = 0.8 + 0.2 * np.random.default_rng(0).random((len(places), *row))
    return (noise * level(places).reshape(-1, *[1] * len(row))).astype("f4"), step


def assert_refused(fn, x, step, device="cpu", verb=gl.map, **options):
    given = {"combine": np.add} if verb is gl.reduce else {}
    as_cut, whole = verb(fn, x, chunk=step, device="cpu", **given, **options), fn(x)
    assert np.shape(as_cut) != np.shape(whole) or not np.allclose(as_cut, whole, rtol=0.01)
    with pytest.raises(gl.CutError):
        run(fn, x, step=step, device=device, verb=verb, **options)


# Only the very first rows and the very last are a factor of two apart.
ENDS = {
    "last rows fade": lambda end: lambda t: np.interp(t, [end - 4, end], [1, 0.56]),
    "first rows rise": lambda end: lambda t: np.interp(t, [0, 4], [0.56, 1]),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("chunks", [5.3, 6, 40.3])
@pytest.mark.parametrize("course", ENDS)
@pytest.mark.parametrize("name", FAR)
def test_a_fade_that_shows_only_at_an_end_is_refused(shape, chunks, course, name):
    fn, options = FAR[name]
    assert_refused(fn, *levelled(shape, chunks, ENDS[course](chunks)), **options)


@pytest.mark.parametrize("options", [{}, {"halo": 3}, {"tail": "pad"}, {"before": np.copy}])
def test_so_on_any_device_and_under_options(device, options):
    x, step = levelled("table", 5.3, ENDS["last rows fade"](5.3))
    assert_refused(FAR["mask"][0], x, step, device, **options)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", FAR)
def test_a_short_last_chunk_that_is_dimmer_from_its_first_row_is_refused(shape, name):
    fn, options = FAR[name]
    assert_refused(fn, *levelled(shape, 5.3, lambda t: np.where(t > 5, 0.3, 1)), **options)


@pytest.mark.parametrize("shape", SHAPES)
def test_outliers_that_only_a_short_last_chunk_has_are_refused(shape):
    x, step = levelled(shape, 5.3, lambda t: np.interp(t, [5, 5.3], [1, 3]))
    assert_refused(lambda x: abs(x - x.mean()) > 3 * x.std(), x, step)


def test_a_minimum_that_all_chunks_share_but_the_last_is_refused():
    x, step = levelled("frames", 40.3, lambda t: np.interp(t, [40, 40.3], [60, 12]))
    assert_refused(lambda x: x - x.min(), x.round().astype("u1"), step)


def about_the_mean(x):
    return ((x - x.mean()) ** 2).sum()


def with_a_burst(shape, height):
    return levelled(shape, 40.3, lambda t: np.where(abs(t - 14.6) < 0.05, height, 1))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("height", [0.3, 3])
def test_a_sum_about_a_mean_that_one_burst_shifts_is_refused(device, shape, height):
    assert_refused(about_the_mean, *with_a_burst(shape, height), device, verb=gl.reduce)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("chunks", [1.001, 1.3, 2.02, 5.3, 5.99])
@pytest.mark.parametrize("options", [{}, {"halo": 3}, {"halo": 3, "boundary": "reflect"}])
def test_a_right_function_passes_whatever_is_left_for_the_last_chunk(shape, chunks, options):
    x, step = levelled(shape, chunks, lambda t: np.interp(t, [chunks - 1, chunks], [1, 0.2]))
    np.testing.assert_equal(run(lambda x: x < 0.5, x, step=step, device="cpu", **options), x < 0.5)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_right_total_passes_beside_a_burst(device, shape):
    def moments(x):
        return x.size, x.mean(dtype="f8"), about_the_mean(x.astype("f8"))

    def merge(first, second):
        (m, a, p), (n, b, q) = first, second
        return m + n, (m * a + n * b) / (m + n), p + q + (a - b) ** 2 * m * n / (m + n)

    x, step = with_a_burst(shape, 3)
    found = run(moments, x, verb=gl.reduce, combine=gl.whole(merge), step=step, device=device)
    np.testing.assert_allclose(found, moments(x))


@pytest.mark.parametrize("rows", [9, 10, 12, 76])
@pytest.mark.parametrize("blank", [0, 8, 72])
def test_a_period_that_divides_the_chunk_passes_where_the_last_has_no_room_for_two(rows, blank):
    x = np.random.default_rng(0).random((rows, 128, 128), "f4")
    x[:blank] = 0
    np.testing.assert_equal(run(lambda x: x[::4], x, step=8, device="cpu"), x[::4])
    count = run(lambda x: (x[::4] > 0.5).sum(), x, verb=gl.reduce, step=8, device="cpu")
    assert count == (x[::4] > 0.5).sum()


@pytest.mark.parametrize("odd", [3, 700])
def test_the_oddest_of_many_totals_is_found_with_few_of_them_kept(odd):
    totals = OddTotal(Trials(make_link("cpu", "numpy", None, False), abs, None, 0))
    for index in range(701):
        totals.note(index, (np.float32(9 if index == odd else 5), np.full(2, 1.0 + (index == 300))))
        assert len(totals._waiting) < 256
    assert totals.indexes() == sorted([odd, 300])
