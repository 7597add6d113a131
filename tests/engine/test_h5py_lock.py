"""h5py holds its one lock while a loop over a group runs, on whichever thread that is."""

import asyncio
import threading

import numpy as np
import pytest
from support import assert_same, random_array

import gapless as gl
from gapless._core import h5py_lock

h5py = pytest.importorskip("h5py")

X = random_array((40, 4096))
CALLS = {
    "map": lambda d, _: gl.map(lambda x: x, d, chunk=10),
    "path": lambda d, _: gl.map(lambda x: x, f"{d.file.filename}::{d.name}", chunk=10),
    "reduce": lambda d, _: gl.reduce(lambda x: x, d, chunk=10, combine=lambda *a: np.vstack(a)),
    "out": lambda d, o: gl.map(lambda x: x, X, chunk=10, out=o.create_dataset("y", X.shape, "f8")),
    "source": lambda d, _: np.stack(list(gl.stream(lambda x: x, (row for row in d)))),
    "before": lambda d, _: np.stack(list(gl.stream(lambda x: x, range(40), before=d.__getitem__))),
    "async for": lambda d, _: asyncio.run(collect(d)),
    "aput": lambda d, _: asyncio.run(feed_a_thread(d)),
    "dask": lambda d, _: gl.map(lambda x: x, lazy(d), chunk=10, depth=1),
    "whole": lambda d, _: gl.reduce(lambda _, w: w, np.ones(1), gl.whole(lazy(d))),
}


def lazy(dataset):
    return pytest.importorskip("dask.array").from_array(dataset, 10)


async def collect(source):
    return np.stack([y async for y in gl.stream(lambda x: x, source)])


async def feed_a_thread(dataset):
    feed, rows = gl.Feed(1), []
    consumer = threading.Thread(target=lambda: rows.extend(dataset[n] for n in feed))
    consumer.start()
    with feed:
        for number in range(40):
            await feed.aput(number)
    h5py_lock.wait_without(consumer.join)
    return np.stack(rows)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("GAPLESS_DEVICE", "cpu")
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(5, 4096), compression="gzip", compression_opts=1)
    with h5py.File(tmp_path / "in.h5") as source, h5py.File(tmp_path / "out.h5", "w") as out:
        yield source, out


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_inside_a_loop_over_a_group_ends(files, call):
    source, out = files
    (result,) = [call(dataset, out)[:] for _, dataset in source.items()]
    assert_same(result, X)


def test_a_task_may_enter_and_leave_a_loop_while_another_awaits_a_stream(files):
    (source, _), entered = files, threading.Event()

    def rows(dataset):
        entered.wait()
        yield from dataset

    async def main():
        other = asyncio.create_task(collect(rows(source["x"])))
        for _ in range(10):
            await asyncio.sleep(0)
        for _ in source.items():
            entered.set()
            await other
        return other.result()

    assert_same(asyncio.run(main()), X)


def test_a_cluster_of_threads_reads_a_file_inside_a_loop_over_it(files, tmp_path):
    distributed, (source, _) = pytest.importorskip("distributed"), files
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "n_workers": 1}
    with distributed.Client(processes=False, protocol="tcp", **options) as client:
        for name, _ in source.items():
            path, out = f"{source.filename}::{name}", tmp_path / "y.npy"
            assert_same(gl.map(lambda x: x, path, cluster=client, device="cpu", out=out)[:], X)


def test_a_call_inside_a_visit_ends(files):
    (source, out), results = files, []
    source.visititems(lambda _, dataset: results.append(CALLS["map"](dataset, out)))
    assert_same(*results, X)


@pytest.mark.parametrize("stop", [3, 30])
def test_a_generator_over_a_group_leaves_h5py_to_the_consumer(files, stop):
    _, out = files
    group = out.create_group("rows")
    for number in range(30):
        group[f"{number:02}"] = [number]
    with gl.stream(lambda x: x * 2, (dataset[:] for dataset in group.values())) as results:
        for number in range(stop):
            out[f"y{number}"] = next(results)
    assert [out[f"y{number}"][0] for number in range(stop)] == list(range(0, 2 * stop, 2))
