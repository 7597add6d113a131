"""netCDF as a format. Version 4 is HDF5, in which h5netcdf makes the dimensions and variables."""

import posixpath
import sys
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from gapless._core.dtypes import DType, Layout, Shape
from gapless._core.extras import require
from gapless._formats.axis_names import Dimension, fitted
from gapless._formats.format import Address
from gapless._formats.hdf5 import in_place as hdf5_in_place
from gapless._formats.hdf5 import labels as hdf5_labels
from gapless._formats.hdf5.files import is_hdf5, library, open_file
from gapless._formats.hdf5.netcdf_dimensions import unlimited_length
from gapless._formats.hdf5.netcdf_fill import filling
from gapless._formats.hdf5.output import Hdf5, unlink
from gapless._formats.hdf5.reading import NETCDF_SUFFIXES
from gapless._formats.locations import Location
from gapless._formats.metadata import Coordinate, Metadata
from gapless._formats.netcdf import classic as netcdf3
from gapless._formats.netcdf.library import WrappedVariable, close_dropped
from gapless._formats.stored import StoredArray, Wrapped

_WIDER: dict[DType, DType] = {np.dtype("f2"): np.dtype("f4")}


def _is_netcdf4(path: Path) -> bool:
    """Before netCDF 4.4.1, only the dimensions of a file showed what had written it."""
    if not is_hdf5(path):
        return False
    with open_file(path) as file:
        if "_NCProperties" in file.attrs or "_nc3_strict" in file.attrs:
            return True
        if not file["/"].id.get_create_plist().get_link_creation_order():
            return False
        return any("_Netcdf4Dimid" in getattr(file.get(name), "attrs", ()) for name in file)


class Netcdf(Hdf5):
    noun, suffixes, grows = "a netCDF file", NETCDF_SUFFIXES, False
    other_targets = "another path, or another variable of that file"
    compressions = ("gzip", "zstd")
    file_options = {"track_order": True}  # noqa: RUF012

    def recognises(self, path: Path) -> bool:
        return netcdf3.is_classic(path)

    def accepts(self, path: Path) -> bool:
        return netcdf3.version(path) is not None or is_hdf5(path)

    def open(self, location: Location) -> StoredArray:
        if netcdf3.version(location.path) is None:
            return super().open(location)
        return netcdf3.read(location)

    def wrap(self, array: Any, written: bool) -> Wrapped | None:
        return WrappedVariable(array) if _is_variable(array) else None

    def expect_threads(self, arrays: Collection[Any]) -> None:
        if any(map(_is_variable, arrays)):
            close_dropped()

    def while_read(self, paths: Collection[Path]) -> AbstractContextManager[None]:
        return nullcontext()  # `Hdf5` holds these files already

    def claims(self, target: Location) -> bool:
        # guard: netcdf-stays-netcdf-under-any-suffix
        return _is_netcdf4(target.path)

    def prepare(self) -> None:
        _h5netcdf()
        path = self.target.path
        if path.is_file() and netcdf3.version(path) is not None:
            raise ValueError(
                f"{path} is netCDF 3, to which gapless cannot add, and what it holds would be "
                "lost. Convert it with nccopy -4, remove it, or pass another path."
            )
        super().prepare()

    def try_attributes(self, file: Any) -> None:
        with _h5netcdf().File(file, "w") as root:
            variable = root.create_variable("trial", (), "f8")
            _write_attributes(variable, self.request.attrs)

    def check_target(self) -> bool:
        path, name = self.target.path, str(self.target.name)
        if not super().check_target():
            return False
        if is_hdf5(path):
            with open_file(path) as file:
                if file[name].is_scale:
                    raise ValueError(f"{self.target} is a dimension. Name another variable.")
        return True

    def stored_dtype(self, dtype: DType) -> DType:
        if dtype.kind == "c" or dtype.itemsize > 8:
            self.refuse_dtype(dtype, "real numbers of 64 bits or fewer")
        return _WIDER.get(dtype, dtype)

    def create(self, path: Path, layout: Layout, grain: Shape, target: Location) -> Address:
        # A name that was given cannot be judged by a length that is still a guess.
        if not self.request.axes or self.request.is_sure_of(layout.shape, grain):
            self._try_joining(layout, self.chunks_for(layout, grain), path.parent)
        return super().create(path, layout, grain, target)

    def declare(self, file: Any, name: str, layout: Layout, chunks: Shape | None) -> Any:
        dtype, marks = _as_stored(layout.dtype)
        metadata = self._fitted(file, name, Layout(layout.shape, dtype))
        options = self.dataset_options(chunks) if layout.nbytes else {}
        with _h5netcdf().File(file, "r+" if len(file) or len(file.attrs) else "w") as root:
            group, (*parents, own) = root, name.split("/")
            for parent in parents:
                group = group.groups[parent] if parent in group else group.create_group(parent)
            for axis, length in zip(metadata.axes or (), layout.shape, strict=True):
                if _dimension(file, posixpath.dirname(name), axis) is None:
                    coordinate = _coordinate(metadata, axis, length)
                    _make_dimension(group, axis, length, coordinate, "_nc3_strict" in file.attrs)
                    hdf5_labels.mark_scale(file[posixpath.join(*parents, axis)])
            # Only such a variable can have parts that nobody wrote. Filling another takes time.
            # guard: variable-that-can-grow-is-filled
            if any(_is_unlimited(group, axis) for axis in metadata.axes or ()):
                options["dcpl"] = filling(dtype, metadata.attrs)
            variable = group.create_variable(own, metadata.axes, dtype, **options)
            _write_attributes(variable, {**marks, **metadata.attrs})
        hdf5_labels.mark(file[name], hdf5_labels.RESULT)
        return file[name]

    def _try_joining(self, layout: Layout, chunks: Shape | None, folder: Path) -> None:
        """Raise now what adding the result to the target's file would raise after the work."""
        path, name = self.target.path, str(self.target.name)
        if not is_hdf5(path) or self.is_busy():
            return
        with open_file(path) as old:
            if old.mode != "r" or self.replaces_all(old):
                return

        def join(file: Any) -> None:
            unlink(file, name)
            self.declare(file, name, layout, chunks)

        try:
            hdf5_in_place.rehearse(path, join, folder)
        except _h5netcdf().CompatibilityError as error:
            raise ValueError(
                f"{self.target} cannot be added: the file keeps to netCDF's classic model, which "
                f"has fewer types and no groups ({error}). Convert the result in fn, or the file "
                "with nccopy -4."
            ) from None

    def _fitted(self, file: Any, name: str, layout: Layout) -> Metadata:
        folder, own = posixpath.split(name)
        metadata = self.request.metadata(layout.shape, dtype=layout.dtype)

        def find(axis: str) -> Dimension | None:
            return Dimension(None) if axis == own else _dimension(file, folder, axis)

        fixed_in = str(self.target.path) if self.request.axes else None
        return fitted(metadata, layout.shape, find, fixed_in)


def _h5netcdf() -> Any:
    return require("h5netcdf", "netcdf", "Writing a netCDF file")


def _as_stored(dtype: DType) -> tuple[DType, dict[str, str]]:
    """netCDF has no booleans. xarray stores the same bytes as integers, with this attribute."""
    if dtype.kind != "b":
        return _WIDER.get(dtype, dtype), {}
    # guard: booleans-in-netcdf-are-marked
    return np.dtype("i1"), {"dtype": "bool"}


def _write_attributes(variable: Any, attrs: Mapping[str, Any]) -> None:
    """h5netcdf would write a table, and netCDF's own library then opens nothing in the file."""
    for key, value in attrs.items():
        entries = np.asarray(value, object)
        if entries.ndim > 1 or any(isinstance(one, bool | np.bool_) for one in entries.flat):
            raise TypeError(
                f"attrs[{key!r}] cannot be stored in netCDF, which has neither booleans nor nested "
                "lists. Pass a string, a number, or a flat list of either."
            )
    hdf5_labels.write_attributes(variable.attrs, attrs)


def _dimension(file: Any, folder: str, name: str) -> Dimension | None:
    """A group also has the dimensions of the groups above it."""
    group = file.get(folder or "/")
    found = hdf5_labels.dimension(group, name) if isinstance(group, library().Group) else None
    if found is None and folder:
        above = _dimension(file, posixpath.dirname(folder), name)
        return above if above and above.length is not None else None
    if found and found.length is not None and group[name].maxshape == (None,):
        return found._replace(length=unlimited_length(group[name]))
    return found


def _is_unlimited(group: Any, name: str) -> bool:
    while name not in group.dimensions:
        group = group.parent
    return bool(group.dimensions[name].isunlimited())


def _coordinate(metadata: Metadata, axis: str, length: int) -> Coordinate | None:
    """netCDF's readers know no spacing but that of coordinates."""
    if axis in metadata.coordinates or axis not in metadata.spacing:
        return metadata.coordinates.get(axis)
    step, unit = metadata.spacing[axis]
    values = metadata.origin.get(axis, 0.0) + step * np.arange(length)
    return Coordinate(values, {"units": unit} if unit else {})


def _make_dimension(
    group: Any, name: str, length: int, coordinate: Coordinate | None, is_classic: bool
) -> None:
    group.dimensions[name] = length
    # The classic model has no strings.
    if coordinate and length and not (is_classic and coordinate.values.dtype.kind == "U"):
        values, attrs = hdf5_labels.storable(coordinate)
        dtype, marks = _as_stored(values.dtype)
        values = values.astype(dtype)
        if is_classic and values.dtype.kind in "iu" and values.dtype not in ("i1", "i2", "i4"):
            values = values.astype("i4" if np.array_equal(values.astype("i4"), values) else "f8")
        variable = group.create_variable(name, (name,), values.dtype, values)
        for key, value in (attrs | marks).items():
            # An input's attribute that netCDF cannot hold is no reason to refuse the result.
            with suppress(TypeError, _h5netcdf().CompatibilityError):
                _write_attributes(variable, {key: value})


def _is_variable(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("netCDF4"), "Variable", ()))
