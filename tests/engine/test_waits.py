"""Each wait of the host, shown by holding up what it waits for."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import LARGE, PATIENCE, assert_same, random_array

import gapless as gl
from gapless._core.markers import PENDING
from gapless._devices import waiting
from gapless._devices.choice import choose
from gapless._devices.device import Device
from gapless._engine.gpu_link import link_to
from gapless._engine.item import Item
from gapless._frameworks.sim import use_stream
from gapless._native import Route, Sim, Stream, Transfer

pinned_empty = functools.partial(gl.pinned_empty, device="sim")


@pytest.fixture
def late_copies(monkeypatch):
    """The CPU's uploads end only once their threads have had every chance to run ahead."""
    timers = []

    def start_copy(self, target, source):
        done, target[...] = Transfer.latch(), -1

        def finish():
            target[...] = source
            done.open()

        timers.append(threading.Timer(0.005, finish))
        timers[-1].start()
        return done

    monkeypatch.setattr(Device, "start_copy", start_copy)
    yield
    for timer in timers:
        timer.join()


def test_fn_starts_only_when_its_upload_has_ended(late_copies):
    x, seen = random_array(LARGE), []
    gl.map(lambda x: seen.append(x.copy()), x, chunk=LARGE, device="cpu")
    gl.map(lambda _, w: seen.append(w.copy()), x, gl.whole(x), chunk=LARGE, device="cpu")
    assert_same(np.array(seen), np.array([x, x]))


def test_the_framework_is_chosen_only_once_before_has_run():
    go_on = threading.Event()
    results = gl.stream(np.copy, [np.ones(4)], before=lambda x: go_on.wait() and x, device="cpu")
    line = results._line
    try:
        assert line.poll() is PENDING
        assert not line._link.decided
    finally:
        go_on.set()
    assert line.next().value.tolist() == [1, 1, 1, 1]


def test_an_item_keeps_its_credit_until_its_upload_has_ended():
    gpu, x = choose("sim"), gl.pinned_empty(LARGE, device="sim")
    stream = Stream(gpu.context)
    Sim.hold(gpu.context, stream.handle, True)
    with use_stream(stream), gl.stream(lambda _: None, [{"x": x}], device="sim") as results:
        # The kernel would wait for the held stream.
        results._line._link.open = lambda item: None
        try:
            assert results._line.poll() is PENDING
        finally:
            Sim.hold(gpu.context, stream.handle, False)
        assert list(results) == [None]


def test_nothing_writes_to_out_once_an_error_has_come_out(monkeypatch):
    gpu, out = choose("sim"), gl.pinned_empty(6 * LARGE, device="sim")
    hold_downloads = functools.partial(Sim.hold, gpu.context, gpu._down.handle)
    # They stay queued until the host waits for them.
    monkeypatch.setattr(waiting, "wait", lambda wakeup: hold_downloads(False))

    def fn(x):
        if gl.current().index == 3:
            raise KeyboardInterrupt
        return x

    hold_downloads(True)
    try:
        with pytest.raises(KeyboardInterrupt):
            gl.map(fn, out, chunk=LARGE, out=out, device="sim")
        gpu.declare_read(out)
    finally:
        hold_downloads(False)


@pytest.mark.parametrize("slow", [0, 1], ids=["first_write", "later_write"])
def test_the_writer_has_ended_when_map_raises(slow):
    writing, failed, written = threading.Event(), threading.Event(), []

    class Slow:
        shape, dtype, __getitem__ = (6,), np.dtype("f8"), None

        def __setitem__(self, index, value):
            if gl.current().index != slow:
                return
            writing.set()
            failed.wait(0.2)  # set only after the call, so this is how long the write takes
            written.append(failed.is_set())

    def fn(x):
        if gl.current().index == slow + 1:
            assert writing.wait(PATIENCE)
            raise KeyboardInterrupt
        return x

    with pytest.raises(KeyboardInterrupt):
        gl.map(fn, np.ones(6), chunk=2, out=Slow(), device="cpu")
    failed.set()
    assert written == [False]


def test_an_interrupted_wait_stops_its_transfers_first(monkeypatch):
    gpu = choose("sim")
    stream, block = Stream(gpu.context), gpu.context.allocate(1 << 20)
    Sim.hold(gpu.context, stream.handle, True)
    transfer = gpu.move(Route.DOWN, np.zeros(1 << 20, "u1"), block, stream.handle, None)

    def interrupt(wakeup):
        raise KeyboardInterrupt

    monkeypatch.setattr(waiting, "wait", interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            waiting.finish(transfer)
        assert transfer.done()
    finally:
        transfer.cancel()
        Sim.hold(gpu.context, stream.handle, False)
        gpu.context.free(block)


def test_a_copy_whose_event_cannot_be_made_has_ended_when_the_error_comes():
    gpu, host = choose("sim"), gl.pinned_empty(8, device="sim")
    link = link_to(gpu, "numpy")
    block = link.adapter.empty(host.shape, host.dtype)
    Sim.fail(2, 999, False)
    with pytest.raises(gl.DeviceError, match="cuEventCreate"):
        Transfer.direct(gpu.context, Route.DOWN, host, link.adapter.address(block), 0, block, False)
    gpu.declare_read(host)


@pytest.mark.parametrize(("name", "empty"), [("sim:0", pinned_empty), ("sim:1", np.empty)])
@pytest.mark.parametrize("size", [16, 20_000])
@pytest.mark.parametrize("nested", [False, True])
def test_a_small_array_may_be_changed_after_its_upload_has_been_queued(name, empty, size, nested):
    link, x = link_to(choose(name), "numpy"), empty(size)
    item = Item(0, {"x": x} if nested else x)
    x[...] = 1
    with link.scope():
        link.upload(item)
        x[...] = 2
        opened = link.open(item)
        assert_same(opened["x"] if nested else opened, np.ones(size))


def test_a_cancelled_job_has_ended_only_when_its_pieces_have():
    cpu, source = choose("cpu"), np.ones(32 << 20, "u1")
    for _ in range(8):
        target = np.zeros_like(source)
        transfer = cpu.start_copy(target, source)
        while not target[0]:
            pass
        waiting.cancel([transfer])
        written = target[::4096].copy()
        cpu.copy(np.empty_like(source), source)
        assert_same(target[::4096], written)


def test_a_stream_may_be_taken_by_one_thread_after_another(device):
    given = [random_array(LARGE, seed=n) for n in range(6)]
    results = gl.stream(lambda x: x * 2, iter(given), device=device)
    for x in given:
        with ThreadPoolExecutor(1) as pool:
            assert_same(pool.submit(next, results).result(PATIENCE), x * 2)
