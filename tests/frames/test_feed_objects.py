"""A producer cannot be made to wait, so a refill inside an object is copied or refused."""

import asyncio
import concurrent.futures
import mmap
import threading
import types

import numpy as np
import pytest

import gapless as gl

REFUSAL = r"inside a \w+ has changed.*Give each one a copy"

LABELLED = {
    "DataArray": lambda b: pytest.importorskip("xarray").DataArray(b, attrs={"unit": "K"}),
    "DataFrame": lambda b: pytest.importorskip("pandas").DataFrame(b, copy=False),
    "Series": lambda b: pytest.importorskip("pandas").Series(b[0], copy=False),
}


def same(value):
    return value


def frame(buffer):
    return types.SimpleNamespace(data=buffer)


def put_from_a_thread(feed, item):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(feed.put, item).result()


@pytest.mark.parametrize("kind", LABELLED)
@pytest.mark.parametrize("put", [gl.Feed.put, lambda feed, item: asyncio.run(feed.aput(item))])
def test_a_labelled_array_is_copied(device, kind, put):
    buffer, plain = np.zeros((2, 3)), []
    with gl.Feed() as feed:
        for number in range(5):
            buffer[:] = number
            put(feed, LABELLED[kind](buffer))
            plain.append(LABELLED[kind](buffer.copy()))
    results = gl.stream(same, feed, device=device)
    assert all(y.equals(x) for y, x in zip(results, plain, strict=True))


def test_a_data_array_keeps_its_attributes_and_has_its_coordinates_copied():
    lock, time = threading.Lock(), np.zeros(2)
    with gl.Feed() as feed:
        array = pytest.importorskip("xarray").DataArray([1, 2], dims="x", attrs={"lock": lock})
        array = array.assign_coords(time=("x", time))
        feed.put(array)
        array.time.values[:] = 1
    (y,) = feed
    assert y.attrs["lock"] is lock
    assert y.time.values.tolist() == [0, 0]


def test_a_labelled_array_beside_other_values_may_accumulate(device):
    total = LABELLED["DataArray"](np.zeros(2))

    def add(item):
        item[1][:] += item[0]

    feed = gl.Feed()
    with gl.stream(add, feed, device=device) as results:
        for number in range(12):
            put_from_a_thread(feed, (number, total))
            next(results)
    assert total.values.tolist() == [66, 66]


def borrowed():
    return np.frombuffer(mmap.mmap(-1, 32))


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("make", [lambda: np.zeros(4), borrowed], ids=["own", "borrowed"])
def test_a_refill_ahead_of_the_result_is_refused_at_once(device, size, make):
    ring, feed = [make() for _ in range(size)], gl.Feed()
    with gl.stream(same, feed, device=device) as results:
        for number, buffer in enumerate(ring):
            put_from_a_thread(feed, (number, frame(buffer)))
        ring[0][:] = size
        with pytest.raises(ValueError, match=REFUSAL):
            put_from_a_thread(feed, (size, frame(ring[0])))
        with pytest.raises(ValueError, match=REFUSAL):
            next(results)


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("make", [lambda: np.zeros(4), borrowed], ids=["own", "borrowed"])
def test_a_producer_that_waits_for_each_result_may_refill(device, size, make):
    ring, feed = [make() for _ in range(size)], gl.Feed()
    with gl.stream(lambda item: item.data[0], feed, device=device) as results:
        for number in range(20):
            ring[number % size][:] = number
            put_from_a_thread(feed, frame(ring[number % size]))
            assert next(results) == number


def test_one_object_that_is_refilled_is_refused(device):
    item, feed = frame(np.zeros(4)), gl.Feed()
    with gl.stream(same, feed, device=device) as results:
        put_from_a_thread(feed, None)
        next(results)
        put_from_a_thread(feed, item)
        item.data[:] = 1
        with pytest.raises(ValueError, match=REFUSAL):
            put_from_a_thread(feed, item)


def test_no_item_that_was_spoilt_is_delivered(device):
    buffer, feed = np.zeros(4), gl.Feed()
    feed.put(None)
    feed.put(frame(buffer))
    with gl.stream(same, feed, after=same, device=device) as results:
        next(results)
        buffer[:] = 1
        with pytest.raises(ValueError, match=REFUSAL):
            feed.put(frame(buffer))
        with pytest.raises(ValueError, match=REFUSAL):
            next(results)
    with pytest.raises(ValueError, match=REFUSAL):
        next(iter(feed))


def test_an_item_that_is_spoilt_during_fn_is_not_delivered():
    buffer, feed = np.zeros(4), gl.Feed()

    def fn(item):
        buffer[:] = 1
        with pytest.raises(ValueError, match=REFUSAL):
            put_from_a_thread(feed, frame(buffer))
        return item.data[0]

    feed.put(frame(buffer))
    with pytest.raises(ValueError, match=REFUSAL):
        next(gl.stream(fn, feed, device="cpu"))
