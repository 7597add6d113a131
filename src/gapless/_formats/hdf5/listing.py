"""Which dataset of an HDF5 file is meant."""

import posixpath
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gapless._core.dtypes import travels
from gapless._formats import coordinates
from gapless._formats.hdf5.files import identity, library
from gapless._formats.hdf5.labels import is_bare_dimension
from gapless._formats.hdf5.numbers import dtype_of
from gapless._formats.labels import readable


def dataset_name(file: Any, path: Path, asked: str | None) -> str:
    if asked is None:
        asked = _only_dataset(file, path, None)
    if link_out(file, asked):
        return asked
    # netCDF keeps a dimension without coordinates as a dataset that was never written.
    # guard: dimension-is-no-array-of-zeros
    if isinstance(node := file.get(asked), library().Dataset) and not is_bare_dimension(node):
        return asked
    _refuse_broken_link(file, path, asked)
    return _only_dataset(file, path, asked)


def _only_dataset(file: Any, path: Path, asked: str | None) -> str:
    """Files carry titles, single settings and coordinates beside their arrays of numbers."""
    names, labels = [], coordinates.named_by("", file.attrs)
    for name, node in _nodes(file):
        if isinstance(node, library().Group):
            labels |= coordinates.named_by(name, node.attrs)
        elif node is None:
            # guard: broken-link-counts-as-an-array
            names.append(name)
        elif isinstance(node, library().Dataset) and node.shape and _holds_numbers(node):
            names.append(name)
            labels |= coordinates.named_by(posixpath.dirname(name), node.attrs)
            labels |= {name} if node.is_scale else set()
    return coordinates.only_data(path, sorted(names), labels, asked, "dataset")


def _holds_numbers(dataset: Any) -> bool:
    is_text = readable(dataset.attrs.get("MATLAB_class")) == "char"
    is_empty = "MATLAB_empty" in dataset.attrs or is_bare_dimension(dataset)
    return travels(dtype_of(dataset)) and not is_text and not is_empty


def link_out(group: Any, name: str, depth: int = 16) -> tuple[str, str] | None:
    """Return the file and the name to which a name leads, where HDF5 cannot follow it there.

    Behind a URL, it would look for that name in the same file.
    """
    if group.file.driver != "fileobj" or not depth:
        return None
    h5py, parts = library(), name.split("/")
    group = group.file if name.startswith("/") else group
    for count, part in enumerate(parts, 1):
        if not part or not isinstance(group, h5py.Group):
            continue
        link = group.get(part, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            return link.filename, posixpath.join(link.path, *parts[count:]).strip("/")
        if isinstance(link, h5py.SoftLink):
            return link_out(group, posixpath.join(link.path, *parts[count:]), depth - 1)
        group = group.get(part)
    return None


def _nodes(file: Any) -> Iterator[tuple[str, Any]]:
    """Yield each node once, in other files too, and None for a link to one that is missing."""
    h5py, groups, seen = library(), deque([("", file)]), {identity(file)}
    while groups:
        folder, group = groups.popleft()
        for key in list(group):
            # A soft link leads to what is found anyway.
            if group.id.links.get_info(_encoded(key)).type == h5py.h5l.TYPE_SOFT:
                continue
            # MATLAB keeps the contents of cells and objects in these.
            if key in ("#refs#", "#subsystem#"):
                continue
            name = posixpath.join(folder, str(key))
            node = None if link_out(group, str(key)) else group.get(key)
            if node is not None:
                if (known := identity(node)) in seen:
                    continue
                seen.add(known)
            if isinstance(node, h5py.Group):
                groups.append((name, node))
            yield name, node


def _encoded(key: str | bytes) -> bytes:
    return key if isinstance(key, bytes) else key.encode(errors="surrogateescape")


def _refuse_broken_link(file: Any, path: Path, name: str) -> None:
    parts = name.split("/")
    for count in range(1, len(parts) + 1):
        node = file.get(reached := "/".join(parts[:count]))
        if node is None and isinstance(
            link := file.get(reached, getlink=True), library().ExternalLink
        ):
            raise ValueError(
                f"{path}::{reached} is a link to {link.filename}::{link.path}, which is missing "
                f"or cannot be opened. Put that file beside {path.name}, and close it in any "
                "program that writes it."
            )
        if not isinstance(node, library().Group):
            return
