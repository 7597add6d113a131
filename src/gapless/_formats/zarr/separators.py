"""Zarr 2 stores that keep their chunks in folders and do not say so, as before zarr 2.8."""

import contextlib
import json
import weakref
from typing import Any

from gapless._formats.stored import Unreadable
from gapless._formats.zarr.library import library

_KEY = "dimension_separator"
# By id. A run looks at the arrays behind a wrapper several times, and each look may be a request.
_sound: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def is_nested(node: Any) -> bool | None:
    """Tell whether zarr seeks flat keys where its store has nested ones. None if nothing shows."""
    if getattr(node.metadata, _KEY, None) != "." or node.ndim < 2:
        return False
    from zarr.core.sync import sync  # a store may be bound to zarr's event loop

    found: bool | None = sync(_is_nested(node.store_path, node.ndim))
    return found


def with_folders(array: Any) -> Any:
    nested = {**array.metadata.to_dict(), _KEY: "/"}
    return library().Array.from_dict(array.store_path, nested)


def require_chunks_found(array: Any) -> None:
    """An array that the user opened cannot be told where its chunks are."""
    hides_chunks = None
    with contextlib.suppress(Exception):  # a store need not list, or take keys that it lacks
        hides_chunks = _sound.get(id(array)) is not array and is_nested(array)
    # guard: unstated-separator-is-found-in-any-store
    if hides_chunks:
        raise Unreadable(
            f"The array {array.name} of a {type(array.store).__name__} keeps its chunks in folders "
            "and does not state that separator, so zarr finds none of them. Pass its path or URL, "
            f'or add "{_KEY}": "/" to its .zarray and consolidate any group\'s metadata again.'
        )
    _sound[id(array)] = array


async def _is_nested(place: Any, ndim: int) -> bool | None:
    metadata = await (place / ".zarray").get()
    if metadata is not None and (stated := json.loads(metadata.to_bytes()).get(_KEY)):
        return bool(stated == "/")  # consolidated metadata may lack it
    # The first chunk spares a listing, but it may never have been written.
    if await (place / "/".join("0" * ndim)).exists():
        return True
    if not place.store.supports_listing:
        return None
    if await (place / ".".join("0" * ndim)).exists():
        return False
    # guard: unstated-separator-is-found
    return any([name.isdigit() async for name in place.store.list_dir(place.path)])
