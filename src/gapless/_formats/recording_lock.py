"""The lock by which any process sees that a file or store is a recording that still grows."""

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterator
from pathlib import Path

_RANGE = struct.Struct("hhqqi4x")  # struct flock
# A recording locks this one byte for reading, which is in the way of no program that reads it.
_RECORDING = 1 << 62


@contextlib.contextmanager
def held(place: Path) -> Iterator[None]:
    """Let any process see that a stream is appending to this file or store."""
    with _opened(place) as descriptor:
        try:
            _ask(descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK)
            yield
        finally:
            _ask(descriptor, fcntl.F_OFD_SETLK, fcntl.F_UNLCK)


def is_held(place: Path) -> bool:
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
