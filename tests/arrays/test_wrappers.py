"""A wrapper hides neither files nor memory from the guards. What it only holds stops nothing."""

import argparse
import functools
import os
import resource
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, random_array

import gapless as gl
from gapless._arrays import deferred, wrappers

da = pytest.importorskip("dask.array")
delayed = pytest.importorskip("dask").delayed
h5netcdf = pytest.importorskip("h5netcdf")
h5py = pytest.importorskip("h5py")
netCDF4 = pytest.importorskip("netCDF4")
pd = pytest.importorskip("pandas")
tifffile = pytest.importorskip("tifffile")
xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")

pytestmark = [
    pytest.mark.usefixtures("here_on_cpu"),
    pytest.mark.filterwarnings("ignore:Consolidated metadata"),
]

X = random_array((40, 6), "f8")


class Flipped:
    """Its slices are copies, so only its references show where they come from."""

    def __init__(self, array, spare=None):
        self.array, self.spare, self.shape, self.dtype = array, spare, array.shape, array.dtype

    def __getitem__(self, index):
        return np.array(self._all()[::-1][index])

    def _all(self):
        return np.asarray(self.array[:])


class ByName:
    shape, dtype = X.shape, X.dtype

    def __init__(self, path, name):
        self.path, self.name = path, name

    def __getitem__(self, index):
        with h5py.File(self.path) as file:
            return file[self.name][index]


class Member:
    __slots__ = ("group",)
    shape, dtype = X.shape, X.dtype

    def __init__(self, group):
        self.group = group

    def __getitem__(self, index):
        return self.group["t"][index]


def write(path):
    """Return the file that holds its first numbers."""
    data = xr.Dataset({"t": (("y", "x"), X), "old": (("y", "x"), X)})
    if path.endswith(".zarr"):
        data.to_zarr(path, encoding={"t": {"chunks": (4, 6)}})
        path += "/t/c/0/0"
    elif path.endswith(".tif"):
        tifffile.imwrite(path, X)
    elif path.endswith(".npy"):
        np.save(path, X)
    else:
        data.to_netcdf(path, format="NETCDF3_64BIT" if path == "3.nc" else "NETCDF4")
    os.utime(path, (0, 0))  # so that a write shows on a coarse clock too
    return Path(path)


def of_h5netcdf(path):
    file = h5netcdf.File(path)
    variable = file["t"]
    variable.keep = file  # it refers to its file only weakly
    return variable


WRAPPERS = {
    "xarray": ("x.nc::t", lambda path: xr.open_dataset(path).t),
    "xarray-h5netcdf": ("x.nc::t", lambda path: xr.open_dataset(path, engine="h5netcdf").t),
    "xarray-scipy": ("3.nc", lambda path: xr.open_dataset(path, engine="scipy").t),
    "xarray-dask": ("x.nc::t", lambda path: xr.open_dataset(path, chunks={"y": 4}).t * 1),
    "xarray-zarr": ("x.zarr::t", lambda path: xr.open_zarr(path).t),
    "xarray-zarr-alone": ("x.zarr::t", lambda path: xr.open_zarr(path, chunks=None).t),
    "xarray-memmap": ("x.npy", lambda path: xr.DataArray(np.load(path, mmap_mode="r"))),
    "dask-zarr": ("x.zarr::t", lambda path: da.from_zarr(path, "t")),
    "dask-delayed": ("x.npy", lambda path: da.from_delayed(delayed(np.load)(path), X.shape, "f8")),
    "dask-h5py": ("x.h5::t", lambda path: da.from_array(h5py.File(path)["t"], chunks=4)),
    "astype": ("x.h5::t", lambda path: h5py.File(path)["t"].astype(">f8")),
    "h5netcdf": ("x.nc::t", of_h5netcdf),
    "netCDF4": ("x.nc::t", lambda path: netCDF4.Dataset(path)["t"]),
    "aszarr": ("x.tif", lambda path: zarr.open(tifffile.imread(path, aszarr=True), mode="r")),
    "own": ("x.npy", lambda path: Flipped(Flipped(gl.open(path)))),
    "own-path": ("x.h5::t", lambda path: ByName(path, "t")),
    "own-group": ("x.h5::t", lambda path: Member(h5py.File(path))),
    "own-dataset": ("x.nc::t", lambda path: Member(xr.open_dataset(path))),
}


def make(kind):
    target, wrap = WRAPPERS[kind]
    path = target.partition("::")[0]
    file = write(path)
    return wrap(path), target, file


def rewrite(file):
    with file.open("r+b") as opened:
        opened.write(file.read_bytes())


def doing(event):
    def fn(x):
        if gl.current().index == 1:
            event()
        return x

    return fn


def smooth(x):
    padded = np.pad(x, [(1, 1)] + [(0, 0)] * (x.ndim - 1), "edge")
    return padded[:-2] + padded[1:-1] + padded[2:]


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_array_behind_a_wrapper_is_not_replaced(kind):
    source, target, file = make(kind)
    with pytest.raises(ValueError, match=r"is the file that array 0 is read from|is netCDF 3"):
        gl.map(np.negative, source, out=target)
    assert file.stat().st_mtime == 0


@pytest.mark.parametrize("kind", [kind for kind, (path, _) in WRAPPERS.items() if "::" in path])
@pytest.mark.parametrize("name", ["new", "old"])
def test_another_variable_of_its_file_may_be_written(kind, name):
    source, target, _ = make(kind)
    result = gl.map(np.negative, source, out=target.replace("::t", f"::{name}"))
    assert_same(result[:], -X)
    assert_same(gl.open(target)[:], X)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_rewrite_behind_a_wrapper_gives_no_result(kind):
    source, _, file = make(kind)
    try:
        source[:1]
    except NotImplementedError:
        pytest.skip("this tifffile's store is older than this zarr")
    with pytest.raises(ValueError, match="changed while array 0"):
        gl.map(doing(lambda: rewrite(file)), source, chunk=4)


@pytest.mark.parametrize("kind", ["xarray", "netCDF4", "astype"])
def test_an_open_file_that_loses_its_name_is_read_to_its_end(kind):
    source, _, file = make(kind)
    new = write(f"new{file.suffix}")
    assert_same(gl.map(doing(lambda: new.replace(file)), source, chunk=4), X)


def test_the_caller_may_write_to_a_netcdf_file_that_it_has_open():
    write("x.nc")
    with netCDF4.Dataset("x.nc", "r+") as file:

        def note():
            file["old"][0] = 1
            file.sync()

        assert_same(gl.map(doing(note), file["t"], chunk=4, depth=1), X)


def test_values_that_were_loaded_may_replace_their_file():
    write("x.nc")
    assert_same(gl.map(np.negative, xr.load_dataset("x.nc").t, out="x.nc::t")[:], -X)


def test_what_an_object_holds_and_never_reads_may_be_written():
    earlier = gl.map(np.positive, X, out="y.zarr")
    source = Flipped(X, spare=[earlier, os.path.abspath("y.zarr"), zarr.open("y.zarr")])
    assert_same(gl.map(np.negative, source, out="y.zarr")[:], -X[::-1])
    source.spare = out = np.empty_like(X)
    assert_same(gl.map(np.negative, source, out=out, chunk=4), -X[::-1])


@pytest.mark.parametrize("long", [1, 1000])
def test_a_store_that_dask_has_sliced_away_may_be_written(monkeypatch, long):
    monkeypatch.setattr(wrappers, "_MANY_TASKS", long)
    stores = [zarr.create_array(f"{n}.zarr", data=X * n, chunks=(4, 6)) for n in (1, 2)]
    both = da.stack(map(da.from_zarr, stores))
    with pytest.raises(ValueError, match="is the file that array 0"):
        gl.map(np.negative, both[0], out="1.zarr")
    assert_same(gl.map(np.negative, both[0], out="2.zarr")[:], -X)


def test_a_stack_of_stores_needs_no_descriptor_for_each():
    stores = [zarr.create_array(f"{n}.zarr", data=row) for n, row in enumerate(X)]
    stack, limits = da.stack(map(da.from_zarr, stores)), resource.getrlimit(resource.RLIMIT_NOFILE)
    gl.map(np.negative, stack[:1])
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 30, limits[1]))
    try:
        with pytest.raises(ValueError, match="is the file that array 0"):
            gl.map(np.negative, stack, out="39.zarr")
        assert_same(gl.map(np.negative, stack), -X)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def virtual():
    write("raw.h5")
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[...] = h5py.VirtualSource("raw.h5", "t", X.shape)
    with h5py.File("view.h5", "w") as file:
        file.create_virtual_dataset("t", layout)
    return h5py.File("view.h5")["t"]


def total_of_stream(source):
    return sum(y.sum() for y in gl.stream(np.positive, source))


@pytest.mark.parametrize("wrap", [lambda one: one.astype("f4"), da.from_array, Flipped])
@pytest.mark.parametrize("use", [lambda one: gl.reduce(np.sum, one), total_of_stream])
def test_a_missing_source_behind_a_wrapper_gives_no_zeros(wrap, use):
    source = wrap(virtual())
    os.remove("raw.h5")
    with pytest.raises(ValueError, match=r"raw\.h5"):
        use(source)


def test_a_missing_source_behind_xarray_gives_no_zeros():
    virtual()
    source = xr.open_dataset("view.h5", engine="h5netcdf", phony_dims="sort").t
    with pytest.raises(ValueError, match="is the file that array 0"):
        gl.map(np.negative, source, out="raw.h5::t")
    os.remove("raw.h5")
    with pytest.raises(ValueError, match=r"raw\.h5"):
        gl.reduce(np.sum, source)


def test_a_stream_of_a_virtual_dataset_needs_its_source():
    source = virtual()
    os.remove("raw.h5")
    with pytest.raises(ValueError, match=r"raw\.h5"):
        total_of_stream(source)


@pytest.mark.parametrize("kind", ["xarray-zarr", "xarray-zarr-alone", "dask-zarr"])
def test_a_renamed_store_gives_no_zeros(kind):
    source, _, _ = make(kind)
    with pytest.raises(ValueError, match=r"went missing.*renamed"):
        gl.map(doing(lambda: os.rename("x.zarr", "y.zarr")), source, chunk=4, out="y.npy")
    with pytest.raises(ValueError, match="renamed"):
        gl.reduce(np.sum, source)
    assert not os.path.exists("y.npy")


@pytest.mark.parametrize("opened", [gl.open, lambda path: np.load(path, mmap_mode="r")])
def test_a_stream_notices_a_rewrite_by_its_last_item(opened):
    file = write("x.npy")
    assert_same(np.stack(list(gl.stream(np.positive, opened("x.npy")))), X)
    with gl.stream(np.positive, opened("x.npy"), depth=2) as results:
        next(results)
        rewrite(file)
        with pytest.raises(ValueError, match="changed while the source"):
            [next(results) for _ in X[1:]]


def test_a_loop_may_write_a_streams_results_back():
    array = zarr.create_array("x.zarr", data=X, chunks=(1, 6))
    for number, y in enumerate(gl.stream(np.negative, array)):
        array[number] = y
    assert_same(array[:], -X)


def test_a_stream_still_takes_arrays_that_map_refuses():
    with h5py.File("x.h5", "w") as file:
        file["names"] = [b"ab", b"c"]
        assert list(gl.stream(len, file["names"].asstr())) == [2, 1]
        assert list(gl.stream(len, file["names"])) == [2, 1]


@pytest.mark.parametrize("in_memory", [1 << 20, 0])
@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_dask_may_be_written_back_to_its_store_with_a_halo(monkeypatch, in_memory, device):
    monkeypatch.setattr(deferred, "_IN_MEMORY", in_memory)
    out = zarr.create_array("x.zarr", data=X, chunks=(4, 6))
    source = da.from_zarr("x.zarr")
    assert gl.map(smooth, source, out=out, halo=1, chunk=4, depth=1, device=device) is out
    assert_same(out[:], smooth(X))


@pytest.mark.parametrize("kind", ["memory", "memmap", "h5py"])
def test_a_class_that_reads_out_in_another_order_gives_the_right_result(kind):
    np.save("x.npy", X)
    with h5py.File("x.h5", "w") as file:
        mapped = np.load("x.npy", mmap_mode="r+")
        out = {"memory": X.copy(), "memmap": mapped, "h5py": file.create_dataset("t", data=X)}[kind]
        gl.map(np.negative, Flipped(out), out=out, chunk=4, depth=1)
        assert_same(np.asarray(out[:]), -X[::-1])


@pytest.mark.parametrize(
    "again",
    [
        lambda file: netCDF4.Dataset("x.nc", "r+")["t"],
        lambda file: xr.open_dataset(xr.backends.NetCDF4DataStore(file)).t,
    ],
)
def test_a_netcdf_variable_may_be_read_through_another_handle(again):
    write("x.nc")
    file = netCDF4.Dataset("x.nc", "r+")
    gl.map(smooth, again(file), out=file["t"], halo=1, chunk=4, depth=1)
    assert_same(np.asarray(file["t"][:]), smooth(X))


def test_a_series_that_is_a_view_of_out_gives_the_right_result():
    out = X[:, 0].copy()
    gl.map(np.negative, pd.Series(out[::-1], copy=False), out=out, chunk=4, depth=1)
    assert_same(out, -X[::-1, 0])


def test_an_out_that_wraps_the_input_gives_the_right_result():
    class Writer:
        shape, dtype = X.shape, X.dtype

        def __getitem__(self, index):
            return self.values[::-1][index]

        def __setitem__(self, index, values):
            self.values[::-1][index] = values

    out = Writer()
    out.values = X.copy()
    gl.map(np.negative, out.values, out=out, chunk=4, depth=1)
    assert_same(out.values, -X[::-1])


def test_a_data_array_in_memory_is_treated_as_its_data():
    y = X.copy()
    with pytest.raises(ValueError, match="overlaps array 0"):
        gl.map(np.positive, xr.DataArray(y)[::-1], out=y, chunk=4)
    out = xr.DataArray(y)
    assert gl.map(smooth, xr.DataArray(y), out=out, halo=1, chunk=4) is out
    assert_same(y, smooth(X))


def test_an_out_that_would_not_reach_its_file_is_refused():
    out, _, _ = make("dask-zarr")
    with pytest.raises(ValueError, match="out is a lazy Array, which would keep"):
        gl.map(np.negative, X, out=out)


@pytest.mark.parametrize("kind", ["xarray", "xarray-dask", "xarray-zarr", "xarray-zarr-alone"])
def test_a_copy_of_a_lazy_data_array_takes_the_results(kind):
    source, target, _ = make(kind)
    out = gl.map(np.negative, source, out=source.copy(), chunk=10)
    assert_same(out.values, -X)
    assert_same(gl.open(target)[:], X)


def from_task(load, *arguments, **keywords):
    return da.from_delayed(delayed(load)(*arguments, **keywords), X.shape, X.dtype)


def from_block(load, *arguments, **keywords):
    return da.map_blocks(load, *arguments, **keywords, chunks=((40,), (6,)), meta=X[:0])


CONFIGURED = {
    "namespace": lambda c: from_task(lambda c: np.load(c.input), argparse.Namespace(**c)),
    "dict": lambda c: from_task(lambda c: np.load(c["input"]), c),
    "keyword": lambda c: from_task(lambda c: np.load(c["input"]), c=c),
    "key": lambda c: from_task(lambda c, key: np.load(c[key]), c, "input"),
    "nested": lambda c: from_task(lambda c: np.load(c["paths"]["input"]), {"paths": c}),
    "closure": lambda c: from_task(lambda: np.load(c["input"])),
    "blocks": lambda c: from_block(lambda c: np.load(c["input"]), c=c),
    "path-keyword": lambda c: from_task(np.load, file=c["input"]),
    "path-blocks": lambda c: from_block(lambda path: np.load(path), path=c["input"]),
    "path-partial": lambda c: from_task(functools.partial(np.load, file=c["input"])),
}


@pytest.mark.parametrize("long", [0, 1000], ids=["layers", "tasks"])
@pytest.mark.parametrize("kind", CONFIGURED)
def test_a_task_reads_only_the_paths_of_its_settings_that_it_names(monkeypatch, kind, long):
    monkeypatch.setattr(wrappers, "_MANY_TASKS", long)
    write("x.npy")
    source = CONFIGURED[kind]({"input": "x.npy", "output": "y.npy"})
    for _ in range(2):
        assert_same(gl.map(np.negative, source, out="y.npy")[:], -X)
    with pytest.raises(ValueError, match="is the file that array 0"):
        gl.map(np.negative, source, out="x.npy")


def test_settings_that_no_code_is_seen_to_read_show_their_arrays_but_not_their_paths():
    write("x.npy"), write("y.npy")
    settings = argparse.Namespace(first=gl.open("x.npy"), output="y.npy")
    source = from_task(lambda c: next(iter(vars(c).values()))[:], settings)
    assert_same(gl.map(np.negative, source, out="y.npy")[:], -X)
    with pytest.raises(ValueError, match="is the file that array 0"):
        gl.map(np.negative, source, out="x.npy")


def read_dataset(path, name):
    with h5py.File(path) as file:
        return file[name][:]


@pytest.mark.parametrize(
    "task", [(read_dataset, "x.h5", "t"), (lambda path: read_dataset(path, "t"), "x.h5")]
)
def test_the_dataset_that_a_task_names_is_not_replaced(task):
    write("x.h5")
    with pytest.raises(ValueError, match="is the file that array 0"):
        gl.map(np.negative, from_task(*task), out="x.h5::t")
    assert_same(gl.map(np.negative, from_task(*task), out="x.h5::old")[:], -X)


class Rows:
    dtype = X.dtype

    def __init__(self, rows):
        self.rows, self.shape = rows, (len(rows), 6)

    def __getitem__(self, index):
        return np.stack([np.load(one) if type(one) is str else one for one in self.rows[index]])


def test_a_long_list_shows_its_memory_and_each_of_its_files(monkeypatch):
    monkeypatch.setattr(wrappers, "_LONG", 40)
    monkeypatch.setattr(wrappers, "_SAMPLE", 4)
    out = X.copy()
    assert len(wrappers.behind(Rows(list(out)))) == 4
    assert_same(gl.map(np.negative, Rows(list(out[::-1])), out=out, chunk=4, depth=1), -X[::-1])
    paths = [f"{number}.npy" for number in range(len(X))]
    list(map(np.save, paths, X))
    with pytest.raises(ValueError, match="is the file that array 0"):
        gl.map(np.negative, Rows(paths), out="7.npy")


def test_a_reader_may_write_a_cache_of_its_own():
    class Caching:
        shape, dtype = X.shape, X.dtype

        def __getitem__(self, index):
            np.save("cache.npy", X[index])
            return X[index]

    write("cache.npy")
    assert_same(gl.map(np.negative, Caching(), chunk=4), -X)


def test_a_streams_memmap_may_grow_but_not_be_written_over():
    X.tofile("x.raw")
    source, results = np.memmap("x.raw", X.dtype, "r", shape=X.shape), []
    for y in gl.stream(np.negative, source, depth=2):
        results.append(y.copy())
        with open("x.raw", "ab") as file:
            file.write(bytes(8))
    assert_same(np.stack(results), -X)
    with gl.stream(np.negative, source, depth=2) as stream:
        next(stream)
        with open("x.raw", "r+b") as file:
            file.write(bytes(4 * X.nbytes))
        with pytest.raises(ValueError, match="changed while the source"):
            list(stream)


def test_a_loop_may_write_back_through_a_second_memmap():
    write("x.npy")
    source, out = (np.load("x.npy", mmap_mode=mode) for mode in ("r", "r+"))
    for number, y in enumerate(gl.stream(np.negative, source, depth=2)):
        out[number] = y
    assert_same(np.load("x.npy"), -X)


def test_a_streams_memmap_may_lose_its_name():
    file = write("x.npy")
    with gl.stream(np.negative, np.load(file, mmap_mode="r"), depth=2) as results:
        next(results)
        file.unlink()
        assert_same(np.stack(list(results)), -X[1:])
