"""A result's axes in Zarr, as xarray keeps them: names in each array, coordinates beside it."""

import base64
import json
import struct
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from gapless._core.dtypes import Shape
from gapless._formats.axis_names import Dimension, fitted
from gapless._formats.labels import usable
from gapless._formats.metadata import Coordinate, Metadata
from gapless._formats.plain import sync_path
from gapless._formats.request import json_attributes, json_part, spacing_attributes
from gapless._formats.zarr.library import library
from gapless._formats.zarr.nodes import dimensions
from gapless._formats.zarr.reading import is_store, open_node

_NAMES = "_ARRAY_DIMENSIONS"  # where version 2 has them


def fitted_to_group(
    metadata: Metadata, shape: Shape, place: Path, fixed: bool, spare: Collection[str]
) -> Metadata:
    """Return the axes as the array at `place` may call them, with the coordinates that it brings.

    One array without names, or with another length for a name, and xarray opens none of a group.
    The `spare` coordinates will give way.
    """
    group = place.parent
    nodes = {name: node for name, node in _beside(place).items() if name not in spare}
    arrays = [node for node in nodes.values() if isinstance(node, library().Array)]
    axes = (axis for one in arrays for axis in zip(dimensions(one), one.shape, strict=False))
    lengths = {name: length for name, length in axes if name}
    # guard: array-among-named-ones-gets-names
    if metadata.axes is None and not lengths and not spare:
        return metadata

    def find(name: str) -> Dimension | None:
        node = nodes.get(name)
        if isinstance(node, library().Array) and dimensions(node) == [name]:
            return Dimension(lengths[name], usable(Coordinate(node[...], node.attrs)))
        if name in nodes or (name == place.name and len(shape) > 1):
            return Dimension(None)
        return Dimension(lengths[name]) if name in lengths else None

    found = fitted(metadata, shape, find, str(group) if fixed else None)
    new = {k: one for k, one in found.coordinates.items() if k not in (*lengths, place.name)}
    spacing = {k: one for k, one in found.spacing.items() if k not in (*new, *nodes)}
    return Metadata(found.axes, spacing, found.attrs, new, found.origin)


def require_no_dimension(place: Path) -> None:
    """Raise if the array at `place` holds the coordinates of others."""
    if not is_store(place.parent) or dimensions(open_node(place)) != [place.name]:
        return
    for name, node in _beside(place).items():
        # guard: coordinates-in-use-are-not-replaced
        if isinstance(node, library().Array) and place.name in dimensions(node):
            raise ValueError(
                f"{place} holds the coordinates of a dimension of {name!r}, which would be lost. "
                "Name another array, or remove that one first."
            )


def _beside(place: Path) -> dict[str, Any]:
    members = filter(is_store, place.parent.iterdir()) if place.parent.is_dir() else ()
    return {one.name: _member(one) for one in members if one != place}


def label(path: Path, metadata: Metadata) -> None:
    """Write names and attributes into an array's own metadata, in one step for each file."""
    attrs = {**spacing_attributes(metadata), **json_attributes(metadata.attrs)}
    if metadata.axes is None and not attrs:
        return
    if (path / "zarr.json").exists():
        fields = json.loads((path / "zarr.json").read_bytes())
        if metadata.axes is not None:
            fields["dimension_names"] = metadata.axes
            if "_FillValue" in attrs and str(fields["data_type"]).startswith("float"):
                attrs["_FillValue"] = _in_base64(attrs["_FillValue"])
        _replace(path / "zarr.json", fields | {"attributes": attrs})
        return
    if metadata.axes is not None:
        fields = json.loads((path / ".zarray").read_bytes())
        # guard: zeros-are-not-missing-values
        fill = attrs.pop("_FillValue", None)
        # xarray takes the fill value of version 2 for a missing one.
        _replace(path / ".zarray", fields | {"fill_value": "NaN" if fill != fill else fill})
        attrs[_NAMES] = metadata.axes
        if fill == 0:  # which alone could be zarr's default
            attrs["_FillValue"] = fill
    _replace(path / ".zattrs", attrs)


def write_coordinate(path: Path, name: str, coordinate: Coordinate, version: int) -> None:
    values = np.asarray(coordinate.values)
    is_text = values.dtype.kind == "U"
    array = library().create_array(
        path, shape=values.shape, dtype=str if is_text else values.dtype, zarr_format=version,
        chunks=(max(1, len(values)),), config={"write_empty_chunks": True}, overwrite=True,
    )  # fmt: skip
    array[:] = values.astype(object) if is_text else values
    label(path, Metadata((name,), attrs=json_part(coordinate)))


def _member(path: Path) -> Any:
    """One that zarr cannot open, for want of its codec, is no reason to refuse a result."""
    try:
        return open_node(path)
    except ValueError:
        return None


def _in_base64(value: Any) -> Any:
    """xarray reads no other fill value of a float in version 3."""
    is_number = isinstance(value, int | float)
    return base64.b64encode(struct.pack("<d", value)).decode() if is_number else value


def _replace(path: Path, fields: dict[str, Any]) -> None:
    fresh = path.with_name(f"{path.name}.partial")
    fresh.write_text(json.dumps(fields, indent=2))
    sync_path(fresh)
    fresh.replace(path)
