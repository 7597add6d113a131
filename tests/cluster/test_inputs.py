"""Workers read what the client would."""

import contextlib
import os

import numpy as np
import pytest
from support import PATIENCE, assert_same

import gapless as gl


def test_an_input_that_is_rewritten_on_a_cluster_gives_no_result(client, tmp_path):
    np.save(path := tmp_path / "x.npy", np.ones((8, 4)))
    os.utime(path, (0, 0))

    def fn(x):
        with open(path, "r+b") as file:
            file.write(b"\x93")
        return x

    with pytest.raises(ValueError, match="changed while"):
        gl.map(fn, path, chunk=2, out=tmp_path / "y.npy", cluster=client)
    assert not (tmp_path / "y.npy").exists()


def test_workers_unpack_as_the_client_was_asked_to(client, tmp_path):
    stored = np.arange(32, dtype="i2").reshape(8, 4)
    with pytest.importorskip("h5py").File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=stored).attrs["scale_factor"] = 0.5
    for unpack, expected in ((True, stored * 0.5), (False, stored)):
        source = gl.open(tmp_path / "x.h5", unpack=unpack)
        result = gl.map(lambda x: x, source, chunk=2, out=tmp_path / "y.npy", cluster=client)
        assert_same(result[...], expected)


@pytest.mark.parametrize("library", ["zarr", "h5py", "dask.array"])
def test_another_librarys_whole_array_has_the_clients_values(client, library):
    module, w = pytest.importorskip(library), np.arange(4.0)
    np.save("x.npy", x := np.ones((8, 4)))
    with contextlib.ExitStack() as closing:
        if library == "zarr":
            lazy = module.create_array("w.zarr", data=w)
        elif library == "h5py":
            lazy = closing.enter_context(module.File("w.h5", "w")).create_dataset("w", data=w)
        else:
            lazy = module.from_array(w, chunks=2) + 0
        result = gl.map(
            lambda x, given: x + given["w"], "x.npy", gl.whole({"w": lazy}),
            chunk=1, out="y.npy", cluster=client, device="cpu",
        )  # fmt: skip
    assert_same(result[...], x + w)


def test_fn_may_compute_a_dask_array_on_the_same_cluster(client):
    np.save("x.npy", np.ones((8, 4)))

    def fn(x):
        import dask.array
        import distributed

        total = distributed.get_client().compute(dask.array.ones(4, chunks=2).sum())
        distributed.secede()
        weight = total.result(timeout=PATIENCE)
        distributed.rejoin()
        return x.sum() * weight

    assert gl.reduce(fn, "x.npy", chunk=1, combine=np.add, cluster=client, device="cpu") == 128


def test_and_so_may_before(client):
    np.save("x.npy", np.ones((8, 4)))

    def before(x):
        import dask.array
        import distributed

        total = distributed.get_client().compute(dask.array.ones(4, chunks=2).sum())
        return x * total.result(timeout=PATIENCE)

    options = {"chunk": 1, "combine": np.add, "cluster": client, "device": "cpu"}
    assert gl.reduce(np.sum, "x.npy", before=before, **options) == 128
