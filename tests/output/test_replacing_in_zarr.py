"""The coordinates that came with an array of a Zarr group go when that array is replaced."""

import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import gapless as gl

xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Failed to open")


def month(number, days=2):
    labels = {"time": 100 * number + np.arange(days), "x": [0.5, 1.5]}
    return xr.DataArray(np.full((days, 2), float(number)), labels, ("time", "x"), "t")


def write(array, store, name="t", **storage):
    gl.map(lambda x: x, array, out=gl.output(f"{store}::{name}", **storage), device="cpu")


def load(store, **options):
    return xr.load_dataset(store, engine="zarr", **options)


@pytest.fixture(params=[2, 3])
def store(request, tmp_path):
    xr.Dataset({"mask": ("y", [1, 0, 1])}).to_zarr(tmp_path / "o.zarr", zarr_format=request.param)
    write(month(1), tmp_path / "o.zarr")
    return tmp_path / "o.zarr"


@pytest.mark.parametrize("storage", [{}, {"axes": ("time", "x")}], ids=str)
def test_a_store_is_as_if_the_last_run_had_been_the_only_one(store, storage):
    for array in (month(2), month(3, days=5), month(4).drop_vars("time")):
        write(array, store, **storage)
        expected = xr.Dataset({"t": array, "mask": ("y", [1, 0, 1])})
        xr.testing.assert_identical(load(store), expected)
        xr.testing.assert_identical(load(store, consolidated=False), expected)


def written_by_xarray(store):
    shutil.rmtree(store)
    month(1).to_zarr(store)


def edited(store):
    zarr.open_array(store / "time", mode="r+").attrs["comment"] = "checked by hand"


def used_below(store):
    zarr.open_group(store, use_consolidated=False).create_group("below")
    month(1).drop_vars("time").to_zarr(store, group="below", mode="a")


def named_in_an_attribute(store):
    zarr.open_array(store / "mask", mode="r+").attrs["coordinates"] = "time"


def used_beside(store):
    write(month(1), store, "u")


@pytest.mark.parametrize(
    "claim", [written_by_xarray, edited, used_beside, used_below, named_in_an_attribute]
)
def test_coordinates_that_are_not_the_arrays_alone_stay(store, claim):
    claim(store)
    for number in (2, 3):
        write(month(number), store)
        found = load(store)
        assert found["time"].values.tolist() == [100, 101]
        assert found["t"].dims == ("time_1", "x")
        assert found["time_1"].values.tolist() == [100 * number, 100 * number + 1]


@pytest.mark.filterwarnings("ignore:Object at")
def test_an_array_has_its_own_coordinates_at_every_moment(store, tmp_path, monkeypatch):
    """A copy that is made before a rename is what a kill would leave."""
    moments, one_at_a_time = [], threading.Lock()  # zarr writes from several threads

    def after_a_copy(rename):
        def renaming(source, target, **options):
            with one_at_a_time:
                if any(Path(path).is_relative_to(store) for path in (source, target)):
                    moments.append(shutil.copytree(store, tmp_path / f"{len(moments)}.zarr"))
                return rename(source, target, **options)

        return renaming

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", after_a_copy(os.rename))
        patch.setattr(os, "replace", after_a_copy(os.replace))
        write(month(2), store)
    seen = set()
    for moment in moments:
        found = load(moment, consolidated=False)["t"]
        seen.add(number := int(found[0, 0]))
        assert found[found.dims[0]].values.tolist() == [100 * number, 100 * number + 1]
        assert found["x"].values.tolist() == [0.5, 1.5]
    assert seen == {1, 2}
    for moment in moments[::2]:
        write(month(3), moment)
        xr.testing.assert_identical(load(moment).drop_vars("mask"), month(3).to_dataset())


def test_coordinates_that_were_never_the_arrays_stay(store):
    write(month(1).rename(time="depth"), store, "u")
    shutil.rmtree(store / "u")
    write(month(2), store)
    assert load(store)["depth"].values.tolist() == [100, 101]
