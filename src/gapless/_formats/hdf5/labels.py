"""A result's axes in an HDF5 file: labels, dimension scales, and which datasets gapless made."""

import contextlib
import posixpath
import zlib
from typing import Any

import numpy as np

from gapless._core.dtypes import Array
from gapless._formats.axis_names import MEANING, Dimension, fitted
from gapless._formats.hdf5.files import library
from gapless._formats.labels import readable, usable
from gapless._formats.metadata import Coordinate, Metadata
from gapless._formats.request import spacing_attributes

# Comments on datasets. Unlike attributes, they do not mix with the user's own.
RESULT, SCALE = b"written by gapless", b"a scale written by gapless"
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
HIDDEN = {
    "CLASS", "NAME", "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST", "_Netcdf4Dimid",
    "_Netcdf4Coordinates", "_nc3_strict",
}  # fmt: skip


def mark(dataset: Any, comment: bytes) -> None:
    dataset.parent.id.set_comment(posixpath.basename(dataset.name).encode(), comment)


def is_marked(group: Any, name: str, comment: bytes) -> bool:
    own = isinstance(group.get(name, getlink=True), library().HardLink)
    return own and bool(group.id.get_comment(name.encode()).startswith(comment))


def mark_scale(scale: Any) -> None:
    mark(scale, _scale_comment(scale))


def came_with(dataset: Any, group: Any, name: str | bytes) -> bool:
    """Tell whether this is a scale of the dataset that is still as gapless wrote it."""
    if not isinstance(name, str) or not is_marked(group, name, SCALE):
        return False
    scale = group[name]
    with contextlib.suppress(AttributeError, RuntimeError, LookupError, OSError, TypeError):
        # guard: scale-of-other-axes-stays
        is_attached = any(scale in axis.values() for axis in dataset.dims)
        # guard: scale-that-was-edited-stays
        return is_attached and group.id.get_comment(name.encode()) == _scale_comment(scale)
    return False


def _scale_comment(scale: Any) -> bytes:
    """Another program may edit a scale, and leave its comment."""
    attrs = {key: np.asarray(scale.attrs[key]).tolist() for key in scale.attrs.keys() - HIDDEN}
    values = np.empty(0) if is_bare_dimension(scale) else scale[...]
    content = ascii(values.tolist()).encode() if values.dtype.hasobject else values.data
    checksum = zlib.crc32(content, zlib.crc32(ascii(sorted(attrs.items())).encode()))
    return SCALE + f", CRC-32 {checksum:08x}".encode()


def label(dataset: Any, metadata: Metadata) -> None:
    """Coordinates become scales beside the dataset, unless the same ones are there already."""
    write_attributes(dataset.attrs, {**spacing_attributes(metadata), **metadata.attrs})
    if metadata.axes is None:
        return
    group = dataset.parent
    own = fitted(metadata, dataset.shape, lambda name: _scale(group, name), None)
    for axis, name, scale in zip(dataset.dims, metadata.axes, own.axes or (), strict=True):
        axis.label = name
        if scale in own.coordinates:
            if scale not in group:
                _make_scale(group, scale, name, own.coordinates[scale])
            axis.attach_scale(group[scale])


def detach_scales(dataset: Any) -> None:
    """A scale lists the datasets that use it, and must not list one that is gone."""
    for axis in dataset.dims:
        with contextlib.suppress(RuntimeError, KeyError, OSError):  # the scale has been deleted
            for scale in axis.values():
                axis.detach_scale(scale)


def write_attributes(attributes: Any, values: Any) -> None:
    for key, value in values.items():
        try:
            # h5py has no type for NumPy's strings.
            is_text = isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "U"
            attributes[key] = value.tolist() if is_text else value
        except (TypeError, ValueError, AttributeError, OSError, RuntimeError) as error:
            raise TypeError(
                f"attrs[{key!r}] cannot be stored in this format ({error}). "
                "Pass a string, a number, or a short list of either."
            ) from None


def is_bare_dimension(scale: Any) -> bool:
    return str(readable(scale.attrs.get("NAME"))).startswith(_BARE_DIMENSION)


def is_text(scale: Any) -> bool:
    """Tell whether it has a string, or a row of characters, for each sample."""
    is_list = scale.ndim == 1 or (scale.ndim == 2 and scale.dtype == "S1")
    return is_list and library().check_string_dtype(scale.dtype) is not None


def dimension(group: Any, name: str) -> Dimension | None:
    if group.get(name, getlink=True) is None:
        return None
    node = group.get(name)
    if not isinstance(node, library().Dataset) or not node.is_scale:
        return Dimension(None)
    if node.ndim != 1 and not is_text(node):
        return Dimension(None)
    if is_bare_dimension(node):
        return Dimension(len(node), keeps_spacing=False)
    attrs = {key: readable(node.attrs[key]) for key in MEANING if key in node.attrs}
    return Dimension(len(node), usable(Coordinate(node[...], attrs)))


def storable(coordinate: Coordinate) -> tuple[Array, dict[str, Any]]:
    """Return its values and attributes."""
    values = np.asarray(coordinate.values)
    attrs = dict(coordinate.alone().attrs)
    if values.dtype.kind == "U":
        values = np.array(values.tolist(), library().string_dtype())
    return values, attrs


def _scale(group: Any, name: str) -> Dimension | None:
    found = dimension(group, name)
    return found if found is None or found.coordinate is not None else Dimension(None)


def _make_scale(group: Any, name: str, axis: str, coordinate: Coordinate) -> None:
    values, attrs = storable(coordinate)
    scale = group.create_dataset(name, data=values, track_times=False)
    scale.make_scale(axis)
    for key, value in attrs.items():
        # An input's attribute that HDF5 cannot hold is no reason to refuse the result.
        with contextlib.suppress(TypeError):
            write_attributes(scale.attrs, {key: value})
    mark_scale(scale)
