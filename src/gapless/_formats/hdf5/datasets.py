"""HDF5 datasets as stored arrays: plain, chunked or virtual, and those that the user opened."""

import abc
import contextlib
import functools
import os
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gapless._codecs.chunks import Part
from gapless._codecs.coding import Coding
from gapless._core import h5py_lock, packing
from gapless._core.dtypes import Array, Layout
from gapless._formats.boxes import Box, Region
from gapless._formats.hdf5 import parts as hdf5_parts
from gapless._formats.hdf5.backing import Backing, resolve
from gapless._formats.hdf5.files import (
    descriptor_path,
    file_inode,
    flush,
    identity,
    library,
    live_files,
    open_file,
    open_through,
)
from gapless._formats.hdf5.filters import is_verbatim, plain_offset
from gapless._formats.hdf5.library import read_box
from gapless._formats.hdf5.numbers import as_numbers, dtype_of
from gapless._formats.locations import Location, inode
from gapless._formats.parts import read_parts
from gapless._formats.plain import FileArray, close_with
from gapless._formats.stored import StoredArray, Unreadable, Wrapped, changed
from gapless._formats.versions import version


def stored(location: Location, dataset: Any) -> StoredArray:
    backing = resolve(dataset)
    array: StoredArray
    if _has_sources(dataset):
        array = IndirectDataset(location, dataset, backing)
    else:
        array = plain(dataset) or DecodedDataset(location, dataset, backing)
    files = list(dict.fromkeys([location.path, *backing.files()]))
    array.behind = files if len(files) > 1 else ()
    return array


def _has_sources(dataset: Any) -> bool:
    return bool(dataset.is_virtual or dataset.external)


def _unless_live(versions: dict[str, Hashable], holder: Path) -> dict[str, Hashable]:
    """A file that the caller has open for writing changes with any of its datasets."""
    live = live_files() - {None}
    # HDF5 opens the sources of such a file for writing too, which alone changes them.
    # guard: file-open-for-writing-is-not-watched
    if inode(holder) in live:
        return {}
    return {path: one for path, one in versions.items() if not live or inode(path) not in live}


class _Dataset(StoredArray):
    """A dataset that is read through its coded parts, and otherwise by HDF5."""

    backing: Backing
    _is_indirect = False
    _finder: hdf5_parts.DatasetParts

    @abc.abstractmethod
    def _opened(self) -> contextlib.AbstractContextManager[Any]:
        """Give h5py's dataset."""

    @functools.cached_property
    def codings(self) -> Sequence[Coding]:
        return hdf5_parts.codings(self.backing)

    @contextlib.contextmanager
    def parts(self, box: Box) -> Iterator[list[Part] | None]:
        if not self.codings:
            yield None
            return
        backing = self._current(box)
        yield self._finder.of(backing, box, self._behind)
        # guard: source-stays-during-a-read
        if backing.mappings is not None and not backing.is_in_place(box):
            raise Unreadable(
                f"A source of {self.location} was moved or replaced while it was being read. "
                "Read it again."
            )

    def read(self, box: Box) -> Array:
        return read_parts(self, box, self._read_through_hdf5)

    def _read_through_hdf5(self, box: Box) -> Array:
        with self._opened() as dataset:
            backing = self._current(box)
            values = read_box(dataset, box, backing, self._behind)
            # A source may have gone during the read.
            if (later := self._current(box)) is not backing:
                values = read_box(dataset, box, later, self._behind)
        return as_numbers(values, self.dtype)

    def _current(self, box: Box) -> Backing:
        """HDF5 looks for the files of a virtual dataset, or of external storage, at each read."""
        # guard: sources-are-checked-at-each-read
        if self._is_indirect and not self.backing.is_current(box):
            # This opens the sources to read. Meanwhile HDF5 could not open them to write, as it
            # does for another thread's read of a file that is open for writing.
            with h5py_lock.held(), self._opened() as dataset:
                self.backing = resolve(dataset)
        return self.backing

    @contextlib.contextmanager
    def _behind(self, backing: Backing) -> Iterator[Any]:
        with self._opened() as dataset:
            if backing.identity == self.backing.identity:
                yield dataset
            elif backing.location.path == self.backing.location.path:
                yield dataset.file[backing.location.name]
            else:
                swmr = dataset.file.id.get_intent() & library().h5f.ACC_SWMR_READ
                alone = h5py_lock.held() if dataset.file.mode != "r" else contextlib.nullcontext()
                with alone, open_file(backing.location.path, bool(swmr)) as file:
                    yield file[backing.location.name]

    def _hold(self, dataset: Any) -> BinaryIO:
        """Open the file that holds a dataset, to read it whatever has its name later."""
        file = descriptor_path(dataset.file).open("rb")
        close_with(self, file)
        return file


class WrappedDataset(_Dataset, Wrapped):
    def __init__(self, dataset: Any, written: bool) -> None:
        Wrapped.__init__(self, dataset, Path(dataset.file.filename))
        self.dtype = dataset.dtype if written else dtype_of(dataset)
        # HDF5 caches what it has read, so it would not see bytes written behind its back.
        self._plain = None if written else plain(dataset)
        self.span = None if self._plain is None else self._plain.span
        self.backing = resolve(dataset, written)
        self._is_indirect = _has_sources(dataset) and not written
        self.behind = self.backing.files() if _has_sources(dataset) else ()
        indexed = dataset.file.driver == "sec2" and dataset.file.mode == "r"
        file = self._hold(dataset) if indexed and dataset.chunks else None
        self._finder = hdf5_parts.DatasetParts(file, indexed)

    def _opened(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext(self.array)

    @functools.cached_property
    def identity(self) -> Hashable:  # type: ignore[override]
        return identity(self.array)

    def inode(self) -> tuple[int, int] | None:
        return file_inode(self.array.file)

    def stamps(self) -> list[os.stat_result] | None:
        trusted = self.array.file.mode == "r" and not _has_sources(self.array)
        return super().stamps() if trusted else None

    def regions(self) -> list[Region]:
        return list(self.backing.regions())

    def versions(self) -> dict[str, Hashable]:
        found = {str(path): version(path) for path in self.behind}
        if self.array and self.array.file.driver == "sec2":
            found[str(self.backing.location.path)] = version(self.array.file.id.get_vfd_handle())
        return _unless_live(found, self.backing.location.path)


class PlainDataset(FileArray):
    def versions(self) -> dict[str, Hashable]:
        return _unless_live(super().versions(), self.paths[0])


def plain(dataset: Any) -> FileArray | None:
    """Return a dataset as bytes in a file, if HDF5 would hand them over unchanged."""
    file, layout = dataset.file, Layout(dataset.shape, dtype_of(dataset))
    if file.driver != "sec2" or dataset.shape is None or not is_verbatim(dataset):
        return None
    if file.mode != "r" and not flush(dataset):
        return None
    if (offset := plain_offset(dataset)) is None:
        return None
    # The name may lead elsewhere by now, and a duplicate descriptor would keep HDF5's lock alive.
    own = descriptor_path(file).open("rb")
    return PlainDataset(Location(Path(file.filename).absolute(), dataset.name), own, offset, layout)


class DecodedDataset(_Dataset):
    """HDF5 has the file open only for a moment: a handle that stayed would lock writers out."""

    def __init__(self, location: Location, dataset: Any, backing: Backing) -> None:
        super().__init__(location, dataset.shape, dtype_of(dataset))
        self.chunks, self.backing = dataset.chunks, backing
        self.paths = [Path(dataset.file.filename).absolute()]
        self.file = self._hold(dataset)
        self._finder = hdf5_parts.DatasetParts(self.file)

    def stamps(self) -> list[os.stat_result]:
        return [os.fstat(self.file.fileno())]

    def versions(self) -> dict[str, Hashable]:
        return _unless_live({str(self.paths[0]): version(self.file.fileno())}, self.paths[0])

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        with self._opened_file() as file:
            yield _unchanged(self, file.get(self.backing.location.name))

    @contextlib.contextmanager
    def _opened_file(self) -> Iterator[Any]:
        own = inode(self.file.fileno())
        if inode(self.paths[0]) == own:
            with open_file(self.paths[0]) as file:
                if file_inode(file) == own:
                    yield file
                    return
        # HDF5 opens no path of a file that has lost its name, not even under /proc.
        with (
            open(f"/proc/self/fd/{self.file.fileno()}", "rb") as old,
            open_through(old, "r") as file,
        ):
            yield file


class IndirectDataset(_Dataset):
    """A virtual dataset, or one with external storage."""

    _is_indirect = True

    def __init__(self, location: Location, dataset: Any, backing: Backing) -> None:
        super().__init__(location, dataset.shape, dtype_of(dataset))
        self.backing, self._first = backing, backing
        self._fill = np.asarray(dataset.fillvalue).tobytes()
        holder, settings = Path(dataset.file.filename).absolute(), dataset.id.get_create_plist()
        names = [name for name, *_ in dataset.external or ()]
        if dataset.is_virtual:
            names += map(settings.get_virtual_filename, range(settings.get_virtual_count()))
        found = {holder.parent / name for name in names if os.path.isfile(holder.parent / name)}
        self.paths = [holder, *sorted(found)]
        self._finder = hdf5_parts.DatasetParts()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        with open_file(self.location.path) as file:
            yield _unchanged(self, file.get(self.location.name))

    def regions(self) -> list[Region]:
        return list(self.backing.regions())

    def versions(self) -> dict[str, Hashable]:
        found = {str(path): version(path) for path in self.behind or self.paths}
        holder = self._first.lookups[0]
        if not holder.is_current() and self._maps_as_at_first():
            found[str(holder.found)] = holder.version
        return _unless_live(found, self.paths[0])

    def _maps_as_at_first(self) -> bool:
        """A file that only points to the values may gain another run's result."""
        with contextlib.suppress(ValueError, OSError), self._opened() as dataset:
            same_fill = np.asarray(dataset.fillvalue).tobytes() == self._fill
            is_view = same_fill and dataset.is_virtual
            return bool(is_view and resolve(dataset).mappings == self._first.mappings)
        return False


def _unchanged(array: StoredArray, dataset: Any) -> Any:
    is_dataset = isinstance(dataset, library().Dataset)
    if not is_dataset or (dataset.shape, dtype_of(dataset)) != (array.shape, array.dtype):
        raise changed(array.location)
    array.require_same_packing(lambda: packing.among(dataset.attrs))
    return dataset
