"""A result that would depend on the cut, or on which worker got which chunk, is refused."""

import os

import numpy as np
import pytest

import gapless as gl
from gapless._cli.spelling import flag
from gapless._core.spelling import spelled_by

X = np.random.default_rng(0).random((800, 4))


@pytest.fixture
def spread(client):
    np.save("x.npy", X)

    def spread(fn, *wholes, verb=gl.map, device="cpu", **options):
        out = {"out": "y.npy"} if verb is gl.map else {}
        memory = 16 * X[:100].nbytes
        return verb(
            fn, "x.npy", *wholes, memory=memory, cluster=client, device=device, **out, **options
        )

    return spread


def test_the_cut_is_checked(spread, device):
    with pytest.raises(gl.CutError, match="chunk=100"):
        spread(lambda x: x - x.mean(0), device=device)
    with pytest.raises(gl.CutError, match="combine"):
        spread(np.max, verb=gl.reduce, device=device)
    assert os.listdir() == ["x.npy"]


@pytest.mark.parametrize("cut", range(1, 8))
def test_so_is_each_cut_between_two_tasks(spread, cut):
    x = X.copy()
    x[100 * cut, 0] = 50
    np.save("x.npy", x)
    with pytest.raises(gl.CutError, match=f"around the cut at {100 * cut}"):
        spread(lambda x: x + (np.diff(x, axis=0, prepend=x[:1]) > 9))


@pytest.mark.parametrize("fn", [lambda x: x < x.max() / 2, lambda x: x < x[0] / 2])
def test_so_is_a_dependence_on_the_rows_of_other_tasks(spread, fn):
    np.save("x.npy", X / 100 + np.linspace(1, 0.3, len(X))[:, None])
    with pytest.raises(gl.CutError, match="from far off"):
        spread(fn)


def test_so_is_a_total_about_a_mean_that_differs_between_tasks(spread):
    np.save("x.npy", np.tile(X[:1], (len(X), 1)) + (np.arange(len(X)) >= 400)[:, None])
    with pytest.raises(gl.CutError, match="from far off"):
        spread(lambda x: ((x - x.mean()) ** 2).sum(), verb=gl.reduce)


def test_combine_may_have_a_function_for_each_part_or_take_whole_results(spread, device):
    def fn(x):
        return x.min(), x.max()

    whole = gl.whole(lambda a, b: (np.minimum(a[0], b[0]), np.maximum(a[1], b[1])))
    for combine in ((np.minimum, np.maximum), whole):
        assert spread(fn, verb=gl.reduce, combine=combine, device=device) == fn(X)


@pytest.mark.parametrize("name", ["fn", "before", "after"])
def test_a_callback_that_changes_its_state_on_every_call_is_refused(spread, name):
    rng, seen = np.random.default_rng(0), []
    with pytest.raises(ValueError, match=f"{name} draws from a generator"):
        spread(**{"fn": abs, name: lambda x: x + rng.random(x.shape)}, chunk=400)
    with pytest.raises(ValueError, match=f"{name} changes its own state"):
        spread(**{"fn": abs, name: lambda x: seen.append(print()) or x})
    assert os.listdir() == ["x.npy"]


def test_a_generator_is_refused_as_a_whole_argument_too(spread):
    with pytest.raises(ValueError, match="fn draws from a generator"):
        spread(lambda x, rng: x + rng.random(x.shape), gl.whole(np.random.default_rng(0)))


def test_a_cache_and_a_workers_own_generator_are_no_state(spread):
    ones = {}

    def fn(x):
        return x * ones.setdefault(x.shape, np.ones(x.shape)) + 0 * np.random.random()

    assert np.array_equal(spread(fn, chunk=700)[:], X)
    assert np.array_equal(spread(fn)[:], X)


def test_a_chunk_does_not_shrink(spread):
    def fn(x):
        if len(x) > 50:
            raise MemoryError
        return x

    with pytest.raises(MemoryError):
        spread(fn)


@pytest.mark.parametrize("name", ["fn", "before", "after"])
def test_a_scratch_buffer_is_no_state(spread, name):
    buffer = np.empty((100, 4))
    doubled = {name: lambda x: np.multiply(x, 2, out=buffer[: len(x)])}
    assert np.array_equal(spread(**{"fn": abs, **doubled})[:], X * 2)


def test_an_array_that_carries_something_on_is_state(spread):
    kept = np.zeros((1, 4))

    def delayed(x):
        y = x - kept
        kept[:] = x[-1]
        return y

    def summing(x):
        np.add(kept, x.sum(0), out=kept)
        return x

    def highest(x):
        np.maximum(kept, np.arange(4) + x.sum(0), out=kept)
        return x

    np.save("x.npy", np.sort(X, axis=0))
    for fn in (delayed, summing, highest):
        with pytest.raises(ValueError, match="fn changes its own state"):
            spread(fn)


def test_before_is_checked_and_a_worker_spells_options_as_its_client_does(spread):
    with spelled_by(flag), pytest.raises(gl.CutError, match=r"before then fn.*--chunk 100"):
        spread(abs, before=lambda x: x - x.mean(0))


def test_a_combine_that_counts_its_calls_is_refused(spread, device):
    seen = [1]

    def running_mean(mean, part):
        seen[0] += 1
        return mean + (part - mean) / seen[0]

    with pytest.raises(ValueError, match="combine changes its own state"):
        spread(np.mean, verb=gl.reduce, combine=running_mean, chunk=100, device=device)
