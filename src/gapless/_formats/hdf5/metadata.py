"""The axes and attributes of an HDF5 dataset: netCDF's dimensions, HDF5's labels, or NeXus'."""

import contextlib
import posixpath
from typing import Any

import numpy as np

from gapless._core.dtypes import Shape, native, travels
from gapless._formats.hdf5 import labels as hdf5_labels
from gapless._formats.hdf5 import nexus
from gapless._formats.hdf5.files import library
from gapless._formats.labels import labelled, readable
from gapless._formats.metadata import Coordinate, Metadata


def describe(dataset: Any, group: Any, shape: Shape | None = None) -> Metadata:
    """`group` is the one through which it was reached, which may be in another file."""
    names, coordinates = nexus.axis_names(group, dataset), {}
    attrs = attributes(dataset)
    for axis, length in enumerate(shape or dataset.shape):
        scale = _scale(dataset, axis)
        own = None if scale is None else posixpath.basename(scale.name or "")
        name = names[axis] = names[axis] or dataset.dims[axis].label or own or ""
        if scale is None and name and "axis_spacing" not in attrs:
            scale = _namesake(group, name)
        if (coordinate := _coordinate(scale, length)) is not None:
            coordinates[name] = coordinate
    return labelled(names, attrs, coordinates)


def _scale(dataset: Any, axis: int) -> Any:
    if dataset.is_scale and dataset.ndim == 1:
        return dataset
    with contextlib.suppress(RuntimeError, KeyError, OSError):  # a scale has been deleted
        return next(iter(dataset.dims[axis].values()), None)
    return None


def _namesake(group: Any, name: str) -> Any:
    """A scale that came with a result belongs only to the datasets that it is attached to."""
    node = nexus.node_at(group, name)
    return None if node is None or hdf5_labels.is_marked(group, name, hdf5_labels.SCALE) else node


def _coordinate(scale: Any, length: int) -> Coordinate | None:
    if not isinstance(scale, library().Dataset) or not scale.shape:
        return None
    if hdf5_labels.is_text(scale):
        return Coordinate(scale[...], attributes(scale)) if len(scale) == length else None
    if scale.ndim != 1 or not travels(scale.dtype) or hdf5_labels.is_bare_dimension(scale):
        return None
    if len(scale) == length + 1 and not scale.is_scale:  # the edges of bins
        edges = np.asarray(scale[:], float)
        return Coordinate((edges[:-1] + edges[1:]) / 2, attributes(scale))
    # HDF5 lets a scale be longer than the axis that it labels.
    fits = len(scale) == length or (scale.is_scale and len(scale) > length)
    return (
        Coordinate(scale[:length].astype(native(scale.dtype)), attributes(scale)) if fits else None
    )


def attributes(node: Any) -> dict[str, Any]:
    found = {}
    for key in node.attrs:
        with contextlib.suppress(OSError, TypeError):  # h5py lacks some of HDF5's types
            if key in hdf5_labels.HIDDEN:
                continue
            if not isinstance(value := node.attrs[key], library().Empty):
                found[key] = readable(value)
    return found
