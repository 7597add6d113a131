"""Reading HDF5, through h5py."""

import contextlib
import functools
import posixpath
from pathlib import Path
from typing import Any

from gapless._core import packing
from gapless._core.dtypes import Shape
from gapless._formats.format import FileFormat
from gapless._formats.hdf5 import metadata as hdf5_metadata
from gapless._formats.hdf5 import nexus
from gapless._formats.hdf5.files import identity, is_hdf5, live_files, open_file
from gapless._formats.hdf5.files import library as library
from gapless._formats.hdf5.listing import dataset_name, link_out
from gapless._formats.hdf5.netcdf_dimensions import Padded, shape_of
from gapless._formats.hdf5.netcdf_fill import fill_of
from gapless._formats.locations import Location
from gapless._formats.metadata import Metadata
from gapless._formats.plain import FileArray
from gapless._formats.stored import StoredArray, Wrapped, changed, package_of
from gapless._formats.urls import Url

NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")


class ReadableHdf5(FileFormat):
    noun, named_arrays = "an HDF5 file", True
    suffixes: tuple[str, ...] = (
        ".h5", ".hdf5", ".hdf", ".he5", ".nxs", ".nx", ".nx5", ".nexus", ".cxi"
    )  # fmt: skip

    def recognises(self, path: Path) -> bool:
        return is_hdf5(path)

    def open(self, location: Location) -> StoredArray:
        return read(location)

    def has_sources(self, location: Location) -> bool:
        with open_file(location.path) as file:
            return bool(file[location.name].is_virtual or file[location.name].external)

    def wrap(self, array: Any, written: bool) -> Wrapped | None:
        is_dataset = package_of(array) == "h5py" and hasattr(array, "is_virtual")
        if not is_dataset or array.shape is None:
            return None
        from gapless._formats.hdf5.datasets import WrappedDataset

        wrapped = WrappedDataset(array, written)
        wrapped.describe = lambda: hdf5_metadata.describe(
            array, array.parent if array.name else array.file
        )
        return wrapped


def read(location: Location) -> StoredArray:
    path, asked = location
    with open_file(path) as file:
        names = nexus.signal(file, asked) or [dataset_name(file, path, asked)]
        is_eiger = names != [asked] and nexus.is_frames(names[0])
        elsewhere = link_out(file, names[0])
        if not is_eiger and elsewhere is None:
            return _dataset(Location(path, dataset_name(file, path, names[0])), file)
        labels = nexus.detector(file)
    if elsewhere is None or is_eiger:
        return _frames(path, names, labels)
    return read(Location(path.parent / elsewhere[0], elsewhere[1]))


def _dataset(location: Location, file: Any) -> StoredArray:
    from gapless._formats.hdf5 import datasets as hdf5_datasets
    from gapless._formats.hdf5 import remote as hdf5_remote

    dataset, is_remote = file[location.name], isinstance(location.path, Url)
    if dataset.shape is None or dataset.dtype.hasobject:
        raise ValueError(f"{location} holds no array of numbers. Name another dataset.")
    # guard: empty-matlab-array-is-not-its-lengths
    if "MATLAB_empty" in dataset.attrs:
        raise ValueError(
            f"{location} is an empty MATLAB array, of which the file holds only the lengths. "
            "Name another dataset."
        )
    array = (hdf5_remote.stored if is_remote else hdf5_datasets.stored)(location, dataset)
    array.location, array.identity = location, None if is_remote else identity(dataset)
    if (shape := shape_of(dataset)) != array.shape:
        array = Padded(array, shape, fill_of(dataset))
    if isinstance(array, FileArray):
        array.reread = functools.partial(read, location)
    array.packing_attributes = packing.among(dataset.attrs)
    array.follows_cf, array.live_files = _is_netcdf(location.path, dataset), live_files
    array.describe = functools.partial(_describe, location, dataset.shape)
    return array


def _describe(location: Location, shape: Shape) -> Metadata:
    with open_file(location.path) as file:
        dataset = file.get(location.name)
        if getattr(dataset, "shape", None) != shape:
            raise changed(location)
        group = file[posixpath.dirname(location.name or "") or "/"]
        return hdf5_metadata.describe(dataset, group, shape_of(dataset))


def _frames(path: Path, names: list[str], labels: Metadata) -> StoredArray:
    """Join the files to which an Eiger's master links."""
    from gapless._formats.joined import join

    nexus.require_all_frames(path, names)
    openers = [functools.partial(read, Location(path, name)) for name in names]
    location = Location(path, posixpath.dirname(names[0]))
    array = join(location, openers, "concat", isinstance(path, Url))
    array.metadata = labels if array.ndim == 3 else Metadata()
    return array


def _is_netcdf(path: Path, dataset: Any) -> bool:
    """Before netCDF 4.4.1, only the dimensions of a file showed what had written it."""
    marks = ("_NCProperties", "_nc3_strict", "_Netcdf4Dimid", "_Netcdf4Coordinates")
    nodes = [dataset, dataset.file]
    with contextlib.suppress(RuntimeError, KeyError, OSError):  # a scale has been deleted
        nodes += [scale for axis in dataset.dims for scale in axis.values()]
    marked = any(mark in node.attrs for node in nodes for mark in marks)
    return marked or path.suffix.lower() in NETCDF_SUFFIXES
