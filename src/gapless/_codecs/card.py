"""Decoding on a card: the stored bytes travel, with tables that say what to do with them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gapless._codecs import batch, host, kernels, libraries, nvcomp, threads
from gapless._codecs.batch import Batch, Outlines, UnsupportedChunk
from gapless._codecs.chunks import Part
from gapless._codecs.coding import (
    Bitshuffle,
    Blosc,
    Coding,
    Crc32c,
    Fletcher32,
    Lz4,
    Lz4Blocks,
    Shuffle,
    Step,
    Zstd,
)
from gapless._codecs.packed import StoredChunks
from gapless._core.dtypes import Array, DType, Layout, Shape, native
from gapless._core.errors import MissingExtra
from gapless._core.sizes import GIB, KIB, MIB, format_size
from gapless._devices.device import SMALL, Device
from gapless._devices.gpu import Gpu
from gapless._native.codecs import Packer

# One warp decodes one stream of LZ4, at a small part of the speed of one core.
_LONGEST_STREAM = MIB
_STREAMS_TO_FILL_A_CARD = 2048
_BLOSC_STREAM, _BITSHUFFLE_STREAM = 128 * KIB, 8 * KIB  # by default


class Appetite(NamedTuple):
    nbytes: int
    """How many decoded bytes a call needs to reach its speed."""
    scratch: int
    """The device memory that it takes meanwhile, as a multiple of the decoded bytes."""


def obstacle(coding: Coding, device: Device, asked: bool = False) -> str | None:
    """Return why such chunks are not decoded on the device. `asked` is `decode="device"`."""
    if not isinstance(device, Gpu):
        return "the device is the CPU"
    reason = batch.obstacle(coding) or unfit(coding, asked)
    if reason is None and _codec(coding) == "zstd":
        reason = libraries.lacking(coding) or _lacks_nvcomp(device)
    return reason or kernels.lacking(device)


def appetite(coding: Coding) -> Appetite:
    if _codec(coding) == "zstd":
        return Appetite(3 * GIB // 2, 4)
    stream = _stream_size(coding)
    in_one_pass = stream <= 16 * KIB and Shuffle not in map(type, coding.steps)
    return Appetite(
        min(GIB, max(256 * MIB, _STREAMS_TO_FILL_A_CARD * stream)), int(not in_one_pass)
    )


def pack(
    parts: Sequence[Part],
    shape: Shape,
    dtype: DType,
    device: Device,
    asked: bool = False,
    outlines: Outlines | None = None,
) -> StoredChunks | Array:
    """Read the stored bytes of parts that cover an array, and return them as a leaf of an item.

    A chunk may turn out not to suit the card. The array is then decoded here, unless `asked`.
    """
    assert isinstance(device, Gpu)
    layout = Layout(shape, native(dtype))
    # guard: parts-must-cover-array
    if sum(part.nbytes for part in parts) != layout.nbytes:
        raise ValueError(f"The parts given do not cover an array of shape {shape} once.")
    try:
        return _pack(parts, layout, device, asked, outlines)
    except UnsupportedChunk as error:
        if asked:
            raise UnsupportedChunk(f'{error} Pass decode="auto" or "host".') from None
    array = device.take(*layout)
    host.decode(parts, array, device, outlines)
    return array


def _pack(
    parts: Sequence[Part], layout: Layout, gpu: Gpu, asked: bool, outlines: Outlines | None
) -> StoredChunks:
    shape, dtype = layout
    strides = tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
    zstd = False
    for coding, name, *_ in (part.chunks for part in parts):
        if (reason := obstacle(coding, gpu, asked)) is not None:
            raise UnsupportedChunk(f"{name} cannot be decoded here: {reason}.")
        zstd = zstd or _codec(coding) == "zstd"
    chunks = Batch(parts, shape, strides, dtype, gpu, outlines)
    packer = Packer(chunks.native, zstd and (1 if gpu.kind == "sim" else nvcomp.alignment()))
    stored = packer.stored_size
    # The table travels behind the stored bytes, in one copy. This much holds all usual ones.
    buffer = _take(gpu, stored + layout.nbytes // 128 + 4 * KIB)
    count = gpu.threads if stored > SMALL else 1
    threads.run(functools.partial(packer.read, buffer), gpu, count)
    chunks.check()
    contents = packer.measure()
    if (size := stored + contents.table_size) > len(buffer):
        buffer, read = _take(gpu, size), buffer
        gpu.copy(buffer[:stored], read[:stored])
    packer.write(contents, buffer[stored:size])
    return StoredChunks(buffer[:size], contents, layout, chunks.names)


def _take(gpu: Gpu, nbytes: int) -> Array:
    # Sizes vary from call to call, and each new one would pin buffers of its own.
    step = 1 << nbytes.bit_length() - 2
    return gpu.take((-(-nbytes // step) * step,), np.dtype(np.uint8))


def working_steps(coding: Coding) -> list[Step]:
    """Return the steps that are left once the host has verified the checksums."""
    steps = list(coding.steps)
    while steps and isinstance(steps[-1], Fletcher32 | Crc32c):
        steps.pop()
    return steps


def _codec(coding: Coding) -> str | None:
    """Name the compressor of the last step, or return None if it only shuffles."""
    match working_steps(coding)[-1:]:
        case [] | [Shuffle()]:
            return None
        case [Lz4() | Lz4Blocks() | Blosc(codec="lz4hc")]:
            return "lz4"
        case [Bitshuffle(codec=codec) | Blosc(codec=codec)]:
            return codec
        case other:
            return type(other[0]).__name__.lower()


def _stream_size(coding: Coding) -> int:
    match working_steps(coding)[-1:]:
        case [Bitshuffle(width=width, block=block)]:
            size = width * block or _BITSHUFFLE_STREAM
        case [Blosc(block=block)]:
            size = block or _BLOSC_STREAM
        case [Lz4Blocks(block=block)]:
            size = block or coding.nbytes
        case [Lz4()]:
            size = coding.nbytes
        case _:
            size = 0
    return min(size, coding.nbytes)


def block_size(coding: Coding) -> int:
    """Return about how many decoded bytes of a chunk can be had by themselves, or 0 for none."""
    match working_steps(coding):
        case []:
            return 0 if coding.steps else 1
        case [Blosc(codec="lz4" | "lz4hc" | "zlib" | "zstd", block=block)]:
            return block or _BLOSC_STREAM * coding.dtype.itemsize
        case [Bitshuffle(codec="lz4" | "zstd") | Lz4Blocks()]:
            return _stream_size(coding)
    return 0


def unfit(coding: Coding, asked: bool) -> str | None:
    """Return why no card would take such chunks."""
    match working_steps(coding):
        case [] | [_] | [Shuffle(), Lz4() | Lz4Blocks() | Zstd() | Blosc(shuffle="none")]:
            pass
        case steps:
            return f"no kernel takes {' and then '.join(type(step).__name__ for step in steps)}"
    codec = _codec(coding)
    if codec not in (None, "lz4", "zstd"):
        return f"no kernel takes its codec, {codec}"
    if codec == "zstd" and not asked:
        return 'nvCOMP is not safe on damaged zstd, so it runs only with decode="device"'
    if not asked and (size := _stream_size(coding)) > _LONGEST_STREAM:
        return f"its streams of {format_size(size)} are too few and too long for a card"
    return None


def _lacks_nvcomp(gpu: Gpu) -> str | None:
    try:
        if gpu.kind != "sim":
            nvcomp.alignment()
    except MissingExtra as error:
        return str(error)
    return None
