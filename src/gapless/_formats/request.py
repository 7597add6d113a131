"""How a result is to be stored: what `gapless.output` was told, and what the call adds."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from gapless._core.dtypes import DType, Shape
from gapless._core.url_text import without_credentials
from gapless._formats import masking
from gapless._formats.axis_names import image_axes
from gapless._formats.carrying import Carried
from gapless._formats.metadata import Coordinate, Metadata, Spacing

COMPRESSIONS = ("gzip", "zstd", "lz4")


@dataclass(frozen=True, eq=False)
class Request:
    compression: str | None = "default"
    chunks: Shape | None = None
    axes: tuple[str, ...] | None = None
    spacing: Mapping[str, Spacing] | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    carried: Carried | None = None
    journalled: bool = False
    """Whether what is flushed must outlast a kill."""
    kept: frozenset[Path] = frozenset()
    """Those of the format's `companions` that the call reads."""

    @property
    def given(self) -> dict[str, Any]:
        """The options that differ from those of a bare path."""
        names = ("compression", "chunks", "axes", "spacing", "attrs")
        bare = Request()
        return {n: getattr(self, n) for n in names if getattr(self, n) != getattr(bare, n)}

    @property
    def codec(self) -> str | None:
        """The compression, for a format that has none by default."""
        return None if self.compression == "default" else self.compression

    def chunks_for(self, shape: Shape) -> Shape | None:
        if self.chunks is not None:
            _require_rank("chunks", self.chunks, shape)
        return self.chunks

    def metadata(self, shape: Shape, colours: bool = False, dtype: DType | None = None) -> Metadata:
        """Describe a result of this shape. With `colours`, its last axis may be a pixel's.

        A format whose readers mask values by attributes gives the `dtype` that it stores.
        """
        if self.axes is not None:
            _require_rank("axes", self.axes, shape)
        known = self.carried.describe(shape, self.axes) if self.carried else Metadata(self.axes)
        if self.spacing is not None:
            colours = colours and set(self.spacing) <= set(image_axes(shape, True))
            known = self._spaced(known, known.axes or image_axes(shape, colours))
        attrs = self.attrs if dtype is None else masking.in_dtype(self.attrs, dtype)
        return replace(known, attrs=attrs)

    def is_sure_of(self, shape: Shape, grain: Shape) -> bool:
        """Tell whether a draft's shape is more than a guess from the first result."""
        return (
            self.journalled
            or grain == shape
            or (self.carried is not None and self.carried.shape == shape)
        )

    def require_spaced_among(self, axes: Sequence[str]) -> None:
        for name in self.spacing or ():
            if name not in axes:
                raise ValueError(
                    f"spacing names {name!r}, which is none of the result's axes {tuple(axes)}. "
                    "Pass one of those, or name the axes with axes=."
                )

    def _spaced(self, known: Metadata, axes: tuple[str, ...]) -> Metadata:
        if not self.spacing:
            return Metadata(known.axes)
        self.require_spaced_among(axes)
        others = known.unplaced(self.spacing)
        spacing = {**others.spacing, **self.spacing}
        return replace(others, axes=axes, spacing=spacing, angles=known.angles)


@dataclass(frozen=True)
class OutputPath:
    """What `gapless.output` returns."""

    path: str
    request: Request

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.request.given.items())
        return f"gapless.output({without_credentials(self.path)!r}{options})"


def request_of(path: str | os.PathLike[str]) -> Request:
    return path.request if isinstance(path, OutputPath) else Request()


def as_json(value: Any) -> Any:
    """Return attributes with Python's types in place of NumPy's."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: as_json(entry) for key, entry in value.items()}
    if isinstance(value, tuple | list):
        return list(map(as_json, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def json_part(coordinate: Coordinate) -> dict[str, Any]:
    """An input's attribute that JSON cannot hold is no reason to refuse the result."""
    attrs: dict[str, Any] = {}
    for key, value in coordinate.alone().attrs.items():
        with contextlib.suppress(TypeError):
            attrs |= json_attributes({key: value})
    return attrs


def json_attributes(attrs: Mapping[str, Any], reserved: Sequence[str] = ()) -> dict[str, Any]:
    """Return attributes for a format that keeps them as JSON. Raise if it cannot."""
    import json  # which `import gapless` does not need

    found: dict[str, Any] = as_json(attrs)
    for key, value in found.items():
        if key in reserved:
            raise ValueError(f"attrs[{key!r}] is the format's own. Pass it under another name.")
        try:
            json.dumps(value)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"attrs[{key!r}] cannot be stored in this format ({error}). "
                "Pass strings and numbers, or lists and dicts of them."
            ) from None
    return found


def spacing_attributes(metadata: Metadata) -> dict[str, Any]:
    """Return the attributes that give the spacing, in a format that has no place for it."""
    axes = metadata.axes or ()
    if not set(metadata.spacing) - set(metadata.coordinates):
        return {}
    steps, units = zip(*(metadata.spacing.get(name, (0.0, None)) for name in axes), strict=True)
    found = {"axis_spacing": list(steps), "axis_units": [unit or "" for unit in units]}
    origin = [float(metadata.origin.get(name, 0)) for name in axes]
    return found | ({"axis_origin": origin} if any(origin) else {})


def _require_rank(name: str, entries: Sequence[Any], shape: Shape) -> None:
    if len(entries) != len(shape):
        raise ValueError(
            f"{name}={entries} does not match a result of shape {shape}. "
            f"Pass {len(shape)} entries, one for each axis."
        )
