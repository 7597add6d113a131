"""Writing OME-Zarr 0.5: a group that describes one array, its only level."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gapless._core.dtypes import Layout, Shape
from gapless._formats import length_units
from gapless._formats.axis_names import image_axes, letter
from gapless._formats.format import Address
from gapless._formats.locations import Location
from gapless._formats.metadata import Metadata
from gapless._formats.plain import sync_path
from gapless._formats.request import json_attributes
from gapless._formats.storage_chunks import storage_chunks
from gapless._formats.zarr import labels as zarr_labels
from gapless._formats.zarr.contents import require_only_zarr
from gapless._formats.zarr.library import library
from gapless._formats.zarr.output import Zarr, ZarrDraft
from gapless._formats.zarr.reading import is_store, open_node

_LEVEL = "0"
_TYPES = {"t": "time", "c": "channel", "s": "channel", "z": "space", "y": "space", "x": "space"}
_BEFORE_SPACE: tuple[list[str], ...] = (
    [], ["time"], ["channel"], ["other"], ["time", "channel"], ["time", "other"]
)  # fmt: skip


class OmeZarr(Zarr):
    noun, grows = "an OME-Zarr store", False

    def recognises(self, path: Path) -> bool:
        return False  # `Zarr` reads it, and a server need not be asked twice

    def claims(self, target: Location) -> bool:
        return target.path.stem.lower().endswith(".ome") and target.name is None

    def prepare(self) -> None:
        super().prepare()
        json_attributes(self.request.attrs, reserved=("ome",))
        if self.request.axes is not None:
            self._types(self.request.axes)

    def check_target(self) -> bool:
        path = self.target.path
        node = open_node(path) if is_store(path) else None
        if not isinstance(node, library().Group):
            return super().check_target()
        images = node.attrs.get("ome", node.attrs).get("multiscales", ())
        paths = [level["path"].split("/") for image in images for level in image["datasets"]]
        levels = {parts[0] for parts in paths}
        for member in path.iterdir():
            # guard: labels-of-an-image-are-not-lost
            if member.is_dir() and member.name not in levels:
                raise ValueError(
                    f"{path} holds {member.name!r} besides an image, and that would be lost. "
                    "Move it, or pass another path."
                )
        require_only_zarr(path, {part for parts in paths for part in parts})
        return True

    def create(self, path: Path, layout: Layout, grain: Shape, target: Location) -> Address:
        self._types(self._metadata(layout.shape).axes or ())
        library().create_group(path, zarr_format=3)
        self.create_array(path / _LEVEL, layout, storage_chunks(layout, grain), 3)
        return Address(self, path, None, layout)

    def attach(self, address: Address, shared: bool) -> ZarrDraft:
        # Release 0.1.0 wrote a bare array under this suffix, whose run may be resumed.
        is_bare = isinstance(open_node(address.path), library().Array)
        return ZarrDraft(address.path, None if is_bare else _LEVEL, self.overlaps(shared))

    def finish(self, array: ZarrDraft) -> None:
        array.flush()
        if array.location.name is None:
            return
        metadata, path = self._metadata(array.shape), array.location.path
        zarr_labels.label(path / _LEVEL, Metadata(metadata.axes))
        image = {"version": "0.5", "multiscales": [self._multiscale(metadata)]}
        group = library().open_group(path, mode="r+")
        group.update_attributes({**json_attributes(metadata.attrs), "ome": image})
        sync_path(path / "zarr.json")
        sync_path(path)

    def join_group(self, array: ZarrDraft) -> None:
        """An image is a group of its own."""

    def _metadata(self, shape: Shape) -> Metadata:
        metadata = self.request.metadata(shape)
        if metadata.axes is not None:
            return metadata
        return Metadata(image_axes(shape, colours=False), attrs=metadata.attrs)

    def _multiscale(self, metadata: Metadata) -> dict[str, Any]:
        names, axes = metadata.axes or (), []
        for name, kind in zip(names, self._types(names), strict=True):
            _, unit = metadata.spacing.get(name, (1.0, None))
            units = {"unit": length_units.name_of(unit)} if unit else {}
            axes.append({"name": name, "type": kind, **units})
        scale = [metadata.spacing.get(name, (1.0, None))[0] for name in names]
        steps = [{"type": "scale", "scale": scale}]
        if any(origin := [float(metadata.origin.get(name, 0)) for name in names]):
            steps.append({"type": "translation", "translation": origin})
        level = {"path": _LEVEL, "coordinateTransformations": steps}
        return {"name": self.target.path.name.split(".")[0], "axes": axes, "datasets": [level]}

    def _types(self, names: Sequence[str]) -> list[str]:
        """An axis that OME does not know is one of space, if it is among the last three."""
        kinds = [_TYPES.get(letter(name)) for name in names]
        types = [k or ("space" if at >= len(kinds) - 3 else "other") for at, k in enumerate(kinds)]
        if types[:2] == ["other", "other"]:
            types[0] = "time"
        if not any(types == [*b, *["space"] * n] for b in _BEFORE_SPACE for n in (2, 3)):
            raise ValueError(
                f"A result with the axes {tuple(names)} cannot be {self.target}: OME-Zarr has a "
                "time and a channel at most, in that order, and then two or three axes of space. "
                "Move the axes in fn and name them with axes=, or end out in plain .zarr."
            )
        return types
