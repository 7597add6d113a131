"""The scales that came with the only dataset of a file go when that dataset is replaced."""

import h5py
import numpy as np
import pytest

import gapless as gl

netCDF4 = pytest.importorskip("netCDF4")
xr = pytest.importorskip("xarray")


def month(number):
    labels = {"time": ("time", 100 * number + np.arange(2), {"step": 1.0}), "site": ["a", "é"]}
    return xr.DataArray(np.full((2, 2, 3), float(number)), labels, ("time", "site", "x"))


def write(array, path, name="t"):
    gl.map(lambda x: x, array, out=f"{path}::{name}", device="cpu")


@pytest.fixture(params=["a.h5", "a.nc"])
def path(request, tmp_path):
    write(month(1), tmp_path / request.param)
    return tmp_path / request.param


def times(path):
    with h5py.File(path) as file:
        return {name: file[name][:].tolist() for name in file if name.startswith("time")}


def test_a_file_is_as_if_the_last_run_had_been_the_only_one(path):
    if path.suffix == ".nc":
        with netCDF4.Dataset(path, "a") as file:
            file["t"].comment = "looked at"
    write(month(2), path)
    assert times(path) == {"time": [200, 201]}


@pytest.mark.parametrize("edit", ["values", "attributes"])
def test_coordinates_that_another_program_has_edited_stay(path, edit):
    with h5py.File(path, "r+") as file:
        if edit == "values":
            file["time"][1] = 105
        else:
            file["time"].attrs["comment"] = "checked"
    before = times(path)
    write(month(2), path)
    assert times(path) == before | {"time_1": [200, 201]}


def test_coordinates_that_were_never_the_datasets_stay(path):
    write(month(2), path, "u")
    with h5py.File(path, "r+") as file:
        del file["u"]
    write(month(1), path)
    assert times(path) == {"time": [100, 101], "time_1": [200, 201]}
