"""Writing Zarr. A result is an array of its own, whose folder then takes the target's place."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from gapless._codecs import threads
from gapless._codecs.chunks import Part
from gapless._core.dtypes import Array, Layout, Shape
from gapless._core.sizes import MIB
from gapless._formats.appender import Appender
from gapless._formats.format import Address, FileFormat, Replace
from gapless._formats.locations import Location
from gapless._formats.metadata import Metadata
from gapless._formats.plain import libc, sync_path
from gapless._formats.request import COMPRESSIONS, json_attributes
from gapless._formats.storage_chunks import storage_chunks
from gapless._formats.stored import Box, box_of, cells
from gapless._formats.zarr import labels as zarr_labels
from gapless._formats.zarr import times
from gapless._formats.zarr.appender import EncodingZarrAppender, ZarrAppender
from gapless._formats.zarr.contents import require_only_zarr
from gapless._formats.zarr.encoding import ChunkWriter
from gapless._formats.zarr.library import library
from gapless._formats.zarr.reading import (
    ReadableZarr,
    ZarrArray,
    is_store,
    open_node,
)
from gapless._formats.zarr.succession import Succession, marked_beside, spare_coordinates

_SHARE = MIB  # of a recorded item, for one core to compress
_CODECS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {  # in versions 2 and 3
    "gzip": ({"id": "gzip", "level": 4}, {"name": "gzip", "configuration": {"level": 4}}),
    # On camera frames, level 1 is twice as fast as zarr's own level, for 7% more bytes.
    "zstd": ({"id": "zstd", "level": 1}, {"name": "zstd", "configuration": {"level": 1}}),
    "lz4": (
        {"id": "blosc", "cname": "lz4", "shuffle": 1},
        {"name": "blosc", "configuration": {"cname": "lz4", "shuffle": "shuffle"}},
    ),
}


class ZarrDraft(ZarrArray):
    def __init__(self, path: Path, name: str | None, overlaps: bool) -> None:
        # Left out, a chunk of negative zeros could come back as the fill value.
        array = library().open_array(path / (name or ""), mode="r+")
        array = array.with_config({"write_empty_chunks": True})
        super().__init__(Location(path, name), array)
        self._writer = ChunkWriter(array, overlaps)
        self._written: list[Box] = []

    def __setitem__(self, index: Box, values: Array) -> None:
        box = box_of(index, self.shape)
        self._writer.write(box, values)
        self._written.append(box)

    def flush(self) -> None:
        """Store the last chunks that were written."""
        self._writer.flush()

    def read(self, box: Box) -> Array:
        self.flush()
        return super().read(box)

    def parts(self, box: Box) -> contextlib.AbstractContextManager[list[Part] | None]:
        self.flush()
        return super().parts(box)

    def shorten(self, length: int) -> "ZarrDraft":
        self.flush()
        self.shape = (length, *self.shape[1:])
        self._array.resize(self.shape)
        return self

    def sync(self) -> None:
        assert self.chunks is not None
        self.flush()
        root, key_of = self._array.store.root, self._array.metadata.encode_chunk_key
        boxes = self._written[:]
        names = {Path(key_of(cell.number)) for box in boxes for cell in cells(box, self.chunks)}
        names.update([Path("zarr.json"), Path(".zarray")], *(name.parents for name in names))
        # Flushes that wait at the same time share the file system's commits.
        threads.each(_sync_if_there, [root / name for name in names])
        del self._written[: len(boxes)]


class Zarr(ReadableZarr):
    named_results = many_writers = grows = compresses = True
    options, compressions = ("chunks", "axes", "spacing", "attrs"), COMPRESSIONS

    def prepare(self) -> None:
        library()
        json_attributes(self.request.attrs)

    def place(self) -> Path:
        return self.target.path / (self.target.name or "")

    def companions(self) -> list[Path]:
        return marked_beside(self.place())

    def check_target(self) -> bool:
        (path, name), zarr = self.target, library()
        parts = name.split("/") if name else []
        if {"", ".", ".."} & set(parts):
            raise ValueError(
                f"{name!r} is no name for a Zarr array. Pass one such as 'group/array'."
            )
        for count in range(len(parts) + 1):
            folder, last = path.joinpath(*parts[:count]), count == len(parts)
            if not folder.is_dir() or not any(folder.iterdir()):
                return folder.is_file()
            wanted = zarr.Array if last else zarr.Group
            if not is_store(folder) or not isinstance(open_node(folder), wanted):
                raise ValueError(
                    f"{folder} exists and is no Zarr {wanted.__name__.lower()}, and what it holds "
                    "would be lost. Pass another path, or name an array in a group: "
                    "'out.zarr::name'."
                )
        require_only_zarr(self.place())
        zarr_labels.require_no_dimension(self.place())
        return True

    def create(self, path: Path, layout: Layout, grain: Shape, target: Location) -> Address:
        version = min(map(_version_for, (self.place(), target.path)))
        # Names that cannot be given are refused now, not when the work is done.
        self._metadata_alone(layout)
        if self.request.axes and self.request.is_sure_of(layout.shape, grain):
            self._metadata_in_group(layout, spare_coordinates(self.place(), self.request.kept))
        self.create_array(path, layout, storage_chunks(layout, grain), version)
        return Address(self, path, None, layout)

    def create_array(self, path: Path, layout: Layout, chunks: Shape, version: int) -> None:
        """`chunks` count unless others were asked for."""
        chunks = self.request.chunks_for(layout.shape) or chunks
        asked = "zstd" if self.request.compression == "default" else self.request.compression
        codec: Any = asked and _CODECS[asked][version - 2]
        if asked == "lz4" and version == 3:
            codec = library().codecs.BloscCodec(
                typesize=layout.dtype.itemsize, **codec["configuration"]
            )
        options = {"chunks": chunks, "compressors": codec, "zarr_format": version}
        # By its name: zarr knows only one of NumPy's two types for each integer of 64 bits.
        library().create_array(path, shape=layout.shape, dtype=layout.dtype.str, **options)

    def attach(self, address: Address, shared: bool) -> ZarrDraft:
        return ZarrDraft(address.path, None, self.overlaps(shared))

    def overlaps(self, shared: bool) -> bool:
        """A journal or a cluster takes a result for written as soon as its write returns."""
        # guard: journalled-zarr-chunk-is-not-held
        return not (shared or self.request.journalled)

    def appender(self, writers: Sequence[FileFormat], named: bool) -> Appender:
        target, place, request = self.target, self.place(), self.request
        version = min(map(_version_for, (place, target.path)))
        encodes = bool(request.codec or request.chunks)
        # Without a codec, the last chunk can grow in place.
        maker = self.writing(target, dataclasses.replace(request, compression=request.codec))

        def create(new: Path, layout: Layout, chunks: Shape) -> None:
            if encodes:
                chunks = storage_chunks(Layout(chunks, layout.dtype), chunks, _SHARE)
            maker.create_array(new, layout, chunks, version)
            zarr_labels.label(new, self._metadata_in_group(layout) or self._metadata_alone(layout))

        kind = EncodingZarrAppender if encodes else ZarrAppender
        return kind(place, target.path, create, self._install, _reconsolidate)

    def shorten(self, array: ZarrDraft, length: int) -> ZarrDraft:
        return array.shorten(length)

    def finish(self, array: ZarrDraft) -> None:
        array.flush()
        zarr_labels.label(
            array.location.path, self._metadata_alone(Layout(array.shape, array.dtype))
        )

    def publish(self, array: ZarrDraft, replace: Replace) -> None:
        succession = self.join_group(array)
        self._install(array.location.path)
        if succession is not None:
            succession.end(_reconsolidate)

    def recover(self, path: Path) -> None:
        swapped, note = path.with_name("swapped"), path.with_name("inode")
        if swapped.exists() and note.exists() and note.stat().st_size:
            # guard: interrupted-swap-is-told-by-inode
            is_result = note.read_text() == str(swapped.stat().st_ino)
            swapped.rename(path if is_result else path.with_name("replaced"))
        if not path.exists():
            _reconsolidate(self.place())

    def join_group(self, array: ZarrDraft) -> Succession | None:
        """Fit the names of its axes to the group as that is now, and add the coordinates."""
        whole, place = array.location.path, self.place()
        spare = spare_coordinates(place, self.request.kept)
        if (metadata := self._metadata_in_group(Layout(array.shape, array.dtype), spare)) is None:
            return None
        _make_groups(self.target.path, self.target.name or "")
        succession = Succession(whole, place, metadata, spare, _version_for(whole))
        succession.begin()
        return succession

    def _metadata_alone(self, layout: Layout) -> Metadata:
        """An array by itself has no place for coordinates, but keeps spacing and times."""
        metadata = self.request.metadata(layout.shape, dtype=layout.dtype)
        attrs = {**metadata.attrs, **times.as_attributes(metadata.coordinates)}
        return dataclasses.replace(metadata, attrs=attrs, coordinates={})

    def _metadata_in_group(self, layout: Layout, spare: Collection[str] = ()) -> Metadata | None:
        place, request = self.place(), self.request
        if self.target.name is None and not is_store(place.parent):
            return None
        metadata = request.metadata(layout.shape, dtype=layout.dtype)
        fixed = request.axes is not None
        return zarr_labels.fitted_to_group(metadata, layout.shape, place, fixed, spare)

    def _install(self, whole: Path) -> None:
        place = self.place()
        if self.target.name is not None:
            _make_groups(self.target.path, self.target.name)
        # What zarr was writing when an earlier run was killed.
        for stray in whole.rglob("*.partial"):
            stray.unlink()
        if place.exists():
            _swap_in(whole, place)
        else:
            whole.rename(place)
        _reconsolidate(place)


def _sync_if_there(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        sync_path(path)


def _swap_in(whole: Path, place: Path) -> None:
    whole.with_name("inode").write_text(str(whole.stat().st_ino))
    # Under its first name, the old array would pass for the draft of a run that resumes.
    swapped, old = whole.rename(whole.parent / "swapped"), whole.parent / "old"
    if _exchange(swapped, place):
        return
    try:
        place.rename(old)
        swapped.rename(place)
    except OSError:
        if not place.exists():
            old.rename(place)
        swapped.rename(whole)
        raise


def _make_groups(path: Path, name: str) -> None:
    """Make the groups that lead to the array `name`."""
    version = _version_for(path)
    for parent in reversed(Path(name).parents):
        if not is_store(path / parent):
            library().create_group(path / parent, zarr_format=version)


def _version_for(path: Path) -> int:
    """A result keeps to the version of the store that it replaces or joins."""
    folders = (path, path.parent)
    older = (folders[0] / ".zarray").exists() or any((f / ".zgroup").exists() for f in folders)
    return 2 if older else 3


def _reconsolidate(array: Path) -> None:
    """Update the groups above `array` that keep a summary of their members, as xarray's do."""
    for group in itertools.takewhile(is_store, array.parents):
        if library().open_group(group, mode="r").metadata.consolidated_metadata is not None:
            with warnings.catch_warnings():
                # It warns that format 3 does not specify this, and of the draft's folder.
                warnings.simplefilter("ignore")
                library().consolidate_metadata(group)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step. Return False where the system cannot."""
    from_here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    rename: Any = getattr(libc(), "renameat2", None)
    return bool(rename) and not rename(from_here, bytes(first), from_here, bytes(second), exchange)
