import ctypes
import gc
import threading

import numpy as np
import pytest
from proof import workloads
from proof.fault_injection import DriverFault, fail_each, interrupt_each
from proof.scenes import sums
from proof.workloads import holdings, untouched
from support import PATIENCE, assert_same, wait_until

import gapless as gl
from gapless._devices.choice import choose
from gapless._native import Driver, Sim
from gapless._native.mailbox import Current
from gapless._persistent import lifetime, modules

PAIR, ONES = gl.Spec(2, "i8"), np.ones(2, "i8")


def summing(**options):
    options = {"threads": 2, "depth": 2, "device": "sim", **options}
    return gl.Persistent(sums, inputs=PAIR, outputs=PAIR, state={"total": 0 * ONES}, **options)


def workload(touch=untouched, blocks=1):
    workloads.persistent("sim", None, touch, blocks)


def pinned():
    return Sim.census()["registrations"]


@pytest.fixture
def held(cuda):
    def count():
        return holdings() | {
            "modules": len(cuda.modules),
            "free": choose("sim").context.memory_info()[0],
            "current": Driver.sim().current(),
        }

    return count


class Gate:
    """Holds the step that gets its request."""

    def __init__(self):
        self._shut = np.ones(1, "i8")
        self.request = [-2, self._shut.ctypes.data]

    def open(self, kernel):
        self._shut[0] = 0
        wait_until(lambda: kernel._lifetime.mailbox.absent)


@pytest.fixture
def gate():
    return Gate()


class Counter(ctypes.Structure):
    _fields_ = (("left", ctypes.c_int), ("status", ctypes.c_int))


class Countdown:
    """Sets the fault of the bindings, or one of libcuda's."""

    def __init__(self, counter, status, kind):
        self._counter, self._status, self._kind = counter, status, kind

    def arm(self, nth):
        self._counter.left, self._counter.status = nth, self._status

    def disarm(self):
        reached, self._counter.left = self._counter.left <= 0, 0
        return reached

    def explains(self, error):
        return type(error) is self._kind


@pytest.mark.parametrize("blocks", [1, 2])
def test_every_answer_is_the_plain_loops_and_closing_frees_all(held, blocks):
    before = held()
    workload(blocks=blocks)
    assert held() == before


@pytest.fixture
def loads(cuda, monkeypatch):
    """Lets two modules stay, and lists each load."""
    load, seen = cuda.cuModuleLoadData, []
    monkeypatch.setattr(cuda, "cuModuleLoadData", lambda image: seen.append(image) or load(image))
    monkeypatch.setattr(modules, "MOST_IDLE", 2)
    yield seen
    idle = modules._idle[gpu := choose("sim")]
    with Current(gpu.context):
        while idle:
            cuda.cuModuleUnload(idle.pop()[1])


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_module_is_loaded_once_for_kernels_that_follow_each_other(loads, blocks):
    for _ in range(3):
        with summing(blocks=blocks) as kernel:
            assert_same(kernel(ONES), ONES)
    assert len(loads) == 1


def test_kernels_that_live_together_get_a_module_each(loads):
    summing().close()
    with summing(), summing():
        assert len(loads) == 2


def test_only_the_newest_idle_modules_stay(cuda, loads):
    before = len(cuda.modules)
    for depth in (1, 2, 4, 2, 4):
        summing(depth=depth).close()
    assert (len(loads), len(cuda.modules) - before) == (3, 2)


def test_a_step_that_raises_fails_its_request_and_the_kernel_goes_on():
    with summing() as kernel:
        with pytest.raises(RuntimeError, match="raised an exception on the GPU"):
            kernel([-1, 0])
        assert_same(kernel(ONES), ONES)


@pytest.mark.parametrize(("cooperative", "most"), [(1, 4), (0, 1)])
def test_more_blocks_than_can_be_resident_are_refused(cuda, held, cooperative, most):
    cuda.attributes["COOPERATIVE_LAUNCH"], before = cooperative, held()
    with pytest.raises(ValueError, match=f"blocks=5 cannot all be resident.*holds {most} "):
        summing(blocks=5)
    gc.collect()
    assert held() == before


def test_a_card_with_a_watchdog_refuses_a_stay_for_good(cuda):
    cuda.attributes["KERNEL_EXEC_TIMEOUT"] = 1
    with pytest.raises(ValueError, match="watchdog"):
        summing(max_stay=None)


def test_the_first_kernel_steps_aside_while_a_second_is_loaded_and_unloaded(held):
    before = held()
    with summing(max_stay=60) as first:
        with summing(max_stay=60) as second:
            assert (first(ONES)[0], second(2 * ONES)[0]) == (1, 2)
        assert first(ONES)[0] == 2
        assert first.launches >= 3
    assert held() == before


@pytest.mark.parametrize("name", ["cuModuleLoadData", "cuModuleUnload"])
def test_a_request_does_not_bring_back_a_kernel_that_must_stay_aside(cuda, monkeypatch, name):
    call, tickets = getattr(cuda, name), []

    def meddle(argument):
        monkeypatch.setattr(cuda, name, call)
        tickets.append(first.submit(ONES))
        assert not tickets[0].done()
        return call(argument)

    with summing() as first:
        monkeypatch.setattr(cuda, name, meddle)
        summing().close()
        assert_same(tickets[0].result(), ONES)


def test_the_others_come_back_only_after_a_kernels_first_launch(monkeypatch):
    load = lifetime.KernelLifetime._write_first_state
    with summing(max_stay=60) as first:
        monkeypatch.setattr(
            lifetime.KernelLifetime, "_write_first_state", lambda *it: (first(ONES), load(*it))
        )
        with summing() as second:
            assert_same(second(ONES), ONES)


def test_a_late_wait_does_not_bring_back_a_kernel_that_was_stopped(monkeypatch, gate):
    kernel, see_off = summing(max_stay=1e-9), lifetime.KernelLifetime._try_to_stop
    wait_until(lambda: kernel._lifetime.mailbox.absent)
    _, missed = kernel.submit(gate.request), kernel.submit(ONES)
    gate.open(kernel)
    launches = kernel.launches

    def see_off_and_wait(*arguments):
        gone = see_off(*arguments)
        assert not missed.done()
        return gone

    monkeypatch.setattr(lifetime.KernelLifetime, "_try_to_stop", see_off_and_wait)
    kernel._lifetime.shut_down()
    assert kernel.launches == launches


def test_kernels_are_loaded_one_at_a_time(cuda, monkeypatch):
    load, loading, overtaken = cuda.cuModuleLoadData, threading.Event(), []

    def dawdle(image):
        if not loading.is_set():
            loading.set()
            rival.start()
            rival.join(0.2)
            overtaken.append(not rival.is_alive())
        return load(image)

    rival = threading.Thread(target=lambda: summing().close())
    monkeypatch.setattr(cuda, "cuModuleLoadData", dawdle)
    summing().close()
    rival.join(PATIENCE)
    assert overtaken == [False]


def test_a_kernel_that_stays_for_good_is_not_sent_away_to_free_another(held):
    before = held()
    other = summing()
    with summing(max_stay=None) as kernel:
        other.close()
        assert_same(kernel(ONES), ONES)
        assert kernel.launches == 1
    assert held() == before


def test_pinned_memory_is_not_freed_beside_a_kernel_that_stays():
    before = pinned()
    with summing(max_stay=None):
        resident = pinned()
        gl.pinned_empty(9, device="sim")
        assert pinned() == resident + 1
    assert pinned() == before


def test_pinned_memory_is_freed_between_two_launches():
    with summing(max_stay=1e-9) as kernel:
        resident = pinned()
        gl.pinned_empty(9, device="sim")
        kernel(ONES)
        assert pinned() == resident
        gl.pinned_empty(9, device="sim")
        assert pinned() == resident + 1


def test_pinned_memory_is_not_freed_between_two_launches_if_another_kernel_stays():
    with summing(max_stay=1e-9) as restless, summing(max_stay=None):
        resident = pinned()
        gl.pinned_empty(9, device="sim")
        restless(ONES)
        assert pinned() == resident + 1


def test_a_kernel_may_be_collected_while_another_is_loaded(cuda, monkeypatch):
    load, dropped = cuda.cuModuleLoadData, [summing()]

    def collect(image):
        dropped.pop().submit(ONES)  # which nothing may answer, for now
        return load(image)

    monkeypatch.setattr(cuda, "cuModuleLoadData", collect)
    with summing() as kernel:
        assert_same(kernel(ONES), ONES)


def test_no_kernel_is_loaded_beside_a_stuck_step_until_it_returns(gate):
    stuck = summing(timeout=0.5, max_stay=None)
    stuck.submit(gate.request)
    with pytest.raises(gl.DeviceError, match="Another Persistent's step has not returned"):
        summing()
    gate.open(stuck)
    with summing() as kernel:
        assert_same(kernel(ONES), ONES)
    stuck.close()


@pytest.mark.parametrize(("status", "kind"), [(999, gl.DeviceError), (2, gl.OutOfMemory)])
def test_any_call_for_memory_or_a_stream_may_fail(held, status, kind):
    assert fail_each(workload, DriverFault(status, kind), held=held) == [True] * 4


def test_any_call_of_the_bindings_may_fail(cuda, held):
    assert fail_each(workload, Countdown(cuda, 999, gl.DeviceError), held=held) == [True] * 15


def test_any_launch_may_fail(libcuda, held):
    fault = Countdown(Counter.in_dll(libcuda, "launch_fault"), 2, gl.OutOfMemory)
    assert sum(fail_each(workload, fault, held=held)) >= 11


def test_after_any_query_has_failed_the_next_kernel_works(libcuda, held):
    def held_after_closing_again():
        # A kernel that could not be stopped keeps its memory.
        for left in list(lifetime._living):
            left.close()
        return held()

    fault = Countdown(Counter.in_dll(libcuda, "query_fault"), 999, gl.DeviceError)
    assert fail_each(workload, fault, held=held_after_closing_again)


def test_a_kernel_that_is_spoiled_in_mid_step_is_still_stopped(libcuda, gate):
    with summing(max_stay=1e-9) as kernel:
        wait_until(lambda: kernel._lifetime.mailbox.absent)
        fault = Counter.in_dll(libcuda, "query_fault")
        fault.left, fault.status = 1, 999
        with pytest.raises(gl.DeviceError, match="cuStreamQuery"):
            kernel(gate.request)
        threading.Timer(0.05, gate.open, [kernel]).start()
        with summing() as other:
            assert_same(other(ONES), ONES)


def test_a_lost_context_is_one_error_and_the_kernel_keeps_its_memory(cuda, held, gate):
    with summing(timeout=None) as kernel:
        resident, cuda.lost.value = held(), 700
        with pytest.raises(gl.DeviceError, match="context is lost"):
            kernel.submit(gate.request).result(PATIENCE)
    assert held() == resident
    cuda.lost.value = 0
    gate.open(kernel)
    kernel.close()


@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.slow)])
def test_ctrl_c_at_every_call_leaves_nothing_and_spares_the_kernel_beside(held, stride):
    def held_and_answering():
        assert_same(beside(0 * ONES), 0 * ONES)
        # Python cannot load a module and guard it in one step.
        return held() | {"modules": None}

    # Its every request is a launch, which lets the frees through that nobody else defers.
    with summing(max_stay=1e-9) as beside:
        assert interrupt_each(workload, stride, held_and_answering) > 200
