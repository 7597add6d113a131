"""The storage chunks of one call, as native threads take them, and the errors that name one."""

import functools
import os
import threading
from collections.abc import Sequence

import numpy as np

from gapless._codecs import coding as steps
from gapless._codecs import threads
from gapless._codecs.chunks import MISSING, Chunks, Keys, Part
from gapless._core.dtypes import Array, DType, Shape, native, swap_width
from gapless._core.errors import Error
from gapless._core.printing import printable_lines
from gapless._devices import machine
from gapless._devices.device import Device
from gapless._native import codecs
from gapless._native.codecs import Codec, Fault, Framing

_FILE, _OFFSET, _LENGTH, _MASK, _CORNER = range(5)
_FILES_A_THREAD = 8
_LARGEST_CHUNK = (1 << 31) - (1 << 10)  # native sizes have 31 bits, checksums included
_FIXED_STEPS: dict[type, tuple[Framing, Codec]] = {
    steps.Lz4Blocks: (Framing.LZ4_BLOCKS, Codec.LZ4),
    steps.Lz4: (Framing.SIZED, Codec.LZ4),
    steps.Blosc: (Framing.BLOSC, Codec.BLOSC),
    steps.Zstd: (Framing.BARE, Codec.ZSTD),
    steps.Zlib: (Framing.BARE, Codec.ZLIB),
    steps.Gzip: (Framing.BARE, Codec.GZIP),
    steps.Lzf: (Framing.BARE, Codec.LZF),
    steps.Fletcher32: (Framing.FLETCHER32, Codec.RAW),
    steps.Crc32c: (Framing.CRC32C, Codec.RAW),
    steps.Custom: (Framing.BARE, Codec.RAW),
}


class DamagedChunk(Error, ValueError):
    """A storage chunk's bytes are not what its codec makes."""


class UnsupportedChunk(Error, ValueError):
    """A storage chunk may be sound, but this decoder cannot take it."""


def describe_chunk(name: str, corner: Shape) -> str:
    return f"The chunk of {printable_lines(name)} that starts at {corner}"


def damaged_chunk(chunk: str, reason: str, remark: str = "") -> DamagedChunk:
    return DamagedChunk(
        f"{chunk} is damaged, and cannot be decoded: {reason}.{remark} "
        "Copy it again from its source, or leave that part of the array out."
    )


def obstacle(coding: steps.Coding) -> str | None:
    """Return why native code cannot take chunks that are coded so."""
    dtype = coding.dtype
    if dtype.hasobject or (dtype.kind not in "biufc" and not dtype.isnative):
        return f"its dtype is {dtype}"
    if not 0 < coding.nbytes <= _LARGEST_CHUNK:
        return f"its chunks have {coding.nbytes:,} bytes"
    for step in coding.steps:
        if isinstance(step, steps.Shuffle | steps.Bitshuffle) and not 0 < step.width < 1 << 24:
            return f"it is shuffled in elements of {step.width} bytes"
        if isinstance(step, steps.Bitshuffle) and not 0 <= step.block < 1 << 32:
            return f"it is shuffled in blocks of {step.block} elements"
        if isinstance(step, steps.Predictor) and not _suits(step, coding):
            return f"{step} does not suit its chunks"
    return None


def _suits(step: steps.Predictor, coding: steps.Coding) -> bool:
    dtype, row, later = coding.dtype, step.columns * step.samples, coding.steps[1:]
    is_number = dtype.kind in "iuf" and dtype.itemsize <= 8
    has_rows = min(step.columns, step.samples) > 0 and coding.nbytes % (row * dtype.itemsize) == 0
    return is_number and has_rows and bool(later) and step not in later


class Outlines:
    """Remembers where the blocks of chunks lie, for files that do not change meanwhile.

    A box that takes a small part of a chunk then reads only that, but for the first time.
    """

    def __init__(self, grain: int) -> None:
        """Blocks are noted in groups of `grain` decoded bytes or more."""
        self._native, self._narrowing = codecs.Outlines(grain), threading.Lock()

    def narrow(self, batch: codecs.Batch, device: Device) -> None:
        with self._narrowing:
            threads.run(functools.partial(batch.narrow, self._native), device, machine.cores())


class Batch:
    """Chunks are numbered through the parts in order."""

    def __init__(
        self,
        parts: Sequence[Part],
        shape: Shape,
        strides: Shape,
        dtype: DType,
        device: Device,
        outlines: Outlines | None = None,
    ) -> None:
        self.native = codecs.Batch()
        self.names = ChunkNames()
        for part in parts:
            if native(part.chunks.coding.dtype) != dtype:
                raise TypeError(f"{part.chunks.name} cannot be decoded into an array of {dtype}.")
            self._add(part, *part.locate(shape, strides))
        count = min(device.threads, self.native.files // _FILES_A_THREAD)
        threads.run(self.native.survey, device, count)
        self.native.resolve()
        self.check()
        if outlines is not None:
            outlines.narrow(self.native, device)
            self.check()

    def check(self) -> None:
        """Raise the error of the first chunk that has one."""
        if (fault := self.native.fault) is None:
            return
        index, kind, reason, number = fault
        if kind is Fault.SYSTEM:
            raise OSError(number, reason, self.names.file(index))
        if kind is Fault.DAMAGED:
            raise self.names.damaged(index, reason)
        raise UnsupportedChunk(f"{self.names.describe(index)} cannot be decoded here: {reason}.")

    def _add(self, part: Part, origin: int, strides: Shape) -> None:
        chunks, coding, shape = part.chunks, part.chunks.coding, part.shape
        if (reason := obstacle(coding)) is not None:
            raise UnsupportedChunk(f"{chunks.name} cannot be decoded here: {reason}.")
        rows, files = _rows(chunks), chunks.files
        found = self.native.add(
            [_native_step(step, coding.dtype) for step in coding.steps],
            coding.fill_element.tobytes(),
            swap_width(coding.dtype),
            [(a, coding.chunk[a], part.box[a].start, shape[a], strides[a]) for a in coding.axes],
            origin,
            rows,
            os.fsencode(files.prefix) if isinstance(files, Keys) else files,
            files.separator if isinstance(files, Keys) else None,
            chunks.may_be_absent,
        )
        # guard: chunks-must-cover-box
        if found != part.nbytes:
            raise ValueError(f"The chunks given of {chunks.name} do not cover {part.box} once.")
        self.names.add(chunks, rows)


class ChunkNames:
    """Says which chunk a number stands for."""

    def __init__(self) -> None:
        self._parts: list[tuple[Chunks, Array]] = []

    def add(self, chunks: Chunks, rows: Array) -> None:
        self._parts.append((chunks, rows))

    def corner(self, index: int) -> Shape:
        return tuple(self._find(index)[1][_CORNER:])

    def file(self, index: int) -> str:
        chunks, row = self._find(index)
        if isinstance(keys := chunks.files, Keys):
            sides = zip(row[_CORNER:], chunks.coding.chunk, strict=True)
            return keys.prefix + keys.separator.join(str(at // size) for at, size in sides)
        file = None if row[_LENGTH] == MISSING else chunks.files[row[_FILE]]
        return file if isinstance(file, str) else chunks.name

    def describe(self, index: int) -> str:
        name, file = self._find(index)[0].name, self.file(index)
        return describe_chunk(name, self.corner(index)) + ("" if file == name else f", in {file},")

    def damaged(self, index: int, reason: str) -> DamagedChunk:
        used = self._find(index)[0].coding.steps
        names = [type(step).__name__ for step in used if not isinstance(step, steps.Custom)]
        coded = f" It is coded with {' and '.join(names)}." if names else ""
        return damaged_chunk(self.describe(index), reason, coded)

    def _find(self, index: int) -> tuple[Chunks, list[int]]:
        for chunks, rows in self._parts:
            if index < len(rows):
                return chunks, rows[index].tolist()
            index -= len(rows)
        raise IndexError(index)


def _rows(chunks: Chunks) -> Array:
    rows = np.empty((len(chunks.corner), _CORNER + len(chunks.coding.chunk)), np.int64)
    rows[:, _FILE], rows[:, _OFFSET], rows[:, _LENGTH] = chunks.file, chunks.offset, chunks.length
    rows[:, _MASK], rows[:, _CORNER:] = chunks.mask, chunks.corner
    return rows


def _native_step(step: steps.Step, dtype: DType) -> tuple[Framing, Codec, int, int]:
    if isinstance(step, steps.Predictor):
        framing = Framing.FLOAT_PREDICTOR if dtype.kind == "f" else Framing.PREDICTOR
        return framing, Codec.RAW, step.samples * dtype.itemsize, step.columns
    if isinstance(step, steps.Shuffle):
        return Framing.SHUFFLE, Codec.RAW, step.width, 0
    if isinstance(step, steps.Bitshuffle):
        return Framing.BITSHUFFLE, Codec[(step.codec or "raw").upper()], step.width, step.block
    return *_FIXED_STEPS[type(step)], 1, 0
