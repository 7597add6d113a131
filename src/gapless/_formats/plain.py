"""An array that lies in a file just as it would in memory. Most formats come down to this."""

import ctypes
import errno
import fcntl
import functools
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

import numpy as np

from gapless._core.dtypes import Array, Layout, Shape
from gapless._core.sizes import MIB
from gapless._devices.views import FileSpan, byte_range
from gapless._formats import byte_locks
from gapless._formats.locations import Location, inode
from gapless._formats.stored import Box, StoredArray, changed
from gapless._formats.versions import version

_closers: dict[weakref.ref[Any], list[weakref.ref[Any]]] = {}


def close_with(owner: object, file: AbstractContextManager[Any]) -> None:
    """Like `weakref.finalize`, but it runs no Python code, which would swallow a Ctrl-C."""
    close: Any = file.__exit__
    _closers.setdefault(weakref.ref(owner, _closers.pop), []).append(weakref.ref(owner, close))


class FileArray(StoredArray):
    """Slicing reads it; `map` has the mover read it, without mapping it."""

    span: FileSpan
    shared = False
    """Whether other processes write to it too, so that no byte but one's own may be rewritten."""
    reread: Callable[[], StoredArray] | None = None
    """Opens it by its name, which `reopen` may lack, in a file that may gain other arrays."""

    def __init__(
        self,
        location: Location,
        file: IO[bytes],
        offset: int,
        layout: Layout,
        strides: Shape | None = None,
        checked: Hashable = None,
    ) -> None:
        """It takes over `file`. `checked` is its version now, if that is known to be whole."""
        close_with(self, file)
        super().__init__(location, *layout)
        self.span = FileSpan(file, offset, layout.shape, strides or packed(layout), layout.dtype)
        self._version = checked or version(file.fileno())
        if checked is None:
            self._require_whole()

    def read(self, box: Box) -> Array:
        return np.asarray(self[box])

    def __getitem__(self, index: Any) -> Any:
        if self.nbytes == 0:
            return np.empty(self.shape, self.dtype)[index]
        # Touching a mapping past the end of its file would kill the process.
        self._require_whole()
        self.require_same_layout()
        span = self.span
        mapping = mmap.mmap(span.file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(self.shape, self.dtype, mapping, span.offset, span.strides)[index].copy()

    def stamps(self) -> list[os.stat_result]:
        return [os.fstat(self.span.file.fileno())]

    def versions(self) -> dict[str, Hashable]:
        # It is read through its descriptor, whatever has its name by now.
        return {str(self.paths[0]): version(self.span.file.fileno())}

    def sync(self) -> None:
        os.fsync(self.span.file.fileno())

    def written(self, part: FileSpan) -> None:
        """Send a finished part on its way to the disk, so that `sync` finds little left to do."""
        # A scattered part shares its pages with others, which would be written out many times.
        if part.nbytes >= MIB and byte_range(part, 0) == (0, part.nbytes):
            start_writeback(part.file.fileno(), part.offset, part.nbytes)

    def require_same_layout(self) -> None:
        """A file that was written again since it was opened may hold another array by now."""
        span, now = self.span, version(self.span.file.fileno())
        if now == self._version or (reopen := self.reread or self.reopen) is None:
            return
        if inode(self.paths[0]) == inode(span.file.fileno()):
            other = reopen()
            # guard: file-with-another-layout-is-refused
            if other.span is None or not _starts_with(other.span, span):
                raise changed(self.location)
            self.require_same_packing(lambda: other.packing_attributes)
        self._version = now

    def _require_whole(self) -> None:
        span = self.span
        _, end = byte_range(span, span.offset)
        size = os.fstat(span.file.fileno()).st_size
        if self.nbytes and size < end:
            raise ValueError(
                f"{self.location.path} is truncated: it has {size} bytes, and an array of "
                f"{self.dtype} {self.shape} from byte {span.offset} needs {end}. Copy it again."
            )


def open_shared(path: Path) -> IO[bytes]:
    """Open a file of which other hosts write other bytes, perhaps in the same page.

    Linux's NFS client sends the whole page that it has cached, with its stale bytes, unless a
    range of the file is locked or its writes are synchronous.
    """
    file = path.open("r+b", buffering=0)
    answer = byte_locks.ask(file.fileno(), fcntl.F_OFD_SETLK, fcntl.F_RDLCK, byte_locks.SHARING)
    if answer != errno.ENOLCK:  # which is NFS's, without a lock manager
        return file
    file.close()
    return open(os.open(path, os.O_RDWR | os.O_DSYNC), "r+b", buffering=0)


def _starts_with(span: FileSpan, part: FileSpan) -> bool:
    same = (span.offset, span.strides, span.dtype) == (part.offset, part.strides, part.dtype)
    return same and span.shape[1:] == part.shape[1:] and span.shape[:1] >= part.shape[:1]


def packed(layout: Layout, fortran: bool = False) -> Shape:
    """Return the strides of an array without gaps."""
    strides, step = [], layout.dtype.itemsize
    for length in layout.shape if fortran else reversed(layout.shape):
        strides.append(step)
        step *= max(1, length)
    return tuple(strides if fortran else strides[::-1])


def copy_bytes(source: int, start: int, target: int, at: int, count: int) -> None:
    """Copy between two descriptors, in steps short enough for Ctrl-C."""
    done = 0
    while done < count:
        step = min(count - done, 1 << 26)
        try:
            # Where the file system can, this shares the blocks and copies nothing.
            moved = os.copy_file_range(source, target, step, start + done, at + done)
        except (AttributeError, OSError):
            moved = os.pwrite(target, os.pread(source, step, start + done), at + done)
        if not moved:
            raise OSError(errno.EIO, "A file was cut short while it was being copied")
        done += moved


def start_writeback(descriptor: int, start: int, count: int) -> None:
    """This does not wait for the disk, and leaves any error for `fsync` to report."""
    write = 2  # SYNC_FILE_RANGE_WRITE
    libc().sync_file_range(descriptor, ctypes.c_int64(start), ctypes.c_int64(count), write)


def sync_in_steps(path: Path) -> None:
    """No signal ends a wait for the disk, so each is short enough for Ctrl-C."""
    write_and_wait, step = 7, 64 * MIB  # all the flags of sync_file_range
    with path.open("rb") as file, path.open("rb") as witness:
        for start in range(0, path.stat().st_size, step):
            part = map(ctypes.c_int64, (start, step))
            libc().sync_file_range(file.fileno(), *part, write_and_wait)
        os.fsync(witness.fileno())  # each open file is told of an error only once


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def file_in_memory() -> IO[bytes]:
    """A Python from conda is built for so old a C library that it lacks `os.memfd_create`."""
    close_on_exec = 1  # MFD_CLOEXEC
    descriptor = libc().memfd_create(b"gapless", close_on_exec)
    # Where that is refused, this serves too, or else raises the reason.
    return open(descriptor, "r+b") if descriptor >= 0 else tempfile.TemporaryFile()


def lock(file: IO[bytes] | int, how: int) -> bool:
    """Do `flock`. Return False if another holds the lock, and `how` says not to wait."""
    try:
        fcntl.flock(file, how)
    except BlockingIOError:
        return False
    except OSError:
        pass  # the file system has no locks, which is no reason to refuse all output
    return True


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot sync a folder.
        if error.errno != errno.EINVAL:
            raise
    finally:
        os.close(descriptor)
