"""What the objects of the libraries that gapless knows are read from."""

import contextlib
import functools
import io
import os
import posixpath
import sys
from typing import Any

from gapless._formats import data_arrays, table
from gapless._formats.checked import Check, CheckedFile
from gapless._formats.file_objects import FileObjects, parts_of, paths_under
from gapless._formats.hdf5.reading import NETCDF_SUFFIXES
from gapless._formats.held import HeldFile
from gapless._formats.locations import Location
from gapless._formats.netcdf import classic as netcdf3
from gapless._formats.stored import package_of
from gapless._formats.tiff import reading as tiff_reading

_STORES_OF_KEYS = ("LocalStore", "MemoryStore", "FsspecStore")  # others may wrap a file


def within(value: Any, file_objects: FileObjects) -> list[Any] | None:
    """Step over what leads to a whole file's variables, or to all the files that are open."""
    package, kind = package_of(value), type(value).__name__
    if (data := data_arrays.data_of(value)) is not value:
        return [data]
    if package == "xarray" and hasattr(value, "variable_name") and hasattr(value, "datastore"):
        store = value.datastore
        name = posixpath.join(getattr(store, "_group", None) or "", value.variable_name)
        opened_by = getattr(store._manager, "_args", None)
        return _variable(opened_by[0] if opened_by else store._filename, name)
    if package == "xarray" and kind == "CachingFileManager":
        return _opened(value._args[0])
    if package == "h5netcdf":
        return [getattr(value, "_h5ds", None)]
    if package == "h5py" and kind == "Dataset":
        return _under_dataset(value, file_objects)
    if package == "netCDF4" and kind == "Variable":
        group = value.group()
        return _variable(group.filepath(), posixpath.join(group.path, value.name))
    if package == "zarr" and kind == "Array":
        return [] if type(value.store).__name__ in _STORES_OF_KEYS else [value.store]
    if package == "tifffile":
        return _within_tifffile(value, kind)
    if isinstance(value, io.FileIO | io.BufferedReader | io.BufferedRandom):
        return _opened(value)
    return None


def named_in_code(path: str, names: frozenset[str], is_watched: bool) -> HeldFile:
    """Any library may be the one that opens it."""
    if is_watched and path.lower().endswith(NETCDF_SUFFIXES):
        return CheckedFile(path, names, netcdf3.require_whole)
    return HeldFile(path, names, is_watched)


def without_fsspec(value: Any) -> Any:
    """Dask opens even a Zarr folder through fsspec. Return the same array, as gapless knows it."""
    zarr: Any = sys.modules.get("zarr")
    system = getattr(value.store, "fs", None) if zarr and type(value) is zarr.Array else None
    if type(getattr(system, "sync_fs", system)).__name__ != "LocalFileSystem":
        return value
    store = zarr.storage.LocalStore(value.store.path, read_only=True)
    return zarr.Array(zarr.AsyncArray(value.metadata, zarr.storage.StorePath(store, value.path)))


def _under_dataset(dataset: Any, file_objects: FileObjects) -> list[Any]:
    """Of a file object, h5py tells only the `repr`, as the file's name."""
    file = dataset.file
    if file.driver != "fileobj" or file.filename.startswith("<_io.BytesIO"):
        return []
    # guard: file-object-shows-its-file
    candidates = file_objects.shown_in(file.filename)
    return [held for one in candidates for held in _files(one, dataset.name or "")]


def _within_tifffile(value: Any, kind: str) -> list[Any]:
    """Its pages and series are not read by slicing."""
    if kind == "TiffFile":
        check = functools.partial(tiff_reading.require_whole, tiff_reading.flags_of(value))
        return _files(value.filehandle.path, check=check)
    # guard: tiff-sequence-shows-its-files
    if kind == "ZarrFileSequenceStore":
        # The first gives the shape, and the read of any that has another fails.
        first, *others = value._lookup.values()
        check = functools.partial(tiff_reading.require_whole, tiff_reading.ALONE)
        return [*_files(first, check=check), *(held for path in others for held in _files(path))]
    return [one for one in parts_of(value) if type(one) is list or package_of(one) == "tifffile"]


def _variable(file: Any, name: str) -> list[Any]:
    """The netCDF libraries read virtual datasets too, with the fill value for a missing source."""
    found = _opened(file, name, check=netcdf3.require_whole)
    with contextlib.suppress(Exception):  # it is netCDF 3, or its writer has locked it
        location = Location(found[0].path, name.strip("/"))
        if (kind := table.by_content(location.path)) and kind.has_sources(location):
            found.append(location)
    return found


def _opened(file: Any, *names: str, check: Check | None = None) -> list[Any]:
    """What is neither a path nor a file object is left to the walk."""
    is_file = isinstance(file, str | os.PathLike | io.IOBase)
    return _files(file, *names, check=check) if is_file else [file]


def _files(file: Any, *names: str, check: Check | None = None) -> list[Any]:
    given = [file] if isinstance(file, str | os.PathLike) else paths_under(file)
    paths, named = filter(os.path.isfile, given), frozenset(names)
    return [CheckedFile(path, named, check) if check else HeldFile(path, named) for path in paths]
