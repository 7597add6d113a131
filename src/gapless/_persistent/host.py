"""The backend without a GPU: a host thread runs the step, compiled if Numba is there."""

import ctypes
import functools
import inspect
import os
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from gapless._core.dtypes import Array
from gapless._core.errors import DeviceError, annotate
from gapless._core.extras import installed
from gapless._devices import machine
from gapless._devices.device import Device
from gapless._native.mailbox import Resident
from gapless._persistent import steps
from gapless._persistent.backend import KernelBackend, pages
from gapless._persistent.layout import INBOX_OFFSET, Field, KernelLayout

_HostStep = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3, ctypes.c_uint64)
_SPIN_WITH_GIL, _SPIN = 20e-6, 60e-6
_MOST_UNREAD = 1024  # exceptions


class HostBackend(KernelBackend):
    exclusive = False

    def __init__(self, device: Device, step: Any, layout: KernelLayout) -> None:
        if isinstance(step, steps.Cuda):
            raise DeviceError(
                f"The step {step.name} is CUDA C++, which cannot run on {device.name!r}. "
                'Pass device="cuda", or write the step in Python, which runs on both.'
            )
        function = steps.python_function(step)
        fields = steps.arguments(function, layout)
        self._layout = layout
        self._memory: Any = pages(layout.memory_size, None)
        self.memory = self._memory.ctypes.data
        self._failures: OrderedDict[int, BaseException] = OrderedDict()
        self._report = functools.partial(_keep, self._failures, layout.depth + _MOST_UNREAD)
        # On one core, the side that spins keeps the other from running.
        self._spin = _SPIN if machine.cores() > 1 else 0.0
        if _compiles(fields):
            self._step = self._compiled(step, function, fields)
            self._address = self._step.address
            self.spins = (min(_SPIN_WITH_GIL, self._spin), self._spin)
        else:
            self._step = self._interpreted(function, fields)
            self._address = ctypes.cast(self._step, ctypes.c_void_p).value
            # The step needs the GIL.
            self.spins = (0.0, self._spin)

    def share(self, nbytes: int) -> tuple[Array, int]:
        shared = pages(nbytes, None)
        return shared, shared.ctypes.data

    def load(self, mapped: int, stay: float) -> Resident:
        rings = self._layout.requests, self._layout.answers
        return Resident.thread(
            self._address, *rings, INBOX_OFFSET, mapped, self.memory, stay, self._spin
        )

    def unload(self) -> None:
        self._step = self._memory = None

    def failure(self, sequence: int) -> BaseException:
        # Threads that share a ticket may both ask, and only one can have the original.
        error = self._failures.pop(sequence, None) or RuntimeError("The step raised an exception.")
        annotate(error, "raised in the step of a Persistent kernel")
        return error

    def _compiled(self, step: Any, function: Callable[..., Any], fields: dict[str, Field]) -> Any:
        from gapless._persistent import numba_steps

        try:
            return numba_steps.for_host(function, fields.values(), self._report)
        except Exception as error:
            if hasattr(step, "compile_device"):
                error.add_note(
                    "Without a GPU a device function is compiled for the CPU, where there is "
                    "gl.spread and gl.barrier but nothing of numba.cuda."
                )
            raise

    def _interpreted(self, function: Callable[..., Any], fields: dict[str, Field]) -> Any:
        places, report = self._layout.places, self._report
        views = {n: f.view(self._memory, places[f.place] + f.offset) for n, f in fields.items()}
        signature = inspect.signature(function, follow_wrapped=False)

        def run(inbox: int, outbox: int, memory: int, sequence: int) -> bool:
            # ctypes would turn an exception that escaped into a request that had succeeded.
            try:
                bound = signature.bind_partial()
                bound.arguments.update(
                    {n: v[()] if fields[n].by_value else v for n, v in views.items()}
                )
                # A GPU overflows and divides by zero in silence.
                with np.errstate(all="ignore"):
                    returned = function(*bound.args, **bound.kwargs)
                if returned is not None:
                    raise steps.returned_a_value(type(returned).__name__)
            except BaseException as error:
                report(sequence, error)
                return True
            return False

        return _HostStep(run)


def _keep(
    failures: OrderedDict[int, BaseException], most: int, sequence: int, error: BaseException
) -> None:
    """Nobody asks for the exception of a ticket that was dropped."""
    failures[sequence] = error
    # guard: unread-exceptions-do-not-pile-up
    if len(failures) > most:
        failures.popitem(last=False)


def _compiles(fields: dict[str, Field]) -> bool:
    # Numba has float16 only for GPUs.
    return (
        installed("numba")
        and os.environ.get("NUMBA_DISABLE_JIT", "0") in ("", "0")
        and all(field.dtype != np.float16 for field in fields.values())
    )
