"""The formats, and which of them a path or an array has."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from gapless._core.checks import show
from gapless._core.dtypes import Layout
from gapless._core.url_text import SCHEME, shown, split_name
from gapless._formats.format import FileFormat
from gapless._formats.hdf5.output import Hdf5
from gapless._formats.locations import Location, head
from gapless._formats.mrc import Mrc
from gapless._formats.netcdf.format import Netcdf
from gapless._formats.npy import Npy
from gapless._formats.raw import Raw
from gapless._formats.series_output import Series, is_pattern, suits_series
from gapless._formats.stored import Wrapped
from gapless._formats.tiff.ome_output import OmeTiff
from gapless._formats.tiff.output import Tiff
from gapless._formats.url_failures import WEB_PAGE
from gapless._formats.urls import Url
from gapless._formats.zarr.ome_output import OmeZarr
from gapless._formats.zarr.output import Zarr
from gapless._formats.zipped import Npz, ZippedZarr

# The first that recognises a file has it. HDF5's signature may lie deep in another format's data.
FORMATS = (
    Npy(), ZippedZarr(), Npz(), Tiff(), OmeTiff(), Mrc(), Netcdf(), Hdf5(), Zarr(), OmeZarr(), Raw()
)  # fmt: skip

# A `Path` makes one slash of two.
_BROKEN_URL = re.compile(r"(\s*(?:[a-z]+::)*[A-Za-z][A-Za-z0-9+-]+:)/")
_LONGEST_SIGNATURE = 8  # bytes, of the formats that are read

# Formats that are not read, known by their first bytes so that an error can name them.
# Raw numbers would match a signature of two or three bytes, so more of each header is spelled out.
_FOREIGN = {
    "a ZIP archive": rb"PK\x03\x04[\x0a-\x3f]\x00",
    "compressed with gzip": rb"\x1f\x8b\x08[\x00-\x1f].{4}[\x00\x02\x04][\x00-\x0d\xff]",
    "compressed with bzip2": rb"BZh[1-9]1AY&SY",
    "compressed with xz": rb"\xfd7zXZ\x00",
    "compressed with zstd": rb"\x28\xb5\x2f\xfd",
    "a pickle, and those are never loaded": (
        rb"\x80[\x02\x03](c[\w.]+\n\w+\n|[\]}]q\x00)|\x80[\x04\x05]\x95.{4}\x00{4}[\]}(\x8cBC]"
    ),
    "an HDF4 file": rb"\x0e\x03\x13\x01",
    "a MATLAB file from before version 7.3": rb"MATLAB 5\.0 MAT-file",
    "a FITS file": rb"SIMPLE  = ",
    "an NRRD file": rb"NRRD000",
    "a WAV file": rb"(RIFF|RF64).{4}WAVE",
    "a PNG image": rb"\x89PNG\r\n",
    "a JPEG image": rb"\xff\xd8\xff(\xe0..JFIF|\xe1..Exif|\xee..Adobe|\xdb\x00[\x43\x84]\x00)",
    "a Git LFS pointer": rb"version https://git-lfs",
    "a web page, as a server sends for a login or a preview": WEB_PAGE,
}


def locate(given: Any) -> Location:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"path={show.repr(given)} is not a path. Pass a string or a Path.")
    text = os.path.expanduser(os.fsdecode(given))
    if not text:
        raise ValueError("The path is empty. Pass the path of a file.")
    if SCHEME.match(text):
        raise ValueError(
            f"{shown(text)} is a URL, which gapless reads but does not write. Pass a path, or an "
            "array that you opened with its own library, such as zarr.open."
        )
    if (broken := _BROKEN_URL.match(text)) and not os.path.exists(broken[1]):
        raise ValueError(
            f"The path begins with {broken[0]!r}, like a URL that has been through pathlib or has "
            "a space before it. Pass a URL as a string that begins with its scheme and '://'."
        )
    file, mark, name = text.rpartition("::")
    # A folder or a file may have "::" in its own name.
    if not mark or os.path.exists(text) or (by_suffix(text) and not by_suffix(file)):
        return Location(Path(text).absolute())
    return Location(Path(file).absolute(), name.strip("/") or None)


def locate_input(given: Any, storage_options: Mapping[str, Any] | None = None) -> Location:
    given = os.fsdecode(given) if isinstance(given, os.PathLike) else given
    if not isinstance(given, str) or not SCHEME.match(given):
        return locate(given)
    if given.startswith("file://"):
        return locate(given.removeprefix("file://"))
    text, name = split_name(given)
    return Location(Url(text, storage_options or {}).as_path(), name)


def by_suffix(path: str | Path) -> FileFormat | None:
    """The longest suffix counts, and of equal ones the first."""
    name = (path.bare if isinstance(path, Url) else Path(path).name).lower()
    fitting = [(end, kind) for kind in FORMATS for end in kind.suffixes if name[1:].endswith(end)]
    return max(fitting, key=lambda pair: len(pair[0]))[1] if fitting else None


def suffixes_of(suits: Callable[[FileFormat], bool]) -> str:
    """List the formats that suit, for an error."""
    *others, last = dict.fromkeys(kind.suffixes[0] for kind in FORMATS if suits(kind))
    return f"{', '.join(others)} or {last}"


def by_content(path: Path) -> FileFormat | None:
    kinds = [kind for kind in FORMATS if not (kind.is_folder and path.is_file())]
    return next((kind for kind in kinds if kind.recognises(path)), None)


def describe(file: Path) -> str | None:
    """Say what a file is by its content, whether or not that format is read."""
    if (found := by_content(file)) is not None:
        return found.noun
    start = head(file, 256)
    return next((noun for noun, mark in _FOREIGN.items() if re.match(mark, start, re.DOTALL)), None)


def wrap(array: Any, written: bool) -> Wrapped | None:
    found = (kind.wrap(array, written) for kind in FORMATS)
    return next((wrapped for wrapped in found if wrapped is not None), None)


def expect_threads(arrays: Collection[Any]) -> None:
    for kind in FORMATS:
        kind.expect_threads(arrays)


@contextlib.contextmanager
def while_read(paths: Collection[Path]) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        for kind in FORMATS:
            held.enter_context(kind.while_read(paths))
        yield


def for_reading(file: Path) -> FileFormat:
    named = by_suffix(file)
    if named is not None and (not named.self_describing or named.accepts(file)):
        return named
    if named is None and (found := by_content(file)) is not None:
        return found
    noun, size = describe(file), file.stat().st_size
    if named is None:
        known = suffixes_of(lambda kind: kind.self_describing)
        raise ValueError(
            f"{file} is {noun or 'of no known format'}. Pass a {known} file, or "
            "gapless.open(path, shape=..., dtype=..., offset=...) for raw numbers."
        )
    if noun is not None:
        cause = f"it is {noun}"
    elif size < _LONGEST_SIGNATURE:
        cause = f"it is truncated to {size} bytes" if size else "it is empty"
    else:
        cause = "it lacks that format's signature"
    raise ValueError(
        f"{file} is not {named.noun}: {cause}. Give it the suffix of its true format, convert it, "
        "or pass shape, dtype and offset to read it as raw numbers."
    )


def for_writing(location: Location) -> FileFormat:
    path, name = location
    folders = (by_content(folder) for folder in (path, path.parent) if folder.is_dir())
    kind = by_suffix(path) or next(filter(None, folders), None)
    if kind is None or not kind.is_written:
        cause = "has the suffix of no known format"
        if kind is not None:
            cause = f"would be {kind.noun}, which gapless reads but does not write"
        raise ValueError(f"{path} {cause}. End out in {suffixes_of(lambda one: one.is_written)}.")
    if name is not None and not kind.named_results:
        raise ValueError(f"{path} can hold one array, with no name. Leave out '::{name}'.")
    if is_pattern(path) and not suits_series(kind):
        raise ValueError(
            f"{path} would be one file for each slice, which can be {suffixes_of(suits_series)}. "
            "End it in one of those, or leave out the number."
        )
    variants = (one for one in FORMATS if one is not kind and isinstance(one, type(kind)))
    writer = next((one for one in variants if one.claims(location)), kind)
    return Series(writer) if is_pattern(path) else writer


def for_draft(kind: FileFormat, layout: Layout) -> FileFormat:
    """The first results may be empty, and later ones not. So an empty draft is no error yet."""
    return kind if layout.nbytes or kind.may_be_empty else Npy()
