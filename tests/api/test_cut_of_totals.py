"""Totals that are wrong in a way that rounding or luck could hide, and right ones like them."""

import operator

import numpy as np
import pytest
from api.test_cut import fold
from scipy import signal, special
from support import assert_same

import gapless as gl
from gapless._core import nests

pytestmark = pytest.mark.usefixtures("alone")

SHAPES = {"frames": ((100, 32, 32), 12), "odd": ((200, 32, 32), 37), "table": ((9000, 16), 2048)}
HIGHER = gl.whole(lambda a, b: a if a[0] >= b[0] else b)


@pytest.fixture(params=["cpu", "sim"])
def host(request):
    """A device whose arrays SciPy takes."""
    return request.param


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "f4")


def counts(shape, seed=0):
    return np.random.default_rng(seed).poisson(30_000, shape).astype("u2")


def joined(a, b):
    return np.concatenate([a, b])


def top(x):
    return np.sort(x.ravel())[-5:]


def peak(x):
    return x.max(), x.argmax()


SMALL = {
    "share": lambda x: (x > 30_100).mean(0),
    "variation": lambda x: x.std(0) / x.mean(0),
    "beside a sum": lambda x: (x.sum(), (x % 7 == 0).mean()),
    "norm": lambda x: ((x * 1e-7) ** 2).sum() ** 0.5,
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", SMALL)
def test_what_is_small_beside_its_input_is_not_added_unless_it_is_a_sum(device, name, shape):
    shape, step = SHAPES[shape]
    with pytest.raises(gl.CutError, match="a sum and a count"):
        fold(SMALL[name], counts(shape), step=step, device=device)


@pytest.mark.parametrize("options", [{}, {"combine": lambda a, b: a + b}])
@pytest.mark.parametrize(
    "fn", [lambda x: np.corrcoef(x.T), lambda x: signal.welch(x.ravel(), 1e9, nperseg=64)[1]]
)
def test_nor_is_a_correlation_or_a_spectrum(host, fn, options):
    with pytest.raises(gl.CutError):
        fold(fn, counts((9000, 16)), step=2048, device=host, **options)


@pytest.mark.parametrize("step", [500, 600, 2048])
def test_a_sum_of_which_only_rounding_is_left_is_added(host, step):
    for seed in range(4):
        x = noise((9000, 16, 4), seed)
        x -= x.mean(-1, keepdims=True)
        total = fold(lambda x: x.sum(0).sum(), x, step=step, device=host)
        assert abs(total) < 1e-2


@pytest.mark.parametrize("shape", SHAPES)
def test_the_position_of_a_maximum_does_not_pass_by_luck(device, shape):
    shape, step = SHAPES[shape]
    for seed in range(12):
        with pytest.raises(gl.CutError):
            fold(peak, noise(shape, seed), combine=HIGHER, step=step, device=device)


@pytest.mark.parametrize("row", [0, 1, 11])
@pytest.mark.parametrize("find", [np.flatnonzero, np.argwhere])
def test_nor_does_that_of_a_single_event(host, find, row):
    x = np.zeros((100, 4, 1024), "f4")
    x[48 + row, 1, 1000] = 1
    with pytest.raises(gl.CutError):
        fold(lambda x: find(x), x, combine=joined, step=12, device=host)


def test_nor_on_a_fade_where_each_part_begins_with_its_maximum(host):
    x = np.linspace(1, 0, 6000)
    x[4300] = 2
    with pytest.raises(gl.CutError):
        fold(peak, x, combine=HIGHER, device=host)


def with_offset(a, b):
    return (*(a[:2] if a[0] >= b[0] else (b[0], b[1] + a[2])), a[2] + b[2])


def pooled(a, b):
    count, gap = a[0] + b[0], b[1] - a[1]
    return count, a[1] + gap * b[0] / count, a[2] + b[2] + gap**2 * a[0] * b[0] / count


RIGHT = {
    "position with an offset": (lambda x: (*peak(x), x.size), gl.whole(with_offset)),
    "variance": (lambda x: (x.size, x.mean(), x.var() * x.size), gl.whole(pooled)),
    "top": (top, lambda a, b: top(joined(a, b))),
    "log of a sum": (lambda x: special.logsumexp(30 * x), np.logaddexp),
    "first row": (lambda x: x[0], lambda a, b: a),
    "sum and events": (lambda x: ((x > 0).sum(), x[x > 3.5]), (np.add, joined)),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", RIGHT)
def test_a_combine_that_suits_fn_is_not_refused(host, name, shape):
    (fn, combine), (shape, step) = RIGHT[name], SHAPES[shape]
    for seed in range(3):
        x = noise(shape, seed)
        total = fold(fn, x, combine=combine, step=step, device=host)
        for ours, theirs in zip(nests.leaves(total), nests.leaves(fn(x)), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6)


def test_fn_may_rely_on_sorted_rows(host):
    times = np.arange(6000.0)
    assert fold(lambda t: t[0], times, combine=lambda a, b: min(a, b), device=host) == 0


def test_fn_may_give_nan_on_rows_that_do_not_vary(host):
    def best(x):
        blocks = x.reshape(-1, 4)
        scores = np.ptp(blocks, 1) ** 2 / np.ptp(blocks, 1)
        return scores.max(), blocks[scores.argmax()]

    x = np.resize([1, -1], 6000) * np.linspace(1, 0.1, 6000)
    assert_same(fold(best, x, combine=HIGHER, multiple_of=4, device=host)[1], best(x)[1])


LABELS = np.repeat([0, 1, 2], [2900, 50, 50])


def is_present(labels):
    return np.sign(np.bincount(labels))


@pytest.mark.parametrize(
    "options", [{}, {"chunk": 600}, {"combine": np.add}, {"combine": np.maximum}]
)
def test_parts_of_other_shapes_are_not_broadcast(host, options):
    fn = is_present if options.get("combine") is np.maximum else np.bincount
    with pytest.raises(gl.CutError, match=r"shape \(3,\) after chunks that gave \(1,\).*minlength"):
        fold(fn, LABELS, device=host, **options)


def test_a_combine_may_pad_them_or_broadcast_on_a_chunk_of_ones_own(host):
    def add(a, b):
        return np.pad(a, (0, max(0, len(b) - len(a)))) + np.pad(b, (0, max(0, len(a) - len(b))))

    assert fold(np.bincount, LABELS, combine=add, device=host).tolist() == [2900, 50, 50]
    assert len(gl.reduce(np.bincount, LABELS, combine=np.add, chunk=600, device=host)) == 3


def test_a_few_rows_may_lack_a_bin_that_every_chunk_has(host):
    labels = np.random.default_rng(0).integers(0, 5, 60_000)
    labels[3000::6000] = 5
    assert_same(fold(np.bincount, labels, step=6000, device=host), np.bincount(labels))


def test_a_scalar_may_stand_for_an_empty_selection(host):
    x = np.repeat([0, 1, 0], [1300, 600, 1100])[:, None] * np.arange(1, 4)
    assert_same(fold(lambda x: x.sum(0) if x.any() else 0, x, device=host), x.sum(0))


@pytest.mark.parametrize("text", ["K", b"K", np.array(["K"])])
def test_text_is_not_added_by_default(device, text):
    with pytest.raises(gl.CutError, match=r"the text .*K.*after="):
        fold(lambda x: {"v": x.max(), "unit": text}, device=device)


def test_the_chunks_own_bytes_are_joined_by_default(host):
    x = np.repeat([0, 1], 1300)
    assert fold(lambda x: x.tobytes(), x, device=host) == x.tobytes()


def test_text_may_have_a_combine_of_its_own(device):
    total = fold(lambda x: (len(x), "K"), combine=(operator.add, lambda a, b: a), device=device)
    assert total == (2000, "K")


COLLECTED = {
    "unique": (np.unique, np.unique),
    "listed": (np.unique, lambda t: np.unique(t).tolist()),
    "top": (top, top),
    "sums": (lambda x: x.sum(0)[None], lambda t: t.sum(0)),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", COLLECTED)
def test_after_may_finish_what_combine_collects(host, name, shape):
    (fn, after), (shape, step) = COLLECTED[name], SHAPES[shape]
    x = counts(shape)
    total = fold(fn, x, combine=joined, after=after, step=step, device=host)
    np.testing.assert_equal(total, after(fn(x)))


UNFINISHED = {
    "mean of means": (lambda x: x.mean()[None], joined, np.mean),
    "position": (lambda x: tuple(y[None] for y in peak(x)), joined, lambda t: t[1][t[0].argmax()]),
    "threshold": (lambda x: (x > 1).mean(), lambda a, b: a + b, lambda t: t > 0.5),
    "error": (lambda x: x.mean()[None], joined, lambda t: t[2]),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", UNFINISHED)
def test_an_after_that_does_not_is_no_excuse(host, name, shape):
    (fn, combine, after), (shape, step) = UNFINISHED[name], SHAPES[shape]
    with pytest.raises(gl.CutError):
        fold(fn, noise(shape), combine=combine, after=after, step=step, device=host)


@pytest.mark.parametrize("step", [4, 12])
@pytest.mark.parametrize("average", [np.mean, np.median])
def test_nor_is_one_that_comes_close(host, average, step):
    for seed in range(3):
        x = noise((50, 32, 32), seed) + 10
        with pytest.raises(gl.CutError):
            fold(
                lambda x: average(x)[None], x, combine=joined, after=average, step=step, device=host
            )


@pytest.mark.parametrize(
    ("fn", "after"),
    [
        (lambda x: np.flatnonzero(x > 0.99), lambda t: np.histogram(t, 4, (0, 400_000))[0]),
        (np.cumsum, lambda t: (t > 1e5).any()),
    ],
)
def test_nor_is_one_too_coarse_to_see_what_grows_with_each_chunk(host, fn, after):
    x = np.random.default_rng(0).random(400_000, "f4")
    with pytest.raises(gl.CutError):
        fold(fn, x, combine=joined, after=after, step=31_250, device=host)


def test_an_after_with_state_is_not_tried(host):
    totals = []
    with pytest.raises(gl.CutError):
        fold(top, combine=joined, after=lambda t: totals.append(t) or top(t), device=host)
    assert not totals
