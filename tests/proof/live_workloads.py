"""As `workloads`, for live sources, recordings and asyncio."""

import asyncio
import functools
import queue

import numpy as np
from formats.test_appenders import read
from proof.workloads import ITEMS, LENGTH, X, _take
from senders import counts, sending, series
from support import assert_same, host

import gapless as gl

ROWS = X.reshape(3, LENGTH)
PIXELS = counts(3)


def feed(device, folder, touch):
    items, got = gl.Feed(), []
    with items:
        for item in ITEMS:
            items.put(item)
    try:
        with gl.stream(touch, items, before=touch, device=device) as results:
            got.extend(results)
    except Exception:
        # Whatever has failed, each item is in one place.
        got.extend(items)
        assert_same(np.concatenate(got), np.concatenate(ITEMS))
        raise
    assert_same(np.concatenate(got), np.concatenate(ITEMS))


def queued(device, folder, touch):
    items = queue.Queue()
    for item in (*ITEMS, None):
        items.put(item)
    _take(gl.stream(touch, iter(items.get, None), device=device), ITEMS)


def messages(device, folder, touch):
    with sending(ROWS) as address, gl.frames(address, LENGTH, "f8") as frames:  # noqa: SIM117
        with gl.stream(touch, frames, device=device) as results:
            for wanted in ROWS:
                assert_same(host(next(results)), wanted)


def detector(device, folder, touch, batch=None):
    with sending(_series(), "dectris") as address, gl.frames(address) as frames:
        _take(gl.stream(lambda i: touch(i[1]), frames, batch=batch, device=device), PIXELS)


def detector_in_batches(device, folder, touch):
    detector(device, folder, touch, 2)


def recordings(device, folder, touch):
    paths = {"out": folder / "y.npy", "record": folder / "x.h5"}
    try:
        _take(gl.stream(touch, map(touch, ROWS), **paths, overwrite=True, device=device), ROWS)
    except Exception:
        for kept in (read(path, ROWS) for path in paths.values() if path.exists()):
            assert_same(kept, ROWS[: len(kept)])
        raise
    for path in paths.values():
        assert path.stat().st_size >= ROWS.nbytes


def new_recordings(device, folder, touch):
    """To look into a file that is there, h5py runs finalizers of its own on the calling thread."""
    (folder / "x.h5").unlink(missing_ok=True)
    recordings(device, folder, touch)


def reduce_items(device, folder, touch):
    assert_same(gl.reduce(touch, map(touch, ROWS), after=touch, device=device), ROWS.sum(0))


def awaited(device, folder, touch):
    async def source():
        for item in ITEMS[1:3]:
            yield touch(item)

    async def main():
        async with gl.stream(touch, source(), device=device) as results:
            expected = iter(ITEMS[1:3])
            async for y in results:
                assert_same(y, next(expected))
            assert next(expected, None) is None

    asyncio.run(main())


LIVE = [feed, queued, messages, detector, detector_in_batches, recordings, reduce_items, awaited]


@functools.cache
def _series():
    return series(PIXELS)
