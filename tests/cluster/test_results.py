"""On a cluster, a call gives what it gives on one machine."""

import os
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from sample_files import SUFFIXES, load, save
from support import LARGE, assert_same, random_array

import gapless as gl

X = random_array((45, 22), "f4")

CUTS = {
    "one chunk": {},
    "rows": {"chunk": 2},
    "columns": {"axis": -1, "chunk": 3, "halo": 1},
    "a halo longer than a chunk": {"chunk": 2, "halo": (5, 3), "boundary": "wrap"},
    "padding": {"chunk": 4, "halo": 1, "boundary": "edge", "tail": "pad"},
    "tiles": {"axis": (0, 1), "chunk": (7, 5), "halo": 2, "boundary": "reflect"},
}


@pytest.mark.parametrize("suffix", [".npy", ".zarr"])
@pytest.mark.parametrize("cut", CUTS)
def test_map_equals_the_local_call(client, device, cut, suffix):
    def fn(x):
        xp, index = gl.current().xp, gl.current().index
        return xp.roll(x, 1, 0) + xp.roll(x, -1, 1) + index

    source, out = save(Path(f"x{suffix}"), X), Path(f"y{suffix}")
    expected = gl.map(fn, X, device=device, **CUTS[cut])
    result = gl.map(fn, source, out=out, cluster=client, device=device, **CUTS[cut])
    assert_same(result[...], expected)
    assert_same(load(out, expected), expected)
    assert sorted(os.listdir()) == [source.name, out.name]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_inputs_may_have_any_format(client, suffix):
    source = save(Path(f"x{suffix}"), X)
    assert_same(
        gl.map(np.negative, source, out="y.npy", chunk=9, cluster=client, device="cpu")[:], -X
    )


def test_large_chunks_are_spread_over_the_workers(client, device):
    x = random_array((24, LARGE))
    np.save("x.npy", x)
    y, pids = gl.map(
        lambda x: (x + x, gl.current().xp.full(len(x), os.getpid())),
        "x.npy", out=("y.npy", "pids.npy"), chunk=1, cluster=client, device=device,
    )  # fmt: skip
    assert_same(y[...], x + x)
    assert set(pids[...]) == set(client.run(os.getpid).values())


def test_callbacks_scale_and_several_results(client, device):
    pytest.importorskip("zarr")
    np.save("x.npy", X)
    np.save("w.npy", X[0])

    def fn(x, w, more):
        return {"half": (x * w)[::2], "turned": (x + more["shift"])[::2].T}

    options = {
        "chunk": 4, "scale": Fraction(1, 2), "out_axis": {"half": 0, "turned": 1}, "device": device,
        "before": np.sqrt, "after": lambda y: {k: v.astype("i4") for k, v in y.items()},
    }  # fmt: skip
    arrays = "x.npy", gl.whole("w.npy"), gl.whole({"shift": X[1]})
    expected = gl.map(fn, *arrays, **options)
    out = {"half": "y.npy", "turned": "y.zarr::turned"}
    results = gl.map(fn, *arrays, out=out, cluster=client, **options)
    for key in out:
        assert_same(results[key][...], expected[key])


def test_an_empty_input_gives_an_empty_output(client):
    np.save("x.npy", X[:0])
    assert_same(gl.map(lambda x: x > 0, "x.npy", out="y.npy", cluster=client)[...], X[:0] > 0)


def test_a_whole_array_is_uploaded_once_on_each_worker(client, device):
    def count_calls(x, calls):
        calls += 1
        return calls.copy(), gl.current().xp.full(1, os.getpid())

    np.save("x.npy", np.zeros(60))
    calls, pids = gl.map(
        count_calls, "x.npy", gl.whole(np.zeros(1, int)), out=("calls.npy", "pids.npy"), chunk=1,
        cluster=client, device=device,
    )  # fmt: skip
    for pid in set(pids[...]):
        own = calls[...][pids[...] == pid]
        assert sorted(own) == list(range(1, len(own) + 1))


def test_workers_of_one_host_share_its_cores(client):
    def sharers(x):
        from gapless._devices import machine

        return x + machine.sharers

    np.save("x.npy", np.zeros(3))
    y = gl.map(sharers, "x.npy", out="y.npy", cluster=client, device="cpu")
    assert y[...].tolist() == [2, 2, 2]


def test_auto_chunks_suit_the_smallest_card(client):
    def shrink(nbytes):
        from gapless._devices.choice import choose

        device = choose("sim:1")
        was, device.memory = device.memory, nbytes
        return was

    np.save("x.npy", np.zeros(1000))
    first = min(client.nthreads())
    was = client.run(shrink, 64 * 800, workers=[first])[first]
    try:
        y = gl.map(
            lambda x: x + gl.current().stop - gl.current().start, "x.npy", out="y.npy",
            cluster=client, device="sim:1",
        )  # fmt: skip
    finally:
        client.run(shrink, was, workers=[first])
    assert set(y[...]) == {100}


@pytest.mark.parametrize(
    "combine", [lambda a, b: a + b, lambda a, b: b - a / 2], ids=["floats", "not associative"]
)
@pytest.mark.parametrize("checkpoint", [0, 30])
def test_reduce_equals_the_local_call_to_the_bit(client, device, combine, checkpoint, monkeypatch):
    monkeypatch.setattr("gapless._cluster.runs._CHECKPOINT", checkpoint)
    np.save("x.npy", random_array((200, 22), "f4") - 50)

    def fn(x):
        return {"columns": x.sum(axis=0), "all": (x.sum(), x.max())}

    expected = gl.reduce(fn, "x.npy", combine=combine, chunk=2, device=device)
    total = gl.reduce(fn, "x.npy", combine=combine, chunk=2, device=device, cluster=client)
    assert_same(total["columns"], expected["columns"])
    for ours, theirs in zip(total["all"], expected["all"], strict=True):
        assert type(ours) is type(theirs)
        assert_same(ours, theirs)


def test_reduce_takes_tiles_whole_arrays_and_callbacks(client, device):
    np.save("x.npy", np.arange(600).reshape(20, 30))
    total = gl.reduce(
        lambda x, w: (x * w).sum(), "x.npy", gl.whole(np.array(3)), axis=(0, 1), chunk=7,
        before=np.negative, after=int, cluster=client, device=device,
    )  # fmt: skip
    assert total == -3 * sum(range(600))


def test_only_a_few_tasks_for_each_worker_are_known_at_a_time(client, monkeypatch):
    known, submit = [], client.submit

    def counting(*arguments, **options):
        known.append(len(client.futures))
        return submit(*arguments, **options)

    monkeypatch.setattr(client, "submit", counting)
    monkeypatch.setattr("gapless._cluster.pacing.Pace._length", lambda *_: 1)
    np.save("x.npy", X)
    y = gl.map(np.negative, "x.npy", out="y.npy", chunk=1, cluster=client, device="cpu")
    assert_same(y[...], -X)
    assert len(known) == 1 + len(X)  # the first only holds a worker
    assert max(known) <= 10


def test_the_bar_counts_the_work_of_all_workers(client, capsys):
    np.save("x.npy", np.zeros(100))
    gl.map(lambda x: x, "x.npy", out="y.npy", chunk=3, progress=True, cluster=client)
    assert "800/800 bytes" in capsys.readouterr().err


@pytest.mark.parametrize("verb", ["map", "reduce"])
def test_bytes_through_the_client_and_scheduler_do_not_grow_with_the_data(
    client, verb, monkeypatch
):
    # Both live in this process, so its sockets carry all that either sends or gets.
    from tornado.iostream import IOStream

    moved = []

    def counting(method):
        def counted(stream, data):
            moved.append(method(stream, data))
            return moved[-1]

        return counted

    def traffic(columns):
        np.save("x.npy", random_array((16, columns)))
        options = {"chunk": 1, "cluster": client, "device": "cpu"}
        moved.clear()
        if verb == "map":
            gl.map(np.sqrt, "x.npy", out="y.npy", **options)
        else:
            gl.reduce(np.sum, "x.npy", **options)
        return sum(filter(None, moved))

    for name in ("read_from_fd", "write_to_fd"):
        monkeypatch.setattr(IOStream, name, counting(getattr(IOStream, name)))
    small, large = traffic(1), traffic(4 * LARGE)
    assert small > 0
    # Heartbeats and the number of tasks vary. A single chunk has over 3 MB.
    assert large < small + 500_000


def test_a_total_in_float16_is_rounded_once(client, device):
    x = np.full(200, 0.25, "f2")
    x[0] = 2048
    np.save("x.npy", x)
    total = gl.reduce(lambda c: c.sum(), "x.npy", chunk=1, cluster=client, device=device)
    assert (total.dtype, total) == (x.dtype, x.sum())
