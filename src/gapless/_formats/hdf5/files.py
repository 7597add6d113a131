"""Opening HDF5 files, and saying why one cannot be read."""

import contextlib
import functools
import importlib
import os
import sys
import traceback
import weakref
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

from gapless._core.extras import install_command, installed, require
from gapless._engine import closing
from gapless._formats import recording_lock
from gapless._formats.locations import DRAFT_SUFFIX, inode
from gapless._formats.plain import file_in_memory
from gapless._formats.urls import Url

_SIGNATURE = b"\x89HDF\r\n\x1a\n"

# By id, and with no callback in Python, which would swallow a Ctrl-C.
_through_python: dict[int, weakref.ref[Any]] = {}


def library() -> Any:
    h5py = require("h5py", "hdf5", "An HDF5 file")
    _register_endings()
    return h5py


@functools.cache
def _register_endings() -> None:
    """Only once h5py is whole: a child would wait for ever for an import that a thread began."""
    os.register_at_fork(after_in_child=_close_in_child)
    # At exit h5py calls HDF5 without its lock, which crashes any thread that is in there.
    closing.go_first_at_exit()


def superblock(path: Path) -> bytes | None:
    """Return the first bytes of a file's superblock, or None if it is no HDF5 file."""
    with path.open("rb") as file:
        # A block of the user's may come first, of 512 bytes times a power of two.
        starts = [0, *(1 << power for power in range(9, path.stat().st_size.bit_length()))]
        for start in starts:
            file.seek(start)
            if (head := file.read(24)).startswith(_SIGNATURE):
                return head
    return None


def is_hdf5(path: Path) -> bool:
    return path.is_file() and superblock(path) is not None


def open_file(path: Path, swmr: bool = False) -> Any:
    h5py = library()
    try:
        if isinstance(path, Url):
            return open_through(path.open(), "r")
        # guard: visited-file-is-not-opened-again
        for file in _open_files() if _is_visiting() else ():
            if file.mode != "r" and file_inode(file) == inode(path):
                # To close a second handle would flush the file.
                return type("Borrowed", (h5py.File,), {"close": lambda _: None})(file.id)
        # guard: growing-recording-is-followed
        if recording_lock.is_held(path):
            # Only in this mode does HDF5 read past the end that the file had as it was opened.
            with contextlib.suppress(OSError):  # this process has it open in another
                return h5py.File(path, "r", swmr=True)
        try:
            return h5py.File(path, "r", swmr=swmr)
        except OSError as error:
            # A file that this process has open already must be opened in the same way.
            if error.errno or not any(file_inode(file) == inode(path) for file in _open_files()):
                raise
            with contextlib.suppress(OSError):
                return h5py.File(path, "r", swmr=swmr, locking=True)
            return h5py.File(path, "r", swmr=swmr, locking=False)
    except BlockingIOError:
        raise ValueError(f"{path} is being written by another program. Close it there.") from None
    except OSError as error:
        if error.errno:
            raise
        # Only from version 3 of the superblock on does HDF5 itself heed the mark.
        if is_marked_open(path, since=3):
            raise ValueError(
                f"{path} is being written by another program, or its writer was killed. Wait for "
                "it to end, or pass a dataset of h5py.File(path, swmr=True) to read what is there "
                "so far. If the writer is gone, run h5clear -s on the file."
            ) from None
        raise ValueError(f"{path} is truncated or damaged ({error}). Copy it again.") from None


def open_through(file: Any, mode: str, **options: Any) -> Any:
    """Open HDF5 over a Python object, which must itself write nothing in a forked child."""
    opened = library().File(file, mode, **options)
    forget = functools.partial(_through_python.pop, id(opened))
    _through_python[id(opened)] = weakref.ref(opened, forget)
    return opened


def _close_in_child() -> None:
    """HDF5 would close our files as a forked child exits.

    It would write what it remembers over the parent's work, or call Python once that has gone.
    """
    lock = library()._objects.phil
    # An older h5py lets a thread that the child lacks hold it.
    if not lock.acquire(blocking=False):
        return
    try:
        # guard: forked-child-closes-hdf5-in-time
        ours = [reference() for reference in list(_through_python.values())]
        # guard: forked-child-spares-hdf5-draft
        ours += map(_detached, filter(_is_draft, _open_files()))
        for file in filter(None, ours):
            with contextlib.suppress(ValueError, RuntimeError, OSError):
                file.close()
    finally:
        lock.release()


def _is_draft(file: Any) -> bool:
    return bool(file.driver == "sec2" and Path(file.filename).parent.name.endswith(DRAFT_SUFFIX))


def _detached(file: Any) -> Any:
    """Put a file of no name behind its descriptor. /dev/null could not be truncated."""
    with file_in_memory() as nowhere:
        os.dup2(nowhere.fileno(), file.id.get_vfd_handle(), inheritable=False)
    return file


def flush(dataset: Any) -> bool:
    """Flush its file and return True, or else flush just the dataset."""
    # guard: visited-file-is-not-flushed
    is_whole = not _is_visiting()
    (dataset.file if is_whole else dataset.id).flush()
    return is_whole


def _is_visiting() -> bool:
    """Within `visititems` and its like, a flush of the file fails and spoils the handle."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    codes = (frame.f_code for stack in stacks for frame, _ in stack)
    return any(code.co_name.startswith("visit") and "h5py" in code.co_filename for code in codes)


def is_marked_open(path: Path, since: int = 0) -> bool:
    """A writer sets flags in the superblock until it closes the file, with or without a lock."""
    head = superblock(path) or b""
    return len(head) == 24 and head[8] >= since and bool(head[20 if head[8] < 2 else 11] & 0b101)


def _open_files() -> Iterator[Any]:
    h5py = library()
    kinds = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_GROUP | h5py.h5f.OBJ_DATASET
    for handle in h5py.h5f.get_obj_ids(types=kinds):
        with contextlib.suppress(ValueError, RuntimeError, OSError):  # another thread closed it
            yield h5py.File(handle)


def live_files() -> set[tuple[int, int] | None]:
    """Return the inodes of the files that this process has open to write, or to follow a writer."""
    found = set()
    for file in _open_files():
        with contextlib.suppress(ValueError, RuntimeError, OSError):
            if file.id.get_intent() != library().h5f.ACC_RDONLY:
                found.add(file_inode(file))
    return found


def file_inode(file: Any) -> tuple[int, int] | None:
    return inode(file.id.get_vfd_handle() if file.driver == "sec2" else file.filename)


def file_path(file: Any) -> Path:
    """Return where an open file is, though the working directory may have changed since."""
    named = Path(file.filename).absolute()
    if inode(named) == file_inode(file):
        return named
    now = Path(os.path.realpath(descriptor_path(file)))
    return now if now.exists() else named


def descriptor_path(file: Any) -> Path:
    return Path(f"/proc/self/fd/{file.id.get_vfd_handle()}")


def identity(node: Any) -> Hashable:
    """Equal for all handles on one dataset or group, by whichever link they were opened."""
    return file_inode(node.file) or node.id.fileno, library().h5o.get_info(node.id).addr


def require_filters(dataset: Any) -> None:
    """Load the filters that a dataset's chunks need."""
    settings, is_loaded = dataset.id.get_create_plist(), library().h5z.filter_avail
    for place in range(settings.get_nfilters()):
        number, _, _, name = settings.get_filter(place)
        if not is_loaded(number) and installed("hdf5plugin"):
            importlib.import_module("hdf5plugin")
        if not is_loaded(number) and _uses_filter(dataset, place):
            called = f" ({name.decode(errors='replace')[:40]!r})" if name else ""
            fix = (
                "hdf5plugin lacks it too. Set HDF5_PLUGIN_PATH to the folder of its plugin."
                if installed("hdf5plugin")
                else f"hdf5plugin has the usual ones. Run: {install_command('hdf5')}"
            )
            raise ValueError(
                f"{dataset.file.filename}::{dataset.name} needs HDF5 filter {number}{called}, "
                f"which is not installed. {fix}"
            )


def _uses_filter(dataset: Any, place: int) -> bool:
    """A writer that lacked an optional filter has skipped it."""
    handle = dataset.id
    return bool(handle.get_num_chunks()) and not handle.get_chunk_info(0).filter_mask >> place & 1
