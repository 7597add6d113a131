"""The simulator must be able to fail, or the tests that run on it prove nothing."""

import weakref

import numpy as np
import pytest
from support import LARGE, random_array

import gapless as gl
from gapless._devices import waiting
from gapless._devices.choice import choose
from gapless._devices.gpu import Gpu
from gapless._frameworks.sim import SimAdapter
from gapless._native import Route, Sim, Stream, Transfer

UP, DOWN = Route.UP, Route.DOWN


@pytest.fixture
def gpu():
    return choose("sim")


def direct(gpu, route, host, address, stream):
    return Transfer.direct(gpu.context, route, host, address, stream.handle, None, False)


@pytest.mark.parametrize("removed", list(Route))
@pytest.mark.parametrize("seed", range(5))
def test_removing_a_wait_from_the_engine_is_reported_as_a_race(monkeypatch, removed, seed):
    monkeypatch.setenv("GAPLESS_SIM_SEED", str(seed))
    move, idle = Gpu.move, Stream(choose("sim").context)

    def without_gate(self, route, host, address, stream, *rest):
        return move(self, route, host, address, idle.handle if route is removed else stream, *rest)

    x = gl.pinned_empty(4 * LARGE, device="sim")
    x[...] = random_array(x.shape)
    gl.map(lambda c: c * 2, x, chunk=LARGE, device="sim")
    assert Sim.take_races() == ""

    monkeypatch.setattr(Gpu, "move", without_gate)
    with pytest.raises(gl.DeviceError, match="race"):
        gl.map(lambda c: c * 2, x, out=x, chunk=LARGE, device="sim")
    assert ("an upload writes" if removed is UP else "a download") in Sim.take_races()


def test_a_range_stays_busy_until_the_host_has_seen_its_copy_end(gpu):
    stream, block = Stream(gpu.context), gpu.context.allocate(64)
    target = gl.pinned_empty(64, "u1", device="sim")
    target[...] = 0
    transfer = direct(gpu, DOWN, target, block, stream)
    assert not target.any()  # the work runs late
    with pytest.raises(gl.DeviceError, match="the host reads 64 bytes"):
        gpu.declare_read(target)
    with pytest.raises(gl.DeviceError, match="freeing device memory"):
        gpu.context.free(block)
    assert Sim.take_races().count("race") == 2

    waiting.finish(transfer)
    gpu.declare_read(target)
    gpu.context.free(block)
    assert (target == 0xA5).all()  # fresh memory is poisoned


def test_a_block_freed_during_its_copy_is_a_race(gpu):
    adapter, stream = SimAdapter(gpu), Stream(gpu.context)
    block, target = adapter.empty((8,), np.dtype("f8")), gl.pinned_empty(8, device="sim")
    gpu.context.record(0).order_before(stream.handle)
    transfer = direct(gpu, DOWN, target, adapter.address(block), stream)
    del block
    waiting.finish(transfer)
    assert "the next owner of a freed block" in Sim.take_races()


def test_the_seed_decides_the_order_of_unordered_work(gpu):
    def polls(seed):
        streams = [Stream(gpu.context) for _ in range(6)]
        gpu.context.synchronize(0)
        Sim.seed(seed)
        events, answers = [gpu.context.record(stream.handle) for stream in streams], []
        while not all(answers[-6:] or [False]):
            answers += [event.done() for event in events]
        return answers

    for seed in range(20):
        polls(seed)  # runs what earlier tests left queued
    assert polls(1) == polls(1)
    assert len({tuple(polls(seed)) for seed in range(10)}) > 3


def test_memory_and_streams_belong_to_one_card(gpu):
    other = choose("sim:1")
    block, host = gpu.context.allocate(8), gl.pinned_empty(1, device="sim")
    with pytest.raises(gl.DeviceError, match="error 201"):
        direct(other, UP, host, block, Stream(other.context))
    stream = Stream(gpu.context)
    with pytest.raises(gl.DeviceError, match="error 400"):
        other.context.record(stream.handle)
    gpu.context.free(block)


def test_the_nth_call_fails_and_no_other(gpu):
    gl.release()
    Sim.fail(2, 999, False)
    gpu.context.memory_info()
    with pytest.raises(gl.DeviceError, match="error 999"):
        gpu.context.memory_info()
    gpu.context.memory_info()


def test_a_dropped_transfer_keeps_its_memory_until_it_has_ended(gpu):
    stream, block = Stream(gpu.context), gpu.context.allocate(64)
    host = gl.pinned_empty(8, device="sim")
    alive = weakref.ref(host)
    Sim.hold(gpu.context, stream.handle, True)
    direct(gpu, UP, host, block, stream)
    del host
    Transfer.sweep()
    assert alive() is not None

    Sim.hold(gpu.context, stream.handle, False)
    gpu.context.synchronize(stream.handle)
    Transfer.sweep()
    assert alive() is None
    gpu.context.free(block)


def test_a_job_behind_a_closed_gate_holds_up_no_other_and_can_be_cancelled(gpu):
    slow, block = Stream(gpu.context), gpu.context.allocate(2 << 20)
    Sim.hold(gpu.context, slow.handle, True)
    target = np.zeros(1 << 20, "u1")
    stuck = gpu.move(DOWN, target, block, slow.handle, None)
    waiting.finish(gpu.move(UP, np.ones(1 << 20, "u1"), block + (1 << 20), 0, None))
    assert not stuck.done()

    waiting.cancel([stuck])
    Sim.hold(gpu.context, slow.handle, False)
    with pytest.raises(RuntimeError, match="cancelled"):
        stuck.check()
    assert not target.any()
    gpu.context.free(block)
