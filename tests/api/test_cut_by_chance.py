"""Dependences on the cut that one comparison may miss, and right functions that resemble them."""

import warnings
from fractions import Fraction

import numpy as np
import pytest
from api.test_cut import run
from scipy import ndimage, signal

import gapless as gl
from gapless._arrays import supervision
from gapless._arrays.cut.examiner import Examiner
from gapless._arrays.cut.joined import Joined

pytestmark = [pytest.mark.parametrize("where", ["cpu", "sim"]), pytest.mark.usefixtures("alone")]


@pytest.fixture(autouse=True, params=["with borders", "without"])
def _borders(request, monkeypatch):
    """Frames and batches have none, so the glances must do without them too."""
    if request.param == "without":
        monkeypatch.setattr(supervision, "gap_checks", lambda *_: ())


def noise(shape, seed=0):
    return np.random.default_rng(seed).random(shape, "f4")


def highest(x, size=3):
    return ndimage.maximum_filter1d(x, size, axis=0)


BY_LUCK = {
    "maximum": (highest, 0),
    "median": (lambda x: ndimage.median_filter(x, 3), 0),
    "short halo": (lambda x: highest(x, 7), 2),
    "rising": (lambda x: np.diff(x, prepend=x[:1]) > 0, 0),
    "peaks": (lambda x: x == highest(x), 0),
    "record so far": (np.maximum.accumulate, 0),
}


@pytest.mark.parametrize("name", BY_LUCK)
def test_a_filter_of_a_signal_does_not_pass_by_luck(where, name):
    fn, halo = BY_LUCK[name]
    for seed in range(8):
        with pytest.raises(gl.CutError):
            run(fn, noise(20_000, seed), step=6000, halo=halo, device=where)


def holding_state(fn):
    """Return `fn` with something mutable in its reach, as when it captures weights."""
    options = {"fn": fn}
    return lambda x: options["fn"](x)


def test_nor_does_one_that_reaches_something_mutable(where):
    for seed in range(8):
        with pytest.raises(gl.CutError):
            run(holding_state(highest), noise(20_000, seed), step=6000, device=where)
        fn = holding_state(lambda x: (x == highest(x)).sum())
        with pytest.raises(gl.CutError):
            run(fn, noise(20_000, seed), verb=gl.reduce, step=6000, device=where)


def test_nor_does_a_filter_of_one_score_for_each_frame(where):
    for seed in range(8):
        frames = noise((400, 128, 128), seed)
        with pytest.raises(gl.CutError):
            run(lambda x: highest(x.mean((1, 2))), frames, step=180, device=where)


EVENTS = {
    "selected peaks": (gl.map, lambda x: x[x == highest(x)]),
    "counted peaks": (gl.reduce, lambda x: (x == highest(x)).sum()),
    "crossings": (gl.reduce, lambda x: np.count_nonzero((x[1:] > 0.5) & (x[:-1] <= 0.5))),
}


@pytest.mark.parametrize("name", EVENTS)
def test_nor_do_events_of_which_a_cut_loses_one_now_and_then(where, name):
    verb, fn = EVENTS[name]
    for seed in range(8):
        with pytest.raises(gl.CutError):
            run(fn, noise(60_000, seed), verb=verb, step=32_768, device=where)


@pytest.mark.parametrize("block", [1, 3, 16, 1000, 3000])
def test_events_within_blocks_that_divide_the_chunk_are_not_refused(where, block):
    def peaks(x):
        return x == in_blocks(x, block) if block > 1 else x > 0.5

    x = noise(24_000)
    assert run(lambda x: peaks(x).sum(), x, verb=gl.reduce, step=6000, device=where) == sum(
        peaks(x)
    )
    np.testing.assert_equal(run(lambda x: x[peaks(x)], x, step=6000, device=where), x[peaks(x)])


BY_POSITION = {
    "hann": lambda x, t: x * np.hanning(len(x)).reshape(t.shape),
    "ramp": lambda x, t: x * (1 + 0.05 * t / len(x)),
    "bleaching": lambda x, t: x * np.exp(0.02 * t / len(x)),
    "baseline": lambda x, t: x + 0.02 * t / len(x) * np.ceil(x.max()),
}
SHAPES = {"frames": (150, 128, 128), "rows": (6000, 64), "signal": (40_000,)}


@pytest.mark.parametrize("pedestal", [0, 1000])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", BY_POSITION)
def test_a_dependence_on_position_is_refused(where, name, shape, pedestal):
    def fn(x):
        t = np.arange(len(x), dtype="f4").reshape(-1, *[1] * (x.ndim - 1))
        return BY_POSITION[name](x, t).astype("f4")

    x = noise(SHAPES[shape]) + pedestal
    with pytest.raises(gl.CutError):
        run(fn, x, step=len(x) // 2 - 15, device=where)


def in_blocks(x, block):
    return np.concatenate([highest(x[at : at + block]) for at in range(0, len(x), block)])


def by_fft(x):
    return signal.fftconvolve(x, np.array([-1, 2, -1], "f4"), "same")


RIGHT = {
    "filter": (lambda x: highest(x, 7), {"halo": 3}),
    "one-sided": (lambda x: np.diff(x, prepend=x[:1]) > 0, {"halo": (1, 0)}),
    "padded": (lambda x: x > 0.5, {"tail": "pad"}),
    "consumed halo": (lambda x: x[2:] > x[:-2], {"halo": 1, "crop": False}),
    "halved": (lambda x: np.maximum(x[::2], x[1::2]), {"scale": Fraction(1, 2)}),
    "doubled": (lambda x: highest(x).repeat(2), {"scale": 2, "halo": 1}),
    "two leaves": (lambda x: (x > 0.5, np.outer(x, np.arange(100))), {}),
}


@pytest.mark.parametrize("mutable", [False, True])
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_function_of_a_signal_needs_only_a_glance(where, name, mutable, monkeypatch):
    examined = []
    monkeypatch.setattr(Joined, "examine", lambda self: examined.append(self))
    (fn, options), x = RIGHT[name], noise(20_000)
    y = run(holding_state(fn) if mutable else fn, x, step=6000, device=where, **options)
    np.testing.assert_equal(y, fn(x))
    assert not examined


@pytest.mark.parametrize("block", [3, 16, 1000, 3000])
def test_a_filter_within_blocks_that_divide_the_chunk_is_not_refused(where, block):
    for seed in range(4):
        x = noise(24_000, seed)
        y = run(lambda x: in_blocks(x, block), x, step=6000, device=where)
        np.testing.assert_equal(y, in_blocks(x, block))


@pytest.mark.parametrize("step", [256, 6000])
@pytest.mark.parametrize("pedestal", [1, 100])
def test_rounding_in_a_signal_is_not_taken_for_the_cut(where, step, pedestal):
    for seed in range(8):
        x = noise(3 * step, seed) + pedestal
        for fn in (by_fft, lambda x: by_fft(x) > 0.1):
            y = run(fn, x, step=step, halo=1, device=where)
            assert np.isclose(y.astype("f4"), fn(x), atol=1e-3).mean() > 0.99


@pytest.mark.parametrize("verb", [gl.map, gl.reduce])
def test_a_function_that_notes_gaps_finds_none_that_the_data_lacks(where, verb, recwarn):
    gaps, stamps = [], np.arange(40_000)

    def noting(t):
        gaps.extend(t[1:][np.diff(t) > 1])
        return t - len(gaps) if verb is gl.map else len(t)

    def warning(t):
        if (np.diff(t) > 1).any():
            warnings.warn("samples are missing", stacklevel=1)
        return t if verb is gl.map else len(t)

    def reading(t):
        return t - len(gaps)

    # What a callback reaches cannot be put back.
    for fn, options in ((noting, {}), (noting, {"before": reading}), (warning, {})):
        y = run(fn, stamps, verb=verb, step=4096, device=where, **options)
        np.testing.assert_equal(y, stamps if verb is gl.map else len(stamps))
    assert not gaps
    assert not [one for one in recwarn if "samples" in str(one.message)]


@pytest.mark.parametrize("density", [0.05, 0.002])
def test_a_periodic_gain_on_sparse_data_is_not_refused(where, density):
    def fn(x):
        return x * np.resize(np.hanning(100) + 1, len(x))

    for seed in range(12):
        x = noise(24_000, seed) * (noise(24_000, seed + 100) < density)
        np.testing.assert_equal(run(fn, x, step=6000, device=where), fn(x))


def test_a_selection_whose_period_is_the_chunk_is_not_refused(where):
    for seed in range(8):
        x = noise(4000, seed)
        y = run(lambda x: x[::1000][x[::1000] > 0.5], x, step=1000, device=where)
        np.testing.assert_equal(y, x[::1000][x[::1000] > 0.5])


def running_maximum(x):
    return np.maximum.accumulate(x, 0)


def repeated(column, width):
    return np.repeat(column[:, None], width, 1).astype("f4")


@pytest.mark.parametrize("width", [1, 64])
def test_a_place_where_smooth_data_agrees_excuses_no_other(where, width):
    x = repeated(2 + np.sin(np.arange(6000) / 300), width)
    with pytest.raises(gl.CutError):
        run(running_maximum, x, step=1500, device=where)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("fn", [running_maximum, lambda x: np.sort(x, 0)])
def test_a_dependence_that_the_first_chunks_do_not_show_is_refused(where, fn, in_place):
    x = np.concatenate([np.sort(noise((1000, 64)), 0), noise((3000, 64), 1)])
    given = x.copy()
    with pytest.raises(gl.CutError):
        run(fn, given, step=500, out=given if in_place else None, device=where)
    np.testing.assert_equal(given, x)


def test_a_long_run_is_refused_long_before_its_end(where):
    x = np.concatenate([np.sort(noise((100, 64)), 0), noise((9900, 64), 1)])
    with pytest.raises(gl.CutError, match=r"from 800 to 850|cut at 100,"):
        run(running_maximum, x, step=50, device=where)


@pytest.mark.parametrize(
    ("verb", "fn"), [(gl.map, highest), (gl.reduce, lambda x: (x == highest(x)).sum())]
)
def test_wide_rows_of_like_values_do_not_pass_by_luck(where, verb, fn):
    for seed in range(8):
        x = repeated(noise(8000, seed), 64) * np.arange(1, 65, dtype="f4")
        with pytest.raises(gl.CutError):
            run(fn, x, verb=verb, step=2000, device=where)


@pytest.mark.parametrize("fn", [running_maximum, lambda x: np.sort(x, 0)])
def test_a_pedestal_hides_no_selection(where, fn):
    with pytest.raises(gl.CutError):
        run(fn, noise((4000, 8)) + 1000, step=1000, device=where)


def moving_sum(x):
    sums = np.pad(x, [(3, 2), (0, 0)]).cumsum(0)
    return sums[5:] - sums[:-5]


@pytest.mark.parametrize("step", [500, 4096])
def test_a_running_sum_in_single_precision_is_not_refused(where, step):
    x = noise((3 * step, 40))
    y = run(moving_sum, x, step=step, halo=2, device=where)
    np.testing.assert_allclose(y, moving_sum(x.astype("f8")), atol=2e-3)


def test_rounding_that_has_passed_once_is_not_judged_again(where):
    def fn(x):
        return np.rint(10 * by_fft(x))

    # The rounding grows with the ramp.
    x = noise(16_000) + np.arange(16_000, dtype="f4")
    y = run(lambda x: fn(x).astype("i4"), x, step=4096, halo=1, device=where)
    np.testing.assert_allclose(y[:-1], fn(x.astype("f8"))[:-1], atol=1)


def held(x, period):
    return x[::period].repeat(period, 0)[: len(x)]


PERIODIC = {
    "held": (gl.map, held, {}),
    "counted": (gl.reduce, lambda x, period: (x[::period] > 0.5).sum(), {}),
    "summed": (gl.reduce, lambda x, period: x[::period].sum(0), {}),
    "highest": (gl.reduce, lambda x, period: x[::period].max(0), {"combine": np.maximum}),
}


@pytest.mark.parametrize("name", PERIODIC)
@pytest.mark.parametrize("step", [4, 64])
def test_a_period_as_long_as_a_short_chunk_passes_and_a_longer_one_does_not(where, name, step):
    (verb, fn, options), x = PERIODIC[name], noise((10 * step, 40))
    y = run(lambda x: fn(x, step), x, verb=verb, step=step, device=where, **options)
    np.testing.assert_allclose(y, fn(x, step), 1e-6)
    with pytest.raises(gl.CutError):
        run(lambda x: fn(x, 2 * step), x, verb=verb, step=step, device=where, **options)


@pytest.mark.parametrize("years", [1, 3])
def test_a_long_period_passes_where_the_users_chunk_keeps_to_it(where, years):
    days = noise((12 * 365,))
    total = gl.reduce(lambda x: x[::365].sum(), days, chunk=365 * years, device=where)
    np.testing.assert_allclose(total, days[::365].sum(), 1e-6)
    for fn in (lambda x: x[::366].sum(), lambda x: x[0], lambda x: x.mean(), lambda x: x.max()):
        with pytest.raises(gl.CutError):
            gl.reduce(fn, days, chunk=365 * years, device=where)


def test_a_mean_of_means_is_not_taken_for_such_a_period(where):
    with pytest.raises(gl.CutError):
        run(
            lambda x: x.mean(0), noise((640, 40)), verb=gl.reduce, step=64,
            combine=lambda a, b: (a + b) / 2, device=where,
        )  # fmt: skip


def test_in_place_the_first_data_tells_where_the_last_does_not(where):
    x = noise((4000, 16)) * np.repeat([0, 1, 0.1], [500, 1500, 2000]).astype("f4")[:, None]
    given = x.copy()
    with pytest.raises(gl.CutError):
        run(lambda x: highest(x * (x > 0.5)), given, step=500, out=given, device=where)
    np.testing.assert_equal(given, x)


def test_a_signal_may_fade_until_it_underflows(where):
    x = (noise(6000) * np.repeat([1, 1e-43], 3000)).astype("f4")
    y = run(by_fft, x, step=1000, halo=1, device=where)
    np.testing.assert_allclose(y, by_fft(x), atol=1e-5)


@pytest.mark.parametrize("shape", [(3 << 20,), (3 << 10, 1024), (12, 1 << 19)])
def test_noise_needs_no_glance_at_the_end(where, shape, monkeypatch):
    glance, items = Examiner.glance, []
    monkeypatch.setattr(Examiner, "glance", lambda *it: items.append(it[1].item) or glance(*it))
    for x, glanced in ((noise(shape), [0]), (np.sort(noise(shape), 0), [0, 2])):
        items.clear()
        run(lambda x: x * 2, x, step=shape[0] // 3, device=where)
        assert items == glanced


def test_a_mean_that_two_chunks_nearly_share_is_no_period(where):
    # Only the first chunk varies, so no later one can make up for it.
    x = np.random.default_rng(0).integers(0, 60_000, (20, 100, 100), "u2")
    x[7:] = 0
    with pytest.raises(gl.CutError):
        run(lambda x: (x - x.mean()) / 60_000, x, step=7, device=where)
