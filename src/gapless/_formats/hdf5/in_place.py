"""Adding to a large HDF5 file without a copy of it.

HDF5 has no journal, so it first makes its change on a `Rehearsal`. What is new lies past the
file's end, where no reader looks. If one write of one page then links it in, the file is whole
at every moment. Any other change is left to a copy.
"""

import contextlib
import fcntl
import itertools
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from gapless._core.sizes import MIB
from gapless._formats.appender import write_at
from gapless._formats.hdf5.files import is_marked_open, library, open_file, open_through, superblock
from gapless._formats.plain import copy_bytes, lock
from gapless._formats.versions import version
from gapless._formats.virtual_file import VirtualFile

SMALLEST = 64 * MIB  # bytes, of a file whose copy takes a while
_PAGE = 4096  # a kill cannot divide the write of one, and disks write one at once
_SUPERBLOCK = 48  # its first bytes, which give the file's size and lead to no group
_WHOLE_FILE = "hhqqi4x"  # struct flock

Change = Callable[[Any], None]


def is_worthwhile(path: Path, nbytes: int) -> bool:
    """Under another name, such as a backup's hard link, the file must stay as it is."""
    status = path.stat()
    # guard: file-with-two-names-is-copied
    return status.st_size >= max(SMALLEST, 2 * nbytes) and status.st_nlink == 1


def apply(path: Path, change: Change, folder: Path, commit: bool = True) -> bool:
    """Tell whether `change` can be made to the file where it lies. Without `commit`, only that."""
    before = version(path)
    with path.open("r+b", buffering=0) as file, _spare_file(folder) as spare:
        # guard: file-in-use-is-copied
        if _is_open_here(path) or not _lock_alone(file) or is_marked_open(path):
            return False
        rehearsal = Rehearsal(file, spare)
        with open_through(rehearsal, "r+") as opened:
            change(opened)
        pages = rehearsal.changed_pages()
        # guard: change-of-several-pages-is-copied
        if len(pages) > 1:
            return False
        # guard: file-written-during-its-rehearsal-is-copied
        if version(path) != before:
            return False
        if commit:
            rehearsal.commit(pages)
        return True


def rehearse(path: Path, change: Change, folder: Path) -> None:
    """Raise what `change` would, and leave the file as it is."""
    with (
        path.open("rb") as file,
        _spare_file(folder) as spare,
        open_through(Rehearsal(file, spare), "r+") as opened,
    ):
        change(opened)


@contextlib.contextmanager
def reading(paths: Iterable[Path]) -> Iterator[None]:
    """Have others add to copies of these files, which a run reads with no lock of HDF5's."""
    with contextlib.ExitStack() as closing:
        for path in paths:
            with contextlib.suppress(OSError):
                if path.stat().st_size >= SMALLEST and superblock(path):
                    _lock_range(closing.enter_context(path.open("rb")), fcntl.F_RDLCK)
        yield


def _spare_file(folder: Path) -> IO[bytes]:
    import tempfile  # slow to import, for its random names

    return tempfile.TemporaryFile(dir=folder)


def _is_open_here(path: Path) -> bool:
    """HDF5 would go on showing what it remembers of the file, even with its locks turned off."""
    with open_file(path) as file:
        return bool(library().h5f.get_obj_count(file.id, library().h5f.OBJ_ALL) > 1)


def _lock_alone(file: IO[bytes]) -> bool:
    try:
        _lock_range(file, fcntl.F_WRLCK)
        # On NFS the two kinds of lock are one.
        _lock_range(file, fcntl.F_UNLCK)
    except OSError:
        return False
    return lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _lock_range(file: IO[bytes], how: int) -> None:
    fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack(_WHOLE_FILE, how, os.SEEK_SET, 0, 0, 0))


class Rehearsal(VirtualFile):
    """Looks like the file. Changes go to a sparse `spare`, at the same offsets."""

    def __init__(self, file: IO[bytes], spare: IO[bytes]) -> None:
        self._file, self._spare = file.fileno(), spare.fileno()
        self._size = self._old_size = os.fstat(self._file).st_size
        self._touched: set[int] = set()
        self._error: OSError | None = None

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        self._position = stop = start + len(view)
        edges = [start, *range(start // _PAGE * _PAGE + _PAGE, stop, _PAGE), stop]
        for first, last in itertools.pairwise(edges):
            is_old = first < self._old_size and first // _PAGE not in self._touched
            data = os.pread(self._file if is_old else self._spare, last - first, first)
            view[first - start : last - start] = data.ljust(last - first, b"\0")
        return len(view)

    def write(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        self._position = stop = start + len(view)
        self._size = max(self._size, stop)
        try:
            for page in range(start // _PAGE, -(-min(stop, self._old_size) // _PAGE)):
                if page not in self._touched:
                    self._touched.add(page)
                    write_at(self._spare, self._page(self._file, page), page * _PAGE)
            write_at(self._spare, view, start)
        except OSError as error:
            self._error = error.with_traceback(None)  # HDF5 does not recover from one
        return len(view)

    def changed_pages(self) -> list[int]:
        """Leave out the first page, if only the superblock has changed in it."""
        if self._error is not None:
            raise self._error
        skip = {0: _SUPERBLOCK}
        pairs = ((n, self._page(self._file, n), self._page(self._spare, n)) for n in self._touched)
        return [n for n, old, new in pairs if old[skip.get(n, 0) :] != new[skip.get(n, 0) :]]

    def commit(self, pages: list[int]) -> None:
        """The new bytes come first, then the file's size, and then the link to them."""
        end = self._old_size
        try:
            os.ftruncate(self._spare, self._size)
            copy_bytes(self._spare, end, self._file, end, self._size - end)
            os.fsync(self._file)
        except BaseException:
            os.ftruncate(self._file, end)
            raise
        for page in sorted({*pages} | ({0} & self._touched)):
            write_at(self._file, self._page(self._spare, page), page * _PAGE)
            os.fsync(self._file)

    def _page(self, descriptor: int, page: int) -> bytes:
        """Return as much of a page as the file had."""
        return os.pread(descriptor, min(_PAGE, self._old_size - page * _PAGE), page * _PAGE)
