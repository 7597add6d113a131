"""Ways to break a run at the nth of something, and the sweeps that try every n."""

import _thread
import contextlib
import dis
import functools
import gc
import inspect
import itertools
import os
import signal
import sys
import weakref

from proof.workloads import holdings, untouched

import gapless
from gapless._native import Sim
from gapless._persistent import backend, card, host, kernel, lifetime

PACKAGE = os.path.dirname(gapless.__file__)


class Fault:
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
        """Return whether it was reached."""
        reached = self.error is not None
        self.arm(0)
        return reached

    def explains(self, error):
        return self.error in (error, error.__cause__, error.__context__)


class DriverFault:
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


def fail_each(run, fault, touch=untouched, held=holdings):
    """Call `run(touch)` with the fault set to 1, 2, ... until it is no longer reached.

    Returns, for each n, whether an error came out.
    """
    run(untouched)
    gc.collect()
    before, outcomes = held(), []
    for nth in itertools.count(1):
        fault.arm(nth)
        raised = False
        try:
            run(touch)
        except Exception as error:
            raised = True
            if not fault.explains(error):
                error.add_note(f"with call {nth} set to fail")
                raise
        finally:
            reached = fault.disarm()
        if not reached:
            break
        outcomes.append(raised)
        run(untouched)
        held()
        gc.collect()
        assert held() == before, nth
    return outcomes


class Interrupter:
    """Raises KeyboardInterrupt at the nth of the places in gapless where a signal can."""

    def __init__(self, nth):
        self.left = nth

    def __call__(self, frame, event, argument):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE):
            return
        # Closing a generator counts as a call, but takes no signal.
        if event == "c_return" or (event == "call" and not code.co_flags & inspect.CO_GENERATOR):
            self.left -= 1
            if self.left == 0:
                raise KeyboardInterrupt


@contextlib.contextmanager
def profiled(hook):
    """Show `hook` the calls of this trial alone.

    An earlier one may have left a stream open in a cycle. Were that collected now, its finalizer
    would be taken for this trial's code, and would swallow its Ctrl-C.
    """
    gc.disable()
    try:
        sys.setprofile(hook)
        yield
    finally:
        sys.setprofile(None)
        gc.enable()


def raise_at_each(run, stride, held):
    """Call `run()` with an Interrupter at one place after another. Returns about how many."""
    run()
    before = held()
    for nth in itertools.count(1, stride):
        interrupter, lost = Interrupter(nth), False
        with contextlib.suppress(KeyboardInterrupt), profiled(interrupter):
            run()
            lost = True
        if interrupter.left > 0:
            break
        assert not lost, nth
        run()
        if nth % 40 == 0:  # a leak stays, and looking for one costs more than a run
            assert held() == before, nth
    assert held() == before
    return nth


class Signaller:
    """A trace function that has SIGINT arrive at the nth call made by a Persistent's own code.

    The interpreter then takes it where it would take a real one, be that after a native call or
    inside contextlib. A profile function sees neither.
    """

    _FILES = frozenset(
        m.__file__ for m in (card, host, kernel, lifetime, backend, contextlib, weakref)
    )
    _CALLS = frozenset(code for name, code in dis.opmap.items() if name.startswith("CALL"))
    # After a call, the signal would be taken in here. After a subscript it is not.
    __getitem__ = staticmethod(_thread.interrupt_main)

    def __init__(self, nth):
        self.left = nth

    def __call__(self, frame, event, argument):
        if frame.f_code.co_filename not in self._FILES:
            return None
        # Newer Pythons trace the instructions only of a frame that has its trace function by then.
        frame.f_trace, frame.f_trace_opcodes, frame.f_trace_lines = self, True, False
        if event == "call" or frame.f_code.co_code[frame.f_lasti] in self._CALLS:
            self.left -= 1
            if self.left == 0:
                sys.settrace(None)
                self[signal.SIGINT]
        return self


def interrupt_each(run, stride=1, held=holdings):
    """Call `run()` with Ctrl-C at one call after another. Returns about how many there are."""
    run()
    tracer = sys.gettrace()
    gc.collect()
    before = held()
    for nth in itertools.count(1, stride):
        signaller, kept = Signaller(nth), None
        # The collector may run others' finalizers at any time, which swallow a signal.
        gc.disable()
        try:
            sys.settrace(signaller)
            run()
        except KeyboardInterrupt as interrupt:
            kept = interrupt  # as a prompt does, and with it every frame that it came through
        finally:
            sys.settrace(tracer)
            gc.enable()
        if signaller.left > 0:
            break
        assert kept, nth
        run()
        del kept
        gc.collect()
        assert held() == before, nth
    return nth
