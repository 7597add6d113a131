"""The tags of a TIFF page as they lie in its file, of which tifffile reads only some."""

import functools
import struct
from collections.abc import Iterable, Iterator
from typing import Any

# Those that give the size, type and coding of a page's pixels.
_STORAGE_TAGS = {256, 257, 258, 259, 262, 266, 277, 278, 284, 317, 322, 323, 339}
_PER_SAMPLE = (258, 339)
_SHORT = 3


def entries(page: Any) -> dict[int, bytes]:
    """Return each tag's type, count, and value or offset, by its code."""
    form, file = page.parent.tiff, page.parent.filehandle
    file.seek(page.offset)
    (count,) = struct.unpack(form.tagnoformat, file.read(form.tagnosize))
    data = file.read(count * form.tagsize)
    return dict(struct.iter_unpack(f"{form.byteorder}H{form.tagsize - 2}s", data))


def with_own_tags(pages: Iterable[Any]) -> Iterator[Any]:
    """tifffile takes the pages of a series to be stored as its first, after a look at a few."""
    of_key = functools.cache(_storage)
    for page in pages:
        # Parsing all tags would take several times as long as these bytes do.
        if _is_frame(page) and _storage(page) != of_key(page.keyframe):
            own = page.aspage()
            # guard: tiff-page-is-read-by-its-own-tags
            yield page if own.hash == page.keyframe.hash else own
        else:
            yield page


def _is_frame(page: Any) -> bool:
    """Tell whether a page has tags that tifffile has passed over, in a file that is open."""
    if page is None or page is page.keyframe or page.is_virtual:
        return False
    return page.parent is page.keyframe.parent and not page.parent.filehandle.closed


def _storage(page: Any) -> dict[int, bytes]:
    found = {code: entry for code, entry in entries(page).items() if code in _STORAGE_TAGS}
    return found | {code: _inline(page, found[code]) for code in _PER_SAMPLE if code in found}


def _inline(page: Any, entry: bytes) -> bytes:
    """Put the values in place of their offset, since each page may have its own copy of them."""
    form, file = page.parent.tiff, page.parent.filehandle
    kind, count, offset = struct.unpack(f"{form.byteorder}H2{form.offsetformat[1]}", entry)
    if kind != _SHORT or not form.offsetsize < 2 * count <= file.size - offset:
        return entry
    file.seek(offset)
    return entry[: -form.offsetsize] + bytes(file.read(2 * count))
