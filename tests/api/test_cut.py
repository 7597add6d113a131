"""A result that depends on the automatic cut is refused, and no other call notices the check."""

import collections
import functools
import itertools
import operator
import os
import random
from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy import ndimage, signal

import gapless as gl
from gapless._arrays.cut.joined import Joined
from gapless._arrays.download import Download

STEP, WIDTH = 600, 16
X = np.random.default_rng(0).random((2000, WIDTH), "f4")
W = np.random.default_rng(1).standard_normal((WIDTH, 8)).astype("f4")


def memory_for(x, step=STEP):
    """Return the `memory` at which "auto" takes `step` rows."""
    return 16 * step * x[:1].nbytes


def run(fn, x=X, *others, verb=gl.map, step=STEP, **options):
    return verb(fn, x, *others, memory=memory_for(x, step), **options)


fold = functools.partial(run, verb=gl.reduce)


def chunks(x=X):
    return [x[at : at + STEP].copy() for at in range(0, len(x), STEP)]


def blank_until(row, x=X):
    return np.where(np.arange(len(x))[:, None] < row, 0, x)


def blur(x):
    return ndimage.gaussian_filter1d(x, 2, axis=0)  # reaches 8


def echo(x):
    x[400:] += x[:-400].copy()
    return x


def without_edges(x):
    x[[0, -1]] = 0
    return x


@pytest.fixture(params=["cpu", "sim"])
def host(request):
    """A device whose arrays SciPy takes."""
    return request.param


ANYWHERE = {
    "centred": lambda x: x - x.mean(0),
    "scaled": lambda x: x / x.max(),
    "cumsum": lambda x: x.cumsum(0),
    "sum": lambda x: x.sum(0),
    "kept sum": lambda x: x.sum(0, keepdims=True),
    "every 7th": lambda x: x[::7],
    "diff": lambda x: x[1:] - x[:-1],
    "reversed": lambda x: x[::-1],
    "rolled": lambda x: np.roll(x, 1, 0),
    "by length": lambda x: x / len(x),
    "above the mean": lambda x: x > x.mean(),
    "one of two": lambda x: {"a": x * 2, "b": x - x.min(0)},
    "tiny": lambda x: (x - x.mean(0)) * 1e-12,
    "half": lambda x: (x - x.mean(0)).astype("f2"),
    "thinned and centred": lambda x: (x - x.mean(0))[::4],
    "echo": echo,
    "edges": without_edges,
}


@pytest.mark.parametrize("name", ANYWHERE)
def test_a_result_that_depends_on_the_cut_is_refused(device, name):
    with pytest.raises(gl.CutError, match=r"depends on where axis 0 is cut.* against .*chunk=600"):
        run(ANYWHERE[name], device=device)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"halo": 2},
        {"halo": 7},
        {"halo": (8, 0)},
        {"halo": 3, "boundary": "edge", "tail": "pad"},
    ],
)
def test_a_filter_needs_its_whole_reach(host, options):
    with pytest.raises(gl.CutError, match="halo"):
        run(blur, device=host, **options)


@pytest.mark.parametrize("dtype", ["u2", "f8", "?"])
def test_a_filter_is_caught_on_sparse_data_after_a_blank_border(host, dtype):
    x = np.zeros((6000, WIDTH), dtype)
    x[2590, 3] = x[4199, 5] = 1
    with pytest.raises(gl.CutError):
        run(lambda x: ndimage.maximum_filter1d(x, 5, axis=0), x, device=host)


@pytest.mark.parametrize("period", [2, 3, 4, 10])
def test_a_period_is_refused_just_where_it_does_not_divide_the_chunk(period):
    def in_blocks(x):
        return x + (np.arange(len(x)) % period)[:, None]

    cases = (
        (gl.map, lambda x: x[::period]),
        (gl.map, in_blocks),
        (gl.reduce, lambda x: x[::period].sum()),
    )
    for step, (verb, fn) in itertools.product(range(590, 611), cases):
        if step % period:
            with pytest.raises(gl.CutError):
                run(fn, verb=verb, step=step, device="cpu")
        else:
            assert np.allclose(run(fn, verb=verb, step=step, device="cpu"), fn(X))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x / x.std(),
        lambda x: (x - x.mean()) / 60_000,
        lambda x: np.gradient(1.0 * x, axis=0),
    ],
)
def test_a_slight_dependence_is_seen_in_few_large_frames(host, fn):
    frames = np.random.default_rng(0).integers(0, 60_000, (20, 100, 100), "u2")
    with pytest.raises(gl.CutError):
        run(fn, frames, step=7, device=host)


def test_a_cut_of_ones_own_is_accepted(device):
    y = gl.map(ANYWHERE["centred"], X, chunk=STEP, device=device)
    assert np.allclose(y, np.concatenate([c - c.mean(0) for c in chunks()]), atol=1e-5)


def test_nothing_is_published(device, tmp_path):
    with pytest.raises(gl.CutError):
        run(ANYWHERE["centred"], X[:601], out=tmp_path / "y.npy", device=device)
    assert os.listdir(tmp_path) == []


def test_a_refused_run_cannot_be_resumed_to_its_end(tmp_path):
    np.save(tmp_path / "x.npy", X[:1200])
    options = {"out": tmp_path / "y.npy", "resume": True, "memory": memory_for(X), "device": "cpu"}
    for _ in range(3):
        with pytest.raises(gl.CutError):
            gl.map(ANYWHERE["centred"], tmp_path / "x.npy", **options)


@pytest.mark.usefixtures("_review")
@pytest.mark.parametrize("blank", [0, 1300])
def test_in_place_it_is_refused_before_the_first_write(device, blank):
    x = blank_until(blank)
    with pytest.raises(gl.CutError):
        run(lambda x: x.cumsum(0) + 1, x, out=x, device=device)
    assert np.array_equal(x, blank_until(blank))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("options", [{}, {"tail": "pad"}])
def test_each_axis_of_tiles_is_checked(device, axis, options):
    x = X.reshape(200, 160)
    with pytest.raises(gl.CutError, match=f"axis {axis} is cut"):
        gl.map(lambda x: x.cumsum(axis), x, axis=(0, 1), memory=2**18, device=device, **options)


def test_only_the_automatic_axes_of_tiles_are_checked(device):
    x = X.reshape(200, 160)
    y = gl.map(
        lambda x: x[:, ::-1], x, axis=(0, 1), chunk=("auto", 80), memory=2**18, device=device
    )
    assert np.array_equal(y, np.hstack([x[:, 79::-1], x[:, :79:-1]]))


def test_a_cache_that_fills_once_is_no_state(device):
    cache = {}

    def fn(x):
        return (x - x.mean(0)) * cache.setdefault(x.shape, 2)

    with pytest.raises(gl.CutError):
        run(fn, device=device)
    cache.clear()
    with pytest.raises(gl.CutError):
        run(fn, x := X.copy(), out=x, device=device)
    assert np.array_equal(x, X)


def test_a_cache_that_fills_once_is_no_state_even_in_two_chunks(monkeypatch):
    monkeypatch.setattr(Download, "done", False)  # so the verdict waits for the end
    cache = {}
    with pytest.raises(gl.CutError):
        run(lambda x: x.cumsum(0) * cache.setdefault(0, 2), X[:1200], device="cpu")


def test_callbacks_with_state_run_once_a_chunk_and_fn_is_still_checked(device):
    seen = []

    def note(x):
        seen.append(len(x))
        return x

    assert np.array_equal(run(lambda x: x * 2, before=note, after=note, device=device), X * 2)
    assert sorted(seen) == [200] * 2 + [600] * 6
    with pytest.raises(gl.CutError):
        run(ANYWHERE["centred"], before=note, after=note, device=device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16])
def test_tensors_are_checked(device, dtype):
    x = torch.tensor(X * 100).to(dtype)
    assert torch.equal(run(lambda x: x + x, x, device=device), x + x)
    with pytest.raises(gl.CutError):
        run(lambda x: x.roll(1, 0), x, device=device)


def blockwise(x, block):
    return x.reshape(-1, block, WIDTH).cumsum(1).reshape(x.shape)


def doubled_in_place(x):
    x *= 2
    return x


RIGHT = {
    "in place": (doubled_in_place, {}),
    "nan": (lambda x: (x - 0.5) * np.float32("nan") ** (x > 0.9), {}),
    "selected": (lambda x: x[x > 0.7], {}),
    "never selected": (lambda x: x[x > 7], {}),
    "every 4th": (lambda x: x[::4], {}),
    "every 8th": (lambda x: x[::8], {}),
    "every 25th": (lambda x: x[::25], {}),
    "every 200th": (lambda x: x[::200], {}),
    "blocks": (lambda x: blockwise(x, 8), {}),
    "multiple_of": (lambda x: blockwise(x, 250), {"multiple_of": 250}),
    "scale": (lambda x: x[::7], {"scale": Fraction(1, 7)}),
    "consumed halo": (lambda x: x[2:] - x[:-2], {"halo": 1, "crop": False}),
    "padded": (lambda x: x + 1, {"tail": "pad"}),
    "moved axis": (lambda x: x.T, {"out_axis": 1}),
    "argmax": (lambda x: x.argmax(1), {}),
    "overflow": (lambda x: (x * 255).astype("u1") * 7, {}),
}


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.parametrize("blank", [0, 1300])
def test_a_call_that_equals_fn_of_the_whole_is_not_refused(device, name, blank):
    (fn, options), x = RIGHT[name], blank_until(blank)
    assert np.allclose(run(fn, x, device=device, **options), fn(x.copy()), 1e-5, equal_nan=True)


def by_fft(x):
    kernel = np.array([[-1], [2], [-1]], "f4")
    return signal.fftconvolve(x, kernel, "same", axes=0)


def by_length(x):
    """A product whose precision goes by the shape, as when a library picks another kernel."""
    return x @ W if len(x) == STEP else (x.astype("f2") @ W.astype("f2")).astype("f4")


@pytest.mark.parametrize(
    ("fn", "x", "options"),
    [
        (blur, X, {"halo": 8}),
        (by_fft, X + 1000, {"halo": 1}),
        (lambda x: by_fft(x) > 0.1, X + 100, {"halo": 1}),
        (lambda x: by_fft(x) * 1e-3, X + 1000, {"halo": 1}),
        (lambda x: by_fft(x) * 10, X + 1000, {"halo": 1}),
        (by_fft, X + np.arange(2000, dtype="f4")[:, None], {"halo": 1}),
        (by_length, X, {}),
        (lambda x: by_length(x).argmax(1), X, {}),
        (lambda x: by_length(x)[::4], X, {}),
    ],
)
def test_rounding_is_not_taken_for_the_cut(host, fn, x, options):
    y = run(fn, x, device=host, **options)
    assert np.isclose(y.astype("f4"), fn(x), atol=0.02).mean() > 0.99


@pytest.mark.parametrize("options", [{}, {"halo": 3}])
def test_another_kernels_rounding_costs_no_comparison_of_whole_chunks(host, options, monkeypatch):
    examined = []
    monkeypatch.setattr(Joined, "examine", lambda self: examined.append(self))
    y = run(lambda x: x @ W if len(x) > 500 else by_length(x), device=host, **options)
    assert np.allclose(y, X @ W, atol=0.02)
    assert not examined


@pytest.mark.parametrize("using", [None, "torch"])
def test_nor_does_a_signal_that_is_cut_in_many_places(device, using, monkeypatch):
    examined, x = [], X.reshape(-1)
    monkeypatch.setattr(Joined, "examine", lambda self: examined.append(self))
    y = run(lambda x: x * 2, x, step=8192, device=device, using=using)
    assert np.array_equal(y, x * 2)
    assert not examined


def test_state_that_changes_before_a_second_look_is_left_alone(host, monkeypatch):
    monkeypatch.setattr(Download, "done", False)  # so the glance is read after the next chunk
    x, large = X.copy(), np.zeros((), int)
    x[STEP + 5, 0] = 9

    def fn(x):
        large[...] += np.count_nonzero(x > 5)
        return by_length(x)

    run(fn, x, device=host)
    assert large == 1


def test_after_may_do_the_cropping(host):
    y = run(blur, halo=8, crop=False, after=lambda y: y[gl.current().core], device=host)
    assert np.allclose(y, blur(X))


def test_after_may_undo_what_the_cut_did(host):
    y = run(lambda x: (x.cumsum(0), x * 2), after=lambda pair: pair[1], device=host)
    assert np.array_equal(y, X * 2)
    y = run(lambda x: np.fft.fft(x, axis=0), after=lambda y: np.fft.ifft(y, axis=0), device=host)
    assert np.allclose(y, X, atol=1e-5)
    with pytest.raises(gl.CutError):
        run(lambda x: (x.cumsum(0), x * 2), after=lambda pair: pair[0], device=host)


def test_before_may_use_up_a_part_of_the_halo(host):
    assert np.allclose(run(blur, halo=16, before=blur, device=host), blur(blur(X)))


def test_extra_calls_keep_to_the_lengths_that_fn_was_promised(device, monkeypatch):
    # What is kept in a library is out of the check's sight.
    monkeypatch.setattr(np, "lengths", [], raising=False)

    def fn(x):
        np.lengths.append(len(x))
        return x.cumsum(0)

    with pytest.raises(gl.CutError):
        run(fn, multiple_of=40, device=device)
    assert max(np.lengths) == STEP > min(np.lengths)
    assert {length % 40 for length in np.lengths} == {0}
    np.lengths.clear()
    with pytest.raises(gl.CutError):
        run(fn, tail="pad", device=device)
    assert set(np.lengths) == {STEP}


def test_a_result_in_a_hidden_buffer_survives_the_extra_calls(host, monkeypatch):
    monkeypatch.setattr(np, "workspace", np.empty_like(X), raising=False)
    for out in (None, x := X.copy()):
        y = run(lambda x: np.multiply(x, 2, out=np.workspace[-len(x) :]), x, out=out, device=host)
        assert np.array_equal(y, X * 2)


def test_the_run_goes_on_if_an_extra_call_fails(device):
    def fn(x):
        if len(x) not in (600, 200):
            raise MemoryError
        return x * 2

    assert np.array_equal(run(fn, device=device), X * 2)


def test_a_random_fn_passes(host):
    y = run(lambda x: x + np.random.default_rng().random(x.shape), device=host)
    assert ((y >= X) & (y - X <= 1)).all()


def counter():
    calls = 0

    def fn(x):
        nonlocal calls
        calls += 1
        return x + calls

    return fn


def accumulator():
    total = np.zeros(WIDTH, "f4")

    def fn(x):
        total[...] += x.sum(0)
        return x + total

    return fn


def delay():
    last = np.zeros((1, WIDTH), "f4")

    def fn(x):
        y = np.concatenate([last, x[:-1]])
        last[...] = x[-1]
        return y

    return fn


def seeded(draw, seed=lambda _: None):
    seed(0)
    return lambda x: x + np.float32(draw())


def normalising():
    torch.manual_seed(0)
    net = torch.nn.BatchNorm1d(WIDTH)
    return lambda x: net(torch.tensor(x)).detach().numpy() + net.running_mean.numpy()


def recent():
    means = collections.deque(maxlen=2)
    return lambda x: (means.append(x.mean()), x - np.mean(means))[1]


WITH_STATE = {
    "counter": counter,
    "accumulator": accumulator,
    "delay": delay,
    "recent": recent,
    "module": normalising,
    "iterator": lambda: seeded(itertools.count().__next__),
    "generator": lambda: seeded(np.random.default_rng(0).random),
    "random": lambda: seeded(random.random, random.seed),
    "numpy": lambda: seeded(lambda: np.random.random(), np.random.seed),
    "torch": lambda: seeded(lambda: torch.rand(()), torch.manual_seed),
}
BLANK_AT_THE_CUTS = X * (np.arange(len(X))[:, None] % STEP < STEP - 5)


@pytest.mark.parametrize("name", WITH_STATE)
@pytest.mark.parametrize(
    "x", [X, blank_until(1300), BLANK_AT_THE_CUTS], ids=["full", "late", "gaps"]
)
@pytest.mark.parametrize("in_place", [False, True])
def test_an_fn_with_state_gives_the_plain_loops_result(host, name, x, in_place):
    expected = np.concatenate(list(map(WITH_STATE[name](), chunks(x))))
    x = x.copy()
    y = run(WITH_STATE[name](), x, out=x if in_place else None, device=host)
    assert np.array_equal(y, expected)


@pytest.mark.parametrize("blank", [0, 700, 1300, 1900])
def test_a_histogram_counts_each_element_once_however_late_the_data_begins(host, blank):
    counts, x = np.zeros(4, int), blank_until(blank)

    def fn(x):
        counts[...] += np.histogram(x, 4, (0.1, 1))[0]
        return x * 2

    run(fn, x, device=host)
    assert np.array_equal(counts, np.histogram(x, 4, (0.1, 1))[0])


def test_a_whole_argument_may_be_an_accumulator(device):
    def fn(x, total):
        total += x.sum(0)
        return total[None]

    y = run(fn, X, gl.whole(np.zeros(WIDTH, "f4")), device=device)
    assert np.allclose(y, np.cumsum([c.sum(0) for c in chunks()], 0))


def test_an_fn_that_prints_or_writes_runs_once_a_chunk(host, capsys, tmp_path):
    def write(x):
        with open(tmp_path / "log", "a") as log:
            x[:1, 0].tofile(log)
        return x

    run(lambda x: print(len(x)) or x, device=host)
    run(write, device=host)
    assert capsys.readouterr().out.split() == ["600", "600", "600", "200"]
    assert np.array_equal(np.fromfile(tmp_path / "log", "f4"), X[::STEP, 0])


def test_an_fn_that_asks_where_it_is_knows_the_cut(device):
    y = run(lambda x: x[:1] + gl.current().start, device=device)
    assert np.array_equal(y, X[::STEP] + np.arange(0, 2000, STEP, "f4")[:, None])
    with pytest.raises(gl.CutError):
        run(lambda x: gl.current().xp.cumsum(x, 0), device=device)


def test_an_fn_that_asks_where_it_is_is_not_called_again(monkeypatch):
    monkeypatch.setattr(np, "starts", [], raising=False)
    run(lambda x: np.starts.append(gl.current().start) or x, device="cpu")
    assert np.starts == [0, 600, 1200, 1800]


def spikes(*rows):
    x = np.zeros((6000, WIDTH), "f4")
    x[list(rows), 0] = 2
    return x


@pytest.mark.parametrize(
    ("fn", "x", "options"),
    [
        (np.max, X, {}),
        (np.max, X.astype("f2"), {}),
        (np.max, X, {"chunk": 500}),
        (np.max, blank_until(1300), {}),
        (np.max, spikes(1900, 4500), {}),
        (np.max, np.ones_like(X), {}),
        (np.mean, X, {}),
        (np.mean, X, {"combine": np.maximum}),
        (np.min, X, {"combine": lambda a, b: np.maximum(a, b)}),
        (np.mean, X, {"combine": lambda a, b: (a + b) / 2}),
        (np.argmax, X, {}),
        (np.min, X**4, {}),
        (np.std, X + 10_000, {}),
        (lambda x: (len(x), x.max()), blank_until(1300), {}),
        (lambda x: abs(x[1:] - x[:-1]).sum(), X, {}),
        (lambda x: (x[1:] > x[:-1]).sum(), X, {}),
        (lambda x: (x < 1).all(), spikes(4500), {"combine": np.logical_or}),
        (lambda x: x.max(), X, {"axis": (0, 1)}),
    ],
)
def test_a_total_that_depends_on_the_cut_is_refused(device, fn, x, options):
    with pytest.raises(gl.CutError, match=r"combine=np\.maximum"):
        fold(fn, x, device=device, **options)


@pytest.mark.parametrize("fn", [lambda x: (x < 2).all(), lambda x: bool(gl.current().index)])
def test_booleans_are_not_added_by_default(device, fn):
    with pytest.raises(gl.CutError, match="logical_and"):
        fold(fn, chunk=1, device=device)


def test_a_chunk_and_a_combine_of_ones_own_are_accepted(device):
    total = gl.reduce(np.max, X, chunk=STEP, combine=operator.add, device=device)
    assert total == pytest.approx(sum(c.max() for c in chunks()))


@pytest.mark.parametrize(
    ("fn", "x", "options"),
    [
        (np.sum, X, {}),
        (np.sum, (X - X.mean(0)) * 1e6, {}),
        (np.sum, np.tile([[1e6], [-1e6]], (1000, WIDTH)).astype("f4") + X * 1e-3, {}),
        (np.sum, (X - X.mean(1, keepdims=True)) * 1e6, {}),
        (np.sum, X.astype("f2"), {}),
        (np.sum, spikes(1900, 4500), {}),
        (np.sum, np.where(X > 0.999, np.nan, X), {}),
        (np.max, spikes(1900), {}),
        (np.max, X, {"combine": np.maximum}),
        (lambda x: x.sum(dtype="u1"), (X * 255).astype("u1"), {}),
        (lambda x: (x > 0.5).sum(0), X, {}),
        (lambda x: x[::8].sum(), X, {}),
        (lambda x: x.T @ x, X, {}),
        (lambda x: float(x.sum()), X, {}),
        (lambda x: (x < 1).all(), spikes(4500), {"combine": np.logical_and}),
    ],
)
def test_a_total_that_equals_fn_of_the_whole_is_not_refused(device, fn, x, options):
    slack = 1e-6 * np.nansum(abs(x), dtype="f8") if x.dtype.kind == "f" else 0
    total = fold(fn, x, device=device, **options)
    assert np.allclose(total, fn(x), 2e-3, slack, equal_nan=True)


def test_a_combine_with_state_runs_once_for_each_pair(device):
    calls = []
    total = fold(np.sum, combine=lambda a, b: calls.append(0) or a + b, device=device)
    assert (total, len(calls)) == (pytest.approx(X.sum()), 3)


def test_combine_may_have_a_function_for_each_part(device):
    def fn(x):
        return {"range": (x.min(), x.max()), "count": len(x)}

    combine = {"count": operator.add, "range": (np.minimum, np.maximum)}
    assert fold(fn, combine=combine, device=device) == fn(X)


def test_combine_may_take_whole_results(device):
    def pooled(a, b):
        return a[0] + b[0], (a[0] * a[1] + b[0] * b[1]) / (a[0] + b[0])

    count, mean = fold(lambda x: (len(x), x.mean(0)), combine=gl.whole(pooled), device=device)
    assert count == len(X)
    assert np.allclose(mean, X.mean(0))


@pytest.mark.parametrize(
    ("combine", "error", "message"),
    [
        ((np.add,), ValueError, r"combine has the parts \[0\], but fn returned the parts \[0, 1\]"),
        ({"a": np.add}, ValueError, "combine has the parts"),
        ((np.add, 3), TypeError, "combine"),
        (gl.whole(3), TypeError, "combine"),
        ((), TypeError, "combine"),
    ],
)
def test_a_combine_that_does_not_match_is_refused(combine, error, message):
    with pytest.raises(error, match=message):
        fold(lambda x: (x.sum(), x.sum()), combine=combine, device="cpu")


def needing(most, fn=lambda x: x * 2):
    def cramped(x):
        if len(x) > most:
            raise MemoryError
        return fn(x)

    return cramped


def test_an_automatic_chunk_shrinks_until_fn_has_room(device, tmp_path):
    assert np.array_equal(gl.map(needing(100), X, device=device), X * 2)
    assert np.array_equal(run(needing(100), out=tmp_path / "y.npy", device=device)[:], X * 2)
    assert np.array_equal(run(needing(100), x := X.copy(), out=x, device=device), X * 2)
    assert fold(needing(100, np.sum), device=device) == pytest.approx(X.sum())
    y = run(needing(100, lambda x: blockwise(x, 40)), multiple_of=40, device=device)
    assert np.allclose(y, blockwise(X, 40))


def test_a_chunk_that_has_shrunk_is_checked(device):
    with pytest.raises(gl.CutError):
        gl.map(needing(500, ANYWHERE["centred"]), X, device=device)


@pytest.mark.parametrize("call", [gl.map, run])
def test_an_fn_with_state_is_not_tried_again(device, call):
    lengths, cramped = [], needing(100)
    with pytest.raises(MemoryError):
        call(lambda x: lengths.append(len(x)) or cramped(x), X, device=device)
    assert len(lengths) == 1


def test_a_chunk_does_not_shrink_where_that_would_change_something(tmp_path):
    np.save(tmp_path / "x.npy", X)
    resumed = {"out": tmp_path / "y.npy", "resume": True}
    for options in ({"chunk": 200}, {"before": counter()}, resumed):
        with pytest.raises(MemoryError):
            gl.map(needing(100), tmp_path / "x.npy", device="cpu", **options)
    with pytest.raises(MemoryError):
        gl.map(needing(0), X, device="cpu")


SMOOTH = ndimage.gaussian_filter(np.random.default_rng(2).random((1200, 600), "f4"), 2)
COUNTS = np.random.default_rng(3).poisson(10_000, SMOOTH.shape).astype("f4")


@pytest.mark.parametrize(
    ("x", "scale", "order", "halo", "step"),
    [
        (SMOOTH, 2, 1, 4, 144),
        (SMOOTH, 2, 1, 4, 39),
        (SMOOTH, 2, 3, 14, 144),
        (COUNTS, 2, 3, 14, 144),
        (COUNTS, Fraction(1, 2), 1, 4, 144),
    ],
    ids=["smooth", "a prime chunk", "cubic", "counts", "shrunk"],
)
def test_a_zoom_that_aligns_the_corners_is_refused_whatever_the_offset(x, scale, order, halo, step):
    def zoomed(grid_mode):
        options = {"order": order, "mode": "nearest", "grid_mode": grid_mode}
        return lambda x: ndimage.zoom(x, (float(scale), 1), **options)

    options = {"scale": scale, "halo": halo, "step": step, "device": "cpu"}
    assert np.allclose(run(zoomed(True), x, **options), zoomed(True)(x))
    with pytest.raises(gl.CutError):
        run(zoomed(False), x, **options)


def test_positions_in_single_precision_are_not_refused():
    def stretched(x):
        tensor = torch.as_tensor(x)[None, None]
        return torch.nn.functional.interpolate(tensor, scale_factor=3, mode="linear")[0, 0].numpy()

    x = ndimage.gaussian_filter(np.random.default_rng(0).random(400_000, "f4"), 3)
    found = run(stretched, x, scale=3, halo=4, step=48_192, device="cpu")
    assert np.allclose(found, stretched(x), atol=0.005)


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("telling", [0, 1, -1])
def test_a_fault_that_one_chunk_alone_shows_is_refused(telling, count, host):
    x = np.zeros((count, STEP, WIDTH), "f4")
    x[telling, 100:200] = X[:100]
    with pytest.raises(gl.CutError):
        run(lambda x: x - x.mean(0), x.reshape(-1, WIDTH), device=host)


@pytest.mark.parametrize("name", ANYWHERE)
@pytest.mark.parametrize("room_for_borders", [True, False])
def test_two_chunks_are_enough_to_refuse(name, host, room_for_borders, monkeypatch):
    if not room_for_borders:
        monkeypatch.setattr("gapless._arrays.supervision.gap_checks", lambda *_: ())
    with pytest.raises(gl.CutError):
        run(ANYWHERE[name], X[: 2 * STEP], device=host)
