"""The coordinates of a result that replaces an array, whose own coordinates then give way.

No step can replace an array and its coordinates at once. So the result comes in with passing
names for the axes in dispute, and takes the real ones when the old coordinates have gone.
"""

import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from gapless._formats import coordinates
from gapless._formats.axis_names import renamed
from gapless._formats.metadata import Metadata
from gapless._formats.plain import sync_path
from gapless._formats.stored import files_in
from gapless._formats.zarr import labels as zarr_labels
from gapless._formats.zarr.contents import MARK
from gapless._formats.zarr.library import library
from gapless._formats.zarr.nodes import dimensions
from gapless._formats.zarr.reading import is_store, open_node


def marked_beside(place: Path) -> list[Path]:
    """Return the folders of the coordinates that gapless wrote beside the array at `place`."""
    is_member = is_store(place) and is_store(place.parent)
    beside = place.parent.iterdir() if is_member else ()
    return [one for one in beside if one != place and os.path.exists(one / MARK)]


def spare_coordinates(place: Path, kept: Collection[Path]) -> set[str]:
    """Return those that gapless wrote for the array at `place`, and that nothing else uses."""
    # guard: coordinates-that-are-an-input-stay
    own = [one.name for one in marked_beside(place) if one not in kept and _is_as_written(one)]
    if not own:
        return set()
    try:
        used = set(_names_used(place.parent, place))
        axes = {_stem(name) for name in dimensions(open_node(place)) if name}
    except ValueError:
        return set()  # a member that cannot be opened may use any
    # guard: coordinates-of-other-axes-stay
    own = [name for name in own if _stem(name) in axes]
    # guard: coordinates-that-others-use-stay
    return {name for name in own if name not in used}


def _stem(name: str) -> str:
    """A run that was killed may have left both `time` and `time_1`, and the array with either."""
    return re.sub(r"(_\d+)+$", "", name)


class Succession:
    """Call `begin`, move the result from `whole` to `place`, and call `end`."""

    def __init__(
        self, whole: Path, place: Path, metadata: Metadata, spare: Collection[str], version: int
    ) -> None:
        self._whole, self._place, self._metadata = whole, place, metadata
        self._version, self._leaving = version, set(spare)
        self._passing: dict[str, str] = {}

    def begin(self) -> None:
        group, axes = self._place.parent, self._metadata.axes or ()
        for name in self._leaving & self._metadata.coordinates.keys():
            if _digest(self._write(name, name)) == _digest(group / name):
                self._leaving.remove(name)
        for name in axes:
            # guard: old-coordinates-never-label-a-new-array
            if name in self._leaving:
                self._passing[name] = self._free_name(name)
        names = [self._passing.get(name, name) for name in axes]
        zarr_labels.label(self._whole, renamed(self._metadata, names) if axes else self._metadata)
        for name in self._metadata.coordinates:
            if not (group / (called := self._passing.get(name, name))).exists():
                self._add(name, called)

    def end(self, summarise: Callable[[Path], None]) -> None:
        """`summarise` tells the groups of a change, for readers that go by their summaries."""
        if not self._leaving:
            return
        self._remove(self._leaving)
        labelled = self._passing.keys() & self._metadata.coordinates.keys()
        for name in labelled:
            self._add(name, name)
        if self._passing:
            zarr_labels.label(self._place, self._metadata)
            sync_path(self._place)
        summarise(self._place)
        if labelled:
            self._remove([self._passing[name] for name in labelled])
            summarise(self._place)

    def _free_name(self, name: str) -> str:
        group = self._place.parent
        taken = {*_names_used(group, self._place), *os.listdir(group)}
        taken.update(self._metadata.axes or (), _names_used(self._place, self._place))
        names = (f"{name}_{number}" for number in itertools.count(1))
        return next(one for one in names if one not in taken)

    def _write(self, name: str, called: str) -> Path:
        fresh = self._whole.with_name("coordinate")
        zarr_labels.write_coordinate(fresh, called, self._metadata.coordinates[name], self._version)
        (fresh / MARK).write_bytes(_digest(fresh))
        return fresh

    def _add(self, name: str, called: str) -> None:
        fresh = self._write(name, called)
        for file in (fresh, *fresh.rglob("*")):
            sync_path(file)
        fresh.rename(self._place.with_name(called))
        sync_path(self._place.parent)

    def _remove(self, names: Collection[str]) -> None:
        # After a power cut, the disk must not have this without the step before it.
        sync_path(self._place.parent)
        gone = self._whole.with_name("coordinate")
        for name in names:
            shutil.rmtree(gone, ignore_errors=True)
            self._place.with_name(name).rename(gone)


def _is_as_written(folder: Path) -> bool:
    mark = folder / MARK
    try:
        # guard: coordinates-that-others-wrote-stay
        is_ours = mark.read_bytes() == _digest(folder)
    except OSError:
        return False
    return is_ours and not folder.is_symlink() and os.access(folder, os.W_OK)


def _digest(folder: Path) -> bytes:
    """Another program may extend or edit an array, and leave the mark in its folder."""
    digest = hashlib.sha256()
    for file in files_in(folder):
        if file.name != MARK:
            digest.update(bytes(file.relative_to(folder)) + b"\0" + file.read_bytes())
    return digest.hexdigest().encode()


def _names_used(path: Path, but: Path) -> Iterator[str]:
    """Yield the dimensions and coordinates that a node names. Groups inherit them from above."""
    node = open_node(path)
    yield from (name.rpartition("/")[2] for name in coordinates.named_by("", node.attrs))
    if isinstance(node, library().Array):
        is_coordinate = dimensions(node) == [path.name] and path.parent == but.parent
        yield from () if is_coordinate else dimensions(node)
        return
    for member in filter(is_store, path.iterdir()):
        if member != but:
            yield from _names_used(member, but)
