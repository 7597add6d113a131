"""What `out` and `record` of a stream name: the files, and which part of an item goes to each."""

import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gapless._core import nests
from gapless._core.checks import show
from gapless._core.dtypes import Layout, opaque_name
from gapless._core.markers import HostOnly
from gapless._engine import branches
from gapless._formats.appender import Appender, layout_of
from gapless._formats.format import FileFormat
from gapless._formats.locations import Location
from gapless._formats.request import request_of
from gapless._frames.compressed import CompressedFrame
from gapless._frameworks import leaves
from gapless._output import target as targets


class Track(NamedTuple):
    """One array of a recording."""

    keys: tuple[Any, ...]
    """They lead to its path in the option, and to its part of an item."""
    kind: FileFormat
    named: bool


class Recording:
    """Checks the paths at once, and leaves them as they are until there is an item."""

    def __init__(self, option: str, given: Any, overwrite: bool) -> None:
        self.option, self._given, self._overwrite = option, given, overwrite
        self.tracks = [_track(option, keys, path) for keys, path in _paths(option, given, ())]
        if not self.tracks:
            raise ValueError(f"{option}={show.repr(given)} names no file. Pass a path, or None.")
        shared: dict[Path, list[int]] = {}
        for number, track in enumerate(self.tracks):
            shared.setdefault(track.kind.place().resolve(), []).append(number)
        self.places = list(shared)
        self.files = [(self._appender(numbers), numbers) for numbers in shared.values()]
        """Each with the numbers of its tracks."""
        self.check_paths()
        self._layouts: list[Layout] | None = None

    def check_paths(self) -> None:
        for _, kind, named in self.tracks:
            place = kind.place()
            taken = targets.check(kind, named) or place.is_file()
            # guard: recording-is-not-replaced
            if taken and not self._overwrite:
                raise FileExistsError(
                    f"{place} exists, and a recording cannot be made again. Pass another path as "
                    f"{self.option}, or overwrite=True to replace it."
                )

    def check_apart_from(self, other: "Recording") -> None:
        for place in set(self.places) & set(other.places):
            raise ValueError(
                f"{self.option} and {other.option} both name {place}. Give each its own file."
            )

    def select(self, item: Any) -> list[Any]:
        """Return an item's value for each track, uncopied: a host array or a compressed frame."""
        row = [self._array_in(self._part(item, track.keys), track) for track in self.tracks]
        layouts = list(map(layout_of, row))
        if self._layouts is None:
            self._layouts = layouts
        # guard: item-of-other-layout-is-refused
        if layouts != self._layouts:
            found = zip(self.tracks, layouts, self._layouts, strict=True)
            track, new, old = next(each for each in found if each[1] != each[2])
            raise ValueError(
                f"{track.kind.target} holds items of {old.dtype} {old.shape}, so one of "
                f"{new.dtype} {new.shape} cannot be appended. Give all items one shape and dtype."
            )
        return row

    def _appender(self, numbers: Sequence[int]) -> Appender:
        tracks = [self.tracks[number] for number in numbers]
        kind, names = tracks[0].kind, [track.kind.target.name for track in tracks]
        if len(set(names)) < len(names):
            raise ValueError(
                f"{self.option} names {kind.target} twice. Give each array its own name."
            )
        return kind.appender([track.kind for track in tracks], any(t.named for t in tracks))

    def _part(self, item: Any, keys: tuple[Any, ...]) -> Any:
        given, part = self._given, item
        for key in keys:
            part = part.value if type(part) is HostOnly else part
            if isinstance(given, Mapping):
                fits = key in _fields(part)
            else:
                fits = isinstance(part, tuple | list) and len(part) == len(given)
            if not fits:
                raise ValueError(
                    f"{self.option} has {show.repr(given)} where an item has {_outline(part)}. "
                    "Give it the item's form, with None for a part to leave out."
                )
            keyed = isinstance(part, Mapping | np.void) or not isinstance(given, Mapping)
            given, part = given[key], part[key] if keyed else getattr(part, key)
        return part

    def _array_in(self, part: Any, track: Track) -> Any:
        """A nest stands for its only array, so `(header, frame)` can go to one path."""
        if type(part) is np.ndarray and part.dtype.kind in "biufc":
            return part
        part = part.value if type(part) is HostOnly else part
        found = [leaf for leaf in nests.leaves(part) if _is_array(leaf)]
        if len(found) > 1:
            # A header that `fn` has passed on.
            found = [leaf for leaf in found if not isinstance(leaf, np.void)]
        if len(found) == 1 and type(found[0]) is CompressedFrame:
            return found[0]
        array = None
        if len(found) == 1:
            array = leaves.host_array(found[0])
            array = np.asarray(found[0]) if isinstance(found[0], np.void | np.ndarray) else array
        elif not found and _is_numbers(part):
            array = np.asarray(part)
        if array is None or not _can_be_stored(array.dtype):
            raise ValueError(
                f"{track.kind.target} takes one host array of numbers from each item, but got "
                f"{_outline(part)}. For several, pass a tuple or dict of paths as {self.option}."
            )
        return array


def _track(option: str, keys: tuple[Any, ...], path: Any) -> Track:
    from gapless._formats import table  # slow to import

    location = table.locate(path)
    kind = table.for_writing(location)
    if not kind.grows:
        raise ValueError(
            f"{location} would be {kind.noun}, which cannot grow item by item. "
            f"End {option} in {table.suffixes_of(lambda one: one.grows)}."
        )
    # A link stays, and what it leads to is replaced.
    target = Location(Path(os.path.realpath(location.path)), location.name or kind.default_name)
    return Track(keys, kind.writing(target, request_of(path)), location.name is not None)


def _paths(option: str, given: Any, keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(given, Mapping | tuple | list):
        for key, child in given.items() if isinstance(given, Mapping) else enumerate(given):
            yield from _paths(option, child, (*keys, key))
    elif isinstance(given, str) or hasattr(given, "__fspath__"):
        yield keys, given
    elif given is not None:
        raise TypeError(
            f"{option}={show.repr(given)} is not a path, and only a file can grow with a stream. "
            "Pass a path, or a tuple or dict of paths."
        )


def _fields(part: Any) -> Any:
    if isinstance(part, np.void):
        return part.dtype.names or ()
    return getattr(part, "_fields", branches.names(part)) if branches.is_nest(part) else ()


def _is_array(leaf: Any) -> bool:
    return type(leaf) is CompressedFrame or (hasattr(leaf, "shape") and hasattr(leaf, "dtype"))


def _is_numbers(part: Any) -> bool:
    entries = part if isinstance(part, tuple | list) else [part]
    return all(isinstance(entry, numbers.Number) for entry in entries)


def _can_be_stored(dtype: Any) -> bool:
    is_record = dtype.names and not dtype.hasobject and opaque_name(dtype) is None
    return bool(dtype.kind in "biufc" or is_record)


def _outline(part: Any) -> str:
    def name(leaf: Any) -> Any:
        return f"array of {leaf.dtype}" if hasattr(leaf, "dtype") else type(leaf).__name__

    return show.repr(nests.map_leaves(name, part))
