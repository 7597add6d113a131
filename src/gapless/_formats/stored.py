"""What `open` returns: a read-only array that stays in its files until it is sliced."""

import abc
import contextlib
import functools
import itertools
import math
import operator
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from gapless._core.dtypes import Array, DType, Shape
from gapless._core.errors import Error
from gapless._core.packing import unpack_alike
from gapless._core.printing import printable_lines
from gapless._devices.views import FileSpan, byte_range
from gapless._formats.boxes import Box as Box
from gapless._formats.boxes import Region, whole_box
from gapless._formats.boxes import lengths as lengths
from gapless._formats.locations import Location, inode
from gapless._formats.metadata import Metadata, Spacing
from gapless._formats.versions import version

if TYPE_CHECKING:
    from gapless._codecs.chunks import Part
    from gapless._codecs.coding import Coding

Decode = Literal["auto", "host", "device"]


class Unreadable(ValueError):
    """A read has failed, and the message gives the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(printable_lines(message))


class SeveralArrays(ValueError):
    """A file holds several arrays, and none was named."""

    def __init__(self, message: str, path: str = "", names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.path, self.names = path, names


def changed(what: object) -> Unreadable:
    return Unreadable(f"{what} has changed since it was opened. Open it again.")


def is_own_error(error: Exception) -> bool:
    """Tell whether an error already says what is wrong, unlike those of a format's library."""
    return isinstance(error, MemoryError | Unreadable | Error) or bool(getattr(error, "errno", 0))


class StoredArray(abc.ABC):
    chunks: Shape | None = None
    """The shape of the parts that are decoded as one, if there are any."""
    span: FileSpan | None = None
    """Where its bytes lie, if the mover can take them as they are."""
    identity: Hashable | None = None
    """Set where a library's own object could be the same array."""
    reopen: Callable[[], "StoredArray"] | None = None
    """Set by `open`, so that the array can be sent to another process without its numbers."""
    viewer: Callable[["StoredArray"], Any]
    """Set by `open` too, and makes `view`. Views are built on this class."""
    behind: Sequence[Path] = ()
    """Every file that has a say in its values, where links or the like lead beyond one file."""
    packing_attributes: Mapping[str, Any] = {}
    """Those of its attributes that say how it may be packed."""
    _relied_on: Mapping[str, Any] | None = None
    describe: Callable[[], Metadata] = staticmethod(Metadata)
    """Reads what `metadata` keeps. Many arrays are never asked, and it may take a while."""
    live_files: Callable[[], set[Any]] = staticmethod(set)
    """Gives the inodes of the files that this process has open for writing with its library."""
    is_remote = False
    """Whether each read waits for a network."""
    reads_blocks = True
    """Whether a few blocks of a storage chunk can be read alone, by where they lay before."""
    holds_files = True
    """Whether it keeps a descriptor open, so that not many like it may be kept."""
    follows_cf = False
    """Whether its file is of a kind in which they mean what the CF conventions say."""
    decode: Decode = "auto"
    """Where `map` and `reduce` are to decode its chunks."""

    def __init__(self, location: Location, shape: Shape, dtype: DType) -> None:
        self.location, self.shape, self.dtype = location, shape, dtype
        self.paths: Sequence[Path] = [location.path]
        """The files and folders from which it is read. Journals depend on this very list."""

    @abc.abstractmethod
    def read(self, box: Box) -> Array:
        """Return a part that is not empty, as a new array. Several threads may call at once."""

    @property
    def codings(self) -> Sequence["Coding"]:
        """The distinct ways in which its chunks are coded. There are none if it has no `parts`."""
        return ()

    def parts(self, box: Box) -> contextlib.AbstractContextManager[list["Part"] | None]:
        """Give the coded parts that cover a box once, or None if only `read` can read it.

        Their bytes are to be read inside the `with`, whose end checks that the files are the same.
        Each part's `into` has a slice for each axis, counted from the corner of the box.
        """
        return contextlib.nullcontext()

    def stamps(self) -> list[os.stat_result] | None:
        """Return the status of its files, or None if it could change while they do not."""
        return [file.stat() for path in self.paths for file in files_in(path)]

    def inode(self) -> tuple[int, int] | None:
        return next(map(inode, self.paths), None)

    def regions(self) -> list[Region]:
        """Return where its values lie, if another array's could lie there too."""
        return []

    def own_regions(self) -> list[Region]:
        """Return its `regions`, itself, and the bytes in which it lies as it is."""
        found = [] if self.identity is None else [Region(self.identity, whole_box(self.shape))]
        if (span := self.span) is not None:
            found.append(
                Region(inode(span.file.fileno()), (slice(*byte_range(span, span.offset)),))
            )
        return found + self.regions()

    def versions(self) -> dict[str, Hashable]:
        """Return, by path, values that change when what a read would find there does."""
        return {str(path): version(path) for path in self.paths}

    def sync(self) -> None:
        """Return when all that has been written is on the disk. A draft's array must have this."""
        raise NotImplementedError

    def require_same_layout(self) -> None:  # noqa: B027
        """Raise if its files hold another array by now, where a read would not notice."""

    def rely_on_packing(self, attributes: Mapping[str, Any]) -> None:
        """Its numbers are taken to mean what these say, even if there are none."""
        self._relied_on = attributes

    def require_same_packing(self, read: Callable[[], Mapping[str, Any]]) -> None:
        """A format calls this where it reads a header again. `read` gives those attributes."""
        # guard: new-numbers-get-no-old-packing
        if self._relied_on is not None and not unpack_alike(self._relied_on, read(), self.dtype):
            raise changed(self.location)

    @functools.cached_property
    def metadata(self) -> Metadata:
        return self.describe()

    @property
    def axes(self) -> tuple[str, ...] | None:
        return self.metadata.axes

    @property
    def spacing(self) -> dict[str, Spacing]:
        return dict(self.metadata.spacing)

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.metadata.attrs

    @property
    def view(self) -> Any:
        """Index this with ints and slices, for a part that is an array too. It reads nothing."""
        return self.viewer(self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self.location} holds a single value, which has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        box, within = _bounds(index, self.shape)
        if 0 in lengths(box):
            return np.empty(lengths(box), self.dtype)[within]
        try:
            part = self.read(box)
        except Exception as error:
            if is_own_error(error):
                raise
            raise ValueError(
                f"{self.location} cannot be decoded ({error}). "
                "If it is damaged or truncated, copy it again; if a codec is missing, install it."
            ) from error
        return part[within]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"{self.location} is in a file, so it cannot be had without a copy.")
        return np.asarray(self[...], dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.reopen is None:
            raise TypeError(f"{self.location} is a draft. Send its address instead.")
        return self.reopen, ()

    def __repr__(self) -> str:
        return f"<array in {str(self.location)!r}: shape {self.shape}, dtype {self.dtype}>"


class Wrapped(StoredArray):
    """An array that the user opened with a format's own library. Writes go to that."""

    def __init__(self, array: Any, path: Path | None) -> None:
        super().__init__(Location(path or Path(), array.name), array.shape, array.dtype)
        self.array, self.paths = array, [path] if path else []

    def read(self, box: Box) -> Array:
        return np.asarray(self.array[box])

    def __setitem__(self, index: Box, values: Array) -> None:
        self.array[index] = values

    def stamps(self) -> list[os.stat_result] | None:
        return (super().stamps() or None) if all(map(Path.exists, self.paths)) else None


def package_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


class Cell(NamedTuple):
    """The part of one storage chunk that lies in a box."""

    number: Shape  # along each axis
    in_chunk: Box
    in_box: Box

    def in_array(self, chunks: Shape) -> Box:
        sides = zip(self.number, chunks, self.in_chunk, strict=True)
        return tuple(slice(at * n + part.start, at * n + part.stop) for at, n, part in sides)


def cells(box: Box, chunks: Shape) -> Iterator[Cell]:
    def along(part: slice, size: int) -> Iterator[tuple[int, slice, slice]]:
        for number in range(part.start // size, -(-part.stop // size)):
            first = number * size
            start, stop = max(part.start, first), min(part.stop, first + size)
            in_box = slice(start - part.start, stop - part.start)
            yield number, slice(start - first, stop - first), in_box

    for corner in itertools.product(*map(along, box, chunks)):
        yield Cell(*zip(*corner, strict=True))


def box_of(index: tuple[slice, ...], shape: Shape) -> Box:
    return tuple(slice(*part.indices(n)[:2]) for part, n in zip(index, shape, strict=True))


def files_in(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def only_array(path: Path, names: Sequence[str], asked: str | None, noun: str) -> str:
    """Return the name of a file's single array, or raise an error that lists them."""
    if asked is None and len(names) == 1:
        return names[0]
    if not names:
        raise ValueError(f"{path} holds no {noun} of numbers. Pass another file.")
    listed = ", ".join(names[:50]) + (f" and {len(names) - 50} more" if len(names) > 50 else "")
    problem = f"holds more than one {noun}" if asked is None else f"has no {noun} {asked!r}"
    message = f"{path} {problem}. It has: {listed}. Name one, as in '{path}::{names[0]}'."
    raise SeveralArrays(message, str(path), names) if asked is None else ValueError(message)


def _bounds(index: Any, shape: Shape) -> tuple[Box, tuple[Any, ...]]:
    """Split a NumPy index into the box that holds all that it takes, and an index into that box."""
    entries = index if isinstance(index, tuple) else (index,)
    entries = tuple(np.asarray(e) if isinstance(e, list | range | bool) else e for e in entries)
    if any(getattr(entry, "dtype", None) == np.bool_ for entry in entries):
        return whole_box(shape), entries
    spare = len(shape) - sum(entry is not None and entry is not ... for entry in entries)
    if spare < 0 or sum(entry is ... for entry in entries) > 1:
        raise IndexError(f"The index {index!r} has too many entries for an array of shape {shape}.")
    box: list[slice] = []
    within = []
    for entry in entries:
        if entry is ...:
            box += whole_box(shape[len(box) : len(box) + spare])
        elif entry is not None:
            part, entry = _bounds_along(entry, shape[len(box)])
            box.append(part)
        within.append(entry)
    return (*box, *whole_box(shape[len(box) :])), tuple(within)


def _bounds_along(entry: Any, length: int) -> tuple[slice, Any]:
    if isinstance(entry, slice):
        taken = range(*entry.indices(length))
        first, last = sorted((taken[0], taken[-1])) if taken else (0, -1)
        return slice(first, last + 1), slice(None, None, taken.step)
    picks = np.asarray(entry if np.ndim(entry) else operator.index(entry))
    if picks.size == 0:
        return slice(0, 0), picks.astype(int)
    if not -length <= picks.min() <= picks.max() < length:
        raise IndexError(f"The index {entry} is out of bounds for an axis of length {length}.")
    picks = picks.astype(int, casting="same_kind") % length
    return slice(int(picks.min()), int(picks.max()) + 1), picks - picks.min()
