"""Locks on one byte far past a file's end, which are in the way of no program that uses it."""

import fcntl
import os
import struct

_RANGE = struct.Struct("hhqqi4x")  # struct flock
RECORDING = 1 << 62
SHARING = RECORDING + 2


def ask(descriptor: int, command: int, kind: int, byte: int) -> tuple[int, int] | int | None:
    """Return the kind and the start of the lock in the answer, or the number of the error."""
    try:
        answer = fcntl.fcntl(descriptor, command, _RANGE.pack(kind, os.SEEK_SET, byte, 1, 0))
    except OSError as error:  # not every file system has locks
        return error.errno
    kind, _, start, *_ = _RANGE.unpack(answer)
    return kind, start
