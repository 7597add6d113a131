"""Writing one file for each slice, as "slice_%04d.tif" asks."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from gapless._codecs import threads
from gapless._core.dtypes import Array, DType, Layout, Shape
from gapless._formats.appender import write_at
from gapless._formats.boxes import whole_box
from gapless._formats.carrying import Carried
from gapless._formats.format import Address, FileFormat, Replace
from gapless._formats.locations import Location
from gapless._formats.npy import Npy
from gapless._formats.plain import FileArray, start_writeback, sync_path
from gapless._formats.stored import Box, StoredArray, box_of

# Not the "%d" of "50%done", nor the "%20d" of "my%20data".
_NUMBER = re.compile(r"%(0\d+)?d(?![A-Za-z])")
_LAYOUT = "layout.json"
_DIGITS = 5  # a longer number that follows no slice is a date or the like


def is_pattern(path: Path) -> bool:
    return bool(_NUMBER.search(path.name))


def suits_series(kind: FileFormat) -> bool:
    return kind.is_written and kind.self_describing and not kind.named_results


def _of_one_series(numbers: list[int]) -> list[int]:
    """Return those that count from the start. Up to half of the slices may have been removed."""
    counts = (count for count, number in enumerate(numbers, 1) if number < 2 * count)
    return numbers[: max(counts, default=0)]


class Series(FileFormat):
    """Results that hold whole slices become files at once. Any others are joined in a `.npy`."""

    noun, many_writers, may_be_empty = "a series of files", True, False
    keeps_angles = True  # for the format of its slices to keep or drop

    def __init__(self, each: FileFormat) -> None:
        self._each, self.suffixes = each, each.suffixes
        self.options, self.compressions = each.options, each.compressions

    def prepare(self) -> None:
        if len(_NUMBER.findall(self.target.path.name)) > 1:
            raise ValueError(f"{self.target} has several numbers. Pass one, for the first axis.")
        self.compresses = self._writer(None).compresses

    def open(self, location: Location) -> StoredArray:
        return self._each.open(location)

    def storage_chunk(self, ndim: int) -> None:
        """A slice's tiles are cut when all of it is there."""

    def replaced(self, target: Location) -> list[Path]:
        return list(map(self._path, self._numbers()))

    def strays(self) -> list[Path]:
        numbers = self._numbers()
        return list(map(self._path, numbers[len(_of_one_series(numbers)) :]))

    def _numbers(self) -> list[int]:
        """Return those of the files that the pattern could have named."""
        folder, width = self.target.path.parent, _NUMBER.split(self.target.path.name)[1]
        found = map(self._number_in, os.listdir(folder) if folder.is_dir() else ())
        numbers = sorted(number for number in found if number is not None)
        series, longest = set(_of_one_series(numbers)), max(int(width or 0), _DIGITS)
        return [number for number in numbers if number in series or len(str(number)) <= longest]

    def _number_in(self, name: str) -> int | None:
        before, _, after = _NUMBER.split(self.target.path.name)
        match = re.fullmatch(f"{re.escape(before)}([0-9]+){re.escape(after)}", name)
        return int(match[1]) if match and self._path(int(match[1])).name == name else None

    def may_write(self, other: Location) -> bool:
        first = _NUMBER.sub(lambda number: number[0] % 0, other.path.name)  # if it is a series too
        is_beside = other.path.parent == self.target.path.parent
        return super().may_write(other) or (is_beside and self._number_in(first) is not None)

    def check_target(self) -> bool:
        numbers = self._numbers()
        for path in filter(Path.is_dir, map(self._path, numbers)):
            raise ValueError(f"{path} exists and is no regular file. Pass another path as out.")
        return bool(numbers)

    def stored_dtype(self, dtype: DType) -> DType:
        return self._writer(None).stored_dtype(dtype)

    def create(self, path: Path, layout: Layout, grain: Shape, target: Location) -> Address:
        if len(layout.shape) < 3:
            raise ValueError(
                f"A result of shape {layout.shape} is no stack of images, so it cannot be "
                f"{target}. Leave out the number."
            )
        # This refuses what the slices' format cannot hold.
        first = Layout(layout.shape[1:], layout.dtype)
        self._writer(layout.shape).create(path, first, first.shape, target)
        path.unlink()
        # Only a cut along the first axis alone is sure to bring whole slices.
        # guard: parts-of-slices-are-joined-first
        if grain[0] == layout.shape[0] or grain[1:] != layout.shape[1:]:
            return Npy().create(path, layout, grain, target)._replace(format=self)
        path.mkdir()
        (path / _LAYOUT).write_text(json.dumps([layout.shape, layout.dtype.str]))
        return Address(self, path, None, layout)

    def address_of(self, path: Path) -> Address:
        if path.is_file():
            return Npy().address_of(path)._replace(format=self)
        shape, dtype = json.loads((path / _LAYOUT).read_bytes())
        return Address(self, path, None, Layout(tuple(shape), np.dtype(dtype)))

    def attach(self, address: Address, shared: bool) -> StoredArray:
        if address.offset is not None:
            return super().attach(address, shared)
        return Slices(address.path, address.layout, self._writer(address.layout.shape))

    def finish(self, array: StoredArray) -> None:
        if isinstance(array, Slices):
            return
        layout = Layout(array.shape, array.dtype)
        slices = Slices(_folder(array), layout, self._writer(array.shape))
        slices.location.path.mkdir(exist_ok=True)
        # NFS drops the pages that other hosts have outdated when a file is opened.
        array.location.path.open("rb").close()
        threads.each(lambda number: slices.write(number, array[number]), range(len(array)))
        slices.sync()

    def published(self, layout: Layout) -> list[Location]:
        return [Location(self._path(number)) for number in range(layout.shape[0])]

    def publish(self, array: StoredArray, replace: Replace) -> None:
        """No step can replace many files. So no old slice is ever beside a new one, and slice 0
        is there only while the series is whole. The draft keeps its own, for a run that resumes.
        """
        folder, aside = _folder(array), array.location.path.with_name("old")
        aside.mkdir(exist_ok=True)
        with contextlib.ExitStack() as undoing:
            # guard: earlier-series-goes-first
            earlier = self.replaced(self.target)
            # In this order, what a kill leaves still counts from the start, for the next run.
            for old in [*earlier[:1], *reversed(earlier[1:])]:
                undoing.callback(old.rename(aside / old.name).rename, old)
            for number in [*range(1, len(array)), 0]:
                undoing.callback(self._path(number).unlink, missing_ok=True)
                _link(folder / str(number), self._path(number))
            undoing.pop_all()

    def _path(self, number: int) -> Path:
        path = self.target.path
        return path.with_name(_NUMBER.sub(lambda found: found[0] % number, path.name))

    def _writer(self, shape: Shape | None) -> FileFormat:
        """Return the format of one slice, of a result whose shape may not be known yet."""
        request = self.request
        axes, spacing, carried = request.axes, None, None
        if shape is not None and "spacing" in self.options:
            metadata, inner = request.metadata(shape, len(shape) > 3), tuple(range(len(shape) - 1))
            if metadata.axes is not None:
                carried = Carried(metadata.along(metadata.axes[1:]), shape[1:], inner, inner)
        own = dataclasses.replace(
            request, axes=axes and axes[1:], spacing=spacing, carried=carried, journalled=False
        )
        return self._each.writing(self.target, own)


class Slices(StoredArray):
    """A folder of files that are named by their numbers."""

    def __init__(self, folder: Path, layout: Layout, writer: FileFormat) -> None:
        super().__init__(Location(folder), *layout)
        self._writer = writer
        self._written: list[Path] = []

    def __setitem__(self, index: Box, values: Array) -> None:
        first = box_of(index, self.shape)[0].start
        threads.each(lambda at: self.write(first + at, values[at]), range(len(values)))

    def write(self, number: int, values: Array) -> None:
        writer, path = self._writer, self.location.path / str(number)
        # Two workers of a cluster may be given one chunk.
        fresh = path.with_name(f"{number}-{os.urandom(8).hex()}.partial")
        layout = Layout(values.shape, self.dtype)
        array: Any = writer.create(fresh, layout, layout.shape, writer.target).attach()
        if isinstance(array, FileArray):
            file, offset = array.span.file.fileno(), array.span.offset
            write_at(file, np.ascontiguousarray(values, self.dtype), offset)
            start_writeback(file, 0, 0)
        else:
            array[whole_box(values.shape)] = values
        writer.finish(array)
        self._written.append(fresh.replace(path))

    def read(self, box: Box) -> Array:
        paths = (self.location.path / str(number) for number in range(box[0].start, box[0].stop))
        return np.stack([self._writer.open(Location(path))[box[1:]] for path in paths])

    def sync(self) -> None:
        paths, folder = self._written[:], self.location.path
        threads.each(sync_path, [*paths, *folder.glob(_LAYOUT), folder])
        del self._written[: len(paths)]


def _folder(array: StoredArray) -> Path:
    path = array.location.path
    return path if isinstance(array, Slices) else path.with_name("slices")


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # the file system has no hard links
        copy = shutil.copyfile(source, source.with_name("copy.partial"))
        sync_path(copy)
        copy.rename(target)
