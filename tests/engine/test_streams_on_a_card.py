"""Each wait between streams, under queued kernels. A race fails the test that caused it."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from engine.samples import MEMORY, SIZES, arrays, assert_all_same
from support import assert_same

import gapless as gl


@SIZES
@MEMORY
@pytest.mark.parametrize("verb", ["stream", "stream with after", "map"])
def test_fn_may_refill_its_result(card, size, empty, verb):
    given = arrays(size, empty)
    with card.on(card.new_stream()):
        refill = card.ndarray((size,), "f8").assign
        if verb == "map":
            y = gl.map(refill, np.concatenate(given), chunk=size, out=empty(size * len(given)))
            results = np.split(y, len(given))
        else:
            results = list(gl.stream(refill, given, after=np.copy if "after" in verb else None))
    assert_all_same(results, given)


@SIZES
def test_a_result_that_stays_on_the_card_is_out_of_fns_reach(card, size):
    given = arrays(size)
    results = list(gl.stream(card.ndarray((size,), "f8").assign, given, download=False))
    assert_all_same([y.get() for y in results], given)


@SIZES
@MEMORY
def test_one_chunk_is_whole_when_map_returns(card, size, empty):
    (x,), out = arrays(size, empty, 1), empty(size)
    assert_same(gl.map(lambda x: x.copy(), x), x)
    assert_same(gl.map(lambda x: x.copy(), x, out=out), x)


@SIZES
@MEMORY
def test_state_that_fn_carries_follows_the_caller_to_another_stream(card, size, empty):
    given, streams = arrays(size, empty, 9), [card.new_stream() for _ in range(8)]
    state = card.array(given[0])
    card.legacy.synchronize()

    def previous(x):
        earlier = state.copy()
        state.assign(x)
        return earlier

    results, kept = gl.stream(previous, given[1:], depth=4, download=False), []
    for stream in streams:
        with card.on(stream):
            kept.append(next(results))
    for stream, y, wanted in zip(streams, kept, given, strict=False):
        with card.on(stream):
            assert_same(y.get(), wanted)


@SIZES
@MEMORY
def test_a_prefetched_batch_is_safe_on_whichever_stream_takes_it(card, size, empty):
    given, kept = arrays(size, empty), []
    streams, batches = [card.new_stream() for _ in given], iter(gl.prefetch(given))
    for stream in streams:
        with card.on(stream):
            kept.append(next(batches).copy())
    for stream, batch, wanted in zip(streams, kept, given, strict=True):
        with card.on(stream):
            assert_same(batch.get(), wanted)


@SIZES
def test_a_launch_on_the_legacy_stream_is_ordered_both_ways(card, monkeypatch, size):
    monkeypatch.setitem(sys.modules, "numba.cuda", SimpleNamespace())
    given, buffer = arrays(size), card.ndarray((size,), "f8")

    def launch(y, x):
        with card.on(card.legacy):
            return y.assign(x)

    with card.on(card.new_stream()):
        assert_all_same(gl.stream(lambda x: launch(buffer, x), given), given)
        assert_all_same(gl.stream(lambda x: launch(gl.empty_like(x), x), given), given)


def test_a_launch_on_the_legacy_stream_sees_a_whole_array_that_was_transposed(card, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba.cuda", SimpleNamespace())
    monkeypatch.setattr(card.ndarray, "transpose", lambda self, order: self, raising=False)
    symmetric = np.asfortranarray(np.add.outer(*arrays(300, count=1) * 2))
    buffer = card.ndarray(symmetric.shape, "f8")

    def launch(x, w):
        with card.on(card.legacy):
            return buffer.assign(w)

    with card.on(card.new_stream()):
        assert_same(gl.map(launch, np.ones(1), gl.whole(symmetric)), symmetric)


@SIZES
def test_a_result_from_another_allocator_lives_until_it_is_copied(card, size):
    given, its_stream = arrays(size), card.new_stream()

    def fn(x):
        with card.on(its_stream):
            y = card.ndarray(x.shape, x.dtype)
        its_stream.synchronize()
        return SimpleNamespace(__cuda_array_interface__=y.assign(x).__cuda_array_interface__)

    assert_all_same(gl.stream(fn, given), given)
    assert_all_same([y.get() for y in list(gl.stream(fn, given, download=False))], given)


@SIZES
@pytest.mark.parametrize("before", [None, lambda x: x])
def test_a_source_may_refill_an_array_on_the_card(card, size, before):
    given = arrays(size)

    def source():
        buffer = card.ndarray((size,), "f8")
        for x in given:
            yield buffer.assign(card.array(x))

    def keep(x):
        kept.append(x)
        return x.copy()

    kept = []
    with card.on(card.new_stream()):
        assert_all_same(gl.stream(keep, source(), before=before), given)
        # Each is freed with its copy still queued, which is safe only on the stream that made it.
        assert_all_same([kept.pop(0).copy().get() for _ in given], given)


@pytest.mark.parametrize("size", [16, 20_000])
def test_a_card_that_reads_pageable_memory_in_place_gets_each_items_own_bytes(size):
    def source():
        buffer = np.empty(size)
        for n in range(12):
            buffer[...] = n
            yield buffer

    results = gl.stream(lambda x: x + 1, source(), device="sim:1")
    assert [np.unique(y).item() for y in results] == list(range(1, 13))
