"""A Zarr 2 store that does not state its separator, in every kind of place."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, random_array
from web_server import Server

import gapless as gl

da = pytest.importorskip("dask.array")
fsspec = pytest.importorskip("fsspec")
zarr = pytest.importorskip("zarr")
pytest.importorskip("aiohttp")

pytestmark = pytest.mark.usefixtures("here_on_cpu")

X = random_array((8, 20, 24), "f4")
WRITTEN = {"all": np.s_[:], "not the first chunk": np.s_[4:], "nothing": np.s_[:0]}


def unstate(document):
    metadata = json.loads(document.read_text())
    del metadata["dimension_separator"]
    document.write_text(json.dumps(metadata))


@pytest.fixture(params=WRITTEN)
def save(request):
    """Makes `x.zarr::t`, and returns what zarr reads from it when it knows the separator."""

    def save(separator):
        array = zarr.create_array(
            "x.zarr", name="t", shape=X.shape, dtype=X.dtype, chunks=(4, 10, 24), fill_value=0,
            zarr_format=2, chunk_key_encoding={"name": "v2", "separator": separator},
        )  # fmt: skip
        array[WRITTEN[request.param]] = X[WRITTEN[request.param]]
        unstate(Path("x.zarr/t/.zarray"))
        return array[:]

    return save


def zipped():
    return shutil.make_archive("x.zarr", "zip", "x.zarr")


def uploaded():
    url = f"memory://{Path('x.zarr').absolute()}"
    fsspec.filesystem("memory").put("x.zarr", url, recursive=True)
    return url


def in_memory():
    files = (file for file in Path("x.zarr").rglob("*") if file.is_file())
    buffer = pytest.importorskip("zarr.buffer.cpu").Buffer.from_bytes
    keys = {str(file.relative_to("x.zarr")): buffer(file.read_bytes()) for file in files}
    return zarr.storage.MemoryStore(keys)


PLACES = {"folder": lambda: "x.zarr", "zip": zipped, "url": uploaded}
STORES = {
    "folder": lambda: zarr.storage.LocalStore("x.zarr"),
    "zip": lambda: zarr.storage.ZipStore(zipped()),
    "url": lambda: zarr.storage.FsspecStore.from_url(uploaded()),
    "memory": in_memory,
}


@pytest.mark.parametrize("separator", "./")
@pytest.mark.parametrize("place", PLACES)
def test_a_path_or_url_is_read_with_either_separator(save, place, separator):
    values = save(separator)
    assert_same(gl.map(np.negative, f"{PLACES[place]()}::t"), -values)


@pytest.mark.parametrize("absent", [404, 403])
@pytest.mark.parametrize("separator", "./")
def test_a_web_server_is_read_with_either_separator(save, separator, absent):
    values = save(separator)
    with Server(Path.cwd()) as server:
        server.fault = lambda request: None if Path(request.path[1:]).is_file() else absent
        try:
            if absent == 404 or values.all():
                assert_same(gl.map(np.negative, f"{server.url}/x.zarr::t"), -values)
            else:
                with pytest.raises(PermissionError):
                    gl.map(np.negative, f"{server.url}/x.zarr::t")
        finally:
            server.shutdown()


@pytest.mark.parametrize("separator", "./")
@pytest.mark.parametrize("store", STORES)
def test_an_opened_array_is_refused_only_if_zarr_would_miss_chunks(save, store, separator):
    values = save(separator)
    array = zarr.open(STORES[store](), mode="r")["t"]
    for source in (array, da.from_zarr(array)):
        if np.array_equal(array[:], values):
            assert_same(gl.map(np.negative, source), -values)
        else:
            with pytest.raises(ValueError, match=r"separator.*Pass its path"):
                gl.map(np.negative, source)


@pytest.mark.parametrize("place", PLACES)
def test_a_flat_key_among_nested_ones_hides_none_of_them(place):
    keys = {"name": "v2", "separator": "/"}
    zarr.create_array("x.zarr", data=X, chunks=(4, 20, 24), zarr_format=2, chunk_key_encoding=keys)
    unstate(Path("x.zarr/.zarray"))
    shutil.copy("x.zarr/0/0/0", "x.zarr/0.0.0")
    assert_same(gl.map(np.negative, PLACES[place]()), -X)


@pytest.mark.parametrize("store", STORES)
def test_a_separator_that_consolidated_metadata_lacks_gives_no_zeros(store):
    keys = {"name": "v2", "separator": "/"}
    zarr.create_array("x.zarr", name="t", data=X, zarr_format=2, chunk_key_encoding=keys)
    stated = (document := Path("x.zarr/t/.zarray")).read_text()
    unstate(document)
    zarr.consolidate_metadata("x.zarr")
    document.write_text(stated)
    with pytest.raises(ValueError, match=r"separator.*consolidate"):
        gl.map(np.negative, zarr.open(STORES[store](), mode="r")["t"])
