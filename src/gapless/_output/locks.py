"""Files that are held for their lock. A forked child shares such a lock, and must not keep it."""

import contextlib
import fcntl
import io
import os
import struct
import weakref
from collections.abc import Iterator
from pathlib import Path

from gapless._formats.plain import lock

_RANGE = struct.Struct("hhqqi4x")  # struct flock
# A recording locks this one byte for reading, which is in the way of no program that reads it.
_RECORDING = 1 << 62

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


@contextlib.contextmanager
def recording(place: Path) -> Iterator[None]:
    """Let any process see that a stream is appending to this file or store."""
    with _opened(place) as descriptor:
        try:
            _ask(descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK)
            yield
        finally:
            _ask(descriptor, fcntl.F_OFD_SETLK, fcntl.F_UNLCK)


def is_being_recorded(place: Path) -> bool:
    with contextlib.suppress(OSError), _opened(place) as descriptor:
        return _ask(descriptor, fcntl.F_OFD_GETLK, fcntl.F_WRLCK) == (fcntl.F_RDLCK, _RECORDING)
    return False


def _ask(descriptor: int, command: int, kind: int) -> tuple[int, int] | None:
    """Return the kind and the start of the lock in the answer, if the file system has locks."""
    with contextlib.suppress(OSError):
        answer = fcntl.fcntl(descriptor, command, _RANGE.pack(kind, os.SEEK_SET, _RECORDING, 1, 0))
        kind, _, start, *_ = _RANGE.unpack(answer)
        return kind, start
    return None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _close_in_child() -> None:
    for reference in list(_files):
        if (file := reference()) is not None:
            # guard: forked-child-keeps-no-lock
            file.close()


os.register_at_fork(after_in_child=_close_in_child)
