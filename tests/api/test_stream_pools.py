"""A stream holds no item that the plain loop has dropped, since a pool may wait for its slot."""

import asyncio
import concurrent.futures
import ctypes
import itertools
import mmap
import queue
import sys
import types
import weakref

import numpy as np
import pytest
from support import PATIENCE

import gapless as gl
from gapless._frameworks import lifetimes

NUMBERS = list(range(20))
SIZE = 4096


class Frame:
    def __init__(self, data):
        self.data = data


def same(value):
    return value


def first(frame):
    return int(frame.data[0])


def view(memory):
    return np.frombuffer(memory, "u1")


def drivers(memory):
    return (ctypes.c_uint8 * SIZE).from_address(ctypes.addressof(memory))


# How a slot is made, how it is lent, and what a frame holds of that
KINDS = {
    "array": (lambda: np.zeros(SIZE, "u1"), np.ndarray.view, same),
    "ctypes base": (ctypes.c_uint8 * SIZE, drivers, view),
    "mmap": (lambda: mmap.mmap(-1, SIZE), view, same),
    "bytearray": (lambda: bytearray(SIZE), view, same),
    "memoryview": (lambda: bytearray(SIZE), memoryview, same),
}


def namespace(data):
    return types.SimpleNamespace(data=data)


def pool(kind, size, wrap=Frame):
    """Return a function that fills a slot. A slot returns when what was lent of it is freed."""
    make, lend, hold = KINDS[kind]
    free = queue.SimpleQueue()
    for _ in range(size):
        free.put(make())

    def grab(number):
        slot = free.get(timeout=PATIENCE)
        weakref.finalize(lent := lend(slot), free.put, slot)
        frame = wrap(hold(lent))
        frame.data[0] = number
        return frame

    return grab


def frames(grab):
    for number in NUMBERS:
        frame = grab(number)
        yield frame


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"batch": 4}, {"batch": 4, "wait": 0.001}], ids=str)
def test_a_source_may_have_two_slots(device, kind, options):
    results = gl.stream(same, frames(pool(kind, 2)), before=first, device=device, **options)
    assert list(results) == NUMBERS
    assert list(gl.stream(first, frames(pool(kind, 2)), device=device)) == NUMBERS


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_may_take_all_slots_but_one(device, kind):
    results = gl.stream(
        lambda b: [first(x) for x in b], frames(pool(kind, 3)), batch=2, device=device
    )
    assert list(results) == NUMBERS


@pytest.mark.parametrize("kind", KINDS)
def test_an_async_source_may_have_two_slots(device, kind):
    async def source(grab):
        for number in NUMBERS:
            frame = await asyncio.to_thread(grab, number)
            yield frame

    async def take():
        return [y async for y in gl.stream(first, source(pool(kind, 2)), device=device)]

    assert asyncio.run(take()) == NUMBERS


@pytest.mark.parametrize("kind", KINDS)
def test_before_may_have_one_slot(device, kind):
    assert list(gl.stream(first, NUMBERS, before=pool(kind, 1), device=device)) == NUMBERS


@pytest.mark.parametrize("kind", KINDS)
def test_the_producer_of_a_feed_may_have_one_slot(device, kind):
    def produce(grab):
        with feed:
            for number in NUMBERS:
                feed.put(grab(number))

    feed = gl.Feed()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        produced = thread.submit(produce, pool(kind, 1))
        assert list(gl.stream(first, feed, device=device)) == NUMBERS
        produced.result()


@pytest.mark.parametrize("make", [lambda: np.zeros(4), lambda: bytearray(4)], ids=["np", "bytes"])
def test_a_pool_may_count_references(device, make):
    slots = [make(), make()]
    unused = sys.getrefcount(slots[0])

    def grab(number):
        free = [i for i in (0, 1) if sys.getrefcount(slots[i]) == unused]
        slots[free[0]][0] = number
        return Frame(slots[free[0]])

    assert list(gl.stream(first, frames(grab), device=device)) == NUMBERS


@pytest.mark.parametrize("wrap", [Frame, namespace])
def test_the_slot_of_a_frame_that_was_dropped_may_come_again(device, wrap):
    grab, feed = pool("mmap", 2, wrap), gl.Feed()
    with gl.stream(same, feed, on_full="drop_oldest", device=device) as results:
        feed.put(None)
        next(results)
        for number in NUMBERS:
            feed.put(grab(number))
        feed.close()
        assert [first(y) for y in results][-1] == NUMBERS[-1]


@pytest.mark.parametrize("later", [lambda: Frame(np.ones(2)), lambda: None], ids=["frames", "none"])
def test_the_first_item_is_freed(device, later):
    seen = []

    def source():
        seen.append(weakref.ref((frame := Frame(np.zeros(2))).data))
        yield frame
        del frame
        yield from (later() for _ in NUMBERS)

    with gl.stream(lambda _: None, source(), device=device) as results:
        list(itertools.islice(results, 4))
        assert seen[0]() is None


def test_fn_may_resize_the_array_of_an_item_that_is_remembered(device):
    def fn(batch):
        for frame in batch:
            frame.data.resize(9, refcheck=False)  # a tracer holds a further reference
        return [first(frame) for frame in batch]

    source = frames(lambda n: Frame(np.full(3, n)))
    assert list(gl.stream(fn, source, batch=4, device=device)) == NUMBERS
    with gl.Feed() as feed:
        for number in NUMBERS:
            feed.put(Frame(np.full(3, number)))
    assert list(gl.stream(fn, feed, batch=4, device=device)) == NUMBERS


FRESH = {
    "array": lambda n: Frame(np.full(SIZE, n)),
    "mmap": lambda n: Frame(view(mmap.mmap(-1, SIZE))),
    "namespace": lambda n: namespace(np.full(SIZE, n)),
}


@pytest.mark.parametrize("kind", FRESH)
def test_memory_that_an_allocator_gives_out_again_is_no_ring(kind):
    with gl.trace() as trace:
        for _ in gl.stream(same, frames(FRESH[kind]), device="cpu"):
            pass
    assert "refilled-source" not in [each.code for each in trace.report().findings]


def test_memory_without_a_weak_reference_is_known_to_be_freed():
    held = [bytearray(4) for _ in range(1000)]
    lives = [lifetimes.lifetime_of(each) for each in held]
    assert all(each() for each in lives)
    del held[::2]
    assert not all(each() for each in lives)

    tensor = pytest.importorskip("torch").from_numpy(np.zeros(50, "u1"))
    lives = lifetimes.lifetime_of(tensor)
    assert lives()
    del tensor
    assert not lives()
