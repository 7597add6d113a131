"""`open`: a path as an array, whatever its format."""

import errno
import functools
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gapless._core import checks
from gapless._core.printing import printable_errors
from gapless._core.spelling import option
from gapless._core.url_text import SCHEME
from gapless._formats import file_sets, raw, table, unpacked
from gapless._formats.format import FileFormat
from gapless._formats.locations import Location
from gapless._formats.stored import Decode, StoredArray
from gapless._formats.unpacked import Unpacked
from gapless._formats.urls import Url
from gapless._formats.view import Viewer

RawLayout = tuple[Any, Any, Any, Any]  # shape, dtype, offset and order, as the user gave them


class Reading(NamedTuple):
    """The options of `open`."""

    as_raw: RawLayout | None = None
    unpack: bool | None = False
    decode: Decode = "auto"
    join: Literal["stack", "concat"] = "stack"


def open(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    shape: int | tuple[int, ...] | None = None,
    dtype: Any = None,
    offset: int | None = None,
    *,
    order: Literal["C", "F"] = "C",
    unpack: bool | None = None,
    decode: Decode = "auto",
    join: Literal["stack", "concat"] = "stack",
    storage_options: Mapping[str, Any] | None = None,
) -> StoredArray:
    """Open a file as a read-only array, without reading it.

    Parameters
    ----------
    path
        A `.npy`, `.npz`, HDF5, netCDF, TIFF or MRC file, a Zarr store, or the URL of one.
        A folder, a pattern or a list of several is one array.
        Where a file holds several arrays, name one: "scan.h5::exchange/data".
    shape, dtype, offset, order
        With `dtype`, the file is read as raw numbers from byte `offset` on, whatever its suffix.
        One entry of `shape` may be -1; without `shape` the array has one axis.
        Without `offset`, the numbers must fill the file, and it must be of no known format.
    unpack
        True applies `scale_factor`, `add_offset`, `_FillValue` and `missing_value` as xarray does,
        and False gives the stored numbers. By default netCDF, and Zarr with dimension names, are
        unpacked. Any other array with those attributes needs one or the other.
    decode
        Where `map` and `reduce` decode compressed chunks. The results are the same. "auto" uses
        the device only with a decoder that is safe on damaged bytes, and "device" is an error
        where it cannot be done.
    join
        Several files are stacked along a new first axis, or joined along their first by "concat".
    storage_options
        For a URL, the options of fsspec's file system.

    Returns
    -------
    array
        It has `shape`, `dtype`, `chunks`, `axes`, `spacing` and `attrs`. Slicing it, or
        `numpy.asarray`, reads. Slicing its `view` gives another such array, and reads nothing.

    Examples
    --------
    >>> np.save("ramp.npy", np.arange(6).reshape(3, 2))
    >>> gl.open("ramp.npy")[1:].tolist()
    [[2, 3], [4, 5]]
    >>> np.arange(6, dtype="u2").tofile("ramp.raw")
    >>> gl.open("ramp.raw", shape=(-1, 2), dtype="u2", offset=4).shape
    (2, 2)
    """
    checks.choice("unpack", unpack, (True, False, None))
    checks.choice("decode", decode, ("auto", "host", "device"))
    checks.choice("join", join, ("stack", "concat"))
    described = shape is not None or dtype is not None or offset not in (None, 0) or order != "C"
    reading = Reading((shape, dtype, offset, order) if described else None, unpack, decode, join)
    listed = list(path) if isinstance(path, list | tuple) else [path]
    _check_storage_options(storage_options, listed)
    locations = tuple(table.locate_input(one, storage_options) for one in listed)
    return _open(locations if isinstance(path, list | tuple) else locations[0], reading)


def _check_storage_options(options: Any, paths: Sequence[Any]) -> None:
    """They may hold credentials, so they are not shown."""
    if options is not None and not isinstance(options, Mapping):
        raise TypeError("storage_options is not a mapping. Pass a dict of fsspec's options.")
    if options and not any(isinstance(one, str) and SCHEME.match(one) for one in paths):
        raise ValueError(f"{option('storage_options')} is for a URL, and the path is none.")


def is_raw(given: str) -> bool:
    """Tell whether a path stands for files that can be read only with a dtype."""
    path = table.locate_input(given).path
    if isinstance(path, Url) or file_sets.is_pattern(path):
        named = table.by_suffix(path)
        return named is not None and not named.self_describing
    kind = table.by_suffix(path) or table.by_content(path)
    return path.is_file() and not (kind and kind.self_describing)


def format_of(given: str, storage_options: Mapping[str, Any] | None) -> str:
    """Say what a path that `open` takes is, as in "x is a TIFF file"."""
    path = table.locate_input(given, storage_options).path
    if (kind := _store_at(path, Reading())) is not None:
        return kind.noun
    if not path.is_file():
        return "several files as one array"
    return "raw numbers" if is_raw(given) else table.for_reading(path).noun


def open_at(
    location: Location, as_raw: RawLayout | None = None, is_boolean: bool = False
) -> StoredArray:
    """Open a result, as it was written. Only booleans are unpacked, from netCDF's integers."""
    return _open(location, Reading(as_raw, unpack=is_boolean))


@printable_errors()
def _open(where: Location | tuple[Location, ...], reading: Reading) -> StoredArray:
    array = _read(where, reading) if isinstance(where, Location) else _listed(where, reading)
    stored = array.packed if isinstance(array, Unpacked) else array
    array.decode = stored.decode = reading.decode
    array.viewer = Viewer
    stored.reopen = functools.partial(_reopen, where, reading._replace(unpack=False))
    array.reopen = functools.partial(_reopen, where, reading)
    return array


def _reopen(where: Location | tuple[Location, ...], reading: Reading) -> StoredArray:
    return _open(_anew(where) if isinstance(where, Location) else tuple(map(_anew, where)), reading)


def _anew(location: Location) -> Location:
    path = location.path
    return location._replace(path=path.anew().as_path()) if isinstance(path, Url) else location


def _read(location: Location, reading: Reading, member: bool = False) -> StoredArray:
    """A `member` is one of several that are joined, and cannot itself be several."""
    path = location.path
    if (kind := _store_at(path, reading)) is not None:
        return unpacked.as_asked(kind.open(location), reading.unpack)
    if path.is_file():
        return _read_file(location, reading, member)
    if member or not (path.is_dir() or file_sets.is_pattern(path)):
        raise _not_a_file(path)
    found = file_sets.files_of(path, raw=reading.as_raw is not None)
    members = [location._replace(path=file) for file in found]
    return _joined(location, members, reading, is_sorted=True)


def _store_at(path: Path, reading: Reading) -> FileFormat | None:
    """Return the format of a folder that is one store."""
    named = table.by_suffix(path)
    if reading.as_raw is not None:
        return None
    if not isinstance(path, Url):
        kind = (table.by_content(path) or named) if path.is_dir() else None
        return kind if kind is not None and kind.is_folder else None
    # A web server does not say what is a folder.
    if file_sets.has_magic(path) or (named is not None and not named.is_folder):
        return None
    stores = (kind for kind in table.FORMATS if kind.is_folder and kind.recognises(path))
    return named or next(stores, None)


def _read_file(location: Location, reading: Reading, member: bool) -> StoredArray:
    file, as_raw = location.path, reading.as_raw
    kind = raw.Raw() if as_raw else table.for_reading(file)
    if location.name is not None and not kind.named_arrays:
        raise ValueError(f"{file} is one array with no name. Leave out '::{location.name}'.")
    if as_raw is None:
        read = kind.open_member if member else kind.open
        return unpacked.as_asked(read(location), reading.unpack)
    _, dtype, offset, _ = as_raw
    # guard: raw-with-a-signature-is-refused
    if dtype is not None and offset is None and (noun := table.describe(file)):
        raise ValueError(
            f"{file} is {noun}, so its header would be read as numbers. Open it without shape and "
            "dtype, convert it, or pass the offset at which the numbers start, even if that is 0."
        )
    return raw.read(location, *as_raw)


def _listed(locations: tuple[Location, ...], reading: Reading) -> StoredArray:
    if not locations:
        raise ValueError("The list of paths is empty. Pass the files of one array.")
    paths = [location.path for location in locations]
    remote = [isinstance(path, Url) for path in paths]
    if any(remote) != all(remote):
        raise ValueError("The list has both paths and URLs. Pass only one kind.")
    root = paths[0].parent if remote[0] else Path(os.path.commonpath([p.parent for p in paths]))
    # By this name `resume` tells two orders of files that are called alike in different folders.
    names = (str(one).removeprefix(str(root)).lstrip("/") for one in locations)
    order = zlib.crc32(b"\0".join(map(os.fsencode, names)))
    return _joined(Location(root, f"list {order:08x}"), locations, reading)


def _joined(
    location: Location, members: Sequence[Location], reading: Reading, is_sorted: bool = False
) -> StoredArray:
    from gapless._formats.joined import join

    openers = [functools.partial(_read, one, reading, member=True) for one in members]
    return join(location, openers, reading.join, isinstance(location.path, Url), is_sorted)


def _not_a_file(path: Path) -> Exception:
    if not path.exists():
        file, colon, name = str(path).rpartition(":")
        hint = f" (for an array in a file, write '{file}::{name}')"
        cause = os.strerror(errno.ENOENT) + (hint if colon and os.path.exists(file) else "")
        return FileNotFoundError(errno.ENOENT, cause, str(path))
    if path.is_dir():
        return ValueError(f"{path} is a folder. List files or stores, or pass that folder alone.")
    return ValueError(f"{path} is not a regular file. For a pipe or a device, use gapless.frames.")
