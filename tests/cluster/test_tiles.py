"""Batches, blends and skipped tiles on a cluster."""

import numpy as np
import pytest
from support import random_array
from tile_loops import looped

import gapless as gl

X = random_array((200, 60), "f4")
TILES = {"axis": (-2, -1), "chunk": 6, "halo": 2, "boundary": "reflect", "memory": 60_000}
LOOP = ((6, 6), [(2, 2)] * 2, "reflect")


@pytest.mark.parametrize("out", ["y.zarr", "y.npy"])
@pytest.mark.parametrize("options", [{"batch": 4, "blend": "gaussian"}, {"tail": "pad"}])
def test_workers_give_the_plain_loops_result(client, out, options):
    def fn(x):
        return x - x.mean((-2, -1), keepdims=True)

    def skip(starts):
        return starts[0] < 100 or starts[1] == 12

    np.save("x.npy", X)
    y = gl.map(
        fn, "x.npy", before=lambda x: gl.SKIP if skip(gl.current().start) else x, out=out,
        finish=abs if "batch" in options else None, cluster=client, resume=True, device="cpu",
        **TILES, **options,
    )  # fmt: skip
    expected, _ = looped(fn, X, *LOOP, blend=options.get("blend"), skip=skip)
    np.testing.assert_allclose(y[...], abs(expected) if "batch" in options else expected, atol=1e-4)


@pytest.mark.parametrize("options", [{"batch": 4}, {}])
def test_it_is_an_error_to_skip_every_tile(client, options):
    np.save("x.npy", X[:20])
    with pytest.raises(ValueError, match="skipped every tile"):
        gl.map(
            abs, "x.npy", before=lambda x: gl.SKIP, out="y.npy", cluster=client, device="cpu",
            **TILES, **options,
        )  # fmt: skip


@pytest.mark.parametrize("memory", [60_000, None])
def test_a_finish_that_looks_beyond_a_position_is_refused(client, memory):
    np.save("x.npy", np.where(np.quantile(X, 0.98) < X, X, 0))
    with pytest.raises(gl.CutError, match="finish depends on the part"):
        gl.map(
            abs, "x.npy", finish=lambda y: np.cumsum(y, 0), batch=4, out="y.npy", cluster=client,
            device="cpu", **TILES | {"memory": memory, "chunk": 30},
        )  # fmt: skip
