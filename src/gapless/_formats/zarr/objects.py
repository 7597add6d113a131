"""Zarr stores that are no folder: those behind a URL, and those in a ZIP archive."""

import abc
import contextlib
import errno
import functools
import os
import posixpath
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from gapless._codecs.chunks import Chunks, Part
from gapless._codecs.coding import Coding
from gapless._core import packing
from gapless._core.dtypes import Array
from gapless._formats.archive import Archive
from gapless._formats.boxes import Box
from gapless._formats.downloads import with_bytes
from gapless._formats.locations import Location
from gapless._formats.parts import read_naming, read_parts
from gapless._formats.remote import Wanted, read_ranges
from gapless._formats.stored import StoredArray, Unreadable
from gapless._formats.url_failures import WEB_PAGE
from gapless._formats.urls import Request, Url, at_once
from gapless._formats.zarr import nodes as zarr_nodes
from gapless._formats.zarr import separators
from gapless._formats.zarr.library import library, regular_chunks
from gapless._formats.zarr.parts import chunks_of

_METADATA = (*zarr_nodes.DOCUMENTS, ".zattrs", ".zmetadata")
_FLAT_KEY = re.compile(r"\d+(\.\d+)+")


class Objects(abc.ABC):
    """Bytes by key."""

    can_list = True

    @abc.abstractmethod
    def read(self, wanted: Sequence[Wanted]) -> list[bytes | None]: ...

    @abc.abstractmethod
    def keys(self, folder: str) -> list[str]:
        """Return the names of what is directly in a folder."""

    @abc.abstractmethod
    def stamps(self, folder: str) -> list[Any] | None: ...

    @abc.abstractmethod
    def version(self, folder: str) -> Hashable: ...

    def documents(self, keys: Sequence[str]) -> list[bytes | None]:
        return self.read(list(map(Wanted, keys)))


class _Zipped(Objects):
    def __init__(self, path: Path) -> None:
        self._archive = Archive(path)
        # A store that was zipped by hand lies in a folder of its own.
        marks = [posixpath.split(name) for name in self._archive.members]
        roots = [folder for folder, name in marks if name in zarr_nodes.DOCUMENTS]
        self._root = min(roots, key=len, default="")
        self._folders: dict[str, dict[str, None]] = {}
        for folder, name in marks:
            while name or folder:
                self._folders.setdefault(folder, {})[name] = None
                folder, name = posixpath.split(folder.strip("/"))

    def read(self, wanted: Sequence[Wanted]) -> list[bytes | None]:
        return self._archive.read([one._replace(key=self._inner(one.key)) for one in wanted])

    def keys(self, folder: str) -> list[str]:
        return list(filter(None, self._folders.get(self._inner(folder).rstrip("/"), ())))

    def _inner(self, key: str) -> str:
        return posixpath.join(self._root, key)

    def stamps(self, folder: str) -> list[Any] | None:
        return self._archive.stamps()

    def version(self, folder: str) -> Hashable:
        return self._archive.version()


class _Remote(Objects):
    def __init__(self, url: Url) -> None:
        url.connect()
        self._url, self.can_list = url, not url.is_web
        self.may_be_nested: set[str] = set()

    def read(self, wanted: Sequence[Wanted]) -> list[bytes | None]:
        found = dict(zip(wanted, self._read(wanted), strict=True))
        # guard: absent-chunk-is-sought-in-folders-too
        again = {one: key for one in found if found[one] is None and (key := self._nested(one))}
        found.update(zip(again, self._read(list(again.values())), strict=True))
        return [found[one] for one in wanted]

    def _nested(self, wanted: Wanted) -> Wanted | None:
        folder, name = posixpath.split(wanted.key)
        if folder not in self.may_be_nested or not _FLAT_KEY.fullmatch(name):
            return None
        return wanted._replace(key=posixpath.join(folder, *name.split(".")))

    def _read(self, wanted: Sequence[Wanted]) -> list[bytes | None]:
        urls = {key: self._url / key for key in {one.key for one in wanted}}
        return read_ranges([Request(urls[key], start, stop) for key, start, stop in wanted])

    def documents(self, keys: Sequence[str]) -> list[bytes | None]:
        """A store that may not be listed refuses what it lacks, such as another version's files."""

        def read(key: str) -> bytes | PermissionError | None:
            try:
                return self.read([Wanted(key)])[0]
            except PermissionError as refusal:
                return refusal

        found = at_once(read, keys)
        refusals = [one for one in found if isinstance(one, PermissionError)]
        if refusals and not any(isinstance(one, bytes) for one in found):
            raise refusals[0]
        return [one if isinstance(one, bytes) else None for one in found]

    def keys(self, folder: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return [posixpath.basename(key.rstrip("/")) for key in (self._url / folder).found("ls")]
        return []

    def stamps(self, folder: str) -> list[Any] | None:
        if not self.can_list:
            return None
        found = sorted((self._url / folder).found("find").items())
        stamps = [self._url.stamp(info, key) for key, info in found]
        return stamps if all(stamp.st_mtime_ns for stamp in stamps) else None

    def version(self, folder: str) -> Hashable:
        """A web server would have to be asked about each chunk. Reads check the metadata."""
        return hash(tuple(self.stamps(folder) or ()))


class _Nodes:
    def __init__(self, path: Path, objects: Objects) -> None:
        library()
        from gapless._formats.zarr.store import ObjectStore

        self._path, self._objects = path, objects
        self._store = ObjectStore(objects.read, objects.keys if objects.can_list else None)

    def find(self, key: str) -> Any:
        if ".." in key.split("/"):
            return self._beside(key.removeprefix("..").lstrip("/"))
        keys = [posixpath.join(key, name) for name in _METADATA]
        known = self._store.documents
        if keys[0] not in known:
            try:
                known.update(zip(keys, self._objects.documents(keys), strict=True))
            except PermissionError:
                if not key:
                    raise
                return None
        if any(known[one] for one in keys[: len(zarr_nodes.DOCUMENTS)]):
            return self._open(key)
        if key:
            return None
        raise FileNotFoundError(
            errno.ENOENT,
            "No Zarr store is there: it lacks zarr.json, .zarray and .zgroup",
            str(self._path),
        )

    def _beside(self, key: str) -> Any:
        """A URL may lead to one array of a group, which has its axes or its coordinates."""
        url = cast(Url, self._path)
        if isinstance(self._objects, _Remote) and not url.is_root and ".." not in key.split("/"):
            parent = url.parent
            with contextlib.suppress(FileNotFoundError, PermissionError):
                return _Nodes(parent.as_path(), _Remote(parent)).find(key)
        return None

    def _open(self, key: str) -> Any:
        if re.match(WEB_PAGE, self._store.documents[posixpath.join(key, "zarr.json")] or b""):
            raise ValueError(
                f"{self._path} gives a web page for Zarr's metadata, as a server does for a login "
                "or a preview. Pass the URL of the files themselves, with any credentials."
            )
        try:
            node = library().open(self._store, path=key, mode="r")
        except (ValueError, TypeError, LookupError) as error:
            raise zarr_nodes.damaged(self._path, error) from None
        if (is_nested := separators.is_nested(node)) is None:
            cast(_Remote, self._objects).may_be_nested.add(key)
        return separators.with_folders(node) if is_nested else node


class ObjectArray(StoredArray):
    reads_blocks = False

    def __init__(self, location: Location, node: Any, objects: Objects) -> None:
        super().__init__(location, node.shape, node.dtype)
        self._node, self._objects, self._folder = node, objects, location.name or ""
        self.chunks = regular_chunks(node)
        self.is_remote = isinstance(location.path, Url)
        self.paths, self.holds_files = [] if self.is_remote else self.paths, not self.is_remote
        self._documents = [Wanted(posixpath.join(self._folder, one)) for one in _telling(node)]
        self._first = [node.store.documents[one.key] for one in self._documents]
        found = self.chunks and chunks_of(node, self._folder, self.chunks)
        loader = functools.partial(_loaded, location, objects, self._documents, self._first)
        self._coded = found._replace(load=loader) if found else None

    @property
    def codings(self) -> Sequence[Coding]:
        return [self._coded.coding] if self._coded else []

    def parts(self, box: Box) -> contextlib.AbstractContextManager[list[Part] | None]:
        return contextlib.nullcontext(self._coded and [self._coded.part(box, str(self.location))])

    def read(self, box: Box) -> Array:
        return read_parts(self, box, self._read_through_zarr)

    def _read_through_zarr(self, box: Box) -> Array:
        values = read_naming(self._node.__getitem__, box, self.chunks, str(self.location))
        _require_same(self.location, self._objects.read(self._documents), self._first)
        return np.asarray(values)

    def stamps(self) -> list[os.stat_result] | None:
        return self._objects.stamps(self._folder)

    def versions(self) -> dict[str, Hashable]:
        return {str(self.location.path): self._objects.version(self._folder)}


def _telling(node: Any) -> list[str]:
    """Return the documents that say what an array's bytes stand for. Each costs a request."""
    if node.metadata.zarr_format != 2:
        return ["zarr.json"]
    may_be_packed = zarr_nodes.dimensions(node) or packing.among(node.attrs)
    return [".zarray", ".zattrs"] if may_be_packed else [".zarray"]


def _loaded(
    location: Location, objects: Objects, documents: list[Wanted], first: list[Any], chunks: Chunks
) -> Chunks:
    def read(wanted: Sequence[Wanted]) -> list[bytes | None]:
        # The chunks of a store that has gone would pass for chunks that were never written.
        keys = [one._replace(key=one.key.lstrip("/")) for one in wanted]
        found = objects.read(keys + documents)
        found, now = found[: len(keys)], found[len(keys) :]
        # guard: remote-store-is-still-there
        _require_same(location, now, first)
        return found

    return with_bytes([chunks], read)[0]


def _require_same(location: Location, now: list[Any], first: list[Any]) -> None:
    if now != first:
        raise Unreadable(f"{location} has changed or gone since it was opened. Open it again.")


def _read(location: Location, objects: Objects) -> StoredArray:
    nodes = _Nodes(location.path, objects)
    name, node = zarr_nodes.choose(location, nodes.find)
    array = ObjectArray(location._replace(name=name), node, objects)
    zarr_nodes.explain(array, node, nodes.find)
    return array


def read_zipped(location: Location) -> StoredArray:
    return _read(location, _Zipped(location.path))


def read_remote(location: Location) -> StoredArray:
    return _read(location, _Remote(cast(Url, location.path)))


def is_remote_store(url: Url) -> bool:
    with contextlib.suppress(OSError):  # which a look at the URL itself will report
        return any(_Remote(url).documents(zarr_nodes.DOCUMENTS))
    return False
