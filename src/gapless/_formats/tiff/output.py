"""Writing TIFF: tifffile lays out the pages, and the mover or the encoders fill them."""

import contextlib
import functools
import itertools
import math
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gapless._codecs.coding import Coding, Step, Zlib, Zstd
from gapless._core.dtypes import DType, Layout, Shape
from gapless._core.extras import require
from gapless._core.sizes import MIB
from gapless._formats import length_units
from gapless._formats.appender import write_at
from gapless._formats.axis_names import image_axes, letter
from gapless._formats.boxes import grid
from gapless._formats.encoded import ChunkFile, EncodedDraft
from gapless._formats.format import Address
from gapless._formats.locations import Location
from gapless._formats.metadata import Metadata
from gapless._formats.request import json_attributes, spacing_attributes
from gapless._formats.storage_chunks import storage_chunks
from gapless._formats.stored import StoredArray
from gapless._formats.tiff.reading import ReadableTiff
from gapless._formats.tiff.segments import library

_CLASSIC_LIMIT = 2**32 - 2**25  # of offsets, less room for the metadata
_PAGE_HEADER, _SEGMENT_HEADER = 512, 64  # bytes, at most
_STRIP = MIB
_TILE_UNIT, _TILE = 16, 512
_CODECS = {None: None, "gzip": "adobe_deflate", "zstd": "zstd"}
_STEPS: dict[str | None, tuple[Step, ...]] = {None: (), "gzip": (Zlib(),), "zstd": (Zstd(),)}
_RATIONALS = (2.0**-31, 2.0**31)  # the range of a resolution


class Tiff(ReadableTiff):
    options = ("chunks", "axes", "spacing", "attrs")
    compressions = ("gzip", "zstd")

    def prepare(self) -> None:
        request = self.request
        library()
        self.compresses = request.codec is not None
        if request.codec or request.chunks:
            require("imagecodecs", "tiff", "Encoding a TIFF's strips or tiles")
        self._tile()
        self.check_description()

    def check_description(self) -> None:
        json_attributes(self.request.attrs, reserved=("shape", "axes", "truncated"))

    def storage_chunk(self, ndim: int) -> Shape | None:
        chunks = self.request.chunks
        return chunks and (*(1,) * (ndim - len(chunks)), *chunks)

    def stored_dtype(self, dtype: DType) -> DType:
        if dtype.type in (np.longdouble, np.clongdouble):
            self.refuse_dtype(dtype, "float64 or complex128")
        return np.dtype("u1") if dtype == np.bool_ else dtype

    def create(self, path: Path, layout: Layout, grain: Shape, target: Location) -> Address:
        shape, dtype = layout
        metadata = self.describe(layout)
        samples = sample_axis(layout, metadata.axes)
        row = len(shape) - 2 - (samples == -1)
        options = {
            "shape": shape, "dtype": dtype, **_colours(shape, samples),
            **_resolution(metadata, row), **self.description(metadata, shape),
        }  # fmt: skip
        if layout.nbytes and (self.compresses or self.request.chunks):
            self._lay_out_segments(path, layout, grain, row, options)
            return Address(self, path, None, layout)
        big = layout.nbytes + _PAGE_HEADER * math.prod(shape[:-2]) > _CLASSIC_LIMIT
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*zero-size array")
            placed = library().imwrite(path, bigtiff=big, returnoffset=True, **options)
        return Address(self, path, int(placed[0]) if layout.nbytes else 0, layout)

    def describe(self, layout: Layout) -> Metadata:
        return self.request.metadata(layout.shape, colours=True)

    def description(self, metadata: Metadata, shape: Shape) -> dict[str, Any]:
        """Return tifffile's options for it. Its own `axes` are one letter each."""
        names = metadata.axes or ()
        letters = "".join(names).upper()
        fields = {**spacing_attributes(Metadata(names, metadata.spacing, origin=metadata.origin))}
        if names and tuple(letters.lower()) == names and letters.isalpha():
            fields["axes"] = letters
        elif names:
            fields["axis_names"] = list(names)
        return {"ome": False, "metadata": fields | json_attributes(metadata.attrs)}

    def attach(self, address: Address, shared: bool) -> StoredArray:
        if address.offset is not None:
            return super().attach(address, shared)
        layout, request = address.layout, self.request
        opener = functools.partial(TiffChunks, layout=layout, compression=request.codec)
        return EncodedDraft(address.path, layout, opener, request.journalled)

    def finish(self, array: StoredArray) -> None:
        if isinstance(array, EncodedDraft):
            array.finish()

    def _lay_out_segments(
        self, path: Path, layout: Layout, grain: Shape, row: int, options: dict[str, Any]
    ) -> None:
        """Each strip or tile gets one byte, until its own are known."""
        shape = layout.shape
        if row < 0:
            raise ValueError(
                f"A result of shape {shape} is no image, so {self.target} cannot be compressed or "
                "tiled. End out in .h5 or .zarr."
            )
        # Strips would be written in parts by results that are narrower than a row.
        tile = self._tile() or (
            _tile_for(grain[row : row + 2]) if grain[row + 1] < shape[row + 1] else None
        )
        rows = storage_chunks(Layout(shape[row:], layout.dtype), grain[row:], _STRIP)[0]
        sides = tile or (rows, shape[row + 1])
        grid = [-(-length // side) for length, side in zip(shape[row:], sides, strict=False)]
        count = math.prod([*shape[:row], *grid])
        most = count * (Layout((*sides, *shape[row + 2 :]), layout.dtype).nbytes + _SEGMENT_HEADER)
        # Noise grows a little when it is compressed.
        big = most * 1.01 + _PAGE_HEADER * math.prod(shape[:row]) > _CLASSIC_LIMIT
        options |= {"tile": tile} if tile else {"rowsperstrip": rows}
        codec, segments = _CODECS[self.request.codec], itertools.repeat(b"\0")
        library().imwrite(path, segments, bigtiff=big, compression=codec, **options)

    def _tile(self) -> Shape | None:
        chunks = self.request.chunks
        if chunks is None:
            return None
        plane = chunks[:-1] if len(chunks) > 2 and chunks[-1] <= 4 else chunks
        tile = plane[-2:]
        if len(tile) < 2 or math.prod(plane[:-2]) > 1 or any(side % _TILE_UNIT for side in tile):
            raise ValueError(
                f"chunks={chunks} is no TIFF tile. Pass a height and a width that are multiples "
                f"of {_TILE_UNIT}, such as (256, 256)."
            )
        return tile


class TiffChunks(ChunkFile):
    """Strips or tiles follow the pages' headers in any order. `finish` says where each lies."""

    def __init__(self, path: Path, layout: Layout, compression: str | None) -> None:
        self._path, self._end, self._lock = path, path.stat().st_size, threading.Lock()
        with self._tiff("rb") as tiff:
            page = tiff.pages.first
            self.pads, chunk = page.is_tiled, _chunk_of(page, layout.shape)
        self.coding = Coding(chunk, layout.dtype, _STEPS[compression])
        self._offsets, self._sizes = np.zeros((2, *grid(layout.shape, chunk)), np.int64)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with self._path.open("r+b", buffering=0) as self._file:
            yield

    def put(self, number: Shape, data: memoryview) -> None:
        with self._lock:
            offset, self._end = self._end, self._end + data.nbytes
        write_at(self._file.fileno(), data, offset)
        self._offsets[number], self._sizes[number] = offset, data.nbytes

    def get(self, number: Shape) -> bytes:
        return os.pread(self._file.fileno(), self._sizes[number], self._offsets[number])

    def finish(self) -> None:
        with self._tiff("r+b") as tiff:
            word, kind = "Q" if tiff.is_bigtiff else "I", "Tile" if self.pads else "Strip"
            by_page = (part.reshape(len(tiff.pages), -1) for part in (self._offsets, self._sizes))
            for page, offsets, sizes in zip(tiff.pages, *by_page, strict=True):
                page.tags[f"{kind}Offsets"].overwrite(offsets.tolist(), dtype=word)
                page.tags[f"{kind}ByteCounts"].overwrite(sizes.tolist(), dtype=word)

    def _tiff(self, mode: str) -> Any:
        return library().TiffFile(self._path, mode=mode, is_ome=False)


def _chunk_of(page: Any, shape: Shape) -> Shape:
    """Return a strip or tile in the array's axes, of which tifffile ignores those of length 1."""
    _, _, height, width, samples = page.shaped
    row = next(
        axis
        for axis in reversed(range(len(shape) - 1))
        if shape[axis : axis + 2] == (height, width) and math.prod(shape[axis + 2 :]) == samples
    )
    sides = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, width)
    return (*(1,) * row, *sides, *shape[row + 2 :])


def sample_axis(layout: Layout, axes: tuple[str, ...] | None) -> int | None:
    """Return the axis of a pixel's colours, if it has some: -1, or -3 for one plane each."""
    shape, letters = layout.shape, [letter(name) for name in axes or ()]
    if len(shape) < 3 or letters[-1:] in (["x"], ["z"], ["t"]):
        return -3 if letters[-3:] == ["s", "y", "x"] and shape[-3] > 1 else None
    if letters[-1:] == ["s"] or letters[-3:-1] == ["y", "x"]:
        return -1 if shape[-1] > 1 else None
    return -1 if image_axes(shape, True)[-1] == "s" and layout.dtype.kind != "c" else None


def _colours(shape: Shape, samples: int | None) -> dict[str, Any]:
    if samples is None:
        return {"photometric": "minisblack" if len(shape) > 1 else None}
    return {
        "photometric": "rgb" if shape[samples] in (3, 4) else "minisblack",
        "planarconfig": "contig" if samples == -1 else "separate",
    }


def _resolution(metadata: Metadata, row: int) -> dict[str, Any]:
    """Return the tags from which most programs take the size of a pixel."""
    names = (metadata.axes or ())[row : row + 2] if row >= 0 else ()
    found = [length_units.metres(metadata.spacing.get(name)) for name in reversed(names)]
    per_centimetre = [0.01 / size for size in found if size]
    if len(per_centimetre) < 2 or not all(
        _RATIONALS[0] < n < _RATIONALS[1] for n in per_centimetre
    ):
        return {}
    return {"resolution": tuple(per_centimetre), "resolutionunit": "centimeter"}


def _tile_for(grain: Shape) -> Shape:
    """Where it can, a tile divides a result."""
    sides = range(_TILE, 4 * _TILE_UNIT - 1, -_TILE_UNIT)
    return tuple(next((side for side in sides if n % side == 0), _TILE // 2) for n in grain)
