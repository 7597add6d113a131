"""Once an error has been handled, a retry has all the memory, as after the plain loop."""

import contextlib
import gc
import itertools
import weakref

import numpy as np
import pytest

import gapless as gl
from gapless._native import Sim

X = np.ones((8, 4))


def stream(fn=np.negative, **options):
    gl.stream(fn, X, **options).run()


def chunked(fn=np.negative, **options):
    gl.map(fn, X, chunk=2, **options)


def at_once(fn=np.negative, **options):
    gl.map(fn, X[:1], **options)


def total(fn=np.sum, **options):
    gl.reduce(fn, X, chunk=2, **options)


@pytest.fixture(autouse=True)
def _no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("stage", ["fn", "before", "after"])
@pytest.mark.parametrize(
    ("verb", "options"),
    [
        *itertools.product([stream, chunked], [{}, {"depth": 1}, {"batch": 2}, {"workers": 3}]),
        (at_once, {}),
        (total, {}),
    ],
)
def test_what_a_failed_callback_had_allocated_is_freed(device, verb, stage, options):
    def fail(x):
        scratch = np.empty(4)
        allocated.append(weakref.ref(scratch))
        raise MemoryError

    allocated = []
    with contextlib.suppress(MemoryError):
        verb(device=device, **{stage: fail}, **options)
    assert {reference() is None for reference in allocated} == {True}


def only_long_chunks(x):
    if len(x) < 1000:
        raise ValueError("It is too short.")
    return x


@pytest.mark.parametrize(
    ("fn", "finish"),
    [
        (lambda x: None, None),
        (lambda x: x + gl.current().index, None),
        (only_long_chunks, None),
        (np.abs, lambda y: y + gl.current().index),
    ],
)
def test_a_check_that_gives_up_keeps_nothing_on_the_device(fn, finish):
    x, before = np.random.default_rng(0).random((12_000, 64)), Sim.census()["used"]
    gl.map(fn, x, finish=finish, memory="32MiB", device="sim")
    assert Sim.census()["used"] <= before
