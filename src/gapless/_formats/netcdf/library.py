"""Variables that the netCDF4 package reads."""

import contextlib
import gc
import os
import threading
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gapless._core.dtypes import Array, DType, native
from gapless._core.extras import require
from gapless._formats.boxes import Box, lengths
from gapless._formats.labels import labelled
from gapless._formats.metadata import Coordinate, Metadata
from gapless._formats.stored import Wrapped

LOCK = threading.RLock()
"""The netCDF library is not safe for threads, and the package lets go of the GIL in it."""

_MARKS = ("_FillValue", "missing_value")
_MASKING = {*_MARKS, "valid_min", "valid_max", "valid_range"}


def library() -> Any:
    # netCDF4 points HDF5_PLUGIN_PATH at its own filters, which fail in h5py. That reads it once.
    require("h5py", "netcdf", "A netCDF file")
    return require("netCDF4", "netcdf", "A netCDF file")


def close_dropped() -> None:
    """A `Dataset` that was dropped unclosed is closed by any thread's next collection.

    That enters the library without `LOCK`, and crashes a read that is under way.
    """
    with LOCK:
        # guard: dropped-netcdf-file-is-closed-first
        gc.collect()


class WrappedVariable(Wrapped):
    """It gives what the variable gives, with NaN for what that masks."""

    def __init__(self, variable: Any) -> None:
        with LOCK:
            group = variable.group()
            path = Path(group.filepath()).absolute()
            # It may be in memory, or behind a URL with credentials.
            super().__init__(variable, path if path.is_file() else None)
            self.identity = (id(_root(group)), group.path, variable.name)
            chunks = variable.chunking()
            self.chunks = tuple(chunks) if isinstance(chunks, list) else None
            self.dtype = _dtype(variable) if isinstance(variable.dtype, np.dtype) else np.dtype("O")

    def read(self, box: Box) -> Array:
        if 0 in lengths(box):
            return np.empty(lengths(box), self.dtype)
        with LOCK:
            values = self.array[box or ...]
        found: Any = np.ma.asarray(values).astype(self.dtype)
        # An integer that is masked only for being the type's default fill value is a number.
        return np.asarray(found.filled(np.nan) if self.dtype.kind in "fc" else found.data)

    def __setitem__(self, index: Box, values: Array) -> None:
        with LOCK, np.errstate(invalid="ignore"):  # the package casts what is masked too
            masks = self.array.mask and _MASKING & set(self.array.ncattrs())
            # guard: value-must-fit-the-packing
            _require_fit(self.array, values[~np.isnan(values)] if masks else values)
            self.array[index] = np.ma.array(values, mask=np.isnan(values)) if masks else values

    def stamps(self) -> list[os.stat_result] | None:
        return None  # the package does not tell whether the file is open for writing

    def versions(self) -> dict[str, Hashable]:
        return {}

    def describe(self) -> Metadata:
        with LOCK:
            return describe(self.array)


def _require_fit(variable: Any, values: Array) -> None:
    """The package casts to the stored integers, whatever that makes of a value."""
    attrs, stored = attributes(variable), native(variable.dtype)
    is_packed = variable.scale and {"scale_factor", "add_offset"} & attrs.keys()
    if stored.kind not in "iu" or (np.can_cast(values.dtype, stored) and not is_packed):
        return
    is_unsigned = variable.scale and attrs.get("_Unsigned") in ("true", "True")
    dtype = np.dtype(f"u{stored.itemsize}") if is_unsigned else stored
    with np.errstate(all="ignore"):
        numbers = values
        if is_packed:
            numbers = np.rint((values - attrs.get("add_offset", 0)) / attrs.get("scale_factor", 1))
        integers = numbers.astype(dtype)
        wrong, cause = (
            integers != numbers,
            f"does not fit its {'packing as ' * bool(is_packed)}{dtype}",
        )
    if is_packed and variable.mask and not wrong.any():
        marks = [mark for key in _MARKS for mark in np.ravel(attrs.get(key, ()))]
        wrong, cause = np.isin(integers.view(stored), marks), "would be packed as its fill value"
    if wrong.any():
        raise ValueError(
            f"out is the netCDF variable {variable.name!r}, and the result {values[wrong][0]:.8g} "
            f"{cause}. That chunk was not written, but earlier ones were. Pass a variable of "
            "floats or a path as out."
        )


def _root(group: Any) -> Any:
    return group if group.parent is None else _root(group.parent)


def _dtype(variable: Any) -> DType:
    dtype = native(np.ma.getdata(variable[(slice(0, 1),) * variable.ndim or ...]).dtype)
    if dtype.kind in "iu" and variable.mask and _MASKING & set(variable.ncattrs()):
        return np.dtype("f4" if dtype.itemsize <= 2 else "f8")
    return dtype


def attributes(variable: Any) -> dict[str, Any]:
    return {key: variable.getncattr(key) for key in variable.ncattrs()}


def is_coordinate(axis: str, dimensions: tuple[str, ...], dtype: Any) -> bool:
    """Text may have a second dimension, for its characters."""
    return dimensions == (axis,) or (dimensions[:-1] == (axis,) and dtype == "S1")


def describe(variable: Any) -> Metadata:
    coordinates = {}
    for dimension in variable.get_dims():
        label = dimension.group().variables.get(dimension.name)
        if label is not None and is_coordinate(dimension.name, label.dimensions, label.dtype):
            with as_stored(label):
                coordinates[dimension.name] = Coordinate(np.asarray(label[:]), attributes(label))
    return labelled(variable.dimensions, attributes(variable), coordinates)


@contextlib.contextmanager
def as_stored(variable: Any) -> Iterator[None]:
    mask, scale = variable.mask, variable.scale
    variable.set_auto_maskandscale(False)
    try:
        yield
    finally:
        variable.set_auto_mask(mask)
        variable.set_auto_scale(scale)
