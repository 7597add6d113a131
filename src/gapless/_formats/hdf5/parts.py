"""The coded parts behind a box of an HDF5 dataset, through links and virtual datasets."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Collection, Hashable
from typing import Any, BinaryIO

import numpy as np

from gapless._codecs.chunks import MISSING, Chunks, Part, corners
from gapless._codecs.coding import Coding
from gapless._core.dtypes import native
from gapless._formats import recording_lock
from gapless._formats.boxes import Box, lengths, within, without
from gapless._formats.hdf5.backing import Backing
from gapless._formats.hdf5.files import library, live_files
from gapless._formats.hdf5.filters import coding_of
from gapless._formats.hdf5.index import ChunkIndex, can_index, fetched
from gapless._formats.locations import inode
from gapless._formats.parts import filled, part_of, placed
from gapless._formats.stored import changed

Opener = Callable[[Backing], contextlib.AbstractContextManager[Any]]
"""Gives h5py's dataset for the one that is read, or for one behind it."""

# An index costs about a thirtieth as much for each chunk as asking HDF5 for one.
_LISTED_FOR_ONE_FETCHED, _SHORT_LIST = 32, 4096
_CLOCK_TICK_NS = 20_000_000  # two writes within this may leave one time on a file


class DatasetParts:
    """Finds the parts of one dataset, and keeps the indexes of all that is behind it."""

    def __init__(self, file: BinaryIO | None = None, indexed: bool = True) -> None:
        """`file` holds the dataset, whatever has its name. Without `indexed`, HDF5 finds each."""
        self._file, self._indexed = file, indexed
        self._stores: dict[Hashable, _Store] = {}

    def of(self, backing: Backing, box: Box, opener: Opener) -> list[Part] | None:
        """Return None if HDF5 must read any of the box."""
        live = live_files()
        # HDF5 opens the sources of a file that is open for writing in the same way.
        holder = inode(self._file.fileno() if self._file else backing.location.path)
        indexed = self._indexed and holder not in live
        return self._find(opener, live if indexed else None, backing, box)

    def _find(
        self, opener: Opener, live: Collection[Hashable] | None, backing: Backing, box: Box
    ) -> list[Part] | None:
        """`live` has the files that this process is writing. None stands for all."""
        if backing.mappings is not None:
            return _of_virtual(backing, box, functools.partial(self._find, opener, live))
        file = self._file or str(backing.location.path)
        if (store := self._stores.get(backing.identity)) is None:
            # A recording has its lock before it has its name, so no file starts to grow later.
            grows = recording_lock.is_held(backing.location.path)
            store = self._stores.setdefault(backing.identity, _Store(grows))
        if (chunks := store.chunks(backing, box, opener, file, _stamp(file, live))) is None:
            return None
        # A recording lacks no chunk, but HDF5 misses those that move in its index during a read.
        # guard: recordings-chunk-is-never-missing
        if store.grows and np.any(chunks.length == MISSING):
            raise changed(backing.location)
        return [part_of(chunks, box)]


def _of_virtual(
    backing: Backing, box: Box, find: Callable[[Backing, Box], list[Part] | None]
) -> list[Part] | None:
    parts, gaps, dtype = [], [box], native(backing.layout.dtype)
    # guard: later-mapping-counts
    for mapping in reversed(backing.behind(box)):
        if not mapping.plain or native(mapping.source.layout.dtype) != dtype:
            return None
        for shown in filter(None, map(mapping.cropped, gaps)):
            if (found := find(shown.source, shown.source_box)) is None:
                return None
            into = [range(side.start, side.stop) for side in within(shown.box, box)]
            parts += placed(found, lengths(shown.source_box), into)
        gaps = [rest for gap in gaps for rest in without(gap, mapping.box)]
    return parts + [filled(gap, box, dtype, backing.fill) for gap in gaps]


def codings(backing: Backing) -> list[Coding]:
    """Return the distinct codings behind a dataset, or none if HDF5 must read any of it."""
    found = {}
    for one, _ in backing.walk():
        same_type = native(one.layout.dtype) == native(backing.layout.dtype)
        if not same_type or not all(mapping.plain for mapping in one.mappings or ()):
            return []
        if one.mappings is None:
            if one.coding is None:
                return []
            found[one.coding.chunk, one.coding.steps] = one.coding
    return list(found.values())


class _Store:
    """The chunks of one dataset. Its index is built once enough of them have been asked for."""

    def __init__(self, grows: bool) -> None:
        self.grows = grows
        self._index: tuple[Hashable, ChunkIndex] | None = None
        self._asked = 0
        self._written: int | None = None

    def chunks(
        self, backing: Backing, box: Box, opener: Opener, file: BinaryIO | str, stamp: Hashable
    ) -> Chunks | None:
        """`stamp` changes with the file. It is None where nothing is sure to."""
        name = backing.name
        if (index := self._current(stamp)) is None:
            # Under h5py's lock, the index is built only once.
            with opener(backing) as dataset, library()._objects.phil:
                index = self._current(stamp)
                if index is None:
                    if (coding := coding_of(dataset)) is None:
                        return None
                    corner = corners(box, coding.chunk)
                    if not stamp or not self._is_worth_listing(dataset, len(corner)):
                        return fetched(dataset, corner, coding, name)
                    index = ChunkIndex(dataset, coding, file)
                    self._index = stamp, index
        return index.chunks(box, name, file)

    def _current(self, stamp: Hashable) -> ChunkIndex | None:
        kept = self._index
        # guard: index-of-a-changed-file-is-dropped
        return kept[1] if kept is not None and kept[0] == stamp else None

    def _is_worth_listing(self, dataset: Any, count: int) -> bool:
        if dataset.file.id.get_intent() != library().h5f.ACC_RDONLY or not can_index(dataset):
            return False
        if self._written is None:
            self._written = dataset.id.get_num_chunks()
        self._asked += count
        return self._written <= max(_SHORT_LIST, self._asked * _LISTED_FOR_ONE_FETCHED)


def _stamp(file: BinaryIO | str, live: Collection[Hashable] | None) -> Hashable:
    """Return what changes with a file, or None if it is being written, or too new to tell."""
    if live is None:
        return None
    status = os.stat(file if isinstance(file, str) else file.fileno())
    if (status.st_dev, status.st_ino) in live:
        return None
    # guard: file-of-this-moment-has-no-index
    if abs(time.time_ns() - status.st_mtime_ns) < _CLOCK_TICK_NS:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
