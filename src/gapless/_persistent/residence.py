"""A resident's life: moving in beside others, its state, and moving out."""

import atexit
import contextlib
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from gapless._core.dtypes import Array
from gapless._core.errors import DeviceError, Error, Timeout
from gapless._core.sizes import MIB
from gapless._native.mailbox import Mailbox
from gapless._persistent.layout import CELL, COPIES_OFFSET, Field, Plan, round_up
from gapless._persistent.refusals import refusal
from gapless._persistent.seat import Seat

LONGEST_STAY = 1e9
"""Seconds after which any kernel leaves. Tests lower it, so that none can outlive them."""
FIRST_SEQUENCE = 1

# The first launch of a kernel waits for the device more than once, each time for a whole stay.
_STAYS_IN_MAX_STAY = 3
_LOAD_PIECE = 16 * MIB  # the first state passes through pinned memory in pieces of this size
_EXIT_PATIENCE = 1.0

_moving = threading.RLock()  # held to move in or out
_living: list["Residence"] = []  # a spoiled one stays here for good, which leaks its memory
_unvacated: list[Seat] = []


class Residence:
    def __init__(
        self,
        seat: Seat,
        plan: Plan,
        state: Mapping[str, Array | np.generic],
        max_stay: float,
        timeout: float,
    ) -> None:
        self.seat, self._plan, self._for_good = seat, plan, math.isinf(max_stay)
        self._mapped, address = seat.share(plan.answers.stop)
        # Made before the launch: compute-sanitizer faults a kernel for memory that came later.
        nbytes = sum(round_up(field.nbytes, CELL) for field in plan.state.values())
        self._window, self._window_address = seat.share(max(CELL, min(nbytes, _LOAD_PIECE)))
        self._copying = threading.RLock()
        self._lent = self._copy_open = self._closed = False
        with contextlib.ExitStack() as undo:
            with _others_aside(seat):
                self._move_in(address, min(max_stay / _STAYS_IN_MAX_STAY, LONGEST_STAY), timeout)
                undo.callback(self.close)
                # A first launch may wait for the whole device, like the load of a module.
                self._copy([])
            self._load(state)
            undo.pop_all()

    def write(self, values: Mapping[Field, Array]) -> None:
        """Change the state between two requests, with one command."""
        with self._window_for(sum(round_up(field.nbytes, CELL) for field in values)):
            copies, at = [], 0
            for field, value in values.items():
                field.view(self._window, at)[...] = value
                size = round_up(field.nbytes, CELL)
                copies.append((self.seat.memory + field.offset, self._window_address + at, size))
                at += size
            self._copy(copies)

    def read(self, field: Field) -> Array:
        size = round_up(field.nbytes, CELL)
        with self._window_for(size):
            self._copy([(self._window_address, self.seat.memory + field.offset, size)])
            return field.view(self._window, 0).copy()

    def close(self) -> None:
        """Answer what is open, see the resident off and free its memory."""
        if self._closed or self.mailbox.inherited:
            return
        # A fault or a stuck step is raised here only if no other call has met it.
        reported = self.mailbox.spoiled
        try:
            self.mailbox.drain(math.inf)
        except Error:
            self._move_out()
            if not reported:
                raise
        else:
            self._move_out()

    def _move_out(self) -> None:
        with _moving, self._copying:
            leaving = not self._closed and self._see_off(math.inf)
            self._closed = True
            if leaving:
                self._free()

    def _move_in(self, mapped: int, stay: float, timeout: float) -> None:
        plan = self._plan
        try:
            resident = self.seat.occupy(mapped, stay)
        except BaseException:
            self.seat.vacate()
            raise
        self.mailbox = Mailbox(
            self._mapped.ctypes.data,
            *(plan.requests, plan.answers, plan.depth, FIRST_SEQUENCE, timeout, resident),
            *self.seat.spins,
        )
        _living.append(self)

    def _see_off(self, limit: float) -> bool:
        try:
            return self.mailbox.dismiss(limit)
        except Error:
            return False

    def _free(self) -> None:
        self.mailbox.detach()
        _living.remove(self)
        del self._mapped, self._window
        if not self.seat.exclusive:
            self.seat.vacate()
            return
        _unvacated.append(self.seat)
        # A kernel that is to stay for good is not sent away for the sake of some memory.
        if not any(other._for_good and other.seat.exclusive for other in _living):
            with contextlib.suppress(Error), _others_aside(self.seat):
                while _unvacated:
                    _unvacated.pop().vacate()

    def _load(self, state: Mapping[str, Array | np.generic]) -> None:
        for name, value in state.items():
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            for at in range(0, content.size, _LOAD_PIECE):
                piece, offset = content[at : at + _LOAD_PIECE], self._plan.state[name].offset + at
                self.write({Field(name, piece.shape, piece.dtype, "memory", offset): piece})

    @contextlib.contextmanager
    def _window_for(self, nbytes: int) -> Iterator[None]:
        """Lend the mapped memory that state passes through. It grows to the largest use."""
        if self.mailbox.inherited:
            raise refusal("forked")
        with self._copying:
            if self._closed:
                raise refusal("closed")
            if self._lent:
                raise RuntimeError(
                    "set or get was called while one was under way on the same thread, most "
                    "likely from a signal handler. Let the handler set a flag instead."
                )
            if self._copy_open:
                # Ctrl-C ended the wait for the last copy, which may still be using the window.
                self.mailbox.settle()
            if nbytes > self._window.size:
                self._window, self._window_address = self.seat.share(nbytes)
            try:
                self._lent = True
                yield
            finally:
                self._lent = False

    def _copy(self, copies: list[tuple[int, int, int]]) -> None:
        words = [len(copies), *(word for triple in copies for word in triple)]
        self._mapped[COPIES_OFFSET:].view(np.uint64)[: len(words)] = words
        self._copy_open = True
        self.mailbox.copy()
        self._copy_open = False


@contextlib.contextmanager
def _others_aside(seat: Seat) -> Iterator[None]:
    """Keep all other kernels off the GPU, for driver calls that would wait for them to leave."""
    with _moving, contextlib.ExitStack() as bars:
        for other in _kernels(_living) if seat.exclusive else []:
            other.mailbox.bar()
            bars.callback(other.mailbox.unbar)
            try:
                other.mailbox.dismiss(math.inf)
            except Timeout as error:
                raise DeviceError(
                    "Another Persistent's step has not returned, and no kernel can be loaded "
                    "until it does. Only ending the process clears the GPU."
                ) from error
        yield


def _kernels(residences: Iterable[Residence]) -> list[Residence]:
    return [residence for residence in residences if residence.seat.exclusive]


@atexit.register
def _see_all_off() -> None:
    # The frameworks free their memory as the process ends, which would wait for a resident kernel.
    for residence in list(_living):
        with contextlib.suppress(Error):
            residence.mailbox.drain(0)
        residence._see_off(_EXIT_PATIENCE)


def _start_afresh() -> None:
    global _moving
    _moving = threading.RLock()
    _living.clear()
    _unvacated.clear()


os.register_at_fork(after_in_child=_start_afresh)
