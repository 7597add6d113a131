"""Several files as one array. Only a few of them are open at any time."""

import bisect
import functools
import io
import itertools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from gapless._codecs.coding import Coding, Custom
from gapless._core.dtypes import DType, Layout, native
from gapless._core.spelling import option
from gapless._formats import joined_grids, joined_labels, joined_units
from gapless._formats.boxes import Box, Region, lengths
from gapless._formats.composite import Composite, Portion, is_plain
from gapless._formats.locations import Location, inode
from gapless._formats.metadata import Metadata
from gapless._formats.pinned import Pinned
from gapless._formats.plain import FileArray
from gapless._formats.stored import StoredArray, changed
from gapless._formats.unpacked import Unpacked
from gapless._formats.urls import at_once
from gapless._formats.versions import version

T = TypeVar("T")
Join = Literal["stack", "concat"]
Opener = Callable[[], StoredArray]

_KEPT_OPEN = 8


class Member:
    """What is known of one of the arrays, with none of its files open."""

    def __init__(self, opener: Opener) -> None:
        array = opener()
        stored = _stored(array)
        self.opener, self.location, self.dtype = opener, array.location, native(array.dtype)
        self.form = self.layout, self.packing = _form(array)
        self.chunks, self.codings = stored.chunks, stored.codings
        self.regions = stored.own_regions()
        self.paths, self.behind, self.live_files = stored.paths, stored.behind, stored.live_files
        self.is_plain, self.is_remote = is_plain(stored), stored.is_remote
        self.grid = joined_grids.Grid.of(stored) if stored.follows_cf else None
        # Slices have no such attribute, and each of an OME set may describe all the others.
        is_slice = self.location.name is None and (self.is_remote or self.location.path.is_file())
        units = stored.metadata.attrs.get("units") if self.grid or not is_slice else None
        self.units = units.strip() if isinstance(units, str) else ""
        self.kept = None if stored.holds_files else stored
        # A later run may give its name to another slice. But a file of named arrays may gain
        # others, and a store is watched by its own array.
        is_lone = self.location.name is None and not self.is_remote
        self.pinned = Pinned(filter(Path.is_file, self.paths if is_lone else ()), inode)
        self._plain: tuple[Hashable, tuple[Any, ...]] | None = None
        if isinstance(stored, FileArray):
            span = stored.span
            place = span.offset, Layout(span.shape, span.dtype), span.strides
            self._plain = version(span.file.fileno()), place

    @property
    def opens_quickly(self) -> bool:
        return self.kept is not None or self._plain is not None

    def open(self) -> StoredArray:
        """Return its stored numbers."""
        if self.kept is not None:
            return self.kept
        if self._plain is not None:
            # Reading the header again would take longer than reading a small file.
            file, (known, (offset, layout, strides)) = io.FileIO(self.paths[0]), self._plain
            # guard: member-that-was-written-is-opened-anew
            if version(file.fileno()) == known:
                return FileArray(self.location, file, offset, layout, strides, known)
            file.close()
        self.pinned.require_same()
        array = self.opener()
        # guard: member-of-another-form-is-refused
        if _form(array) != self.form:
            raise changed(self.location)
        return _stored(array)


def _stored(array: StoredArray) -> StoredArray:
    return array.packed if isinstance(array, Unpacked) else array


def _form(array: StoredArray) -> tuple[Layout, Any]:
    layout = Layout(array.shape, native(_stored(array).dtype))
    return layout, array.packing if isinstance(array, Unpacked) else None


def join(
    location: Location, openers: Sequence[Opener], how: Join, remote: bool, is_sorted: bool = False
) -> StoredArray:
    """`is_sorted`: a folder or a pattern chose the files and their order, and the user did not."""
    members = at_once(Member, openers) if remote else list(map(Member, openers))
    first = max(members, key=lambda member: len(member.layout.shape))
    if how == "concat" and not first.layout.shape:
        raise ValueError(f"{first.location} has no axis to join along. Leave out join.")
    for member in members:
        _require_fit(member, first, how)
    dtype = _common_dtype(members, first)
    grids = [member.grid for member in members if member.grid]
    joined_grids.require_one_grid(grids, how == "stack", is_listed=not is_sorted)
    stated = ((member.location, member.units) for member in members if member.units)
    joined_units.require_one_unit(stated, how == "stack")
    if grids and is_sorted:
        joined_grids.require_order(grids, how == "stack")
    # Where all are packed alike, the device can unpack them.
    # guard: members-keep-their-own-packing
    alike = all((m.packing, m.layout.dtype) == (first.packing, first.layout.dtype) for m in members)
    joined = Joined(location, members, first, how == "stack", None if alike else dtype)
    return Unpacked(joined, first.packing) if alike and first.packing else joined


def _require_fit(member: Member, first: Member, how: Join) -> None:
    shape, wanted = member.layout.shape, first.layout.shape
    # A TIFF or MRC file of one frame has no axis for its frames.
    continues = wanted[1:] in (shape[1:], shape)
    if continues if how == "concat" else shape == wanted:
        return
    other = f", or {option('join', 'concat')}" if continues else ""
    raise ValueError(
        f"{member.location} holds {member.dtype} {shape}, but {first.location.path.name} holds "
        f"{first.dtype} {wanted}. Pass a pattern or a list of the slices alone{other}."
    )


def _common_dtype(members: Sequence[Member], first: Member) -> DType:
    """The width of unpacked floats follows from a file's attributes, and marks no stray file."""
    dtypes = {member.dtype for member in members}
    if all(dtype.kind == "f" for dtype in dtypes) and any(member.packing for member in members):
        return np.result_type(*dtypes)
    for member in members:
        if member.dtype != first.dtype:
            raise ValueError(
                f"{member.location} holds {member.dtype} {member.layout.shape}, but "
                f"{first.location.path.name} holds {first.dtype} {first.layout.shape}. Convert "
                "them to one dtype, or pass a pattern or a list of the slices alone."
            )
    return first.dtype


class Joined(Composite):
    def __init__(
        self, location: Location, members: Sequence[Member], first: Member, stacked: bool,
        unpacked: DType | None,
    ) -> None:  # fmt: skip
        """`first` has all the axes that any has. The host unpacks members as `unpacked`."""
        unpacks = unpacked is not None
        self._members, self._first, self._stacked, self._unpacks = members, first, stacked, unpacks
        self._layer = first.layout.shape[not stacked :]
        counts = (1 if self._is_layer(member) else member.layout.shape[0] for member in members)
        self._starts = list(itertools.accumulate(counts, initial=0))
        shape = (self._starts[-1], *self._layer)
        super().__init__(location, shape, first.layout.dtype if unpacked is None else unpacked)
        # With any that are repeated, which `resume` must tell apart.
        self.paths = [path for member in members for path in member.paths]
        self.behind = list(dict.fromkeys(path for member in members for path in member.behind))
        self.is_plain = not unpacks and all(member.is_plain for member in members)
        self.is_remote = first.is_remote
        self.opens_files = self.holds_files = any(member.kept is None for member in members)
        # Blocks are remembered by descriptor, and one member gets the number that another had.
        self.reads_blocks = not (self.opens_files or self.is_remote)
        chunks = next((member.chunks for member in members if member.chunks), None)
        self.chunks = chunks and (1, *chunks)[-self.ndim :]
        libraries = {member.live_files for member in members}
        self.live_files = lambda: {file for live_files in libraries for file in live_files()}
        self._open = functools.lru_cache(_KEPT_OPEN)(Member.open)

    def _is_layer(self, member: Member) -> bool:
        return member.layout.shape == self._layer

    def portions(self, box: Box) -> Iterator[Portion]:
        (side, *rest), starts = box, self._starts
        whole = [range(length) for length in lengths(tuple(rest))]
        met = range(bisect.bisect(starts, side.start) - 1, bisect.bisect_left(starts, side.stop))
        for number in met:
            member, first = self._members[number], starts[number]
            start, stop = max(side.start, first), min(side.stop, starts[number + 1])
            own = [] if self._is_layer(member) else [slice(start - first, stop - first)]
            into = range(start - side.start, stop - side.start)
            if into:
                yield Portion(
                    functools.partial(self._source, member), (*own, *rest), (into, *whole)
                )

    def _source(self, member: Member) -> StoredArray:
        stored = member.open() if member.opens_quickly else self._open(member)
        return Unpacked(stored, member.packing) if self._unpacks and member.packing else stored

    @functools.cached_property
    def codings(self) -> Sequence[Coding]:
        found = [coding for member in self._members for coding in member.codings]
        # Parts with a decoder in Python take turns, and whole members are read side by side.
        is_custom = any(isinstance(step, Custom) for coding in found for step in coding.steps)
        if self._unpacks or is_custom or not all(member.codings for member in self._members):
            return []
        return list({(one.chunk, one.dtype, one.steps): one for one in found}.values())

    def require_same_layout(self) -> None:
        self._open.cache_clear()
        for member in self._members:
            member.pinned.require_same()
        self._of_remote(lambda array: array.require_same_layout())

    def stamps(self) -> list[os.stat_result] | None:
        if not self.is_remote:
            return super().stamps()
        found = self._of_remote(lambda array: array.stamps())
        return None if None in found else [stamp for one in found for stamp in one or ()]

    def versions(self) -> dict[str, Hashable]:
        found = {str(path): version(path) for path in dict.fromkeys([*self.paths, *self.behind])}
        for number, versions in enumerate(self._of_remote(lambda array: array.versions())):
            found |= {f"{url} (file {number})": one for url, one in versions.items()}
        live = self.live_files() - {None}
        return {path: one for path, one in found.items() if not live or inode(path) not in live}

    def _of_remote(self, ask: Callable[[StoredArray], T]) -> list[T]:
        members = self._members if self.is_remote else []
        return at_once(lambda member: ask(member.open()), members)

    def regions(self) -> list[Region]:
        # guard: join-lies-in-its-members
        return [region for member in self._members for region in member.regions]

    def describe(self) -> Metadata:
        array = self._first.opener()
        first = (array if self._unpacks else _stored(array)).metadata
        if first.axes is None:
            return first
        if first.coordinates or first.spacing or self._first.grid:
            every = (member.opener().metadata for member in self._members)
            first = joined_labels.common(first, every, self._stacked)
        return joined_labels.stacked(first) if self._stacked else first
