"""h5py has one lock, and holds it while the user's loop over `items()` or `values()` runs.

A thread of ours may be inside such a loop, as the caller or as the reader of a generator. If it
then waited for another thread that uses h5py, neither would go on. So it lets go while it waits.
"""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

# Seconds: for which an event loop lets go at a time, and between its looks at whether it must.
_LOAN, _LOOK = 0.3e-3, 0.25


def held() -> AbstractContextManager[Any]:
    """Keep other threads out of h5py, which must have been imported."""
    lock: AbstractContextManager[Any] = sys.modules["h5py._objects"].phil
    return lock


def wait_without(wait: Callable[..., T], *arguments: Any) -> T:
    """Call `wait` without the lock, if this thread holds it."""
    lock = _lock()
    # guard: waiting-thread-lets-go-of-h5pys-lock
    if lock is None or not lock._is_owned():
        return wait(*arguments)
    try:
        lock.release()
        return wait_without(wait, *arguments)  # it may be held several times over
    finally:
        lock.acquire()


def lend_until(future: "asyncio.Future[Any]") -> None:
    """Have the future's event loop let go of the lock between its tasks' turns, until it is done.

    Not across an `await`: the lock may be another task's, which could leave its loop meanwhile.
    """
    if (lock := _lock()) is None or future.done():
        return
    # guard: event-loop-lends-h5pys-lock
    if is_held := lock._is_owned():
        wait_without(time.sleep, _LOAN)
    future.get_loop().call_later(0 if is_held else _LOOK, lend_until, future)


def _lock() -> Any:
    return getattr(sys.modules.get("h5py._objects"), "phil", None)
