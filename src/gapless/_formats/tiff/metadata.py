"""The axes, spacing and attributes of a TIFF series: OME's, ImageJ's or tifffile's."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from gapless._formats import length_units
from gapless._formats.labels import labelled
from gapless._formats.metadata import Metadata, Spacing

_ESCAPES = {"\\u00B5m": "µm", "\\u00C5": "Å"}  # ImageJ's
_NO_UNITS = ("", "pixel", "pixels", "reference frame")
# Inches are left out: most programs write 72 to the inch, whatever the image shows.
_RESOLUTION_UNITS = {3: "centimeter", 4: "millimeter", 5: "micrometer"}
_IMAGEJ_LAYOUT = {"ImageJ", "images", "channels", "slices", "frames", "hyperstack"}
OME_SIZES = {"z": "PhysicalSizeZ", "y": "PhysicalSizeY", "x": "PhysicalSizeX", "t": "TimeIncrement"}
ALL_AXES = "gapless_axes"
"""An annotation of OME-XML, which cannot tell an axis of length 1 from one that is absent."""
_MALFORMED = (ValueError, TypeError, LookupError, ZeroDivisionError, SyntaxError)


@dataclasses.dataclass(frozen=True)
class Description:
    """What a file says of one series, kept so that it can be understood once the file is closed."""

    letters: str
    ome: str | None
    number: int
    imagej: Mapping[str, Any] | None
    shaped: Mapping[str, Any]
    resolution: Mapping[str, Any]
    unit: int

    @classmethod
    def of(cls, tiff: Any, series: Any, count: int) -> "Description":
        """`count` series like this one make up the array."""
        number = next(n for n, one in enumerate(tiff.series) if one is series)
        tags, kind = series.keyframe.tags, series.kind
        return cls(
            "Q" + series.axes if count > 1 else all_axes(series),
            tiff.ome_metadata if kind == "ome" else None,
            number,
            tiff.imagej_metadata if kind == "imagej" else None,
            tiff.shaped_metadata[number] if kind == "shaped" else {},
            {"x": tags.valueof(282), "y": tags.valueof(283)},
            tags.valueof(296),
        )

    def metadata(self) -> Metadata:
        own = {
            key: one
            for key, one in self.shaped.items()
            if key not in ("shape", "axes", "truncated")
        }
        found = labelled(self._names(), own)
        spacing: dict[str, Spacing] = {}
        attrs = dict(found.attrs)
        with contextlib.suppress(*_MALFORMED):
            if self.ome is not None:
                _read_ome(self.ome, self.number, spacing, attrs)
            elif self.imagej is not None:
                attrs |= {key: one for key, one in self.imagej.items() if key not in _IMAGEJ_LAYOUT}
                spacing.update(self._of_imagej(self.imagej))
            elif self.unit in _RESOLUTION_UNITS and "axis_spacing" not in own:
                spacing.update(self._of_tags(dict.fromkeys("yx", _RESOLUTION_UNITS[self.unit])))
        known = {**spacing, **found.spacing}
        kept = {name: known[name] for name in found.axes or () if name in known}
        return dataclasses.replace(found, spacing=kept, attrs=attrs)

    def _names(self) -> list[str]:
        """tifffile calls an axis that the file does not explain Q, or I if it runs over pages."""
        named = self.shaped.get("axis_names")
        if isinstance(named, list) and len(named) == len(self.letters):
            return named
        is_explained = self.imagej is not None or not set("QI") & set(self.letters)
        is_clear = is_explained and len(set(self.letters)) == len(self.letters)
        return list(self.letters.lower()) if is_clear else []

    def _of_imagej(self, said: Mapping[str, Any]) -> Iterator[tuple[str, Spacing]]:
        units = {axis: _unit(said.get(f"{axis}unit", said.get("unit", ""))) for axis in "zyx"}
        # ImageJ leaves out a depth of 1.
        if depth := said.get("spacing", 1 if units["z"] else 0):
            yield "z", (float(depth), units["z"])
        if interval := said.get("finterval"):
            yield "t", (float(interval), _unit(said.get("tunit", "s")))
        yield from self._of_tags(units)

    def _of_tags(self, units: Mapping[str, str | None]) -> Iterator[tuple[str, Spacing]]:
        for axis, fraction in self.resolution.items():
            if fraction and all(fraction) and (units[axis] or fraction[0] != fraction[1]):
                yield axis, (float(f"{fraction[1] / fraction[0]:.9g}"), units[axis])


def all_axes(series: Any) -> str:
    """Return its letters, with those of length 1 that tifffile leaves out of a result."""
    text, own = series.keyframe.description, str(series.axes)
    if ALL_AXES not in text or (root := parse_ome(text)) is None:
        return own
    letters = str(root.findtext(f".//{{*}}M[@K='{ALL_AXES}']", ""))
    # Another program may have kept the annotation and changed the image.
    return letters if [letter for letter in letters if letter in own] == list(own) else own


def _unit(symbol: Any) -> str | None:
    text = _ESCAPES.get(str(symbol), str(symbol))
    return None if text in _NO_UNITS else length_units.name_of(text)


def parse_ome(text: str) -> Any:
    """Return the root of OME-XML, or None if it is malformed."""
    from xml.etree import ElementTree  # slow to import

    try:
        return ElementTree.fromstring(text)
    except ElementTree.ParseError:
        return None


def is_in_one_file(ome: str) -> bool:
    if (root := parse_ome(ome)) is None:
        return False
    files = {one.text for one in root.iterfind(".//{*}TiffData/{*}UUID")}
    return root.find("{*}BinaryOnly") is None and files <= {root.get("UUID")}


def files_named(ome: str) -> set[str]:
    if (root := parse_ome(ome)) is None:
        return set()
    return {one.get("FileName") for one in root.iterfind(".//{*}TiffData/{*}UUID")} - {None}


def _read_ome(text: str, number: int, spacing: dict[str, Spacing], attrs: dict[str, Any]) -> None:
    if (root := parse_ome(text)) is None:
        return
    stored = [one for one in root.iterfind("{*}Image") if one.find("*/{*}TiffData") is not None]
    image = stored[number]
    (pixels,) = image.iterfind("{*}Pixels")
    for axis, key in OME_SIZES.items():
        if step := float(pixels.get(key, 0)):
            spacing[axis] = step, _unit(pixels.get(f"{key}Unit", "s" if axis == "t" else "µm"))
    channels = [channel.get("Name") for channel in pixels.iterfind("{*}Channel")]
    if any(channels):
        attrs["channel_names"] = channels
    mine, claimed = (
        {link.get("ID") for link in one.iterfind(".//{*}AnnotationRef")} for one in (image, root)
    )
    for note in root.iterfind(".//{*}MapAnnotation"):
        if note.get("ID") in mine or note.get("ID") not in claimed:
            attrs.update({str(pair.get("K")): pair.text or "" for pair in note.iterfind(".//{*}M")})
    attrs.pop(ALL_AXES, None)
