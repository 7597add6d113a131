"""Which array of a Zarr store is meant, and what the store says about it."""

import base64
import functools
import posixpath
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gapless._core import packing
from gapless._core.dtypes import travels
from gapless._formats import coordinates
from gapless._formats.labels import labelled
from gapless._formats.locations import Location
from gapless._formats.metadata import Coordinate, Metadata
from gapless._formats.stored import StoredArray
from gapless._formats.zarr import ome as ome_zarr
from gapless._formats.zarr import times

DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")
_PICKLE = re.compile(r"['\"](numcodecs\.)?pickle['\"]")
_HIDDEN = ("_ARRAY_DIMENSIONS", "_NCZARR_ATTR", "_nczarr_attr", "_nczarr_array", times.KEY)

Nodes = Callable[[str], Any]
"""Gives zarr's array or group at a key, or None. The root is "", and ".." what holds it."""


def damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(
        f"{path} has Zarr metadata that is truncated, damaged or not of numbers ({error}). "
        "Copy it again."
    )


def _is_array(node: Any) -> bool:
    return hasattr(node, "dtype")


def choose(location: Location, nodes: Nodes) -> tuple[str | None, Any]:
    """Return the name and the array. An image's group stands for its finest level."""
    path, name = location
    node = nodes(name) if name else None
    if node is None:
        node = nodes("")
        if name is not None and _is_array(node):
            raise ValueError(f"{path} is one array, not a group. Leave out '::{name}'.")
        if name is not None:
            name = _only_array(node, location, name)
    if not _is_array(node):
        levels = ome_zarr.levels(node.attrs)
        finest = posixpath.join(name or "", levels[0]) if levels else None
        name = finest or _only_array(nodes(""), location, name)
        if not _is_array(node := nodes(name)):
            raise ValueError(f"{path} lacks the array {name!r} that it lists. Copy it again.")
    _refuse_pickles(node, location)
    return name, node


def _refuse_pickles(node: Any, location: Location | str) -> None:
    if node.dtype.hasobject or _has_pickles(node):
        raise ValueError(f"{location} holds pickled objects, which are never loaded. Save numbers.")


def _has_pickles(node: Any) -> bool:
    return bool(_PICKLE.search(str({**node.metadata.to_dict(), "attributes": None})))


def _only_array(group: Any, location: Location, asked: str | None) -> str:
    if not group.store.supports_listing and group.metadata.consolidated_metadata is None:
        problem = "is a group" if asked is None else f"has no array {asked!r}"
        raise ValueError(
            f"{location.path} {problem}, and its server cannot list what is in it. "
            f"Name an array, as in '{location.path}::temperature'."
        )
    names, labels = [], coordinates.named_by("", group.attrs)
    for name, node in group.members(max_depth=None):
        parent, own = posixpath.split(name)
        if _is_array(node):
            names += [name] if node.shape and travels(node.dtype) else []
            labels |= coordinates.named_by(parent, node.attrs)
            labels |= {name} if own in dimensions(node) else set()
        else:
            labels |= coordinates.named_by(name, node.attrs)
            labels |= {posixpath.join(name, level) for level in ome_zarr.levels(node.attrs)[1:]}
    return coordinates.only_data(location.path, sorted(names), labels, asked, "array")


def explain(array: StoredArray, node: Any, nodes: Nodes) -> None:
    """Give an array the meaning that its store gives to its numbers."""
    place = nodes, array.location.name or "", array.location.path.name
    array.follows_cf = any(dimensions(node))
    array.packing_attributes = packing_attributes(node, *place)
    array.describe = functools.partial(describe, node, *place)


def _groups_above(nodes: Nodes, name: str, folder: str) -> Iterator[tuple[Any, str]]:
    """Give each group that holds an array, from the nearest on, with the array's key in it."""
    parts = name.split("/") if name else ["..", folder]
    for count in reversed(range(len(parts)) if name else [1]):
        if (group := nodes("/".join(parts[:count]))) is not None:
            yield group, "/".join(parts[count:])


def describe(node: Any, nodes: Nodes, name: str = "", folder: str = "") -> Metadata:
    """`folder` is the array's own name, where it is the root."""
    attrs = _attributes(node, nodes, name, folder)
    for group, key in _groups_above(nodes, name, folder):
        if image := ome_zarr.describe(group.attrs, key, node.ndim, attrs):
            return image
    names = dimensions(node)
    if len(names) != node.ndim:
        return labelled([], attrs)
    found = times.from_attributes(node.attrs, dict(zip(map(str, names), node.shape, strict=True)))
    is_member = bool(name) or nodes("..") is not None
    for axis, length in zip(names, node.shape, strict=True) if is_member else ():
        key = posixpath.join(posixpath.dirname(name) if name else "..", str(axis))
        label: Any = nodes(key) if _is_key(axis) else None
        if not _is_array(label) or label.shape != (length,):
            continue
        if travels(label.dtype):
            _refuse_pickles(label, axis)
        if travels(label.dtype) or (label.dtype.kind in "SUT" and not _has_pickles(label)):
            found[axis] = Coordinate(np.asarray(label[:]), _attributes(label, nodes, key))
    return labelled(names, attrs, found)


def _is_key(name: Any) -> bool:
    return isinstance(name, str) and "/" not in name and bool(name.strip("."))


def dimensions(array: Any) -> list[Any]:
    named = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return list(named) if isinstance(named, list | tuple) else []


def _attributes(array: Any, nodes: Nodes, name: str, folder: str = "") -> dict[str, Any]:
    found = {key: value for key, value in array.attrs.items() if key not in _HIDDEN}
    return found | packing_attributes(array, nodes, name, folder)


def packing_attributes(array: Any, nodes: Nodes, name: str, folder: str) -> dict[str, Any]:
    """xarray keeps `_FillValue` as Zarr 2's fill value. In Zarr 3 it writes floats in base 64."""
    found = packing.among(array.attrs)
    if array.metadata.zarr_format == 2:
        fill = array.metadata.fill_value
        if fill is not None and (found or _is_variable(array, _groups_above(nodes, name, folder))):
            found["_FillValue"] = fill
    elif array.dtype.kind == "c" and isinstance(fill := found.get("_FillValue"), list):
        found["_FillValue"] = complex(*map(_float, fill))
    elif array.dtype.kind == "f" and isinstance(fill := found.get("_FillValue"), str):
        found["_FillValue"] = _float(fill)
    return found


def _is_variable(array: Any, above: Iterator[tuple[Any, str]]) -> bool:
    """Images name their dimensions as xarray does, but their fill value is a pixel like any."""
    if not any(dimensions(array)):
        return False
    if (fill := array.metadata.fill_value) != fill:  # NaN masks only itself
        return True
    groups = list(above)
    # guard: fill-value-of-an-image-masks-nothing
    if any(ome_zarr.is_level(group.attrs, key) for group, key in groups):
        return False
    # xarray writes no array outside a group, and 0 is what all other writers put by default.
    return bool(groups or fill != 0)


def _float(value: Any) -> float:
    is_coded = isinstance(value, str) and len(value) == 12 and value.endswith("=")
    return float(struct.unpack("<d", base64.b64decode(value))[0] if is_coded else value)
