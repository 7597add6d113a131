"""Recordings in HDF5, which has no journal: a kill or a full disk during a flush can ruin a file.

Its own remedy, SWMR, leaves a file that no reader opens before `h5clear` has run. So HDF5 writes
through `OrderedFile`, which lets no change reach the disk before all that it refers to.
"""

import contextlib
import io
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gapless._codecs import encoding, threads
from gapless._codecs.coding import Bitshuffle, Coding, Lz4Blocks
from gapless._core.dtypes import Layout
from gapless._core.extras import require
from gapless._core.sizes import MIB
from gapless._formats import recording_lock
from gapless._formats.appender import (
    Appender,
    Column,
    items_per_chunk,
    layout_of,
    replacing,
    runs,
    write_at,
)
from gapless._formats.boxes import whole_box
from gapless._formats.hdf5 import labels as hdf5_labels
from gapless._formats.hdf5.chunks import CHUNK, coding_for, filters
from gapless._formats.hdf5.files import library, open_file, open_through
from gapless._formats.plain import start_writeback, sync_path
from gapless._formats.request import Request
from gapless._formats.storage_chunks import storage_chunks
from gapless._formats.stored import Cell, cells
from gapless._formats.virtual_file import VirtualFile

# A kill can end a write only between two pages, so each node of the chunks' index gets its own.
_OPTIONS = {
    "libver": "earliest", "rdcc_nbytes": 0, "alignment_threshold": 2048, "alignment_interval": 4096
}  # fmt: skip
_NODE, _LEVEL = b"TREE", 5  # how such a node begins, and where it gives its height
_UNFILTERED = 1  # as a chunk's mask


class Hdf5Appender(Appender):
    def __init__(self, place: Path, names: Sequence[str], requests: Sequence[Request]) -> None:
        super().__init__(place)
        self._names, self._requests = names, requests
        for request in requests:
            # guard: compressed-chunk-is-recorded-once
            if request.codec and request.chunks and request.chunks[0] > 1:
                raise ValueError(
                    f"With chunks={request.chunks}, a compressed chunk of {place} would be written "
                    "again for each item, which a crash could ruin. Pass 1 as its first length, "
                    "or record in .zarr."
                )
        self._disk: OrderedFile | None = None
        self._file: Any = None
        self._lock = contextlib.ExitStack()

    def begin(self, firsts: Sequence[Any]) -> None:
        kept = list(map(_kept_filter, firsts, self._requests))
        self._codings = [v.coding if f else None for v, f in zip(firsts, kept, strict=True)]
        with replacing(self.place) as new:
            self._disk = OrderedFile(new)
            with open_through(self._disk, "w", **_OPTIONS) as file:
                for each in zip(self._names, firsts, kept, self._requests, strict=True):
                    _create(file, *each)
            self._disk.commit(())
            # Before the file has its name: a reader asks only once whether it will grow.
            self._lock.enter_context(recording_lock.held(new))

    def append(self, columns: Sequence[Column]) -> None:
        assert self._disk is not None
        count = self.count + len(columns[0])
        try:
            if self._file is None:
                self._open()
            tracks = zip(self._datasets, self._codings, self._requests, columns, strict=True)
            for dataset, coding, request, column in tracks:
                dataset.id.set_extent((count, *layout_of(column[0]).shape))
                if request.codec and not coding:
                    self._encode(dataset, request.codec, column)
                else:
                    self._write(dataset, coding, column)
            self._file.flush()
            self._disk.commit(self._headers)
        except BaseException:
            self._abandon()
            raise
        self.count = count

    def close(self, durably: bool) -> None:
        if self._disk is None:
            return
        with self._lock, self._disk.file as file:
            self._abandon()
            if durably:
                os.fsync(file.fileno())
                sync_path(self.place.parent)

    def _open(self) -> None:
        h5py = library()
        self._file = open_through(self._disk, "r+", **_OPTIONS)
        self._datasets = [self._file[name] for name in self._names]
        self._headers = {h5py.h5o.get_info(dataset.id).addr for dataset in self._datasets}

    def _write(self, dataset: Any, coding: Coding | None, column: Column) -> None:
        layout, at = layout_of(column[0]), self.count
        origin, write_chunk = (0,) * len(layout.shape), dataset.id.write_direct_chunk
        if coding:
            for at, value in enumerate(column, self.count):
                # guard: chunks-are-recorded-as-they-came
                if getattr(value, "coding", None) == coding:
                    write_chunk((at, *origin), value.data)
                else:
                    write_chunk((at, *origin), _bytes(runs([value])[0]), _UNFILTERED)
        elif layout.nbytes:
            for run in runs(column):
                if len(run) == 1 and run.shape == dataset.chunks:
                    write_chunk((at, *origin), _bytes(run))
                else:
                    dataset[at : at + len(run)] = run
                at += len(run)

    def _encode(self, dataset: Any, codec: str, column: Column) -> None:
        coding, encoded = coding_for(dataset, codec), {}
        items = enumerate((item for run in runs(column) for item in run), self.count)
        parts = [
            (at, item[None], cell) for at, item in items
            for cell in cells(whole_box((1, *item.shape)), coding.chunk)
        ]  # fmt: skip

        def encode(part: tuple[int, Any, Cell]) -> None:
            at, item, cell = part
            corner = (at, *(side.start for side in cell.in_box[1:]))
            encoded[corner] = encoding.encode(coding, item[cell.in_box])

        threads.each(encode, parts)
        for corner in sorted(encoded):
            dataset.id.write_direct_chunk(corner, encoded[corner])

    def _abandon(self) -> None:
        """Go back to the last commit."""
        assert self._disk is not None
        file, self._file, self._datasets = self._file, None, []
        try:
            if file is not None:
                file.close()
        finally:
            self._disk.roll_back()


def refuse_to_lose(path: Path, names: Collection[str]) -> None:
    """A recording takes a whole file, which must hold nothing but the datasets that it names."""
    groups = {str(parent) for name in names for parent in Path(name).parents}
    with open_file(path) as file:
        for group in sorted(groups):
            node = file.get(group)
            for member in node if isinstance(node, library().Group) else ():
                # guard: recording-spares-other-datasets
                if (name := str(Path(group, member))) not in {*names, *groups}:
                    raise FileExistsError(
                        f"{path} also holds {name!r}, and a recording needs a file of its own, "
                        "which a crash cannot harm. Pass another path."
                    )


def _bytes(array: Any) -> Any:
    return array.reshape(-1).view(np.uint8)


def _kept_filter(first: Any, request: Request) -> dict[str, Any] | None:
    """Frames that come compressed stay so, unless something else was asked for."""
    coding = getattr(first, "coding", None)
    asked = (
        coding and request.codec == "lz4" and coding.steps == (Bitshuffle(coding.dtype.itemsize),)
    )
    return (
        _filter(coding)
        if (asked or request.compression == "default") and not request.chunks
        else None
    )


def _filter(coding: Coding | None) -> dict[str, Any] | None:
    """Return h5py's options for the filter that makes such chunks, if there is one."""
    if coding is None or not coding.dtype.isnative:
        return None
    match coding.steps:
        case [Bitshuffle(width=coding.dtype.itemsize, codec=str(codec))]:
            return dict(_plugins().Bitshuffle(cname=codec))
        case [Lz4Blocks(block=block)]:
            return dict(_plugins().LZ4(min(block, coding.nbytes, 1 << 30)))
    return None


def _plugins() -> Any:
    return require("hdf5plugin", "hdf5", "Recording a detector's frames in HDF5")


def _create(
    file: Any, name: str, first: Any, options: dict[str, Any] | None, request: Request
) -> None:
    shape, dtype = layout = layout_of(first)
    item = tuple(length or 1 for length in shape)
    count = 1 if options or request.codec else items_per_chunk(layout)
    if asked := request.chunks_for((0, *shape)):
        count, item = asked[0], tuple(map(min, asked[1:], item))
    elif request.codec and not options:
        item = storage_chunks(Layout(item, dtype), item, CHUNK)
    dataset = file.create_dataset(
        name, (0, *shape), dtype, maxshape=(None, *(length or None for length in shape)),
        chunks=(count, *item), track_times=False, **(options or filters(request.codec)),
    )  # fmt: skip
    hdf5_labels.label(dataset, request.metadata(dataset.shape, dtype=dtype))


class OrderedFile(VirtualFile):
    """What lies past the last commit is written at once. Changes of the rest wait for the next.

    It raises nothing at HDF5, which does not recover from a failed write. `commit` does.
    """

    def __init__(self, path: Path) -> None:
        self.file = io.FileIO(path, "x+")
        self._position = self._size = self._committed = 0
        self._held: list[tuple[int, bytes]] = []
        self._error: OSError | None = None
        self._pid = os.getpid()

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        view[:] = os.pread(self.file.fileno(), len(view), start).ljust(len(view), b"\0")
        for offset, data in self._held:
            first, last = max(start, offset), min(start + len(view), offset + len(data))
            if first < last:
                view[first - start : last - start] = data[first - offset : last - offset]
        self._position += len(view)
        return len(view)

    def write(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        # guard: hdf5s-changes-wait-for-commit
        if start < self._committed or not self._write_now(view, start):
            self._held.append((start, bytes(view)))
        self._position += len(view)
        self._size = max(self._size, self._position)
        return len(view)

    def commit(self, headers: Collection[int]) -> None:
        """`headers` are the offsets of the datasets' headers, which give their lengths."""
        if self._error is not None:
            raise self._error
        self.file.truncate(self._size)
        if self._size - self._committed >= MIB:
            start_writeback(self.file.fileno(), self._committed, self._size - self._committed)
        held, self._held, self._committed = dict(self._held), [], self._size
        # guard: hdf5s-changes-are-ordered
        for offset in sorted(held, key=lambda offset: _turn(offset, held[offset], headers)):
            write_at(self.file.fileno(), held[offset], offset)

    def roll_back(self) -> None:
        self._held, self._error, self._size = [], None, self._committed
        self.file.truncate(self._committed)

    def _write_now(self, view: memoryview, start: int) -> bool:
        # HDF5 flushes the file as a forked child closes it.
        if self._error is not None or self._pid != os.getpid():
            return False
        try:
            write_at(self.file.fileno(), view, start)
        except OSError as error:
            self._error = error.with_traceback(None)  # which would hold HDF5's buffer
        return self._error is None


def _turn(offset: int, data: bytes, headers: Collection[int]) -> tuple[int, int]:
    """The superblock says how large the file is. A node may shed entries once its parent knows."""
    if offset in headers:
        return 3, 0
    if data.startswith(_NODE) and len(data) > _LEVEL:
        return 2, -data[_LEVEL]
    return (0, 0) if offset == 0 else (1, 0)
