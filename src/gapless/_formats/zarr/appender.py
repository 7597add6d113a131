"""Recordings in Zarr. Chunks are uncompressed by default, so the last can grow in place."""

import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gapless._core.dtypes import Array, Layout, Shape
from gapless._formats.appender import (
    Appender,
    Column,
    beside,
    items_per_chunk,
    layout_of,
    runs,
    write_at,
)
from gapless._formats.boxes import whole_box
from gapless._formats.plain import libc
from gapless._formats.zarr.encoding import ChunkWriter
from gapless._formats.zarr.library import library

_ENDLESS = 1 << 48
_DIGITS = len(str(sys.maxsize))


class ZarrAppender(Appender):
    """zarr changes the shape before it writes the chunks, so both are written here, in turn."""

    def __init__(
        self,
        place: Path,
        store: Path,
        create: Callable[[Path, Layout, Shape], None],
        install: Callable[[Path], None],
        summarise: Callable[[Path], None],
    ) -> None:
        """`create` makes an array with some chunks, and `install` moves it to `place`.

        `summarise` tells its groups of a change.
        """
        super().__init__(place)
        self._store, self._create = store, create
        self._install, self._summarise = install, summarise
        self._file: io.FileIO | None = None

    def begin(self, firsts: Sequence[Any]) -> None:
        shape, dtype = self._layout = layout_of(firsts[0])
        self._per_chunk = items_per_chunk(self._layout)
        chunks = (self._per_chunk, *(max(1, length) for length in shape))
        with beside(self._store) as new:
            self._create(new, Layout((0, *shape), dtype), chunks)
            metadata = library().open_array(new, mode="r").metadata
            self._key = metadata.encode_chunk_key
            name = "zarr.json" if metadata.zarr_format == 3 else ".zarray"
            self._file = io.FileIO(new / name, "r+")
            text = self._file.read()
            # With room for any length, it is rewritten in place: in one step, on a full disk too.
            self._fields, self._size = json.loads(text), len(text) + _DIGITS
            self._declare(0)
            self._install(new)

    def append(self, columns: Sequence[Column]) -> None:
        count = self.count
        for run in runs(columns[0]) if self._layout.nbytes else ():
            while len(run):
                number, row = divmod(count, self._per_chunk)
                part, run = run[: self._per_chunk - row], run[self._per_chunk - row :]
                self._write(number, row, part)
                count += len(part)
        self._declare(self.count + len(columns[0]))

    def close(self, durably: bool) -> None:
        if self._file is None:
            return
        with self._file:
            # One call for all of the chunks' files.
            if durably:
                libc().syncfs(self._file.fileno())
                os.fsync(self._file.fileno())
        self._summarise(self.place)

    def _write(self, number: int, row: int, part: Array) -> None:
        path = self.place / self._key((number, *(0 for _ in self._layout.shape)))
        if row == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
        with io.FileIO(path, "r+" if row else "w") as file:
            write_at(file.fileno(), part, row * self._layout.nbytes)
            if row == 0 and len(part) < self._per_chunk:
                file.truncate(self._per_chunk * self._layout.nbytes)

    def _declare(self, count: int) -> None:
        assert self._file is not None
        self._fields["shape"][0] = count
        write_at(self._file.fileno(), json.dumps(self._fields).encode().ljust(self._size), 0)
        self.count = count


class EncodingZarrAppender(ZarrAppender):
    """For a codec or chunks of the user's. A chunk that grows is replaced in one step."""

    def begin(self, firsts: Sequence[Any]) -> None:
        super().begin(firsts)
        array = library().open_array(self.place, mode="r+")
        # Only this handle has the room, of which readers know nothing.
        endless = {**array.metadata.to_dict(), "shape": (_ENDLESS, *array.shape[1:])}
        array = library().Array.from_dict(array.store_path, endless)
        self._writer = ChunkWriter(array.with_config({"write_empty_chunks": True}))

    def append(self, columns: Sequence[Column]) -> None:
        count = self.count + len(columns[0])
        if self._layout.nbytes:
            box = (slice(self.count, count), *whole_box(self._layout.shape))
            self._writer.write(box, np.concatenate(runs(columns[0])))
        self._declare(count)
