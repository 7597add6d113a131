"""Where meaning could be lost or made up without a word."""

import h5py
import numpy as np
import pytest
import tifffile

import gapless as gl

ome_types = pytest.importorskip("ome_types")
xr = pytest.importorskip("xarray")

X = np.random.default_rng(0).integers(0, 99, (4, 6, 6)).astype("f4")
LAT = np.linspace(50, -50.1, 6)

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Failed to open")


def same(x):
    return x


def climate(start="2000-01-01", lat=LAT, hours=24):
    time = np.datetime64(start, "ns") + np.arange(4) * np.timedelta64(hours, "h")
    labels = {"time": time, "lat": lat, "lon": np.arange(6.0)}
    return xr.DataArray(X, labels, ("time", "lat", "lon"), "t")


def joined(folder, *parts, join="concat"):
    for number, part in enumerate(parts):
        part.to_netcdf(folder / f"part{number}.nc")
    return gl.open(folder / "part*.nc", join=join)


def test_files_that_count_from_their_own_dates_keep_their_times(tmp_path):
    parts = climate(), climate("2000-03-01", LAT.astype("f4"), hours=6)
    gl.map(same, joined(tmp_path, *parts), out=tmp_path / "all.nc")
    found = xr.load_dataarray(tmp_path / "all.nc")
    assert np.array_equal(found.time, np.concatenate([part.time for part in parts]))
    assert np.array_equal(found.lat, LAT)


def test_coordinates_that_the_files_disagree_on_are_not_claimed(tmp_path):
    both = joined(tmp_path, climate(), climate("2001-01-01"), join="stack")
    assert both.axes == ("file", "time", "lat", "lon")
    assert list(both.spacing) == ["lat", "lon"]


def test_files_on_a_turned_grid_are_refused(tmp_path):
    with pytest.raises(ValueError, match="'lat' running the other way"):
        joined(tmp_path, climate(), climate(lat=LAT[::-1]))
    with pytest.raises(ValueError, match=r"the axes \('time', 'lon', 'lat'\)"):
        joined(tmp_path, climate(), climate().transpose("time", "lon", "lat"))


@pytest.mark.parametrize("join", ["stack", "concat"])
@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda x: x.assign_coords(lon=x.lon - 3), "other coordinates along 'lon'"),
        (lambda x: x.rename("rain"), "the variable 'rain'"),
    ],
)
def test_files_that_do_not_line_up_are_refused(tmp_path, edit, fault, join):
    with pytest.raises(ValueError, match=f"part1.*{fault}, unlike part0"):
        joined(tmp_path, climate().assign_attrs(units="K"), edit(climate("2001-01-01")), join=join)
    both = gl.open(sorted(tmp_path.iterdir()), join=join)
    assert np.array_equal(np.reshape(both, (2, *X.shape)), [X, X])
    assert ("lon" in both.spacing) == ("lon" not in fault)
    assert "units" not in both.attrs


@pytest.mark.parametrize("join", ["stack", "concat"])
@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda x: x.roll(lon=3, roll_coords=True), "'lon' in another order"),
        (lambda x: x.assign_coords(lon=x.lon - 180), "'lon' in another order"),
        (lambda x: x[:, ::-1], "'lat' running the other way"),
        (lambda x: x.transpose("time", "lon", "lat"), "the axes"),
    ],
)
def test_even_a_list_may_not_hold_one_grid_in_two_orders(tmp_path, edit, fault, join):
    world = climate().assign_coords(lon=np.arange(0, 360, 60))
    paths = [tmp_path / "a.nc", tmp_path / "b.nc"]
    world.to_netcdf(paths[0]), edit(world).to_netcdf(paths[1])
    with pytest.raises(ValueError, match=rf"{fault}.*dask\.array\.stack"):
        gl.open(paths, join=join)
    da = pytest.importorskip("dask.array")
    both = da.stack([da.from_array(gl.open(path)) for path in paths])
    assert np.array_equal(gl.map(same, both, device="cpu"), [X, edit(world)])


@pytest.mark.parametrize("join", ["stack", "concat"])
@pytest.mark.parametrize("step", [0, 4], ids=["starts again", "counts on"])
def test_a_first_coordinate_may_start_again_or_count_on(tmp_path, step, join):
    one = climate().rename(time="frame")
    parts = [one.assign_coords(frame=np.arange(4) + step * n) for n in range(3)]
    assert np.array_equal(np.reshape(joined(tmp_path, *parts, join=join), (3, *X.shape)), [X] * 3)


def test_results_with_a_spacing_can_be_joined(tmp_path):
    for number in range(3):
        out = gl.output(tmp_path / f"{number}.nc", axes="tyx", spacing={"t": (2.0, "s")})
        gl.map(same, X, out=out, device="cpu")
    assert np.array_equal(gl.open(tmp_path, join="concat"), np.concatenate([X] * 3))


def test_files_may_differ_in_rounding_spelling_and_their_one_level(tmp_path):
    one = climate(lat=LAT / 7).assign_attrs(units="m s-1")
    other = climate("2001-01-01", (LAT / 7).round(3)).assign_attrs(units="m s**-1")
    other.lon.attrs["units"] = "degrees_east"
    assert np.array_equal(joined(tmp_path, one, other), np.concatenate([X, X]))
    assert joined(tmp_path, one[:, :1], one[:, 1:2], join="stack").shape == (2, 4, 1, 6)


def test_variables_that_are_named_may_differ(tmp_path):
    parts = {name: climate().assign_attrs(units=name) for name in ("u", "t")}
    xr.Dataset(parts).to_netcdf(tmp_path / "a.nc")
    assert np.array_equal(gl.open([f"{tmp_path}/a.nc::{name}" for name in parts]), [X, X])


@pytest.mark.parametrize("join", ["stack", "concat"])
@pytest.mark.parametrize(("suffix", "write"), [("nc", "to_netcdf"), ("zarr", "to_zarr")])
def test_files_whose_names_and_times_disagree_need_a_list(tmp_path, suffix, write, join):
    paths = [tmp_path / f"{number}.{suffix}" for number in range(3)]
    for path, start in zip(paths, ("2000-01-01", "2000-03-01", "2000-02-01"), strict=True):
        getattr(climate(start), write)(path)
    with pytest.raises(ValueError, match=rf"'time' turns back, at 1.{suffix} and 2.*a list"):
        gl.open(tmp_path / "*", join=join)
    assert gl.open(paths, join=join).size == 3 * X.size


def test_a_joined_coordinate_may_fall_or_be_no_more_than_names(tmp_path):
    whole = climate().transpose("lat", ...)
    assert np.array_equal(joined(tmp_path, whole[:3], whole[3:]), whole)
    stations = whole.assign_coords(lat=[7, 2, 9, 4, 1, 8])
    assert np.array_equal(joined(tmp_path, stations[:3], stations[3:]), whole)


@pytest.mark.parametrize("name", ["a.nc", "a.h5"])
def test_a_coordinate_may_hold_file_names_with_stray_bytes(tmp_path, name):
    names = np.array(["a\udcff", *"bcdef"], object)
    found = gl.map(same, climate().assign_coords(lat=names), out=tmp_path / name)
    assert np.array_equal(found, climate())


@pytest.mark.parametrize("name", ["a.nc", "a.zarr", "a.h5"])
def test_a_given_spacing_is_not_replaced_by_that_of_the_store(tmp_path, name):
    path = tmp_path / name
    gl.map(same, climate(), out=f"{path}::t")
    found = gl.map(same, climate(), out=gl.output(f"{path}::km", spacing={"lon": (5, "km")}))
    assert found.spacing[found.axes[-1]] == (5, "km")
    found = gl.map(same, climate(), out=gl.output(f"{path}::alike", spacing={"lon": 1}))
    assert found.axes == ("time", "lat", "lon")


def test_an_hdf5_result_does_not_take_the_scales_of_another(tmp_path):
    gl.map(same, climate(), out=tmp_path / "a.h5::t")
    assert gl.map(same, climate(), out=gl.output(tmp_path / "a.h5::bare", spacing={})).spacing == {}


def test_two_axes_of_one_name_keep_a_spacing_only_while_they_agree(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["matrix"], file["x"] = X[0], np.arange(6.0) * 2
        for axis in file["matrix"].dims:
            axis.label = "x"
    matrix = gl.open(tmp_path / "a.h5::matrix")
    assert matrix.view[::2, ::2].spacing == {"x": (4.0, None)}
    assert matrix.view[::2, :3].spacing == {}


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("shape", [(1, 6, 5), (4, 1, 6, 5), (1, 4, 1, 6, 5), (4, 1, 6, 5, 3)])
def test_an_ome_tiff_result_keeps_its_axes_of_length_one(tmp_path, shape, compression):
    x = np.random.default_rng(0).random(shape, "f4")
    out = gl.output(tmp_path / "a.ome.tif", compression=compression)
    options = {"out": out, "resume": True, "axis": int(np.argmax(shape)), "chunk": 1}
    with pytest.raises(ZeroDivisionError):
        gl.map(lambda x: x * (1 if gl.current().start < 3 else 1 // 0), x, **options)
    found = gl.map(same, x, **options)
    assert np.array_equal(found[...], x)
    assert (len(found.axes), found.attrs) == (len(shape), {})
    assert np.array_equal(tifffile.imread(out), x.squeeze())
    series = gl.map(same, x[None], out=tmp_path / "s_%d.ome.tif")
    assert np.array_equal(series[...], x[None])


def test_ome_tiff_gives_back_channel_names_and_a_spacing_without_unit(tmp_path):
    attrs = {"channel_names": ["DAPI", "GFP", "a<b", "Cy5"]}
    out = gl.output(tmp_path / "a.ome.tif", axes="cyx", spacing={"x": 2}, attrs=attrs)
    found = gl.map(same, X, out=out)
    assert (found.spacing, found.attrs) == ({"x": (2.0, None)}, attrs)
    channels = ome_types.from_tiff(out.path).images[0].pixels.channels
    assert [channel.name for channel in channels] == attrs["channel_names"]


def test_depth_is_never_stored_as_the_colours_of_a_pixel(tmp_path):
    spacing = {"y": (1.0, "angstrom"), "x": (2.0, "angstrom"), "z": (3.0, "angstrom")}
    volume = gl.map(same, X, out=gl.output(tmp_path / "a.mrc", axes="yxz", spacing=spacing))
    found = gl.map(same, volume, out=tmp_path / "a.ome.tif")
    assert [found.spacing[name] for name in found.axes] == list(spacing.values())
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as file:
        assert file.pages[0].shape == X.shape[1:]


@pytest.mark.parametrize("locking", [True, False, "best-effort"])
def test_a_file_that_is_open_here_is_read_however_it_is_locked(tmp_path, locking):
    with h5py.File(tmp_path / "a.h5", "w", locking=locking) as file:
        file["x"] = X
        assert np.array_equal(gl.open(tmp_path / "a.h5")[...], X)


@pytest.mark.parametrize("join", ["stack", "concat"])
@pytest.mark.parametrize("suffix", [".h5", ".ome.tif", ".zarr"])
def test_joined_files_keep_only_the_spacing_that_they_share(tmp_path, suffix, join):
    paths = [tmp_path / f"{size}{suffix}" for size in (1, 2)]
    for size, path in enumerate(paths, 1):
        spacing = {"y": (3, "micrometer"), "x": (size, "micrometer")}
        gl.map(same, X, out=gl.output(path, axes="zyx", spacing=spacing))
    assert gl.open(paths, join=join).spacing == {"y": (3, "micrometer")}
