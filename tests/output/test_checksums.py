"""What gapless compresses with zstd cannot be damaged unseen, and other programs read it."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
import tifffile

import gapless as gl

zarr = pytest.importorskip("zarr")
pytest.importorskip("hdf5plugin")

# Noise is stored as it is, so only a checksum can tell that a bit of it has changed.
X = np.random.default_rng(0).integers(0, 256, (6, 48, 48), "u1")
NAMES = ["y.zarr", "y.ome.zarr", "old.zarr", "y.h5", "y.nc", "y.tif", "y.ome.tif"]


def same(x):
    return x


def target(folder, name, **options):
    if name == "old.zarr":
        zarr.create_array(folder / name, shape=1, dtype="u1", zarr_format=2)
    return gl.output(folder / name, compression="zstd", **options)


def by_its_library(path):
    if path.suffix == ".zarr":
        return zarr.open_array(path / "0" if "ome" in path.name else path)[:]
    if path.suffix == ".tif":
        return tifffile.imread(path)
    with h5py.File(path) as file:
        return file["data"][:]


def flip_a_bit(path, row):
    files = [file for file in (path, *path.rglob("*")) if file.is_file()]
    (file,) = (file for file in files if row.tobytes() in file.read_bytes())
    stored = bytearray(file.read_bytes())
    stored[stored.index(row.tobytes())] ^= 1
    file.write_bytes(stored)


def require_checked(path, device):
    decodes = ["auto", "host"] + ["device"] * (device == "sim")
    assert np.array_equal(by_its_library(path), X)
    for decode in decodes:
        assert np.array_equal(gl.map(same, gl.open(path, decode=decode), device=device), X)
    flip_a_bit(path, X[3, 5, :16])
    for decode in decodes:
        with pytest.raises(gl.Error, match="is damaged"):
            gl.map(same, gl.open(path, decode=decode), device=device)
    if path.suffix in (".zarr", ".tif"):  # hdf5plugin's filter ignores zstd's errors
        with pytest.raises(RuntimeError, match="checksum"):
            by_its_library(path)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_flipped_bit_is_an_error(tmp_path, device, name, resume):
    gl.map(same, X, out=target(tmp_path, name), chunk=2, resume=resume, device="cpu")
    require_checked(tmp_path / name, device)


@pytest.mark.parametrize("name", ["y.zarr", "old.zarr", "y.h5", "y.tif"])
def test_so_it_is_in_a_chunk_that_was_written_in_parts(tmp_path, name):
    out = target(tmp_path, name, chunks=(1, 32, 32))
    gl.map(same, X, out=out, axis=1, chunk=7, device="cpu")
    require_checked(tmp_path / name, "cpu")


@pytest.mark.parametrize("name", ["y.zarr", "old.zarr", "y.h5"])
def test_so_it_is_in_a_recording(tmp_path, name):
    out = target(tmp_path, name)
    with gl.stream(same, iter(X), out=out, overwrite=True, device="cpu") as results:
        list(results)
    require_checked(tmp_path / name, "cpu")


def test_zarr_3_states_its_checksum_and_zarr_2_keeps_to_what_old_readers_know(tmp_path):
    gl.map(same, X, out=tmp_path / "y.zarr", device="cpu")
    assert zarr.open_array(tmp_path / "y.zarr").compressors[0].checksum
    gl.map(same, X, out=target(tmp_path, "old.zarr"), device="cpu")
    assert "checksum" not in (tmp_path / "old.zarr/.zarray").read_text()


def test_libtiff_and_the_netcdf_library_read_them(tmp_path, monkeypatch):
    for name in ("y.tif", "y.nc"):
        gl.map(same, X, out=target(tmp_path, name), device="cpu")
    with pytest.importorskip("PIL.Image").open(tmp_path / "y.tif") as image:
        assert np.array_equal(image, X[0])
    monkeypatch.delenv("HDF5_PLUGIN_PATH", raising=False)  # so that netCDF4 finds its own
    pytest.importorskip("netCDF4")
    code = "import netCDF4; print(netCDF4.Dataset('y.nc')['data'][:].data.tobytes().hex())"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert found.strip() == X.tobytes().hex()


def test_a_draft_without_checksums_is_resumed(tmp_path):
    """Release 0.1.0 left the codec to zarr."""

    def fragile(x):
        if gl.current().start == 4:
            raise KeyError
        return x

    options = {"out": tmp_path / "y.zarr", "chunk": 2, "resume": True, "device": "cpu"}
    with pytest.raises(KeyError):
        gl.map(fragile, X, **options)
    draft = zarr.open_array(tmp_path / "y.zarr.gapless-partial/0.partial")
    zarr.create_array(draft.store.root, data=draft[:], chunks=draft.chunks, overwrite=True)
    gl.map(same, X, **options)
    assert np.array_equal(by_its_library(tmp_path / "y.zarr"), X)
