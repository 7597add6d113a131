"""The data and the metadata of an xarray `DataArray`."""

import sys
from typing import Any

import numpy as np

from gapless._formats.labels import labelled
from gapless._formats.metadata import Coordinate, Metadata


def data_of(array: Any) -> Any:
    """Return what holds its values, without loading them. Any other array is its own data."""
    xarray = sys.modules.get("xarray")
    is_labelled = xarray is not None and type(array) in (xarray.DataArray, xarray.Variable)
    return getattr(array, "variable", array)._data if is_labelled else array


def describe(array: Any) -> Metadata:
    """Any other array has none."""
    xarray = sys.modules.get("xarray")
    if xarray is None or not isinstance(array, xarray.DataArray | xarray.Variable):
        return Metadata()
    labels = getattr(array, "coords", {})
    found = {str(name): _coordinate(xarray, labels[name]) for name in array.dims if name in labels}
    return labelled(list(map(str, array.dims)), array.attrs, found)


def _coordinate(xarray: Any, label: Any) -> Coordinate:
    """Times become numbers with a unit, as they are in a file."""
    variable = label.variable
    if not isinstance(variable.dtype, np.dtype):  # the coders fail on pandas' own, as of intervals
        return Coordinate(np.asarray(label.to_index()), dict(variable.attrs))
    for coder in (xarray.coders.CFDatetimeCoder(), xarray.coders.CFTimedeltaCoder()):
        variable = coder.encode(variable)
    return Coordinate(variable.values, dict(variable.attrs))
