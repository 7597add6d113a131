"""Writing OME-TIFF. tifffile writes the XML."""

import json
import re
from typing import Any

import numpy as np

from gapless._core.dtypes import DType, Layout, Shape
from gapless._formats import length_units
from gapless._formats.axis_names import IMAGE_AXES, letter, renamed
from gapless._formats.locations import Location
from gapless._formats.metadata import Metadata
from gapless._formats.request import json_attributes
from gapless._formats.tiff.metadata import ALL_AXES, OME_SIZES
from gapless._formats.tiff.output import Tiff, sample_axis

_PLANES = ("yx", "yxs", "yxc", "syx")
_OUTER = "tcz"
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


class OmeTiff(Tiff):
    noun, may_be_empty = "an OME-TIFF file", False

    def claims(self, target: Location) -> bool:
        return target.path.stem.lower().endswith(".ome")

    def check_description(self) -> None:
        request = self.request
        for key, value in json_attributes(request.attrs, reserved=(ALL_AXES,)).items():
            if _NOT_IN_XML.search(f"{key}{value}"):
                raise ValueError(
                    f"attrs[{key!r}] has a control character, which would leave OME's XML "
                    "unreadable. Remove it, or end out in plain .tif."
                )
        letters = [letter(name) for name in request.axes or "yx"]
        outers = (letters[: -len(end)] for end in _PLANES if letters[-len(end) :] == list(end))
        fits = any(set(outer) <= set(_OUTER) for outer in outers)
        if not fits or len(set(letters)) < len(letters):
            raise ValueError(
                f"axes={request.axes} are not those of OME-TIFF. Pass any of t, c and z, "
                "then y and x, with s before or after those two for the colours of a pixel."
            )
        for name, (_, unit) in (request.spacing or {}).items():
            if letter(name) in (*IMAGE_AXES, "s") and _symbol(letter(name), unit) is None:
                raise ValueError(
                    f"OME-TIFF has no spacing along {name!r} in {unit!r}. Pass a unit of length "
                    "for z, y and x, such as 'micrometer', and one of time for t."
                )

    def stored_dtype(self, dtype: DType) -> DType:
        if dtype.itemsize > {"i": 4, "u": 4, "f": 8}.get(dtype.kind, 16):
            self.refuse_dtype(dtype, "int32, uint32 or float64")
        return np.dtype("f4") if dtype == np.float16 else super().stored_dtype(dtype)

    def describe(self, layout: Layout) -> Metadata:
        """Axes that OME does not know take the names of their places."""
        metadata, shape = super().describe(layout), layout.shape
        samples = sample_axis(layout, metadata.axes)
        known = [letter(name) for name in metadata.axes or ("",) * len(shape)]
        one_sample = shape[-1:] == (1,) and known[-3:-1] == ["y", "x"]
        plane = "yxs" if one_sample else {None: "yx", -1: "yxs", -3: "syx"}[samples]
        if not 0 <= len(shape) - len(plane) <= len(_OUTER):
            raise ValueError(
                f"A result of shape {shape} cannot be OME-TIFF, which has images with up to three "
                "more axes. Reshape it in fn, or end out in .tif, .h5 or .zarr."
            )
        outer = known[: -len(plane)]
        spare = [name for name in _OUTER if name not in outer]
        for place in reversed(range(len(outer))):
            if outer[place] not in tuple(_OUTER) or outer[place] in outer[:place]:
                outer[place] = spare.pop()
        return renamed(metadata, [*outer, *plane])

    def description(self, metadata: Metadata, shape: Shape) -> dict[str, Any]:
        fields: dict[str, Any] = {"axes": "".join(metadata.axes or ()).upper()}
        for name, (step, unit) in metadata.spacing.items():
            if symbol := _symbol(name, unit):
                fields |= {OME_SIZES[name]: abs(step), f"{OME_SIZES[name]}Unit": symbol}
        attrs = json_attributes(metadata.attrs)
        lengths = dict(zip(fields["axes"], shape, strict=True))
        if _are_names(attrs.get("channel_names"), lengths.get("C", 1)):
            fields["Channel"] = {"Name": attrs.pop("channel_names")}
        if any(lengths[name] == 1 for name in lengths if name not in "YX"):
            attrs[ALL_AXES] = fields["axes"]
        if attrs:
            texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in attrs.items()}
            fields["MapAnnotation"] = {"Value": texts}
        return {"ome": True, "metadata": fields}


def _are_names(given: Any, count: int) -> bool:
    return isinstance(given, list) and [type(name) for name in given] == [str] * count


def _symbol(axis: str, unit: str | None) -> str | None:
    """Left out, the unit would be taken for micrometres or seconds."""
    if axis not in OME_SIZES:
        return None
    if unit in (None, "pixel") and axis != "t":
        return "pixel" if unit else "reference frame"
    found = length_units.find(unit, length_units.TIMES if axis == "t" else length_units.LENGTHS)
    return found.symbol if found else None
