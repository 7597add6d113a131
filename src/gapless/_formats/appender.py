"""Files that grow by whole items, and open at any moment, whatever becomes of their writer."""

import abc
import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gapless._core.dtypes import Array, Layout, native
from gapless._core.sizes import KIB
from gapless._devices.choice import choose
from gapless._formats.locations import DRAFT_SUFFIX

Column = Sequence[Any]
"""What some items hold for one array: host arrays or compressed frames, all of one layout."""

_SMALLEST_CHUNK = 64 * KIB


class Appender(abc.ABC):
    """Writes the arrays of one file or folder. It touches nothing before `begin`."""

    def __init__(self, place: Path) -> None:
        self.place = place
        self.count = 0
        """The items that a reader finds."""

    @abc.abstractmethod
    def begin(self, firsts: Sequence[Any]) -> None:
        """Replace `place`, in one step, with an empty array for values like each of these."""

    @abc.abstractmethod
    def append(self, columns: Sequence[Column]) -> None:
        """Add all of these items, or raise and add none."""

    @abc.abstractmethod
    def close(self, durably: bool) -> None:
        """`durably` waits for the disk."""


def layout_of(value: Any) -> Layout:
    if isinstance(value, np.ndarray):
        return Layout(value.shape, native(value.dtype))
    layout: Layout = value.layout
    return layout


def items_per_chunk(layout: Layout) -> int:
    return max(1, _SMALLEST_CHUNK // max(1, layout.nbytes))


def runs(column: Column) -> list[Array]:
    """Return the items in contiguous arrays of one or more. Only small ones are copied."""
    arrays, dtype = list(column), layout_of(column[0]).dtype
    compressed = [at for at, value in enumerate(arrays) if not isinstance(value, np.ndarray)]
    if compressed:
        from gapless._codecs import threads  # which `import gapless` does not need

        cpu = choose("cpu")
        threads.each(lambda at: arrays.__setitem__(at, arrays[at].decoded(cpu)), compressed)
    if arrays[0].nbytes < _SMALLEST_CHUNK:
        return [np.array(arrays, dtype, order="C")]
    return [np.ascontiguousarray(array, dtype)[None] for array in arrays]


def write_at(descriptor: int, data: Any, offset: int) -> int:
    """Write all of an array or a buffer. Return the offset of its end."""
    view = data.reshape(-1).view("u1").data if isinstance(data, np.ndarray) else memoryview(data)
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written
    return offset


@contextlib.contextmanager
def beside(path: Path) -> Iterator[Path]:
    """Give a free name from which a file or folder can be moved to `path`."""
    import tempfile  # slow to import

    folder = tempfile.mkdtemp(DRAFT_SUFFIX, ".", path.parent)
    try:
        yield Path(folder, "new")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def replacing(place: Path) -> Iterator[Path]:
    """Give the name of a file to make, which then takes the place of any that was there."""
    place = place.resolve()
    with beside(place) as new:
        yield new
        if place.exists():
            shutil.copymode(place, new)
        os.replace(new, place)
