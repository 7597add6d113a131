"""Whether a TIFF file holds all that it describes.

tifffile goes on with what it finds and only logs the rest, so the file itself is checked.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from gapless._formats.tiff.directories import entries
from gapless._formats.tiff.metadata import parse_ome

# Without one of these the pixels are misread: their type, place and coding, and the descriptions
# that give a stack its shape. Other tags are often broken in files that are otherwise sound.
_NEEDED_TAGS = {258, 270, 273, 279, 324, 325, 338, 339, 347, 33628, 33629, 34412}
_SHORTEST_HEADER = 64  # bytes
_WRAPS = 2**31  # ScanImage's offsets do, from here on, and tifffile mends them


def has_inferred_pages(tiff: Any) -> bool:
    """Tell whether tifffile needlessly counts pages by the file's size, which can lose the last."""
    return bool(tiff.is_scanimage and not tiff.is_bigtiff and tiff.filehandle.size < _WRAPS)


def is_wrongly_uniform(tiff: Any) -> bool:
    """Tell whether tifffile has met a page unlike the few from which it judged them all alike."""
    try:
        for series in tiff.series:
            # Newer versions read a page only when it is asked for.
            if series.kind == "uniform":
                _pages_held(series)
    except RuntimeError:
        return bool(tiff.is_uniform)
    return False


def damage(tiff: Any) -> Iterator[str]:
    """Yield what is wrong. Each check may rely on those before it."""
    if not tiff.series or not _chain_ends(tiff):
        yield "its chain of pages breaks off"
    # guard: unfinished-tiff-page-is-noticed
    if _ends_in_unfinished_page(tiff):
        yield "its last page has no header, as if its writer was killed; tifffile reads any others"
    for series in tiff.series:
        if series.keyframe.parent is tiff and (lost := _lost_tags(series.keyframe)):
            yield f"the value of its tag {min(lost)} is missing"
    for described, held in _image_counts(tiff):
        # guard: tiff-holds-what-it-describes
        if held < described:
            yield f"it describes {described} images, and only {held} are found"


def _chain_ends(tiff: Any) -> bool:
    file = tiff.filehandle
    if tiff.is_scanimage and not tiff.is_bigtiff:
        return True
    file.seek(tiff.pages.next_page_offset)
    return bool(file.read(tiff.tiff.offsetsize) == bytes(tiff.tiff.offsetsize))


def _ends_in_unfinished_page(tiff: Any) -> bool:
    """tifffile leaves room for a header, writes the pixels, and then goes back to fill it in.

    An empty header that no pixels of its own follow is only a needless end of the chain.
    """
    pages, file = tiff.pages, tiff.filehandle
    if tiff.is_scanimage and not tiff.is_bigtiff:
        return False
    with contextlib.suppress(IndexError, RuntimeError, ValueError):  # other checks tell of those
        last = pages[len(pages) - 1]
        if entries(last) or file.size - last.offset <= _SHORTEST_HEADER:
            return False
        return len(pages) == 1 or bool(max(pages[len(pages) - 2].dataoffsets) < last.offset)
    return False


def _lost_tags(page: Any) -> set[int]:
    return {code for code in entries(page) if code in _NEEDED_TAGS and code not in page.tags}


def _image_counts(tiff: Any) -> Iterator[tuple[int, int]]:
    """Yield how many images a description promises, and how many there are."""
    kind = tiff.series[0].kind
    if kind == "shaped":
        for series, metadata in zip(tiff.series, tiff.shaped_metadata, strict=True):
            # A program that crops an image may keep its description, which then promises nothing.
            if series.size and _ends_with(metadata["shape"], series.keyframe.shape):
                yield math.prod(metadata["shape"]) // series.keyframe.size, _pages_held(series)
    elif kind in ("ome", "imagej", "generic", "uniform"):
        if tiff.is_ome:
            yield _ome_planes(tiff.ome_metadata), sum(map(_planes_held, tiff.series))
        elif tiff.is_imagej:
            yield _imagej_pages(tiff), sum(map(_pages_held, tiff.series))


def _ends_with(shape: Any, end: Any) -> bool:
    shape, end = ([length for length in one if length != 1] for one in (shape, end))
    return bool(shape[len(shape) - len(end) :] == end)


def _pages_held(series: Any) -> int:
    key, pages = series.keyframe, series.parent.pages
    if series.dataoffset is None or key.parent is not series.parent:
        held = 0
        with contextlib.suppress(IndexError):  # its length may be that of its description
            for page in series:
                held += page is not None
        return held
    # Pages that lie end to end need no headers of their own, but none can lie among them.
    end = series.dataoffset + series.nbytes
    if series.size > key.size and isinstance(key.index, int) and key.index + 1 < len(pages):
        following = pages[key.index + 1].offset
        end = min(end, following) if following > series.dataoffset else end
    return int(min(end, key.parent.filehandle.size) - series.dataoffset) // max(1, int(key.nbytes))


def _planes_held(series: Any) -> int:
    return _pages_held(series) * int(series.keyframe.samplesperpixel * series.keyframe.imagedepth)


def _imagej_pages(tiff: Any) -> int:
    names = ("images", "channels", "slices", "frames")
    images, channels, slices, frames = (int(tiff.imagej_metadata.get(name, 1)) for name in names)
    if 1 < channels == tiff.pages.first.samplesperpixel:
        return slices * frames
    return max(images, channels * slices * frames)


def _ome_planes(description: str) -> int:
    if (root := parse_ome(description)) is None:
        return 0  # tifffile reads the pages as they come
    images = root.iterfind("{*}Image/{*}Pixels")
    stored = (pixels for pixels in images if pixels.find("{*}TiffData") is not None)
    return sum(math.prod(int(one.get(f"Size{axis}", 1)) for axis in "ZCT") for one in stored)
