"""A file that grows opens at any moment, and holds whole items."""

import errno
import os
import shutil

import numpy as np
import pytest
from support import assert_same, random_array

import gapless as gl
from gapless._formats import table
from gapless._formats.hdf5 import index, nexus, parts
from gapless._formats.request import request_of

SUFFIXES = [".h5", ".zarr", ".npy", ".raw"]


def appender_at(path):
    pytest.importorskip({".h5": "h5py", ".zarr": "zarr"}.get(path.suffix, "numpy"))
    location = table.locate(path)
    kind = table.for_writing(location)
    writer = kind.writing(location._replace(name=kind.default_name), request_of(path))
    return writer.appender([writer], False)


def read(path, like):
    """With the format's own library."""
    if path.suffix == ".h5":
        with pytest.importorskip("h5py").File(path) as file:
            return file["data"][...]
    if path.suffix == ".zarr":
        return pytest.importorskip("zarr").open_array(path, mode="r")[...]
    if path.suffix == ".npy":
        return np.load(path)
    return np.fromfile(path, like.dtype).reshape(-1, *like.shape[1:])


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((), "f8"), ((3, 2), "?"), ((2500,), "c8"), ((150, 300), "u2")]
)
def test_the_file_holds_the_items_after_each_append(suffix, shape, dtype, tmp_path):
    x, path = random_array((12, *shape), dtype), tmp_path / f"y{suffix}"
    appender = appender_at(path)
    appender.begin([x[0, ...]])
    for start, stop in [(0, 1), (1, 8), (8, 9), (9, 12)]:
        assert_same(read(path, x), x[:start])
        appender.append([[x[at, ...] for at in range(start, stop)]])
    appender.close(durably=suffix != ".zarr")
    assert_same(read(path, x), x)
    assert os.listdir(tmp_path) == [path.name]
    if suffix != ".raw":
        assert_same(gl.open(path)[...], x)


@pytest.mark.parametrize(
    ("suffix", "length", "first"), [(".h5", 8200, 62), (".h5", 3000, 250), (".npy", 9, 2)]
)
def test_a_kill_between_any_two_writes_leaves_whole_items(
    suffix, length, first, tmp_path, monkeypatch
):
    """The counts are those at which HDF5's index of chunks splits its root, and then a leaf."""
    x, path = random_array((first + 6, length)), tmp_path / f"y{suffix}"
    appender, pwrite, counts = appender_at(path), os.pwrite, set()

    def write_and_look(*arguments):
        written = pwrite(*arguments)
        left = read(shutil.copy(path, tmp_path / f"left{suffix}"), x)
        assert_same(left, x[: len(left)])
        counts.add(len(left))
        return written

    appender.begin([x[0]])
    appender.append([list(x[: first // 2])])
    appender.append([list(x[first // 2 : first - first // 20])])
    monkeypatch.setattr(os, "pwrite", write_and_look)
    before = appender.count
    appender.append([list(x[before:])])
    monkeypatch.undo()
    appender.close(durably=False)
    assert counts == {before, len(x)}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_append_that_fails_at_any_write_adds_nothing_and_can_be_repeated(
    suffix, tmp_path, monkeypatch
):
    x, pwrite = random_array((5, 9000)), os.pwrite
    for nth in range(1, 20):
        path, calls = tmp_path / f"{nth}{suffix}", []

        def fail_once(descriptor, data, offset, nth=nth, calls=calls):
            calls.append(offset)
            if len(calls) == nth:
                raise OSError(errno.ENOSPC, "No space left on device")
            return pwrite(descriptor, data, offset)

        appender = appender_at(path)
        appender.begin([x[0]])
        appender.append([list(x[:2])])
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", fail_once)
            try:
                appender.append([list(x[2:])])
            except OSError:
                assert_same(read(path, x), x[:2])
                appender.append([list(x[2:])])
            else:
                break
            finally:
                appender.close(durably=False)
        assert_same(read(path, x), x)
    assert 3 < nth < 19


@pytest.mark.parametrize("earlier", [0, 64])
def test_an_hdf5_file_that_grows_while_it_is_being_opened_opens(earlier, tmp_path, monkeypatch):
    appender, x = appender_at(path := tmp_path / "y.h5"), random_array((130, 9000), "f8")
    appender.begin([x[0]])
    if earlier:
        appender.append([x[:earlier]])
    look = nexus.signal

    def grow_first(*arguments):
        if appender.count < len(x):
            appender.append([x[earlier:]])
        return look(*arguments)

    monkeypatch.setattr(nexus, "signal", grow_first)
    try:
        assert_same(gl.open(path)[...], x)
    finally:
        appender.close(durably=False)


def test_a_growing_hdf5_file_opens_while_the_user_has_it_open_too(tmp_path):
    appender, x = appender_at(path := tmp_path / "y.h5"), random_array((3, 9000), "f8")
    appender.begin([x[0]])
    appender.append([x])
    with pytest.importorskip("h5py").File(path):
        assert_same(gl.open(path)[...], x)
    appender.close(durably=False)


def test_an_hdf5_file_that_grows_during_a_read_gives_no_fill_values(tmp_path, monkeypatch):
    appender, x = appender_at(path := tmp_path / "y.h5"), np.ones((200, 9000))
    appender.begin([x[0]])
    appender.append([x[:120]])
    fetch = index._fetch

    def grow_after(*arguments):
        found = fetch(*arguments)
        if appender.count < len(x):
            appender.append([x[120:]])
        return found

    monkeypatch.setattr(index, "_fetch", grow_after)
    monkeypatch.setattr(parts, "_CLOCK_TICK_NS", float("inf"))  # it has only just been written
    with pytest.raises(ValueError, match="has changed since it was opened"):
        gl.open(path)[...]
    appender.close(durably=False)
