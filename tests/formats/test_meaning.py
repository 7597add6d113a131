"""Axes, spacing and attributes, and which array of a file is meant."""

import shutil
import zipfile

import numpy as np
import pytest
from stored_kinds import assert_equal, mapped, numbers

import gapless as gl

h5py, tifffile, zarr, xr = map(pytest.importorskip, ("h5py", "tifffile", "zarr", "xarray"))

X = numbers((3, 2, 8, 10)).view("u2")
MICRONS = {"z": (2, "micrometer"), "y": (0.25, "micrometer"), "x": (0.5, "micrometer")}


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_ome_tiff(tmp_path, compression):
    with tifffile.TiffWriter(path := tmp_path / "x.ome.tif") as file:
        for sizes in ({"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25}, {"PhysicalSizeZUnit": "nm"}):
            said = {"axes": "ZCYX", "PhysicalSizeZ": 2, "Channel": {"Name": ["a", "b"]}, **sizes}
            file.write(X, metadata=said, compression=compression)
    stored = gl.open(f"{path}::0")
    assert (stored.axes, stored.spacing) == (("z", "c", "y", "x"), MICRONS)
    assert stored.attrs["channel_names"] == ["a", "b"]
    assert gl.open(f"{path}::1").spacing == {"z": (2, "nanometer")}
    part = stored.view[:, 0, ::2]
    assert (part.axes, part.spacing["y"]) == (("z", "y", "x"), (0.5, "micrometer"))


def test_imagej(tmp_path):
    said = {"axes": "ZCYX", "spacing": 2, "unit": "um", "Info": "a note"}
    tifffile.imwrite(tmp_path / "x.tif", X, imagej=True, resolution=(2, 4), metadata=said)
    stored = gl.open(tmp_path / "x.tif")
    assert (stored.axes, stored.spacing) == (("z", "c", "y", "x"), MICRONS)
    assert stored.attrs["Info"] == "a note"
    tifffile.imwrite(tmp_path / "x.tif", X, imagej=True, metadata={"axes": "TCYX", "finterval": 3})
    assert gl.open(tmp_path / "x.tif").spacing == {"t": (3, "second")}


def test_a_plain_tiff_has_names_only_where_it_explains_all_its_axes(tmp_path):
    tifffile.imwrite(tmp_path / "x.tif", X, photometric="minisblack", resolution=(72, 72))
    assert (gl.open(tmp_path / "x.tif").axes, gl.open(tmp_path / "x.tif").spacing) == (None, {})
    tifffile.imwrite(tmp_path / "x.tif", np.moveaxis(X[:, 0], 0, -1), photometric="rgb")
    assert gl.open(tmp_path / "x.tif").axes == ("y", "x", "s")


def test_slices_are_stacked_in_depth_and_keep_their_pixel_size(tmp_path):
    for number, plane in enumerate(X[:, 0]):
        tifffile.imwrite(tmp_path / f"{number}.ome.tif", plane, metadata={"PhysicalSizeX": 0.5})
    stored = gl.open(tmp_path)
    assert (stored.axes, stored.spacing) == (("z", "y", "x"), {"x": MICRONS["x"]})


def test_hyperstacks_are_stacked_in_time(tmp_path):
    for number in range(2):
        tifffile.imwrite(tmp_path / f"{number}.ome.tif", X + number, metadata={"axes": "ZCYX"})
    assert_equal(stored := gl.open(tmp_path), np.stack([X, X + 1]))
    assert stored.axes == tuple("tzcyx")


def test_each_file_of_an_ome_set_counts_once(tmp_path):
    planes = "".join(
        f'<TiffData FirstT="{t}" PlaneCount="2"><UUID FileName="{t}.ome.tif">{t}</UUID></TiffData>'
        for t in range(3)
    )
    sizes = 'SizeX="10" SizeY="8" SizeZ="2" SizeC="1" SizeT="3" PhysicalSizeX="0.5"'
    pixels = f'<Pixels DimensionOrder="XYZCT" Type="uint16" {sizes}>{planes}</Pixels>'
    for t, volume in enumerate(X):
        text = f'<OME UUID="{t}"><Image>{pixels}</Image></OME>'
        tifffile.imwrite(tmp_path / f"{t}.ome.tif", volume, description=text, metadata=None)
    for stored in (gl.open(tmp_path), gl.open(tmp_path / "0.ome.tif")):
        assert_equal(stored, X)
        assert (stored.axes, stored.spacing) == (tuple("tzyx"), {"x": MICRONS["x"]})


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr_opens_at_its_finest_level(tmp_path, version):
    axes = [{"name": name, **({"unit": "micrometer"} if name != "c" else {})} for name in "zcyx"]
    levels = [
        {
            "path": key,
            "coordinateTransformations": [{"type": "scale", "scale": [1, 1, n / 4, n / 2]}],
        }
        for key, n in (("full", 1), ("by2", 2))
    ]
    whole = [{"type": "scale", "scale": [2, 1, 1, 1]}]
    said = {"multiscales": [{"axes": axes, "datasets": levels, "coordinateTransformations": whole}]}
    root = zarr.open_group(path := tmp_path / "x.ome.zarr", mode="w", zarr_format=version)
    image = root.create_group("0", attributes={**({"ome": said} if version == 3 else said), "a": 1})
    image["full"], image["by2"] = X, X[..., ::2, ::2]
    zipped = shutil.make_archive(path, "zip", tmp_path, path.name)
    for spelled in (path, path / "0", f"{path}::0", path / "0" / "full", zipped):
        stored = gl.open(spelled)
        assert (stored.axes, stored.spacing, stored.attrs) == (tuple("zcyx"), MICRONS, {"a": 1})
        assert_equal(stored, X)
    assert gl.open(f"{path}::0/by2").spacing["x"] == (1, "micrometer")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.filterwarnings("ignore:Consolidated")
def test_xarrays_zarr(tmp_path, version):
    depth = ("depth", [5.0, 7.5, 10.0], {"units": "m"})
    dataset = xr.Dataset({"v": (("depth", "y"), X[:, 0, 0], {"units": "K"})}, {"depth": depth})
    dataset.to_zarr(path := tmp_path / "x.zarr", zarr_format=version)
    for stored in (gl.open(path), gl.open(path / "v")):
        assert (stored.axes, stored.spacing) == (("depth", "y"), {"depth": (2.5, "m")})
        assert stored.attrs == {"units": "K"}
    assert_equal(mapped(zarr.open(path / "v"), axis="y", chunk=3), X[:, 0, 0])


def test_real_files(data):
    basin = gl.open(data / "basin_mask.nc")
    assert basin.axes == ("Z", "Y", "X")
    assert basin.spacing == {"Y": (1, "degree_north"), "X": (1, "degree_east")}
    assert gl.open(f"{data}/tooth.h5::exchange/data").axes == ("theta", "y", "x")


def group(parent, name, kind, **attrs):
    made = parent.create_group(name)
    made.attrs.update(NX_class=np.bytes_(kind), **attrs)
    return made


@pytest.mark.parametrize("style", ["default", "only", "before 2014"])
def test_nexus_opens_as_its_signal(tmp_path, style):
    with h5py.File(path := tmp_path / "x.nxs", "w") as file:
        entry = group(file, "scan", "NXentry")
        plot = group(entry, "plot", "NXdata")
        plot["counts"], plot["angle"], plot["energy"] = X[:, 0], [0, 0.5, 1], np.arange(11.0)
        plot["angle"].attrs["units"] = "degree"
        if style == "before 2014":
            plot["counts"].attrs.update(signal="1", axes="angle:.:energy")
        else:
            plot.attrs.update(signal="counts", axes=["angle", ".", "energy"])
        if style == "default":
            group(entry, "other", "NXdata", signal="v")["v"] = X
            file.attrs["default"], entry.attrs["default"] = "scan", "plot"
    for spelled in (path, f"{path}::scan", f"{path}::scan/plot/counts"):
        stored = gl.open(spelled)
        assert_equal(stored, X[:, 0])
        assert stored.axes == ("angle", "dim_1", "energy")
        assert stored.spacing == {"angle": (0.5, "degree"), "energy": (1, None)}


def test_two_signals_without_a_default_need_a_name(tmp_path):
    with h5py.File(path := tmp_path / "x.nxs", "w") as file:
        for name in "ab":
            group(group(file, name, "NXentry"), "data", "NXdata", signal="v")["v"] = X
    with pytest.raises(ValueError, match="a/data/v, b/data/v"):
        gl.open(path)


def eiger(folder, links=(1, 2, 3)):
    frames = X.reshape(6, 8, 10)[:5]
    with h5py.File(folder / "run_master.h5", "w") as master:
        data = group(group(master, "entry", "NXentry"), "data", "NXdata", signal="data")
        master["entry/instrument/detector/x_pixel_size"] = np.float32(75e-6)
        master["entry/instrument/detector/pixel_mask"] = frames[0]
        for number, part in zip(links, np.split(frames, [2, 4]), strict=True):
            with h5py.File(folder / f"run_{number}.h5", "w") as file:
                file.create_dataset(
                    "entry/data/data", data=part, chunks=(1, 8, 10), compression="lzf"
                )
            data[f"data_{number:06}"] = h5py.ExternalLink(f"run_{number}.h5", "entry/data/data")
    return folder / "run_master.h5", frames


def test_an_eiger_master_is_all_its_frames(tmp_path, device):
    master, frames = eiger(tmp_path)
    assert_equal(mapped(master, device, axis="frame", chunk=3), frames)
    assert gl.open(master).spacing == {"x": (75e-6, None)}
    assert_equal(gl.open(f"{master}::entry/data/data_000002"), frames[2:4])
    assert_equal(gl.open([master, master], join="concat"), np.concatenate([frames, frames]))
    with pytest.raises(ValueError, match="is read from"):
        mapped(master, out=f"{tmp_path}/run_3.h5::entry/data/data")
    (tmp_path / "run_3.h5").unlink()
    with pytest.raises(ValueError, match=r"run_3\.h5.*missing"):
        gl.open(master)


def test_an_eiger_master_that_lacks_a_link_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no link data_000003"):
        gl.open(eiger(tmp_path, (1, 2, 4))[0])


def counted_run(folder, counts, images, triggers=1, lasts=None):
    """Each file is for three frames. `lasts` are the numbers that they state for their last."""
    with h5py.File(folder / "run_master.h5", "w") as master:
        master["entry/instrument/detector/detectorSpecific/nimages"] = images
        master["entry/instrument/detector/detectorSpecific/ntrigger"] = triggers
        for n, count in enumerate(counts):
            with h5py.File(folder / (name := f"run_data_{n + 1:06}.h5"), "w") as file:
                file["entry/data/data"] = np.arange(3 * n, 3 * n + count).reshape(-1, 1, 1)
                if lasts:
                    file["entry/data/data"].attrs.update(
                        image_nr_low=3 * n + 1, image_nr_high=lasts[n]
                    )
            master[f"entry/data/data_{n + 1:06}"] = h5py.ExternalLink(name, "entry/data/data")
    return folder / "run_master.h5"


@pytest.mark.parametrize(
    "run",
    [
        ((3, 1, 2), 8),
        ((3, 1, 2), 0, 1, (3, 6, 8)),
        ((3, 1, 2), 0, 1, (3, 4, 8)),
        ((3, 3, 1), 8, 1, (3, 6, 8)),
        ((3, 3), 8),
        ((3, 3), 1, 8),
    ],
    ids=str,
)
def test_an_eiger_run_that_lacks_frames_is_read_only_by_its_files(tmp_path, run):
    with pytest.raises(ValueError, match=r"frames are missing.*a pattern"):
        gl.open(counted_run(tmp_path, *run))
    assert len(gl.open(tmp_path / "run_data_*.h5::entry/data/data", join="concat")) == sum(run[0])


@pytest.mark.parametrize(
    "run",
    [((2,), 1, 1000), ((3, 3), 6), ((3, 3), 2, 3), ((3, 3), 6, 6), ((3, 3, 1), 900, 1, (3, 6, 7))],
    ids=str,
)
def test_an_eiger_run_that_is_whole_or_was_stopped_is_read(tmp_path, run):
    assert gl.open(counted_run(tmp_path, *run))[:, 0, 0].tolist() == list(range(sum(run[0])))


@pytest.mark.parametrize(("part", "dtype"), [("<f8", "c16"), (">f4", "c8"), ("i2", "c8")])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_matlabs_complex_numbers(tmp_path, part, dtype, compression, device):
    pairs = np.zeros(X.shape, [("real", part), ("imag", part)])
    pairs["real"], pairs["imag"] = numbers(X.shape, 1), numbers(X.shape, 2)
    with h5py.File(path := tmp_path / "x.mat", "w", userblock_size=512) as file:
        file.create_dataset("v", data=pairs, compression=compression)
        file["#refs#/a"] = file["title"] = X
        file["title"].attrs["MATLAB_class"] = np.bytes_("char")
    stored = gl.open(path)
    assert_equal(
        mapped(stored, device, chunk=2), (pairs["real"] + 1j * pairs["imag"]).astype(dtype)
    )
    assert bool(stored.span or stored.codings) == (part != "i2")


def test_the_lengths_of_an_empty_matlab_array_are_not_its_values(tmp_path):
    with h5py.File(path := tmp_path / "x.mat", "w", userblock_size=512) as file:
        file["v"], file["none"] = X, np.array([0, 3], "u8")
        file["none"].attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_empty=np.uint8(1))
    assert_equal(gl.open(path), X)
    with pytest.raises(ValueError, match="empty MATLAB array"):
        gl.open(f"{path}::none")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_with_several_arrays(tmp_path, save):
    save(path := tmp_path / "x.npz", a=X, b=-X, note="text", objects=np.array([{}]))
    with pytest.raises(ValueError, match=r"It has: a, b\."):
        gl.open(path)
    with pytest.raises(ValueError, match="never loaded"):
        gl.open(f"{path}::objects")
    assert_equal(gl.open(f"{path}::b"), -X)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="truncated"):
        gl.open(path)


@pytest.mark.parametrize("name", ["y.npz", "y.zarr.zip"])
def test_an_archive_is_refused_as_out_before_any_work(tmp_path, name):
    with pytest.raises(ValueError, match="reads but does not write"):
        gl.map(pytest.fail, X, out=tmp_path / name, device="cpu")


@pytest.mark.parametrize("shards", [None, (2, 2, 8, 10)])
def test_zarrs_own_zip_store_and_damage_in_it(tmp_path, shards):
    with zarr.storage.ZipStore(path := tmp_path / "x.zip", mode="w") as store:
        zarr.create_array(store, data=X, chunks=(1, 2, 8, 10), shards=shards, compressors=None)
    assert_equal(gl.open(path), X)
    if shards is None:
        with zipfile.ZipFile(path) as archive:
            chunk = archive.read("c/1/0/0/0")
        path.write_bytes(path.read_bytes().replace(chunk, bytes(len(chunk))))
        with pytest.raises(ValueError, match="damaged"):
            gl.open(path)[:]
