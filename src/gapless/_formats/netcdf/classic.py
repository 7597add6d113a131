"""Classic netCDF. SciPy says where a variable's bytes lie, so that the mover can read them.

The netCDF4 package does not say that. It reads what SciPy cannot, which is CDF-5 above all.
"""

import contextlib
import functools
import mmap
import re
import types
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gapless._core.dtypes import Array, Layout, Shape, travels
from gapless._core.extras import require
from gapless._formats import coordinates
from gapless._formats.boxes import Box
from gapless._formats.labels import labelled, readable
from gapless._formats.locations import Location, head
from gapless._formats.metadata import Coordinate, Metadata
from gapless._formats.netcdf import library as netcdf_library
from gapless._formats.plain import FileArray, file_in_memory
from gapless._formats.remote import plain_array
from gapless._formats.stored import StoredArray, Unreadable, changed
from gapless._formats.urls import Url
from gapless._formats.versions import version as file_version

# Raw numbers would match the signature, so the start of the list of dimensions counts too.
_HEADER = re.compile(rb"CDF([\x01\x02].{4}|\x05.{8})\x00\x00\x00\x0a", re.DOTALL)
_HEADER_BLOCK, _LONGEST_HEADER = 1 << 16, 1 << 24  # bytes, at most


class Variable(NamedTuple):
    layout: Layout
    dimensions: tuple[str, ...]
    attrs: dict[str, Any]
    offset: int | None = None  # None: only the library can read it
    strides: Shape | None = None


def is_classic(path: Path) -> bool:
    return bool(_HEADER.match(head(path, 16)))


def version(path: Path) -> int | None:
    return {b"CDF\1": 1, b"CDF\2": 2, b"CDF\5": 5}.get(head(path, 4))


def read(location: Location) -> StoredArray:
    path = location.path
    seen, variables = _local_version(path), _variables(path)
    names = [
        name for name, one in variables.items() if one.layout.shape and travels(one.layout.dtype)
    ]
    labels = {name for name in names if name in variables[name].dimensions}
    labels = labels.union(*(coordinates.named_by("", one.attrs) for one in variables.values()))
    name = location.name
    if name not in variables:
        name = coordinates.only_data(path, sorted(names), labels, name, "variable")
    if not travels(variables[name].layout.dtype):
        raise ValueError(f"{location} holds no array of numbers. Name another variable.")
    array = _array(path, name, variables)
    array.packing_attributes, array.follows_cf = variables[name].attrs, True
    array.describe = functools.partial(_describe, path, name, variables, seen)
    if isinstance(array, FileArray):
        array.reread = functools.partial(read, array.location)
    return array


def require_whole(path: Path) -> None:
    """Raise if it is classic netCDF and truncated."""
    if is_classic(path):
        _variables(path)


def _variables(path: Path) -> dict[str, Variable]:
    return _located(path) or _listed(path)


def _local_version(path: Path) -> Hashable:
    return None if isinstance(path, Url) else file_version(path)


def _array(path: Path, name: str, variables: Mapping[str, Variable]) -> StoredArray:
    location, variable = Location(path, name), variables[name]
    if variable.offset is None:
        return LibraryVariable(location, *variable.layout)
    return plain_array(location, variable.offset, variable.layout, variable.strides)


def _describe(path: Path, name: str, variables: Mapping[str, Variable], seen: Hashable) -> Metadata:
    variable, found = variables[name], {}
    if _local_version(path) != seen:
        variables = _variables(path)  # the coordinates may lie elsewhere by now
    for axis, length in zip(variable.dimensions, variable.layout.shape, strict=True):
        label = variables.get(axis)
        if label and netcdf_library.is_coordinate(axis, label.dimensions, label.layout.dtype):
            if len(values := _array(path, axis, variables)[:length]) < length:
                raise changed(Location(path, name))
            found[axis] = Coordinate(values.astype(values.dtype.newbyteorder("=")), label.attrs)
    return labelled(variable.dimensions, variable.attrs, found)


def _located(path: Path) -> dict[str, Variable] | None:
    """Return None for a file that SciPy does not understand."""
    if version(path) == 5:
        return None
    scipy_io = require("scipy.io", "netcdf", "A classic netCDF file")
    # SciPy maps the file, and touches none of it. A hole of the same size does as well.
    with path.open("rb") as file, file_in_memory() as hole:
        hole.truncate(path.stat().st_size)
        header = types.SimpleNamespace(
            read=file.read, seek=file.seek, tell=file.tell, fileno=hole.fileno, closed=True
        )
        with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, OverflowError):
            variables = scipy_io.netcdf_file(header, mmap=True).variables
            return {_text(name): _locate(variable) for name, variable in variables.items()}
    return None


def _text(name: str) -> str:
    """SciPy takes names for Latin-1."""
    return name.encode("latin-1").decode(errors="replace")


def _locate(variable: Any) -> Variable:
    data = mapped = variable.data
    while isinstance(mapped.base, np.ndarray):
        mapped = mapped.base
    attrs = {_text(key): _attribute(value) for key, value in variable._attributes.items()}
    offset = data.ctypes.data - mapped.ctypes.data if data.size else 0
    dimensions = tuple(map(_text, variable.dimensions))
    return Variable(Layout(data.shape, data.dtype), dimensions, attrs, offset, data.strides)


def _attribute(value: Any) -> Any:
    is_array = isinstance(value, np.ndarray)
    return readable(value.astype(value.dtype.newbyteorder("=")) if is_array else value)


def _listed(path: Path) -> dict[str, Variable]:
    if isinstance(path, Url):
        raise ValueError(
            f"{path} is truncated, damaged or CDF-5, which is read only from a disk. Download it."
        )
    with _opened(path) as file:
        _last_values(file)  # which a truncated file lacks
        return {
            name: Variable(
                Layout(one.shape, one.dtype), one.dimensions, netcdf_library.attributes(one)
            )
            for name, one in file.variables.items()
        }


def _last_values(file: Any) -> list[bytes]:
    filled = (one for one in file.variables.values() if one.size)
    return [np.asarray(one[(-1,) * one.ndim or ...]).tobytes() for one in filled]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Past the end of a file the library reads zeros, but past the end of memory it fails."""
    with path.open("rb") as file, netcdf_library.LOCK:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        try:
            with _in_memory(path, mapping) as dataset:
                dataset.set_auto_maskandscale(False)
                yield dataset
        except (OSError, RuntimeError):
            raise Unreadable(f"{path} is truncated or damaged. Copy it again.") from None


def _in_memory(path: Path, mapping: mmap.mmap) -> Any:
    package = netcdf_library.library()
    try:
        # guard: truncated-netcdf-is-refused
        return package.Dataset(str(path), memory=mapping)
    except OSError:
        if len(mapping) > _LONGEST_HEADER:
            raise
    # It reads the header in blocks, and the last may pass the end of a sound file with few values.
    padded = bytearray(mapping) + bytes(_HEADER_BLOCK)
    with package.Dataset(str(path), memory=padded) as dataset:
        dataset.set_auto_maskandscale(False)
        last = _last_values(dataset)
        padded[len(mapping) :] = b"\xff" * _HEADER_BLOCK
        # guard: small-netcdf-file-needs-no-padding
        if not last or _last_values(dataset) != last:
            raise OSError
    return package.Dataset(str(path), memory=padded)


class LibraryVariable(StoredArray):
    def read(self, box: Box) -> Array:
        with _opened(self.location.path) as file:
            variable = file.variables.get(self.location.name)
            if variable is None or (variable.shape, variable.dtype) != (self.shape, self.dtype):
                raise changed(self.location)
            self.require_same_packing(lambda: netcdf_library.attributes(variable))
            return np.asarray(variable[box or ...])
