"""A draft in one file whose chunks are encoded on all cores: compressed HDF5 and TIFF."""

import abc
import dataclasses
import math
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np

from gapless._codecs import encoding, host, threads
from gapless._codecs.chunks import Chunks, Part, corners
from gapless._codecs.coding import Coding
from gapless._core.dtypes import Array, Layout, Shape
from gapless._formats.boxes import chunk_box, grid, whole_box, within
from gapless._formats.locations import Location
from gapless._formats.overlap import Overlap
from gapless._formats.piece_log import PieceLog
from gapless._formats.plain import start_writeback, sync_path
from gapless._formats.stored import Box, Cell, StoredArray, box_of, cells, lengths


class ChunkFile(abc.ABC):
    """A file that has been laid out for an array's chunks, and takes them in any order."""

    coding: Coding
    pads = True
    """Whether a chunk at the array's edge is stored at its full size."""

    @abc.abstractmethod
    def opened(self) -> AbstractContextManager[object]:
        """Within this, several threads may call `put` and `get`."""

    @abc.abstractmethod
    def put(self, number: Shape, data: memoryview) -> None: ...

    @abc.abstractmethod
    def get(self, number: Shape) -> bytes: ...

    def finish(self) -> None:  # noqa: B027
        """Called when all chunks are there."""


class EncodedDraft(StoredArray):
    """A whole chunk goes straight to the file. A part of one waits in a log for the rest.

    With a journal all chunks wait there, because a kill could ruin a file that is being changed.
    """

    def __init__(
        self, path: Path, layout: Layout, opener: Callable[[Path], ChunkFile], journalled: bool
    ) -> None:
        super().__init__(Location(path), *layout)
        self._opener, self._journalled, self._file = opener, journalled, opener(path)
        self.chunks = self._chunk = self._file.coding.chunk
        self._log = PieceLog(path, self._chunk)
        self._in_file: set[Shape] = set()
        self._overlap = Overlap[memoryview]()
        self._empty = path.with_suffix(".empty")
        if journalled and not self._empty.exists():
            shutil.copyfile(path, self._empty)
            sync_path(self._empty)

    def __setitem__(self, index: Box, values: Array) -> None:
        parts = list(cells(box_of(index, self.shape), self._chunk))
        with nullcontext() if self._journalled else self._file.opened():
            self._overlap.write(
                parts,
                values,
                self._encode,
                self._store,
                # A journal takes a result for written when this returns.
                may_hold=not self._journalled,
                # One core sends the results before to the disk, while the others encode this one.
                meanwhile=[self._start_writeback],
            )

    def read(self, box: Box) -> Array:
        self._flush()
        values = np.empty(lengths(box), self.dtype)

        def read_cell(cell: Cell) -> None:
            values[cell.in_box] = self._values(cell.number)[cell.in_chunk]

        with self._file.opened() if self._in_file else nullcontext():
            threads.each(read_cell, list(cells(box, self._chunk)))
        return values

    def sync(self) -> None:
        self._flush()
        if self._journalled:
            self._log.sync()
        sync_path(self.location.path)

    def finish(self) -> None:
        """Make the file whole. After a kill, this can be done again."""
        self._flush()
        if not self._journalled:
            self._fill(self._file)
            return
        filled = self.location.path.with_name("filled.partial")
        shutil.copyfile(self._empty, filled)
        self._fill(self._opener(filled))
        sync_path(filled)
        filled.replace(self.location.path)

    def _flush(self) -> None:
        if self._overlap.is_holding:
            with self._file.opened():
                self._overlap.flush(self._store)

    def _fill(self, file: ChunkFile) -> None:
        numbers = np.ndindex(grid(self.shape, self._chunk))
        waiting = [number for number in numbers if number not in self._in_file]
        with file.opened():
            threads.each(lambda number: file.put(number, self._stored(number)), waiting)
        file.finish()

    def _start_writeback(self) -> None:
        if self._journalled:
            self._log.start_writeback()
            return
        with self.location.path.open("rb") as file:
            start_writeback(file.fileno(), 0, 0)

    def _encode(self, cell: Cell, values: Array) -> memoryview:
        box, chunk = cell.in_array(self._chunk), self._box(cell.number)
        return encoding.encode(self._coding(box, chunk), values)

    def _store(self, cell: Cell, data: memoryview) -> None:
        box, chunk = cell.in_array(self._chunk), self._box(cell.number)
        # guard: journalled-file-is-not-changed
        if box == chunk and not self._journalled:
            self._file.put(cell.number, data)
            self._in_file.add(cell.number)
        else:
            self._log.add(box, data)

    def _stored(self, number: Shape) -> memoryview:
        """Return the bytes of a chunk that is in the log."""
        chunk, pieces = self._box(number), self._log.pieces(number)
        # guard: lost-piece-is-noticed
        if sum(math.prod(lengths(box)) for box, _ in pieces) != math.prod(lengths(chunk)):
            raise ValueError(
                f"{self.location.path.parent} has lost a part of the result. "
                "Remove that folder, and run again."
            )
        if len(pieces) == 1:
            return memoryview(pieces[0][1])
        return encoding.encode(self._coding(chunk, chunk), self._assembled(chunk, pieces))

    def _values(self, number: Shape) -> Array:
        chunk = self._box(number)
        if number in self._in_file:
            return self._assembled(chunk, [(chunk, self._file.get(number))])
        return self._assembled(chunk, self._log.pieces(number))

    def _assembled(self, chunk: Box, pieces: list[tuple[Box, bytes]]) -> Array:
        values = np.zeros(lengths(chunk), self._file.coding.dtype)  # in netCDF, not bool
        for box, data in pieces:
            coding, own = self._coding(box, chunk), whole_box(lengths(box))
            stored = Chunks(coding, str(self.location), [data], corners(own, coding.chunk))
            host.decode([Part(stored, own)], values[within(box, chunk)])
        return values

    def _coding(self, box: Box, chunk: Box) -> Coding:
        if box == chunk and self._file.pads:
            return self._file.coding
        return dataclasses.replace(self._file.coding, chunk=lengths(box))

    def _box(self, number: Shape) -> Box:
        return chunk_box(number, self._chunk, self.shape)
