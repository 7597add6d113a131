"""Fail the nth of something, for every n. One error comes out, the results before it are right,
nothing is left behind, and the next call works.
"""

import errno
import functools
import gc
import itertools
import os
import threading

import pytest
from proof import errands
from proof.errands import ERRANDS, ON_A_LINE, holdings, untouched
from support import ROOT, run_quietly

import gapless as gl
from gapless._devices.device import Device
from gapless._devices.gpu import Gpu
from gapless._native import Sim


class Fuse:
    """Raises at the nth call of the functions that it guards, on whichever thread that is."""

    def __init__(self, make_error):
        self._make_error = make_error
        self.arm(0)

    def arm(self, nth):
        self._calls, self._nth, self.error = itertools.count(1), nth, None

    def guard(self, function):
        @functools.wraps(function)
        def guarded(*arguments, **options):
            if next(self._calls) == self._nth:
                self.error = self._make_error()
                raise self.error
            return function(*arguments, **options)

        return guarded

    def disarm(self):
        """Return whether it has blown."""
        blown = self.error is not None
        self.arm(0)
        return blown

    def explains(self, error):
        return self.error in (error, error.__cause__, error.__context__)


class DriverFuse:
    def __init__(self, status, kind):
        self._status, self._kind = status, kind

    def arm(self, nth):
        self._at = Sim.census()["calls"] + nth
        Sim.fail(nth, self._status, False)

    def disarm(self):
        Sim.fail(0, 0, False)
        return Sim.census()["calls"] >= self._at

    def explains(self, error):
        return type(error) is self._kind


@pytest.fixture
def sweep(tmp_path):
    """Runs an errand with the fuse set to 1, 2, ... until it no longer blows."""

    def run(errand, fuse, device="sim", touch=untouched):
        errand(device, tmp_path, untouched)
        gc.collect()
        gc.freeze()  # so that each collection below looks only at what is new
        before, outcomes = holdings(), []
        for nth in itertools.count(1):
            fuse.arm(nth)
            raised = False
            try:
                errand(device, tmp_path, touch)
            except Exception as error:
                raised = True
                if not fuse.explains(error):
                    error.add_note(f"with call {nth} set to fail")
                    raise
            finally:
                blown = fuse.disarm()
            if not blown:
                break
            outcomes.append(raised)
            errand(device, tmp_path, untouched)
            assert sorted(path.suffix for path in tmp_path.iterdir()) in (
                [], [".raw"], [".npy", ".npy"]
            ), nth  # fmt: skip
            holdings()
            gc.collect()
            assert holdings() == before, nth
        return outcomes

    yield run
    gc.unfreeze()


@pytest.mark.parametrize("errand", ON_A_LINE)
def test_any_driver_call_may_fail(sweep, errand):
    outcomes = sweep(errand, DriverFuse(999, gl.DeviceError))
    assert sum(outcomes) > len(outcomes) / 2


@pytest.mark.slow
@pytest.mark.parametrize("errand", ON_A_LINE)
def test_any_allocation_on_the_card_or_of_pinned_memory_may_fail(sweep, errand):
    assert any(sweep(errand, DriverFuse(2, gl.OutOfMemory)))


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("errand", ON_A_LINE)
def test_any_allocation_of_a_host_buffer_may_fail(sweep, monkeypatch, errand, device):
    fuse = Fuse(MemoryError)
    for kind in (Device, Gpu):
        monkeypatch.setattr(kind, "take", fuse.guard(kind.take))
    assert all(sweep(errand, fuse, device))


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("errand", ERRANDS)
def test_any_read_callback_or_write_may_fail(sweep, errand, device):
    fuse = Fuse(KeyError)
    outcomes = sweep(errand, fuse, device, fuse.guard(untouched))
    assert set(outcomes) == {True}


@pytest.mark.parametrize("errand", [errands.map_datasets, errands.stream, errands.prefetch])
def test_any_thread_may_fail_to_start(sweep, monkeypatch, errand):
    fuse = Fuse(lambda: RuntimeError("can't start new thread"))
    monkeypatch.setattr(threading.Thread, "start", fuse.guard(threading.Thread.start))
    assert set(sweep(errand, fuse)) == {True}


def test_any_call_on_the_file_system_may_fail(sweep, monkeypatch):
    fuse = Fuse(lambda: OSError(errno.EIO, "Input/output error"))
    for name in ("open", "mkdir", "fstat", "fsync", "pwrite", "replace", "rename", "chmod"):
        monkeypatch.setattr(os, name, fuse.guard(getattr(os, name)))
    assert sum(sweep(errands.map_files, fuse, "cpu")) > 5


@pytest.mark.slow
@pytest.mark.parametrize("errand", ON_A_LINE)
def test_a_context_lost_at_any_call_is_one_error_and_no_noise(errand, tmp_path):
    # In a process of its own: memory that a lost card may still write is leaked on purpose.
    program = """
        import itertools, pathlib, sys, gapless as gl
        from gapless._native import Sim
        from proof import errands
        run = lambda: getattr(errands, sys.argv[1])("sim", pathlib.Path(sys.argv[2]), lambda x: x)
        run()
        for nth in itertools.count(1):
            Sim.fail(nth, 700, True)
            try:
                run()
                break
            except gl.DeviceError as error:
                assert "context is lost" in str(error)
            # No real context comes back, so the mover that met the loss is not used again.
            gl.release()
            Sim.fail(0, 0, False)
        print(nth)
    """
    path = os.pathsep.join([os.environ.get("PYTHONPATH", "."), str(ROOT / "tests")])
    assert int(run_quietly(program, errand.__name__, tmp_path, PYTHONPATH=path)) > 3
