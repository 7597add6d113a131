"""What is refused by its path is refused through the library that has it open too."""

import gzip
import io
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, random_array

import gapless as gl

da = pytest.importorskip("dask.array")
delayed = pytest.importorskip("dask").delayed
fsspec = pytest.importorskip("fsspec")
h5py = pytest.importorskip("h5py")
netCDF4 = pytest.importorskip("netCDF4")
tifffile = pytest.importorskip("tifffile")
xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")

pytestmark = pytest.mark.usefixtures("here_on_cpu")

X = random_array((8, 20, 24), "f4")


def halve(path):
    os.truncate(path, os.path.getsize(path) // 2)


def rewriting(path):
    os.utime(path, (0, 0))  # so that a write shows on a coarse clock too

    def fn(x):
        if gl.current().index == 1:
            with open(path, "r+b") as file:
                file.write(Path(path).read_bytes())
        return x

    return fn


def assert_refused_as_by_path(source, path):
    with pytest.raises(ValueError, match="truncated or damaged") as by_path:
        gl.open(path)
    for use in (gl.map, gl.stream):
        with pytest.raises(ValueError, match="truncated or damaged") as wrapped:
            use(np.negative, source)
        assert str(wrapped.value) == str(by_path.value)


def read_variable(path):
    with netCDF4.Dataset(path) as file:
        return np.asarray(file["t"][:])


NETCDF = {
    "xarray": lambda path: xr.open_dataset(path).t,
    "dask": lambda path: xr.open_dataset(path, chunks={}).t,
    "netCDF4": lambda path: netCDF4.Dataset(path)["t"],
    "task": lambda path: da.from_delayed(delayed(read_variable)(path), X.shape, X.dtype),
}


def classic(path, format="NETCDF3_64BIT_OFFSET", records=False, shape=X.shape):
    file = netCDF4.Dataset(path, "w", format=format)
    for name, length in zip("zyx", shape, strict=True):
        file.createDimension(name, None if records and name == "z" else length)
    file.set_fill_off()
    file.createVariable("t", X.dtype, tuple("zyx"))
    return file


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("kind", NETCDF)
def test_a_truncated_netcdf_file_gives_no_zeros(kind, format, records):
    for path in ("whole.nc", "cut.nc"):
        with classic(path, format, records) as file:
            file["t"][:] = X
    halve("cut.nc")
    assert_same(gl.map(np.negative, NETCDF[kind]("whole.nc")), -X)
    assert_refused_as_by_path(NETCDF[kind]("cut.nc"), "cut.nc")


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
def test_a_tiny_netcdf_file_is_told_from_a_truncated_one(format):
    with classic("x.nc", format, shape=(1, 1, 1)) as file:
        file["t"][:] = 1
    assert gl.reduce(np.sum, xr.open_dataset("x.nc").t) == gl.reduce(np.sum, "x.nc") == 1
    whole = Path("x.nc").read_bytes()
    for size in range(8, len(whole)):
        Path(f"{size}.nc").write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated or damaged"):
            gl.open(f"{size}.nc")


def test_a_netcdf_file_that_is_open_for_writing_may_be_short():
    with classic("x.nc", shape=(400, 20, 24)) as file:
        file["t"][:8] = X
        assert os.path.getsize("x.nc") < 400 * X[0].nbytes
        assert_same(gl.map(np.negative, file["t"])[:8], -X)


def as_zarr(files, **options):
    array = zarr.open(tifffile.imread(files, aszarr=True, **options), mode="r")
    try:
        array[:1]
    except NotImplementedError:
        pytest.skip("this tifffile's store is older than this zarr")
    return array


@pytest.mark.parametrize("wrap", [lambda array: array, da.from_zarr], ids=["zarr", "dask"])
def test_a_tiff_sequence_shows_its_files(wrap):
    for number, image in enumerate(X):
        tifffile.imwrite(f"s{number}.tif", image)
    source = wrap(as_zarr("s*.tif"))
    for out in ("s%d.tif", "s7.tif"):
        with pytest.raises(ValueError, match="is the file that array 0"):
            gl.map(np.negative, source, out=out)
    assert_same(gl.map(np.negative, source, out="y%d.tif")[:], -X)
    with pytest.raises(ValueError, match=r"s5\.tif changed while array 0"):
        gl.map(rewriting("s5.tif"), source, chunk=1)


def test_a_tiff_stack_that_is_cut_off_is_not_taken_for_one_page():
    tifffile.imwrite("x.tif", X, imagej=True)
    assert_same(gl.map(np.negative, as_zarr("x.tif")), -X)
    halve("x.tif")
    assert_refused_as_by_path(as_zarr("x.tif"), "x.tif")
    shutil.copy("x.tif", "y.tif")
    assert_refused_as_by_path(as_zarr("*.tif"), "x.tif")


def test_one_file_of_an_ome_set_may_be_read_alone_but_not_as_the_set():
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(3)
    )
    for z in range(3):
        description = (
            f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{z}">'
            '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="float" '
            f'SizeX="24" SizeY="20" SizeZ="3" SizeC="1" SizeT="1">{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(f"{z}.ome.tif", X[z], description=description, metadata=None)
    assert_same(gl.map(np.negative, as_zarr("0.ome.tif")), -X[:3])
    os.remove("2.ome.tif")
    assert_refused_as_by_path(as_zarr("0.ome.tif"), "0.ome.tif")
    for alone in ({"is_ome": False}, {"_multifile": False}):
        assert_same(gl.map(np.negative, as_zarr("1.ome.tif", **alone)), -X[1])


def test_a_tiff_within_another_file_is_read():
    tifffile.imwrite(inner := io.BytesIO(), X)
    Path("x.bin").write_bytes(bytes(64) + inner.getvalue())
    assert_same(gl.map(np.negative, as_zarr("x.bin", offset=64, size=len(inner.getvalue()))), -X)


FILE_OBJECTS = {
    "buffered": lambda path: open(path, "rb"),  # noqa: SIM115
    "raw": lambda path: io.FileIO(path),
    "descriptor": lambda path: os.fdopen(os.open(path, os.O_RDONLY), "rb"),
    "fsspec": lambda path: fsspec.filesystem("file").open(path),
}
READERS = {
    "h5py": lambda file: h5py.File(file)["t"],
    "dask": lambda file: da.from_array(h5py.File(file)["t"], chunks=4),
    "xarray": lambda file: xr.open_dataset(file).t,
}


def write_netcdf4(path):
    xr.Dataset({"t": (tuple("zyx"), X)}).to_netcdf(path)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", FILE_OBJECTS)
def test_a_file_object_shows_its_file(kind, reader):
    write_netcdf4(path := "é.nc")
    with FILE_OBJECTS[kind](path) as file:
        source = READERS[reader](file)
        with pytest.raises(ValueError, match="is the file that array 0"):
            gl.map(np.negative, source, out=f"{path}::t")
        with pytest.raises(ValueError, match="changed while array 0"):
            gl.map(rewriting(path), source, chunk=1)
        assert_same(gl.map(np.negative, source, out=f"{path}::new")[:], -X)


def test_a_file_object_is_not_taken_for_what_has_its_name_by_now(monkeypatch):
    os.mkdir("other")
    write_netcdf4("x.nc"), write_netcdf4("other/x.nc")
    with open("x.nc", "rb") as file, h5py.File(file) as opened:
        monkeypatch.chdir("other")
        assert_same(gl.map(np.negative, opened["t"], out="x.nc::t")[:], -X)
        with pytest.raises(ValueError, match="is the file that array 0"):
            gl.map(np.negative, opened["t"], out="../x.nc::t")


@pytest.mark.parametrize("path", ["x.zip", "x.gz"])
def test_the_archive_behind_a_file_object_is_watched(path):
    write_netcdf4("x.nc")
    with zipfile.ZipFile("x.zip", "w") as archive:
        archive.write("x.nc")
    Path("x.gz").write_bytes(gzip.compress(Path("x.nc").read_bytes()))
    with (
        zipfile.ZipFile("x.zip") as archive,
        archive.open("x.nc") if path == "x.zip" else gzip.open(path) as file,
        h5py.File(file) as opened,
        pytest.raises(ValueError, match="changed while array 0"),
    ):
        gl.map(rewriting(path), opened["t"], chunk=1)


def test_a_file_object_that_is_open_for_writing_may_take_results():
    with open("x.h5", "w+b") as file, h5py.File(file, "w") as opened:
        first, second = (opened.create_dataset(name, data=X) for name in "ab")
        gl.map(np.negative, first, out=second, chunk=1)
        gl.map(np.square, first, out=first, chunk=1)
        assert_same(np.stack([first, second]), np.stack([X * X, -X]))
