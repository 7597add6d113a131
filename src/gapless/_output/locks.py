"""Files that are held for their lock. A forked child shares such a lock, and must not keep it."""

import contextlib
import fcntl
import io
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

from gapless._formats.plain import lock

# Not a WeakSet, whose callback is Python code, which would swallow a Ctrl-C.
_files: set[weakref.ref[io.FileIO]] = set()


def open_for_lock(path: Path, mode: str) -> io.FileIO:
    """Return a file that is closed in any child that Python forks."""
    file = io.FileIO(path, mode)
    _files.add(weakref.ref(file, _files.discard))
    return file


def release(file: io.FileIO) -> None:
    """Closing alone would leave the lock with a child that native code has forked."""
    if not file.closed:
        with file:
            lock(file, fcntl.LOCK_UN)


@contextlib.contextmanager
def folder_locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        lock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        try:
            lock(descriptor, fcntl.LOCK_UN)
        finally:
            os.close(descriptor)


def _close_in_child() -> None:
    for reference in list(_files):
        if (file := reference()) is not None:
            # guard: forked-child-keeps-no-lock
            file.close()


os.register_at_fork(after_in_child=_close_in_child)
