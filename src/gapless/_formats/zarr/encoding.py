"""Writing the chunks of a Zarr array in a folder, which are encoded on all cores."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gapless._codecs import encoding
from gapless._codecs.coding import Blosc, Coding, Crc32c, Gzip, Lz4, Shuffle, Step, Zlib, Zstd
from gapless._core.dtypes import Array
from gapless._formats.boxes import chunk_box
from gapless._formats.overlap import Overlap
from gapless._formats.plain import start_writeback
from gapless._formats.stored import Box, Cell, cells
from gapless._formats.zarr.library import library, regular_chunks
from gapless._formats.zarr.parts import SHUFFLES, coding_of

# A chunk's bytes, the values of a part of one, or None for one that is left out.
_Prepared: TypeAlias = "memoryview | Array | None"


class ChunkWriter:
    """Leaves to zarr the chunks that are written in part, and codecs that have no encoder here."""

    def __init__(self, array: Any, overlaps: bool = False) -> None:
        """With `overlaps`, a write may leave its last chunks to the next, or to `flush`."""
        self._array, self._coding, self._overlaps = array, _coding(array), overlaps
        self._overlap = Overlap[_Prepared]()

    def write(self, box: Box, values: Array) -> None:
        if self._coding is None:
            self._array[box] = values
            return
        parts = list(cells(box, self._coding.chunk))
        # Two parts of one chunk that were stored at once would each undo the other.
        # guard: shared-zarr-chunk-is-not-held
        may_hold = self._overlaps and all(map(self._is_whole, parts))
        self._overlap.write(parts, values, self._prepare, self._store, may_hold=may_hold)

    def flush(self) -> None:
        self._overlap.flush(self._store)

    def _is_whole(self, cell: Cell) -> bool:
        assert self._coding is not None
        chunk = self._coding.chunk
        return cell.in_array(chunk) == chunk_box(cell.number, chunk, self._array.shape)

    def _prepare(self, cell: Cell, values: Array) -> _Prepared:
        assert self._coding is not None
        # guard: part-of-zarr-chunk-keeps-the-rest
        if not self._is_whole(cell):
            return values
        if not self._array.config.write_empty_chunks and self._is_empty(values):
            return None
        return encoding.encode(self._coding, values)

    def _store(self, cell: Cell, prepared: _Prepared) -> None:
        array = self._array
        assert self._coding is not None
        if isinstance(prepared, np.ndarray):
            array[cell.in_array(self._coding.chunk)] = prepared
            return
        path = array.store.root / array.path / array.metadata.encode_chunk_key(cell.number)
        if prepared is None:
            path.unlink(missing_ok=True)
        else:
            _replace(path, prepared)

    def _is_empty(self, values: Array) -> bool:
        """Bits are compared, so that negative zeros are kept."""
        if self._array.fill_value is None:
            return False
        fill = np.asarray(self._array.fill_value, self._array.dtype)
        if values.flat[:1].astype(fill.dtype).tobytes() != fill.tobytes():
            return False
        return values.astype(fill.dtype).tobytes() == fill.tobytes() * values.size


def _replace(path: Path, data: memoryview) -> None:
    """As zarr does it, so that no reader and no kill finds half a chunk."""
    fresh = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with fresh.open("xb") as file:
            file.write(data)
            file.flush()
            start_writeback(file.fileno(), 0, 0)
        fresh.replace(path)
    except BaseException:
        fresh.unlink(missing_ok=True)
        raise


def _coding(array: Any) -> Coding | None:
    chunks = regular_chunks(array)
    local = type(array.store) is library().storage.LocalStore and not array.read_only
    if not local or not chunks or array.dtype.kind not in "biufc":
        return None
    coding = coding_of(array, chunks, _step)
    if coding is None or encoding.obstacle(coding):
        return None
    return dataclasses.replace(coding, fill=array.fill_value)


def _step(name: str, settings: Mapping[str, Any]) -> Step | None:
    """Unlike a decoder, an encoder must follow every setting."""
    match name, settings:
        case "zstd", {"level": level} if not settings.get("checksum"):
            return Zstd(level)
        case "gzip", {"level": level} if level >= 0:
            return Gzip(level)
        case "zlib", {"level": level} if level >= 0:
            return Zlib(level)
        case "blosc", {"cname": codec, "clevel": level, "shuffle": how} if how in SHUFFLES:
            width, block = settings.get("typesize") or 0, settings.get("blocksize") or 0
            return Blosc(codec, level, SHUFFLES[how], width, block)
        case "shuffle", {"elementsize": width} if width > 0:
            return Shuffle(width)
        case "lz4", _:
            return Lz4()
        case "crc32c", _ if "location" not in settings:
            return Crc32c()
    return None
