"""Zarr 2 stores that keep their chunks in folders and do not say so, as before zarr 2.8."""

import contextlib
import json
import os
import weakref
from pathlib import Path
from typing import Any

from gapless._formats.stored import Unreadable

# By id. A run looks at the arrays behind a wrapper several times, and each look may be a request.
_sound: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def unstated(what: object) -> Unreadable:
    return Unreadable(
        f"{what} keeps its chunks in folders and does not state that separator, so zarr finds "
        'none of them. Pass its path or URL, or add "dimension_separator": "/" to its .zarray.'
    )


def is_stated(zarray: bytes) -> bool:
    return bool(json.loads(zarray).get("dimension_separator"))


def is_nested_in_silence(folder: Path) -> bool:
    metadata = folder / ".zarray"
    if not metadata.is_file() or is_stated(metadata.read_bytes()):
        return False
    with os.scandir(folder) as entries:
        return any(entry.name.isdigit() and entry.is_dir() for entry in entries)


def hides_chunks(array: Any) -> bool:
    """Tell whether zarr seeks flat keys where its store, of whatever kind, has nested ones."""
    seeks_flat = getattr(array.metadata, "dimension_separator", None) == "."
    if not seeks_flat or array.ndim < 2 or _sound.get(id(array)) is array:
        return False
    from zarr.core.sync import sync  # a store may be bound to zarr's event loop

    with contextlib.suppress(Exception):  # a store need not list, or take keys that it lacks
        if sync(_is_nested(array.store_path, array.ndim)):
            return True
    _sound[id(array)] = array
    return False


async def _is_nested(place: Any, ndim: int) -> bool:
    metadata = await (place / ".zarray").get()
    if metadata is not None and is_stated(metadata.to_bytes()):
        return False
    # The first chunk spares a listing, but it may never have been written.
    for separator in "./":
        if await (place / separator.join("0" * ndim)).exists():
            return separator == "/"
    return any([name.isdigit() async for name in place.store.list_dir(place.path)])
