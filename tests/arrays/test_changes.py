"""An input that is rewritten during a run gives no mixture, and harmless changes stop nothing."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, notes, random_array

import gapless as gl

h5py = pytest.importorskip("h5py")
tifffile = pytest.importorskip("tifffile")
zarr = pytest.importorskip("zarr")

pytestmark = pytest.mark.usefixtures("here_on_cpu")

X = random_array((12, 5, 6), "f4")


def write_hdf5(path, values, **options):
    with h5py.File(path, "w", libver="latest") as file:
        file.create_dataset("x", data=values, **options)


def write_view(path, values):
    write_hdf5("raw.h5", values)
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[...] = h5py.VirtualSource("raw.h5", "x", X.shape)
    with h5py.File(path, "w", libver="latest") as file:
        file.create_virtual_dataset("x", layout)


def write_slices(path, values):
    os.mkdir(path)
    for number, image in enumerate(values):
        tifffile.imwrite(f"{path}/{number}.tif", image)


# How to write it, what to give `map`, and a file that holds some of its numbers.
INPUTS = {
    "x.npy": (np.save, str, "x.npy"),
    "mapped.npy": (np.save, lambda path: np.load(path, mmap_mode="r"), "mapped.npy"),
    "x.h5": (write_hdf5, str, "x.h5"),
    "chunked.h5": (lambda *both: write_hdf5(*both, chunks=(2, 5, 6)), str, "chunked.h5"),
    "handle.h5": (write_hdf5, lambda path: h5py.File(path)["x"], "handle.h5"),
    "view.h5": (write_view, str, "raw.h5"),
    "x.tif": (lambda *both: tifffile.imwrite(*both, compression="zlib"), str, "x.tif"),
    "slices": (write_slices, str, "slices/0.tif"),
    "x.zarr": (
        lambda path, values: zarr.create_array(path, data=values, chunks=(2, 5, 6)),
        str,
        "x.zarr/c/0/0/0",
    ),
}


def make(name):
    write, give, file = INPUTS[name]
    write(name, X)
    os.utime(file, (0, 0))  # so that a write shows on a coarse clock too
    return give(name), Path(file)


def rewrite(file):
    with file.open("r+b") as opened:
        opened.write(file.read_bytes())


def doing(event, at=1):
    def fn(x, *_):
        if gl.current().index == at:
            event()
        return x

    return fn


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("use", ["map", "reduce", "whole"])
def test_a_rewritten_input_gives_no_result(name, use):
    source, file = make(name)
    fn, arrays = doing(lambda: rewrite(file)), [X, gl.whole(source)] if use == "whole" else [source]
    verb, options = (gl.reduce, {}) if use == "reduce" else (gl.map, {"out": "y.npy"})
    with pytest.raises(ValueError, match="changed while array"):
        verb(fn, *arrays, chunk=2, **options)
    assert not list(Path().glob("y.*"))


@pytest.mark.parametrize("name", INPUTS)
def test_a_new_mode_or_link_is_no_change(name):
    source, file = make(name)
    fn = doing(lambda: (file.chmod(0o400), os.link(file, "alias")))
    assert_same(gl.map(fn, source, chunk=2), X)


@pytest.mark.parametrize("name", ["x.npy", "mapped.npy", "x.h5", "chunked.h5", "handle.h5"])
def test_a_file_that_loses_its_name_is_read_to_its_end(name):
    source, file = make(name)
    INPUTS[name][0](f"new{file.suffix}", -X)
    fn = doing(lambda: os.replace(f"new{file.suffix}", file), at=0)
    assert_same(gl.map(fn, source, chunk=1, depth=1), X)


@pytest.mark.parametrize("name", ["x.h5", "chunked.h5", "view.h5"])
@pytest.mark.parametrize("by_path", [True, False])
def test_the_caller_may_write_elsewhere_in_a_file_that_it_has_open(name, by_path):
    make(name)
    with h5py.File(name, "r+") as file:
        fn = doing(lambda: (file.create_dataset("log", data=X), file.flush()))
        assert_same(gl.map(fn, f"{name}::x" if by_path else file["x"], chunk=2), X)


def test_threads_take_turns_at_the_sources_of_a_view_that_is_open_for_writing():
    make("view.h5")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with h5py.File("view.h5", "r+"):
            for _ in range(10):
                assert_same(gl.map(np.positive, "view.h5::x", chunk=1), X)
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("name", ["x.h5", "chunked.h5", "view.h5"])
def test_another_result_may_join_the_inputs_file(name):
    make(name)
    fn = doing(lambda: gl.map(np.negative, X, out=f"{name}::y"))
    assert_same(gl.map(fn, f"{name}::x", chunk=1, depth=1), X)


def test_a_view_that_is_pointed_elsewhere_has_changed():
    source, _ = make("view.h5")
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:6] = h5py.VirtualSource("raw.h5", "x", X.shape)[6:]
    with h5py.File("new.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(ValueError, match=r"view\.h5 changed while"):
        gl.map(doing(lambda: os.replace("new.h5", source)), source, chunk=2)


def test_work_in_place_is_no_change():
    make("x.npy"), make("x.zarr")
    for name, out in ("x.npy", np.load("x.npy", "r+")), ("x.zarr", zarr.open_array("x.zarr")):
        assert_same(np.asarray(gl.map(np.negative, name, out=out, chunk=2)), -X)


def test_new_attributes_of_a_store_are_no_change():
    source, _ = make("x.zarr")
    fn = doing(lambda: zarr.open_array(source).attrs.update(note="read"))
    assert_same(gl.map(fn, source, chunk=2), X)


def test_an_error_names_the_change_that_may_have_caused_it():
    source, file = make("x.npy")
    with pytest.raises(ZeroDivisionError) as caught:
        gl.map(doing(lambda: (rewrite(file), 1 / 0)), source, chunk=2)
    assert "x.npy changed while" in notes(caught.value)


def test_chunks_of_changed_data_are_not_resumed():
    """A folder that is swapped and swapped back leaves no trace on its files."""
    source, _ = make("slices")
    write_slices("other", -X)

    def swap(x):
        if gl.current().index == 0:
            os.rename("slices", "kept")
            os.symlink("other", "slices")
        return x

    options = {"chunk": 1, "depth": 1, "out": "y.npy", "resume": "unchecked"}
    with pytest.raises(ValueError, match="changed while"):
        gl.map(swap, source, **options)
    os.unlink("slices")
    shutil.move("kept", "slices")
    assert_same(gl.map(lambda x: x, source, **options)[...], X)
