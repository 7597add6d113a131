"""Encoding one storage chunk. The codecs drop the GIL, so callers do many at once."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from gapless._codecs import coding as steps
from gapless._codecs.coding import Coding, Step
from gapless._core.dtypes import Array
from gapless._core.extras import installed, require
from gapless._native.codecs import crc32c

_ENCODED = steps.Shuffle, steps.Zstd, steps.Blosc, steps.Zlib, steps.Gzip, steps.Lz4, steps.Crc32c
_BLOSC_SHUFFLES = {"none": 0, "byte": 1, "bit": 2}
_BITSHUFFLE_BLOCK = 8192  # bytes, as in the filter itself
_HEADER, _LENGTH = struct.Struct(">QI"), struct.Struct(">I")


def obstacle(coding: Coding) -> str | None:
    """Return why chunks that are coded so must be written by their format's library."""
    for step in coding.steps:
        if not isinstance(step, _ENCODED) and step != steps.Bitshuffle(coding.dtype.itemsize):
            return f"there is no encoder of {type(step).__name__}"
        if isinstance(step, steps.Blosc) and step.codec not in steps.BLOSC_CODECS:
            return f"there is no encoder of {step.codec}"
    return None if installed("imagecodecs") else "imagecodecs is not installed"


def encode(coding: Coding, values: Array) -> memoryview:
    """Values that are fewer than a chunk's, as at an array's edge, are padded."""
    library = require("imagecodecs", "zarr", "Encoding chunks")
    if values.shape != coding.chunk:
        values, part = np.full(coding.chunk, coding.fill_element), values
        values[tuple(map(slice, part.shape))] = part
    stored = np.asarray(values.transpose(coding.axes), coding.dtype, order="C")
    data: Any = stored.reshape(-1).view(np.uint8)
    for step in coding.steps:
        data = _apply(step, data, coding.dtype.itemsize, library)
    return memoryview(data)


def _apply(step: Step, data: Any, item_size: int, library: Any) -> Any:
    match step:
        case steps.Shuffle(width):
            data = np.frombuffer(data, np.uint8)
            whole = len(data) // width * width
            return np.concatenate([data[:whole].reshape(-1, width).T.ravel(), data[whole:]])
        case steps.Bitshuffle(width, "lz4", 0):
            return _bitshuffle(memoryview(data), width, library)
        case steps.Zstd(level):
            return library.zstd_encode(data, level)
        case steps.Zlib(level):
            return library.deflate_encode(data, level)
        case steps.Gzip(level):
            return library.gzip_encode(data, level)
        case steps.Lz4():
            return library.lz4_encode(data, header=True)
        case steps.Crc32c():
            return b"".join([data, struct.pack("<I", crc32c(data))])
        case steps.Blosc(codec, level, shuffle, width, block):
            # imagecodecs takes the width from the dtype, whatever `typesize` says.
            width = width or item_size
            return library.blosc_encode(
                np.frombuffer(data, f"V{1 if len(data) % width else width}"),
                level,
                compressor=codec,
                shuffle=_BLOSC_SHUFFLES[shuffle],
                blocksize=block,
                numthreads=1,
            )
    raise ValueError(f"There is no encoder of {step}.")


def _bitshuffle(view: memoryview, width: int, library: Any) -> bytes:
    """imagecodecs has HDF5's bitshuffle-LZ4 only in its two halves.

    The last few elements, which fill no byte of a bit plane, follow as they are.
    """
    block = _BITSHUFFLE_BLOCK // width // 8 * 8
    whole = len(view) // (8 * width) * 8 * width
    parts: list[Any] = [_HEADER.pack(len(view), block * width), view[whole:]]
    if whole:
        planes = library.bitshuffle_encode(view[:whole], itemsize=width, blocksize=block)
        parts[1:1] = _blocks(planes, block * width, library)
    return b"".join(parts)


def _blocks(planes: bytes, size: int, library: Any) -> Iterator[Any]:
    """HDF5's LZ4 filter frames its blocks alike, but leaves raw those that do not shrink."""
    framed = memoryview(library.lz4h5_encode(planes, blocksize=size))
    first = at = _HEADER.size
    for start in range(0, len(planes), size):
        (length,) = _LENGTH.unpack_from(framed, at)
        end = at + _LENGTH.size + length
        # guard: raw-block-is-encoded-after-all
        if length == min(size, len(planes) - start):
            coded = library.lz4_encode(framed[end - length : end])
            yield from (framed[first:at], _LENGTH.pack(len(coded)), coded)
            first = end
        at = end
    yield framed[first:]
