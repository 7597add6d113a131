"""The arrays that `map` reads and writes, behind one face, wherever they are stored."""

import functools
import itertools
import os
import threading
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gapless._arrays import gathering, rewriting, rows, sliceables
from gapless._core.dtypes import Array, DType, Shape, opaque_name
from gapless._devices.device import Device
from gapless._devices.views import FileSpan, Host, byte_range
from gapless._formats import boxes, data_arrays
from gapless._formats.boxes import Region
from gapless._formats.checked import CheckedFile
from gapless._formats.composite import Composite, is_plain
from gapless._formats.held import HeldFile
from gapless._formats.locations import Location, inode, is_path
from gapless._formats.metadata import Metadata
from gapless._formats.plain import FileArray
from gapless._formats.stored import Box, StoredArray, Unreadable, Wrapped, box_of, package_of
from gapless._formats.unpacked import Unpacked
from gapless._formats.versions import version
from gapless._frameworks import tensors

if TYPE_CHECKING:
    from gapless._codecs.batch import Outlines
    from gapless._codecs.coding import Coding

Index = tuple[slice, ...]


class Operand:
    """An array given by the user: anything with `shape`, `dtype` and slicing, or a path."""

    def __init__(self, array: Any, name: str, written: bool = False, behind: bool = False) -> None:
        """One that is `behind` a wrapper is only looked at, and never read or written."""
        if is_path(array):
            from gapless._formats import files

            array = files.open(array)
        if isinstance(array, StoredArray):
            array.require_same_layout()
        self.array, self.name = array, name
        self.is_tensor = tensors.is_tensor(array)
        # guard: data-array-in-memory-is-its-data
        data = data_arrays.data_of(array)
        self._bare = data if isinstance(data, np.ndarray) else array
        self._written = written
        self.host: Host | None = sliceables.in_memory(self._bare, name)
        """The array as the mover can reach it, or None if only its own slicing can."""
        self._wrapped = _wrap(array, written) if self.host is None else None
        self.stored = array if isinstance(array, StoredArray) else self._wrapped
        if self.stored is not None:
            self.host = self.stored.span
        self._short_rows = isinstance(self.host, FileSpan) and rows.has_short_rows(self.host)
        described = next(one for one in (self.host, self.stored, array) if one is not None)
        self.shape: Shape = sliceables.shape_of(described, name)
        self.dtype: DType = sliceables.dtype_of(described, name)
        self.codings: Sequence[Coding] = (
            self.stored.codings
            if self.stored is not None and self.is_decoded and not written
            else ()
        )
        self.storage = _storage(array, len(self.shape), written) or _largest_chunk(self)
        self._rewriting: threading.Lock | None = None
        self.kept: dict[type, Any] = {}
        """What its readers keep from one run of chunks to the next."""
        self.stable = self.stored is not None or self.host is not None
        """Whether several threads may read it, and keep what they get. Of others it is unknown."""
        self.packing = array.packing if isinstance(array, Unpacked) else None
        self.packed = Operand(array.packed, name) if isinstance(array, Unpacked) else None
        """The stored numbers, where this is what they unpack to."""
        mapped = _mapping(self._bare)
        self._mapped_file = inode(mapped.filename) if getattr(mapped, "filename", None) else None
        if self.host is None and not behind:
            from gapless._formats import table  # slow to import

            table.expect_threads([array, *self._in_files])

    def read(self, index: Index, device: Device, outlines: "Outlines | None" = None) -> Host:
        if self._short_rows and (span := self._split_rows(index)):
            return rows.read(span, self._box(index), device)
        if self.host is not None:
            return self.host[index]
        if isinstance(self.stored, Composite) and self.is_gathered:
            return gathering.read(self.stored, self._box(index), device)
        # guard: storage-chunk-is-not-read-while-it-is-rewritten
        with rewriting.alone(self._rewriting):
            return self._read_decoding(index, device, outlines)

    def read_all(self, device: Device) -> Host:
        if self.host is not None:
            return self.host
        return np.array(self.read((slice(None),) * len(self.shape), device))

    def expect_writes(self) -> None:
        """From now on, keep its reads apart from the writes of other operands to the same array."""
        if self.is_decoded:
            self._rewriting = rewriting.lock_of(self.identity)

    def _read_decoding(self, index: Index, device: Device, outlines: "Outlines | None") -> Array:
        if self.stored is not None and self.codings:
            from gapless._formats.parts import decoded  # slow to import, for the codecs

            if (values := decoded(self.stored, self._box(index), device, outlines)) is not None:
                return values
        if self._wrapped is not None:
            return self._wrapped.read(self._box(index))
        # The shortest index is the one that every sliceable understands.
        while len(index) > 1 and index[-1] == slice(None):
            index = index[:-1]
        part = self.array[index[0] if len(index) == 1 else index]
        array = sliceables.slice_values(part, self.name)
        lengths = [len(range(*cut.indices(n))) for cut, n in zip(index, self.shape, strict=False)]
        expected = (*lengths, *self.shape[len(index) :])
        if array.shape != expected or not np.can_cast(array.dtype, self.dtype, "equiv"):
            raise ValueError(
                f"{self.name} gave a slice of {array.dtype} {array.shape} where its own dtype and "
                f"shape promise {self.dtype} {expected}. Mend its slicing, or pass a NumPy array."
            )
        return array

    @property
    def is_gathered(self) -> bool:
        """Whether the mover reads each part of it from several places, into a new array."""
        return self.stored is not None and self.host is None and is_plain(self.stored)

    @property
    def is_decoded(self) -> bool:
        """Whether a format reads it, and not the mover or its own slicing."""
        return self.stored is not None and not is_plain(self.stored)

    @property
    def is_opaque(self) -> bool:
        """Whether only its own slicing knows where its values come from."""
        return self.host is None and (self.stored is None or bool(self._in_files))

    def target(self, index: Index) -> Host | None:
        """Return the memory into which the mover can write a part, if there is any."""
        return None if self.host is None or self._rewrites_rows(index) else self.host[index]

    def write(self, index: Index, values: Any, device: Device) -> None:
        if opaque_name(values.dtype) and values.dtype != self.dtype:
            # NumPy would convert its bits, not its values.
            values = tensors.as_tensor(values).float().numpy()
        elif opaque_name(self.dtype):
            values = values.view(self.dtype)  # they may be of ml_dtypes' type of that name
        if self.host is None:
            if values.size:
                lock = None if self._wrapped is None else rewriting.lock_of(self.identity)
                # pandas would take the index for a label.
                array = self.array.iloc if package_of(self.array) == "pandas" else self.array
                with rewriting.alone(lock):
                    (array if self._wrapped is None else self._wrapped)[index] = values
        elif isinstance(self.host, FileSpan) and self._rewrites_rows(index):
            rows.write(self.host, self._box(index), values, device)
        elif np.can_cast(values.dtype, self.dtype, "equiv"):
            device.copy(self.host[index], values)
        elif isinstance(self.host, np.ndarray):
            self.host[index] = values
        else:
            device.copy(self.host[index], values.astype(self.dtype))

    def written(self, index: Index) -> None:
        if isinstance(self.array, FileArray):
            self.array.written(self.array.span[index])

    def _rewrites_rows(self, index: Index) -> bool:
        alone = self._short_rows and not getattr(self.array, "shared", True)
        return alone and self._split_rows(index) is not None

    def _split_rows(self, index: Index) -> FileSpan | None:
        """Return its file's span, if this part of it cuts across short rows."""
        span = self.host
        assert isinstance(span, FileSpan)
        return span if rows.splits_short_rows(span, self._box(index)) else None

    def _box(self, index: Index) -> Box:
        return box_of(index, self.shape)

    @functools.cached_property
    def metadata(self) -> Metadata:
        return data_arrays.describe(self.array) if self.stored is None else self.stored.metadata

    @property
    def identity(self) -> Hashable:
        """Equal for two operands that are the same elements of the same store."""
        if self.stored is not None and self.stored.identity is not None:
            return self.stored.identity
        if isinstance(self.host, np.ndarray) and self.file is None:
            return self.host.ctypes.data, *_layout(self.host)
        if self.host is not None:
            return self.file, self.file_range, *_layout(self.host)
        return id(self.array)

    @property
    def paths(self) -> list[Path]:
        """The files and folders from which it is read."""
        if self.stored is not None:
            return list(self.stored.paths)
        mapped = _mapping(self._bare)
        return [Path(mapped.filename)] if mapped is not None and mapped.filename else []

    @property
    def files(self) -> list[Path]:
        """Its `paths`, and all that is behind them."""
        own = [*self.paths, *(() if self.stored is None else self.stored.behind)]
        return own + [path for source in self.sources() for path in source.files]

    def sources(self) -> Iterator["Operand | HeldFile"]:
        """Yield what it reads from files, where it only wraps that. Raise if any of it is gone."""
        # One at a time, since each may keep a descriptor, and a stack may have thousands.
        return self._operands(self._in_files, strict=True)

    @functools.cached_property
    def _in_files(self) -> list[Any]:
        found = self._behind(all_held=False)
        return [one for one in found if not isinstance(one, np.ndarray) or _is_mapped(one)]

    def _behind(self, all_held: bool) -> list[Any]:
        if self.host is not None or isinstance(self.array, StoredArray):
            return []
        from gapless._arrays import wrappers  # slow to import, for the formats

        return wrappers.behind(self.array, all_held=all_held)

    def _operands(self, arrays: Sequence[Any], strict: bool) -> Iterator["Operand | HeldFile"]:
        for array in arrays:
            try:
                given = str(array) if isinstance(array, Location) else array
                # guard: damage-behind-a-library-is-refused
                if isinstance(given, CheckedFile) and strict and not self._written:
                    given.require_whole()
                if isinstance(given, HeldFile):
                    yield given
                else:
                    yield Operand(given, self.name, behind=True)
            except (TypeError, ValueError, OSError, RuntimeError) as error:
                # Otherwise it is closed or holds no numbers, which a read of it will tell.
                # guard: missing-data-behind-a-wrapper-is-refused
                if strict and isinstance(error, Unreadable) and not self._written:
                    raise

    def may_overlap(self, other: "Operand") -> bool:
        """Tell whether the two hold any values in common, though neither need use them."""
        mine, theirs = self._behind(all_held=True), other._behind(all_held=True)
        return any(
            _may_overlap(first, second)
            for first in itertools.chain([self], self._operands(mine, strict=False))
            for second in itertools.chain([other], other._operands(theirs, strict=False))
        )

    def stamps_behind(self) -> list[os.stat_result]:
        """Return the status of the files behind links, virtual datasets and external storage."""
        return [] if self.stored is None else [path.stat() for path in self.stored.behind]

    def versions(self) -> dict[str, Hashable]:
        """Return, by path, values that change when something else rewrites it."""
        if self.stored is not None:
            return self.stored.versions()
        # A mapping keeps the file that it was made of, whatever has its name by now.
        ours = getattr(_mapping(self._bare), "mode", None) not in ("r", "c")
        paths = [] if ours else [path for path in self.paths if inode(path) == self._mapped_file]
        return {str(path): version(path) for path in paths}

    @property
    def regions(self) -> list[Region]:
        """Where its values lie: in itself, in other arrays and in files."""
        if self.packed is not None:
            return self.packed.regions
        found = [Region(self.identity, boxes.whole_box(self.shape))]
        if (span := self.file_range) is not None and self.file is not None:
            found.append(Region(self.file, (slice(*span),)))
        return found + ([] if self.stored is None else self.stored.regions())

    def stamps(self) -> list[os.stat_result] | None:
        """Return the status of its files, or None if it could change while they do not."""
        if self.stored is not None:
            return self.stored.stamps()
        trusted = self._bare is self.array and getattr(_mapping(self.array), "mode", "r") == "r"
        return [path.stat() for path in self.paths if trusted and path.exists()] or None

    @property
    def position(self) -> str:
        """Which of the arrays in its files it is. This stays the same from one run to the next."""
        inner = getattr(self.array if self.stored is None else self.stored.location, "name", None)
        names = [path.name for path in self.paths]
        place = repr((names, inner, self.file_range, getattr(self.host, "strides", None)))
        return place if self.packed is None else f"{self.packed.position} unpacked"

    @property
    def file(self) -> tuple[int, int] | None:
        """The device and inode of the file that holds it."""
        if isinstance(self.host, FileSpan):
            return inode(self.host.file.fileno())
        return next(map(inode, self.paths), None) if self.stored is None else self.stored.inode()

    @property
    def file_range(self) -> tuple[int, int] | None:
        """The bytes of `file` within which it lies, if it is stored as it is."""
        host, mapped = self.host, _mapping(self._bare)
        if isinstance(host, FileSpan):
            start = host.offset
        elif host is not None and mapped is not None:
            start = mapped.offset + host.ctypes.data - mapped.ctypes.data
        else:
            return None
        return byte_range(host, start)

    def overlaps(self, other: "Operand") -> bool:
        if 0 in self.shape or 0 in other.shape:
            return False
        mine, theirs = self.host, other.host
        one_mapping = _mapping(self._bare) is _mapping(other._bare)
        if isinstance(mine, np.ndarray) and isinstance(theirs, np.ndarray) and one_mapping:
            try:
                return bool(np.shares_memory(mine, theirs, max_work=100_000))  # type: ignore[arg-type]
            except np.exceptions.TooHardError:
                return True
        a, b = self.file_range, other.file_range
        if a is not None and b is not None and self.file is not None and self.file == other.file:
            return a[0] < b[1] and b[0] < a[1]
        if isinstance(mine, np.ndarray) and isinstance(theirs, np.ndarray):
            return bool(np.may_share_memory(mine, theirs))
        # guard: overlap-behind-an-array-is-seen
        return self.identity == other.identity or boxes.overlap(self.regions, other.regions)


def _may_overlap(first: Operand | HeldFile, second: Operand | HeldFile) -> bool:
    if isinstance(first, Operand) and isinstance(second, Operand):
        return first.overlaps(second)
    mine, theirs = _inner_names(first), _inner_names(second)
    may_be_one = not (mine and theirs) or not mine.isdisjoint(theirs)
    return first.file is not None and first.file == second.file and may_be_one


def _inner_names(one: Operand | HeldFile) -> set[str]:
    """Return what it may be called in its file, without the groups, which not all libraries say."""
    names = one.names if isinstance(one, HeldFile) else [getattr(one.array, "name", None)]
    return {name.rpartition("/")[2] for name in names if isinstance(name, str)}


def _is_mapped(array: Array) -> bool:
    return _mapping(array) is not None


def _wrap(array: Any, written: bool) -> Wrapped | None:
    from gapless._formats import table  # slow to import, and an array in memory needs no format

    return table.wrap(array, written)


def _storage(array: Any, ndim: int, written: bool) -> Shape | None:
    # A shard is written whole, but its chunks can be read one by one.
    try:
        chunks = (written and getattr(array, "shards", None)) or getattr(array, "chunks", None)
    except NotImplementedError:  # Zarr's, where they are of several sizes
        return None
    regular = isinstance(chunks, tuple) and all(isinstance(n, int) and n > 0 for n in chunks)
    return chunks if regular and len(chunks) == ndim else None  # type: ignore[arg-type]


def _largest_chunk(operand: Operand) -> Shape | None:
    """A virtual dataset has no storage chunks of its own, but its sources have."""
    ndim = len(operand.shape)
    shapes = [((1,) * ndim + one.chunk)[-ndim:] for one in operand.codings if one.steps and ndim]
    return tuple(map(max, zip(*shapes, strict=True))) or None


def _layout(host: Host) -> tuple[Any, ...]:
    strides = tuple(
        step for step, length in zip(host.strides, host.shape, strict=True) if length > 1
    )
    return host.shape, strides, host.dtype.itemsize


def _mapping(array: Any) -> Any:
    """Return the memmap that was opened on the file of which `array` is a view, or None."""
    found = None
    while isinstance(array, np.ndarray):
        found = array if isinstance(array, np.memmap) and array.base is array._mmap else found  # type: ignore[attr-defined]
        array = array.base
    return found
