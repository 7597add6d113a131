"""Reading Zarr 2 and 3 in a folder, through zarr."""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gapless._codecs.chunks import Part
from gapless._codecs.coding import Coding
from gapless._core.dtypes import Array
from gapless._formats.format import FileFormat
from gapless._formats.locations import Location, inode
from gapless._formats.metadata import Metadata
from gapless._formats.parts import read_naming, read_parts
from gapless._formats.plain import close_with
from gapless._formats.stored import Box, StoredArray, Unreadable, Wrapped, box_of, package_of
from gapless._formats.urls import Url
from gapless._formats.versions import version
from gapless._formats.zarr import contents as zarr_contents
from gapless._formats.zarr import nodes as zarr_nodes
from gapless._formats.zarr import separators
from gapless._formats.zarr.encoding import ChunkWriter
from gapless._formats.zarr.library import library, regular_chunks
from gapless._formats.zarr.parts import ZarrChunks, chunks_of

Check = Callable[[Any], None]
"""Is given zarr's array anew when its metadata has changed, and may raise."""


def is_store(path: Path) -> bool:
    return any((path / name).is_file() for name in zarr_nodes.DOCUMENTS)


class ReadableZarr(FileFormat):
    noun, suffixes = "a Zarr store", (".zarr", ".zr")
    named_arrays = is_folder = True

    def recognises(self, path: Path) -> bool:
        if not isinstance(path, Url):
            return is_store(path)
        from gapless._formats.zarr.objects import is_remote_store

        return is_remote_store(path)

    def open(self, location: Location) -> StoredArray:
        path = location.path
        if isinstance(path, Url):
            from gapless._formats.zarr.objects import read_remote  # slow to import

            return read_remote(location)
        nodes = functools.partial(_node_in, path)
        name, node = zarr_nodes.choose(location, nodes)
        array = ZarrArray(Location(path, name), node)
        zarr_nodes.explain(array, node, nodes)
        return array

    def wrap(self, array: Any, written: bool) -> Wrapped | None:
        if package_of(array) != "zarr" or not hasattr(array, "store"):
            return None
        root = getattr(array.store, "root", None)
        folder = Path(os.path.realpath(root / array.path)) if isinstance(root, Path) else None
        separators.require_chunks_found(array)
        wrapped = Wrapped(array, None) if folder is None else WrappedZarr(array, folder)
        wrapped.identity = folder or str(getattr(array, "store_path", id(array)))
        wrapped.describe = functools.partial(_describe_opened, array, folder)
        return wrapped


def _node_in(path: Path, key: str) -> Any:
    return open_node(path / key) if not key or is_store(path / key) else None


def _describe_opened(array: Any, folder: Path | None) -> Metadata:
    if folder is None:
        return zarr_nodes.describe(array, lambda _: None)
    return zarr_nodes.describe(array, functools.partial(_node_in, folder), folder=folder.name)


class _InFolder(StoredArray):
    """An array that is read through its coded parts, and otherwise by zarr."""

    folder: "Folder"

    @property
    def codings(self) -> Sequence[Coding]:
        return [] if self.folder.chunks is None else [self.folder.chunks.coding]

    def parts(self, box: Box) -> contextlib.AbstractContextManager[list[Part] | None]:
        return self.folder.parts(box, self._require_same_meaning)

    def read(self, box: Box) -> Array:
        self.folder.has_sound_links = False  # the last run may be long over
        return read_parts(
            self, box, functools.partial(self.folder.read, self._require_same_meaning)
        )

    def versions(self) -> dict[str, Hashable]:
        found = super().versions()
        # A folder with a broken link among its chunks has no version.
        self.folder.has_sound_links = None not in found.values()
        return found

    def _require_same_meaning(self, node: Any) -> None:
        path, name = self.location
        place = functools.partial(_node_in, path), name or "", path.name
        self.require_same_packing(lambda: zarr_nodes.packing_attributes(node, *place))


class ZarrArray(_InFolder):
    def __init__(self, location: Location, array: Any) -> None:
        super().__init__(location, array.shape, array.dtype)
        self._array = array
        self.chunks = regular_chunks(array)
        self.identity = Path(os.path.realpath(location.path / (location.name or "")))
        self.paths = [self.identity]
        self.folder = Folder(location.path / (location.name or ""), array)


class WrappedZarr(_InFolder, Wrapped):
    def __init__(self, array: Any, path: Path) -> None:
        Wrapped.__init__(self, array, path)
        self.folder = Folder(array.store.root / array.path, array)
        self.folder.require_same_metadata()

    def __setitem__(self, index: Box, values: Array) -> None:
        self.folder.require_same()
        self._writer.write(box_of(index, self.shape), values)

    @functools.cached_property
    def _writer(self) -> ChunkWriter:
        return ChunkWriter(self.array)


class Folder:
    """An array's folder. zarr takes a chunk that it does not find there for the fill value."""

    def __init__(self, path: Path, array: Any) -> None:
        self._path, self._array = path, array
        self._metadata = path / (".zarray" if array.metadata.zarr_format == 2 else "zarr.json")
        self._inode, self._version = inode(path), self._versions()
        self.has_sound_links = False
        """Whether a run has seen that, so that it need not look at each chunk again."""
        # While it is open, no new folder can get its inode.
        close_with(self, os.scandir(path))

    @functools.cached_property
    def chunks(self) -> ZarrChunks | None:
        array, shape = self._array, regular_chunks(self._array)
        # A store of the user's own class may read its files in any way.
        is_local = type(array.store) is library().storage.LocalStore
        fills = getattr(array.config, "read_missing_chunks", True)
        return chunks_of(array, self._path, shape) if is_local and fills and shape else None

    @contextlib.contextmanager
    def parts(self, box: Box, check: Check) -> Iterator[list[Part] | None]:
        with self._checked(box, check):
            yield self.chunks and [self.chunks.part(box, str(self._path))]

    def read(self, check: Check, box: Box) -> Array:
        array = self._array
        with self._checked(box, check):
            values = read_naming(array.__getitem__, box, regular_chunks(array), str(self._path))
        return np.asarray(values)

    @contextlib.contextmanager
    def _checked(self, box: Box, check: Check) -> Iterator[None]:
        if not self.has_sound_links:
            keys = zarr_contents.keys_behind(self._array, self._path, box)
            zarr_contents.require_no_broken_link(self._path, keys)
        try:
            yield
        finally:
            # guard: zarr-store-is-still-there-after-a-read
            self.require_same(check)

    def require_same(self, check: Check = lambda _: None) -> None:
        now = self._versions()
        if inode(self._path) != self._inode:
            raise self._gone()
        if now != self._version:
            check(self.require_same_metadata())
            self._version = now

    def _versions(self) -> Hashable:
        if (found := version(self._metadata)) is None:
            raise self._gone()
        if self._metadata.name != ".zarray":
            return found
        zarr_contents.require_no_broken_link(self._path, [".zattrs"])
        return found, version(self._path / ".zattrs")

    def require_same_metadata(self) -> Any:
        """Return the array as it is now. It may have got other attributes, or have grown."""
        mine, stored = self._array, open_node(self._path)
        if not isinstance(stored, library().Array) or stored.ndim != mine.ndim:
            raise self._gone()
        shrunk = any(now < then for now, then in zip(stored.shape, mine.shape, strict=True))
        if shrunk or _chunking(stored) != _chunking(mine):
            raise self._gone()
        return stored

    def _gone(self) -> Unreadable:
        return Unreadable(
            f"{self._path} has been renamed, removed or replaced since it was opened. "
            "Open it again, where it is now."
        )


def _chunking(array: Any) -> tuple[Any, ...]:
    shape = regular_chunks(array)
    found = chunks_of(array, "", shape or ())
    coding = found and (found.coding.dtype, found.coding.order, *map(type, found.coding.steps))
    return array.dtype.kind, array.dtype.itemsize, shape, _first_key(array), coding


def _first_key(array: Any) -> str:
    return str(array.metadata.encode_chunk_key((0,) * array.ndim))


def open_node(path: Path) -> Any:
    if not is_store(path):
        raise ValueError(
            f"{path} is not a Zarr store: it is no folder with zarr.json, .zarray or .zgroup in "
            "it. Pass the store's own folder."
        )
    zarr = library()
    try:
        node = zarr.open(path, mode="r")
        return separators.with_folders(node) if separators.is_nested(node) else node
    except (ValueError, TypeError, LookupError) as error:
        raise zarr_nodes.damaged(path, error) from None
