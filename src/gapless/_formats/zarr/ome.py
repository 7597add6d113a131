"""What OME-Zarr's `multiscales` say of an image. Anything malformed in them counts as absent."""

import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np

from gapless._core.dtypes import Array
from gapless._formats.metadata import Metadata

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError)


def _images(attrs: Mapping[str, Any]) -> list[Any]:
    """From version 0.5 on, all is under one key."""
    return list(attrs.get("ome", attrs).get("multiscales", ()))


def levels(attrs: Mapping[str, Any]) -> list[str]:
    """Return the keys of a group's levels, from the finest to the coarsest."""
    try:
        return [posixpath.normpath(level["path"]) for level in _images(attrs)[0]["datasets"]]
    except _MALFORMED:
        return []


def is_level(group: Mapping[str, Any], key: str) -> bool:
    try:
        return any(key in levels({"multiscales": [image]}) for image in _images(group))
    except _MALFORMED:
        return False


def describe(
    group: Mapping[str, Any], key: str, ndim: int, attrs: Mapping[str, Any]
) -> Metadata | None:
    """Return None unless `key` is one of the levels that a group's attributes list."""
    own = {name: value for name, value in group.items() if name not in ("ome", "multiscales")}
    try:
        for image in _images(group):
            for level in image["datasets"]:
                if posixpath.normpath(level["path"]) == key:
                    return _level(image, level, ndim, {**own, **attrs})
    except _MALFORMED:
        pass
    return None


def _level(image: Any, level: Any, ndim: int, attrs: Mapping[str, Any]) -> Metadata:
    # Before version 0.4 an axis was only a name, and before 0.3 there were always these five.
    listed = image.get("axes") or list("tczyx")
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in listed]
    names = tuple(str(axis["name"]) for axis in axes)
    steps = [step for one in (level, image) for step in one.get("coordinateTransformations", ())]
    spacing, origin = {}, {}
    for axis, name, scale, shift in zip(axes, names, *_composed(steps, ndim), strict=True):
        # A scale must be given for every axis, so 1 without a unit says nothing.
        if steps and (axis.get("unit") or scale != 1):
            spacing[name], origin[name] = (float(scale), axis.get("unit")), float(shift)
    return Metadata(names, spacing, attrs, origin=origin)


def _composed(steps: list[Any], ndim: int) -> tuple[Array, Array]:
    scale, shift = np.ones(ndim), np.zeros(ndim)
    for step in steps:
        factor = np.asarray(step.get("scale", 1), float)
        scale, shift = (
            scale * factor,
            shift * factor + np.asarray(step.get("translation", 0), float),
        )
    return scale, shift
