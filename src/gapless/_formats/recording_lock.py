"""The lock by which any process sees that a file or store is a recording that still grows."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from gapless._formats.byte_locks import RECORDING, ask


@contextlib.contextmanager
def held(place: Path) -> Iterator[None]:
    """Let any process see that a stream is appending to this file or store."""
    with _opened(place) as descriptor:
        try:
            ask(descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, RECORDING)
            yield
        finally:
            ask(descriptor, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, RECORDING)


def is_held(place: Path) -> bool:
    with contextlib.suppress(OSError), _opened(place) as descriptor:
        found = ask(descriptor, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, RECORDING)
        return found == (fcntl.F_RDLCK, RECORDING)
    return False


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
