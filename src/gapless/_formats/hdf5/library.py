"""Reading through HDF5 itself, for what has no coded parts.

On damaged bytes its plugins crash, or make up values. So chunks are first tried here.
"""

import contextlib
import functools
import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np

from gapless._codecs import host, threads
from gapless._codecs.batch import UnsupportedChunk, damaged_chunk, describe_chunk
from gapless._codecs.chunks import Chunks, Part, corners
from gapless._codecs.coding import Bitshuffle, Blosc, Coding, Fletcher32, Lz4Blocks, Step
from gapless._core.dtypes import Array
from gapless._core.sizes import KIB, MIB
from gapless._formats.boxes import Box, lengths
from gapless._formats.hdf5.backing import Backing
from gapless._formats.hdf5.filters import (
    ends_with_bzip2,
    filter_steps,
    keep_size,
    leaves_edges_raw,
    plugin_to_try,
)
from gapless._formats.hdf5.index import fetched
from gapless._formats.hdf5.parts import Opener
from gapless._formats.parts import read_naming
from gapless._formats.stored import Unreadable, is_own_error

_SPARE_DESCRIPTORS = 8  # more than other threads close in a moment
_TRIED_AT_ONCE = 64 * MIB


def read_box(dataset: Any, box: Box, backing: Backing, opener: Opener) -> Array:
    if 0 in lengths(box):
        return np.asarray(dataset[box])
    stored = [pair for pair in backing.walk(box) if pair[0].mappings is None]
    for one, its_box in stored:
        # guard: bitshuffle-plugin-gets-only-sound-chunks
        if one.has_plugin:
            with opener(one) as source:
                try_chunks(source, its_box, one.name)
    if not dataset.is_virtual:
        return _read(dataset, box, backing)
    try:
        return _read_virtual(dataset, box)
    except OSError as error:
        for one, its_box in () if is_own_error(error) else stored:
            with opener(one) as source:
                _read(source, its_box, one)
        raise


def _read(dataset: Any, box: Box, backing: Backing) -> Array:
    settings = dataset.id.get_create_plist()
    numbers = [str(settings.get_filter(place)[0]) for place in range(settings.get_nfilters())]
    means = f" by HDF5's filter {' and '.join(numbers)}" if numbers else ""
    return np.asarray(read_naming(dataset.__getitem__, box, dataset.chunks, backing.name, means))


def _read_virtual(dataset: Any, box: Box) -> Array:
    """HDF5 keeps the sources open, and takes one for missing when it has no descriptor left."""
    values = np.asarray(read_naming(dataset.__getitem__, box, None, ""))
    try:
        with contextlib.ExitStack() as spare:
            # guard: virtual-sources-had-descriptors
            for _ in range(_SPARE_DESCRIPTORS):
                spare.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        raise Unreadable(
            f"{dataset.file.filename}::{dataset.name} has more sources than the limit on open "
            f"files allows ({error.strerror}). Raise that with ulimit -n, or pass its path and "
            "a smaller chunk."
        ) from None
    return values


def try_chunks(dataset: Any, box: Box, name: str) -> None:
    """Undo the filters of a box's chunks as far as the plugins go, and raise if one is damaged."""
    if (first := plugin_to_try(dataset)) is None:
        return
    steps = filter_steps(dataset)
    last = tuple(step for step in steps[first:] if step is not None)
    nbytes = math.prod(dataset.chunks) * dataset.id.get_type().get_size()
    coding = Coding((nbytes,), np.dtype(np.uint8), last)
    # guard: bzip2-plugin-gets-only-whole-streams
    if ends_with_bzip2(dataset):
        attempt: Callable[[Chunks, int], None] = _try_bzip2
    elif len(last) == len(steps[first:]) and not host.obstacle(coding):
        attempt = functools.partial(_try_one, keep_size(steps[:first]))
    else:
        return
    corner = corners(box, dataset.chunks)
    if leaves_edges_raw(dataset):
        corner = corner[(corner + dataset.chunks <= dataset.shape).all(axis=1)]
    count = max(1, _TRIED_AT_ONCE // nbytes)
    for start in range(0, len(corner), count):
        chunks = fetched(dataset, corner[start : start + count], coding, name)
        chunks = chunks._replace(mask=chunks.mask >> first)
        threads.each(functools.partial(attempt, chunks), range(len(chunks.corner)))


def _try_bzip2(chunks: Chunks, number: int) -> None:
    """Its plugin waits for ever for the rest of a stream that is cut short."""
    import bz2  # some builds of Python lack it

    stored, stream = cast(list[bytes], chunks.files)[number], bz2.BZ2Decompressor()
    if not stored or np.take(chunks.mask, number) & 1:
        return
    with contextlib.suppress(OSError):
        stream.decompress(stored, _most_filtered(chunks.coding.nbytes))
    if not stream.eof:
        chunk = describe_chunk(chunks.name, tuple(chunks.corner[number].tolist()))
        raise damaged_chunk(chunk, "its bzip2 stream is not whole, or too long")


def _most_filtered(nbytes: int) -> int:
    """Return a bound on what earlier filters can have made of a chunk."""
    return 2 * nbytes + KIB


def _try_one(keeps_size: bool, chunks: Chunks, number: int) -> None:
    stored, mask = cast(list[bytes], chunks.files)[number], int(np.take(chunks.mask, number))
    coding, corner = chunks.coding, chunks.corner[number : number + 1]
    size = coding.nbytes
    if not stored or mask & 1:
        return
    if not keeps_size:
        # After a filter such as scale-offset, only the plugin's own header has the size.
        stated = _stated_size(coding.steps[0], stored)
        if stated is None or not all(isinstance(step, Fletcher32) for step in coding.steps[1:]):
            return
        size = min(max(1, stated), _most_filtered(size))
    # As bytes in a row, at the chunk's own corner, by which an error names it.
    shape = (*(1,) * (corner.shape[1] - 1), size)
    one = Chunks(replace(coding, chunk=shape), chunks.name, [stored], corner, mask=mask)
    box = tuple(slice(at, at + n) for at, n in zip(corner[0].tolist(), shape, strict=True))
    with contextlib.suppress(UnsupportedChunk):
        host.decode([Part(one, box)], np.empty(shape, np.uint8))


def _stated_size(step: Step, stored: bytes) -> int | None:
    match step:
        case Bitshuffle(codec="lz4" | "zstd") | Lz4Blocks():
            return int.from_bytes(stored[:8], "big")
        case Blosc():
            return int.from_bytes(stored[4:8], "little")
    return None
