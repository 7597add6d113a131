"""Storage chunks that native threads cannot open: their bytes are fetched, and handed over."""

import abc
import contextlib
from collections.abc import Sequence

import numpy as np

from gapless._codecs import host
from gapless._codecs.batch import DamagedChunk
from gapless._codecs.chunks import MISSING, WHOLE_FILE, Chunks, Keys, Part
from gapless._core.dtypes import Array, native
from gapless._formats.boxes import Box, lengths
from gapless._formats.remote import Read, RemoteArray, Wanted, read_ranges, unchanged
from gapless._formats.urls import Request

_LONGEST = 1 << 31  # native sizes have 31 bits


def with_bytes(all_chunks: Sequence[Chunks], read: Read) -> list[Chunks]:
    """Return the same chunks in memory. One call of `read` gets the bytes of all."""
    rows = list(map(_wanted, all_chunks))
    supply = iter(read([one for row in rows for one in row if one is not None]))
    return [
        _in_memory(chunks, row, [one and next(supply) for one in row])
        for chunks, row in zip(all_chunks, rows, strict=True)
    ]


def _wanted(chunks: Chunks) -> list[Wanted | None]:
    count, files = len(chunks.corner), chunks.files
    file, offset, length = (
        np.broadcast_to(column, count).tolist()
        for column in (chunks.file, chunks.offset, chunks.length)
    )
    if isinstance(files, Keys):
        numbers = (chunks.corner // chunks.coding.chunk).tolist()
        keys = [files.prefix + files.separator.join(map(str, row)) for row in numbers]
    else:
        keys = [files[n] if size != MISSING else "" for n, size in zip(file, length, strict=True)]
    if max(length) >= _LONGEST:
        raise _damaged(chunks, length.index(max(length)), "its length is nonsense")
    return list(map(_range, keys, offset, length))


def _range(key: str, offset: int, length: int) -> Wanted | None:
    if length == MISSING:
        return None
    return Wanted(key) if length == WHOLE_FILE else Wanted(key, offset, offset + length or None)


def _in_memory(chunks: Chunks, wanted: list[Wanted | None], found: list[bytes | None]) -> Chunks:
    lost = [n for n, data in enumerate(found) if data is None and wanted[n] is not None]
    if lost and not chunks.may_be_absent:
        raise _damaged(chunks, lost[0], "its file has gone")
    length = np.array([MISSING if data is None else len(data) for data in found])
    stored = [data or b"" for data in found]
    return chunks._replace(files=stored, file=np.arange(len(found)), offset=0, length=length)


def _damaged(chunks: Chunks, row: int, cause: str) -> DamagedChunk:
    corner = tuple(chunks.corner[row].tolist())
    return DamagedChunk(
        f"The chunk of {chunks.name} that starts at {corner} is damaged: {cause}. Copy it again."
    )


class RemoteChunks(RemoteArray):
    """An array whose storage chunks lie in the file behind one URL."""

    @abc.abstractmethod
    def locate(self, box: Box) -> list[Part]:
        """Return parts whose offsets count in that file, whatever their `files` say."""

    def parts(self, box: Box) -> contextlib.AbstractContextManager[list[Part] | None]:
        return contextlib.nullcontext(self._downloaded(box))

    def read(self, box: Box) -> Array:
        values = np.empty(lengths(box), native(self.dtype))
        host.decode(self._downloaded(box), values)
        return values.astype(self.dtype, copy=False)

    def _downloaded(self, box: Box) -> list[Part]:
        with unchanged(self.url):
            parts = self.locate(box)
            found = with_bytes([part.chunks for part in parts], self._read)
        return [part._replace(chunks=chunks) for part, chunks in zip(parts, found, strict=True)]

    def _read(self, wanted: Sequence[Wanted]) -> list[bytes | None]:
        return read_ranges([Request(self.url, *ends) for _, *ends in wanted], required=True)
