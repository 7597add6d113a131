"""TIFF pages that are compressed or scattered. Only the strips and tiles asked for are read."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gapless._codecs import host
from gapless._codecs.chunks import MISSING, Chunks, Part, corners
from gapless._codecs.coding import Coding, Custom, Predictor, Step, Zlib, Zstd
from gapless._core.dtypes import Array, DType, Layout, Shape, native
from gapless._core.sizes import GIB
from gapless._formats.boxes import Box, grid, intersection, lengths, whole_box, without
from gapless._formats.downloads import RemoteChunks
from gapless._formats.locations import Location
from gapless._formats.parts import part_of
from gapless._formats.pinned import Pinned
from gapless._formats.plain import FileArray, packed
from gapless._formats.remote import plain_array
from gapless._formats.stored import StoredArray
from gapless._formats.tiff.directories import with_own_tags
from gapless._formats.tiff.segments import (
    NO_DATA,
    Decode,
    decoder,
    may_be_sparse,
    no_data,
    obstacle,
    segment_shape,
)
from gapless._formats.urls import Url

# By TIFF's numbers for kinds of compression.
_STEPS: dict[int, Step] = {
    8: Zlib(),
    32946: Zlib(),
    34926: Zstd(),
    50000: Zstd(),
}
_as_path = functools.lru_cache(maxsize=1)(Path)  # pages that share one hash and compare quickly


class Page(NamedTuple):
    """All that is needed to read a page once its file has been closed."""

    path: Path
    shape: Shape  # tifffile's five axes: planes, depth, rows, columns, samples
    dtype: DType
    segment: Shape  # of a strip or a tile
    offsets: Sequence[int] | Array
    counts: Sequence[int] | Array
    decode: Decode | None  # None: the numbers lie as they are, from `offsets[0]` on
    fill: Any
    steps: tuple[Step, ...] | None = None
    """What native threads undo in a whole segment, if they can do without `decode`."""

    @classmethod
    def of(cls, page: Any, tiff: Any, models: "dict[Hashable, Page] | None" = None) -> "Page":
        """`models` keeps the first of the pages that are stored alike, to spare the others work."""
        if page is None:
            raise ValueError(f"{tiff.filehandle.path} lacks some of its pages. Copy it again.")
        key, file = page.keyframe, page.parent.filehandle
        path, shape = _as_path(file.path), tuple(key.shaped)
        dtype = key.dtype.newbyteorder(page.parent.byteorder)
        offsets, counts = page.dataoffsets, page.databytecounts
        end = max(map(sum, zip(offsets, counts, strict=False)), default=math.inf)
        if end > file.size:
            raise ValueError(
                f"{path} is truncated: it has {file.size} bytes, and a page ends at byte {end}. "
                "Copy it again."
            )
        # A lone plain strip needs no count, and some programs give none.
        if key.is_final and len(offsets) == 1 and offsets[0] and not any(counts):
            counts, end = (key.nbytes,), offsets[0] + key.nbytes
        _require_segments(path, key, offsets, counts)
        if key.is_final and all(offsets) and sum(counts) == end - offsets[0] == key.nbytes:
            rows = shape[2] if key.nbytes <= GIB else 1  # native sizes have 31 bits
            return cls(path, shape, dtype, (1, 1, rows, *shape[3:]), offsets[:1], (), None, 0, ())
        models = {} if models is None else models
        alike = key.hash, page.jpegtables, key.tags.valueof(NO_DATA)
        if alike not in models:
            if reason := obstacle(key):
                raise ValueError(
                    f"{path} is stored with {reason}, which tifffile and imagecodecs cannot "
                    "decode. Save it with Deflate and no predictor, as with gdal_translate."
                )
            coding = decoder(key, page.jpegtables), no_data(key), _steps(key)
            models[alike] = cls(path, shape, dtype, segment_shape(key), (), (), *coding)
        return models[alike]._replace(
            path=path, offsets=np.array(offsets, np.int64), counts=np.array(counts, np.int64)
        )

    @property
    def kind(self) -> Hashable:
        """Equal for pages whose segments can be the chunks of one part."""
        return self.dtype, self.segment, self.steps, repr(self.fill)

    def locate(self, numbers: Array) -> tuple[Array, Array]:
        """Return the offsets and lengths of some segments."""
        if self.decode is None:
            size = math.prod(self.segment) * self.dtype.itemsize
            return self.offsets[0] + numbers * size, np.full(len(numbers), size)
        counts = np.take(self.counts, numbers)
        return np.take(self.offsets, numbers), np.where(counts, counts, MISSING)


def _steps(key: Any) -> tuple[Step, ...] | None:
    as_numpy_has_them = key.bitspersample == 8 * key.dtype.itemsize and key.sampleformat != 5
    if key.fillorder != 1 or key.is_subsampled or not as_numpy_has_them:
        return None
    if key.compression not in _STEPS or key.predictor not in (1, 3 if key.dtype.kind == "f" else 2):
        return None
    segment = segment_shape(key)
    predicted = () if key.predictor == 1 else (Predictor(*segment[-2:]),)
    steps = (*predicted, _STEPS[key.compression])
    return None if host.obstacle(Coding(segment, key.dtype, steps)) else steps


def _require_segments(path: Path, key: Any, offsets: Sequence[int], counts: Sequence[int]) -> None:
    plain = key.is_final and len(offsets) == 1
    needed = 1 if plain else math.prod(grid(key.shaped, segment_shape(key)))
    whole = min(len(offsets), len(counts)) >= needed
    if not all(offsets[:needed]) or not all(counts[:needed]):
        # A segment that was left out on purpose has neither an offset nor a count.
        pairs = zip(offsets, counts, strict=False)
        whole &= may_be_sparse(key) and all(bool(start) == bool(count) for start, count in pairs)
    elif key.is_final:
        whole &= sum(counts) >= key.nbytes
    # guard: missing-tiff-segment-is-refused
    if not whole:
        raise ValueError(
            f"{path} is truncated or damaged: a page lacks some of its strips or tiles, or part "
            "of one. Copy it again, or have the program that wrote it finish."
        )


class _Places(NamedTuple):
    """How an array's axes stand for those of its pages."""

    outer: Shape  # along which the pages follow one another
    full: Shape  # those, and then a page's five
    moving: list[int]  # the array's axes that are longer than 1

    def of(self, corner: Array, page: Page) -> tuple[Array, Array]:
        """Return the numbers of the pages, and of the segments in them, that start at corners."""
        full = np.zeros((len(corner), len(self.full)), np.int64)
        full[:, np.greater(self.full, 1)] = corner[:, self.moving]
        counts = grid(page.shape, page.segment)
        full[:, -5:] //= page.segment
        flat = np.ravel_multi_index(tuple(full.T), (*self.outer, *counts))
        return np.divmod(flat, math.prod(counts))


def _decode(pages: Sequence[Page], places: _Places, data: bytes, corner: Shape) -> Array:
    """Do as `_Places.of` for one segment, which is far quicker without NumPy, and decode it."""
    supply = (corner[axis] for axis in places.moving)
    full = [next(supply) if length > 1 else 0 for length in places.full]
    page = pages[_flat(full[:-5], places.outer)]
    place = map(operator.floordiv, full[-5:], page.segment)
    assert page.decode is not None
    pixels = page.decode(data, _flat(place, grid(page.shape, page.segment)))[np.newaxis]
    pixels = pixels[tuple(slice(None) if length > 1 else 0 for length in page.shape)]
    sides = dict(zip(places.moving[len(places.outer) :], pixels.shape, strict=True))
    return pixels.reshape([sides.get(axis, 1) for axis in range(len(corner))])


def _flat(place: Iterable[int], shape: Shape) -> int:
    number = 0
    for at, length in zip(place, shape, strict=True):
        number = number * length + at
    return number


class PagedTiff(StoredArray):
    holds_files = False

    def __init__(self, location: Location, layout: Layout, pages: Sequence[Page]) -> None:
        super().__init__(location, layout.shape, native(layout.dtype))
        self._pages = pages
        self.paths = list(dict.fromkeys(page.path for page in pages))
        self._pinned = Pinned(() if isinstance(location.path, Url) else self.paths)
        # Axes of length 1 come and go between a series and its pages. The others correspond.
        self._moving = [axis for axis, length in enumerate(self.shape) if length > 1]
        inner = [length for length in pages[0].shape if length > 1]
        outer = [self.shape[axis] for axis in self._moving[: len(self._moving) - len(inner)]]
        if outer + inner != [n for n in self.shape if n > 1] or math.prod(outer) != len(pages):
            raise ValueError(
                f"{location} says that its shape is {self.shape}, which its {len(pages)} pages of "
                f"shape {tuple(inner)} do not make up. If it is truncated, copy it again."
            )
        if len({(page.shape, native(page.dtype)) for page in pages}) > 1:
            raise ValueError(
                f"{location} has pages of several shapes or types in one series. "
                "If one of its files is truncated, copy it again."
            )
        self._outer = tuple(outer)
        self._full = (*outer, *pages[0].shape)
        self._places = _Places(self._outer, self._full, self._moving)
        if any(page.decode for page in pages):
            self.chunks = self._to_own_axes((1,) * len(outer) + pages[0].segment, 1)

    def even_strides(self) -> Shape | None:
        """Return the array's strides, if its pages are plain and evenly spaced in one file."""
        gaps = set(np.diff([page.offsets[0] for page in self._pages]).tolist()) or {1}
        if self.chunks or len(self.paths) > 1 or len(gaps) > 1 or min(gaps) <= 0:
            return None
        gap = gaps.pop()
        outer = [gap * step for step in packed(Layout(self._outer, np.dtype("u1")))]
        return self._to_own_axes((*outer, *packed(Layout(self._pages[0].shape, self.dtype))), 0)

    def require_same_layout(self) -> None:
        self._pinned.require_same()

    @functools.cached_property
    def codings(self) -> Sequence[Coding]:
        kinds = {page.kind: page for page in self._pages}
        return [self._coding(page, page.steps) for page in kinds.values()]

    def parts(self, box: Box) -> contextlib.AbstractContextManager[list[Part]]:
        return contextlib.nullcontext(self._parts(box))

    def read(self, box: Box) -> Array:
        values = np.empty(lengths(box), self.dtype)
        host.decode(self._parts(box), values)
        return values

    def _parts(self, box: Box) -> list[Part]:
        parts = []
        for run, page in self._runs(box):
            # Segments at the edges may be stored short or padded, which only `decode` allows for.
            sides = zip(self._full[-5:], page.segment, strict=True)
            whole = self._to_own_axes((*self._outer, *(n - n % size for n, size in sides)), 1)
            fits = page.steps is not None and all(map(operator.le, page.segment, page.shape))
            inner = intersection(run, whole_box(whole)) if fits else None
            if inner is not None:
                parts.append(part_of(self._chunks(inner, page, page.steps), inner, box))
            rest = [run] if inner is None else without(run, inner)
            parts += [part_of(self._chunks(edge, page, None), edge, box) for edge in rest]
        return parts

    def _runs(self, box: Box) -> Iterator[tuple[Box, Page]]:
        """Split a box into parts whose pages are of one kind, each with its first page."""
        axes = self._moving[: len(self._outer)]
        places = list(itertools.product(*(range(box[a].start, box[a].stop) for a in axes)))
        numbers = np.arange(len(self._pages)).reshape(self._outer)[tuple(box[a] for a in axes)]
        pages = [self._pages[number] for number in np.ravel(numbers).tolist()]
        if len(self.codings) == 1:
            yield box, pages[0]
            return
        for place, page in zip(places, pages, strict=True):
            chosen = {axis: slice(at, at + 1) for axis, at in zip(axes, place, strict=True)}
            yield tuple(chosen.get(axis, side) for axis, side in enumerate(box)), page

    def _coding(self, page: Page, steps: tuple[Step, ...] | None) -> Coding:
        chunk = self._to_own_axes((1,) * len(self._outer) + page.segment, 1)
        if steps is None:
            steps = (Custom(functools.partial(_decode, self._pages, self._places)),)
        return Coding(chunk, page.dtype, steps, fill=page.fill)

    def _chunks(self, box: Box, first: Page, steps: tuple[Step, ...] | None) -> Chunks:
        coding = self._coding(first, steps)
        corner = corners(box, coding.chunk)
        numbers, segments = self._places.of(corner, first)
        # The corners come page by page, and the same segments are wanted of each.
        count = int(np.count_nonzero(numbers == numbers[0]))
        pages = [self._pages[number] for number in numbers[::count].tolist()]
        offset, length = np.concatenate([page.locate(segments[:count]) for page in pages], axis=1)
        paths = {path: n for n, path in enumerate(dict.fromkeys(page.path for page in pages))}
        self._pinned.require_same(paths)
        file = np.repeat([paths[page.path] for page in pages], count)
        return Chunks(
            coding, str(self.location), list(map(str, paths)), corner, file, offset, length
        )

    def _to_own_axes(self, values: Shape, default: int) -> Shape:
        supply = (value for value, length in zip(values, self._full, strict=True) if length > 1)
        return tuple(next(supply) if length > 1 else default for length in self.shape)


class RemoteTiff(RemoteChunks):
    def __init__(self, paged: PagedTiff) -> None:
        super().__init__(paged.location, Layout(paged.shape, paged.dtype))
        self._paged, self.chunks = paged, paged.chunks

    @property
    def codings(self) -> Sequence[Coding]:
        return self._paged.codings

    def locate(self, box: Box) -> list[Part]:
        with self._paged.parts(box) as parts:
            return parts


def contiguous_offset(series: list[Any]) -> int | None:
    elsewhere = series[0].is_multifile or series[0].keyframe.parent is not series[0].parent
    if len(series) > 1 or elsewhere:
        return None
    # A lone strip that was left out has the offset 0.
    return 0 if 0 in series[0].shape else series[0].dataoffset or None


def pages_of(series: list[Any]) -> list[Page]:
    pages = []
    for one in series:
        if contiguous_offset([one]) is not None:
            # Such a series need not have a header for each of its pages.
            first = Page.of(one.keyframe, one.parent)
            size = packed(Layout((1, *first.shape), first.dtype))[0]
            starts = range(one.dataoffset, one.dataoffset + one.nbytes, size)
            pages += [first._replace(offsets=(start,)) for start in starts]
        else:
            models: dict[Hashable, Page] = {}
            pages += [Page.of(page, one.parent, models) for page in with_own_tags(one)]
    return pages


def paged_array(location: Location, layout: Layout, pages: Sequence[Page]) -> StoredArray:
    paged, is_remote = PagedTiff(location, layout, pages), isinstance(location.path, Url)
    strides, offset = paged.even_strides(), int(pages[0].offsets[0])
    if strides is None:
        return RemoteTiff(paged) if is_remote else paged
    if is_remote:
        return plain_array(location, offset, layout, strides)
    return FileArray(location, pages[0].path.open("rb"), offset, layout, strides)
