"""Reading TIFF stacks, BigTIFF, and folders of one TIFF for each slice, through tifffile."""

import contextlib
import functools
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gapless._core.dtypes import Layout, Shape
from gapless._formats.format import FileFormat
from gapless._formats.locations import Location, starts_with
from gapless._formats.metadata import Metadata
from gapless._formats.remote import plain_array
from gapless._formats.stored import SeveralArrays, StoredArray, Unreadable, only_array
from gapless._formats.tiff.damage import damage, has_inferred_pages, is_wrongly_uniform
from gapless._formats.tiff.metadata import Description, all_axes, files_named, is_in_one_file
from gapless._formats.tiff.segments import library
from gapless._formats.urls import Url

ALONE = {"is_ome": False, "is_mmstack": False}
"""The flags with which tifffile does not look for the other files of a set."""


class ReadableTiff(FileFormat):
    noun, suffixes = "a TIFF file", (".tif", ".tiff", ".btf", ".tf8", ".tf2")
    signatures = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
    named_arrays = has_side_files = True

    def open(self, location: Location) -> StoredArray:
        return _read(location)

    def open_member(self, location: Location) -> StoredArray:
        """Each file of an OME set describes the whole set."""
        array = _read(location, **ALONE)
        if array.ndim > 2 and _is_whole_ome(location.path):
            with contextlib.suppress(SeveralArrays):
                return _read(location)
        array.describe = functools.partial(_describe_alone, location, array.shape, array.describe)
        return array

    def set_of(self, path: Path) -> set[str]:
        with _opened(path, **ALONE) as tiff:
            first = tiff.pages.first
            return files_named(first.description) if first.is_ome else set()


def flags_of(tiff: Any) -> dict[str, bool]:
    """Return the flags with which to see a file as tifffile's open object does."""
    kinds = ("is_ome", "is_mmstack", "is_imagej", "is_shaped")
    flags = {kind: False for kind in kinds if not getattr(tiff, kind)}
    first = getattr(tiff, "root", None) or getattr(tiff, "_parent", tiff)  # by its version
    # The file through which a set was opened answers for the set.
    is_alone = first is not tiff or not getattr(tiff, "_multifile", True)
    return flags | ALONE if is_alone else flags


def require_whole(flags: dict[str, bool], path: Path) -> None:
    # tifffile also reads a TIFF that lies within another file.
    if starts_with(path, ReadableTiff.signatures):
        with _opened(path, **flags):
            pass


def _is_whole_ome(path: Path) -> bool:
    with _opened(path, **ALONE) as tiff:
        first = tiff.pages.first
        return bool(first.is_ome) and is_in_one_file(first.description)


def _describe_alone(location: Location, shape: Shape, bare: Callable[[], Metadata]) -> Metadata:
    with contextlib.suppress(ValueError):
        whole = _read(location)
        if whole.axes is not None and shape and whole.shape[-len(shape) :] == shape:
            return whole.metadata.along(whole.axes[-len(shape) :])
    return bare()


def _read(location: Location, **flags: bool) -> StoredArray:
    from gapless._formats.tiff.pages import (  # slow to import
        Page,
        contiguous_offset,
        paged_array,
        pages_of,
    )

    with _opened(location.path, **flags) as tiff:
        layout, series = _stack(tiff, location)
        offset = contiguous_offset(series)
        pages = pages_of(series) if offset is None else []
        if places := _interleaved(series):
            pages = [pages[at] for at in sorted(range(len(pages)), key=places.__getitem__)]
        if offset is not None and layout.nbytes:
            Page.of(series[0].keyframe, tiff)  # for its checks
        description = Description.of(tiff, series[0], len(series))
    array = (
        paged_array(location, layout, pages)
        if offset is None
        else plain_array(location, offset, layout)
    )
    array.describe = description.metadata
    return array


@contextlib.contextmanager
def _opened(path: Path, **flags: bool) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        try:
            tiff = stack.enter_context(_tiff_file(path, **flags))
            if has_inferred_pages(tiff):
                flags["is_scanimage"] = False
                tiff = stack.enter_context(_tiff_file(path, **flags))
            if is_wrongly_uniform(tiff):
                tiff = stack.enter_context(_tiff_file(path, **flags, is_uniform=False))
            cause = next(damage(tiff), None)
        except (ValueError, RuntimeError, LookupError, TypeError, struct.error) as error:
            cause = str(error)
        if cause is not None:
            raise Unreadable(
                f"{path} is truncated or damaged ({cause}). Copy it again, with any files that "
                "belong to it."
            )
        yield tiff


def _tiff_file(path: Path, **flags: bool) -> Any:
    if not isinstance(path, Url):
        return library().TiffFile(path, **flags)
    # tifffile would look for the other files of a set in the working directory.
    return library().TiffFile(path.open(), name=path.name, _multifile=False, **flags)


def _stack(tiff: Any, location: Location) -> tuple[Layout, list[Any]]:
    """Return the array in a file, and the series that make it up."""
    named = {str(number): series for number, series in enumerate(tiff.series)}
    if location.name in named:
        chosen = [named[location.name]]
    else:
        chosen = list(filter(_is_image, tiff.series)) or tiff.series
        if location.name is None and (places := _interleaved(chosen)):
            key = chosen[0].keyframe
            return Layout((len(places), *key.shape), key.dtype.newbyteorder(tiff.byteorder)), chosen
        # A stack that was written a page at a time has a series for each page.
        alike = len({(one.shape, one.dtype, one.keyframe.shaped) for one in chosen}) == 1
        if location.name is not None or not alike:
            only_array(location.path, list(named), location.name, "series")
    first = chosen[0]
    if first.transform is not None or first.keyframe.dtype is None:
        raise ValueError(f"{location} holds scaled values, or a type that NumPy lacks. Convert it.")
    shape = first.shape if len(chosen) == 1 else (len(chosen), *first.shape)
    if len(chosen) == 1 and (letters := all_axes(first)) != first.axes:
        shape = [first.shape[first.axes.index(one)] if one in first.axes else 1 for one in letters]
    return Layout(tuple(shape), first.dtype.newbyteorder(tiff.byteorder)), chosen


def _is_image(series: Any) -> bool:
    """A thumbnail, an overview or a mask only goes with one. An empty header may end the file."""
    page = series.keyframe
    return bool(page.tags) and not (page.is_reduced or page.is_mask)


def _interleaved(series: list[Any]) -> list[Any]:
    """Return where the pages of a stack lie, if tifffile has sorted them by how they are stored."""
    kinds = {(one.kind, one.keyframe.shaped, one.keyframe.dtype) for one in series}
    if len(series) < 2 or len(kinds) > 1 or series[0].kind != "generic":
        return []
    # guard: tiff-pages-keep-their-order
    return [page.treeindex for one in series for page in one]
