"""Faults of other pipelines that belong to no one verb."""

import ctypes
import gc

import numpy as np
import pytest

import gapless as gl
from gapless._devices.choice import choose


def test_memory_levels_off_over_a_thousand_calls_whose_shapes_vary(device, no_leaks):
    x, rng, pool = np.ones(120_000), np.random.default_rng(0), choose(device).pool

    def calls(count):
        for n in rng.integers(1, len(x), count).tolist():
            assert gl.map(lambda x: x + 1, x[:n], chunk=n // 2 + 1, device=device).sum() == 2 * n
            assert gl.stream(lambda x: x, iter([x[:n]]), device=device).run().delivered == 1
        pooled = pool.held
        gc.collect()
        gl.release()
        kinds = (str(type(thing).__module__) for thing in gc.get_objects())
        return pooled, pool.held, sum(kind.startswith("gapless") for kind in kinds)

    (_, lent, objects), (pooled, later_lent, later_objects) = calls(200), calls(300)
    # A slab for each size class, and a few more. One buffer lost in each call would be 300 MB.
    assert pooled < 128 << 20
    assert later_lent <= lent
    assert later_objects < objects + 100


@pytest.mark.slow
def test_the_simulator_rejects_a_wait_on_an_event_that_is_unrecorded_or_gone(sim_as_libcuda):
    # gapless's own events are recorded as they are made, so only the bare driver can try this.
    cuda, context, event = ctypes.CDLL(sim_as_libcuda), ctypes.c_void_p(), ctypes.c_void_p()
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    cuda.cuCtxPushCurrent_v2(context)
    cuda.cuEventCreate(ctypes.byref(event), 0)
    race, success, invalid_handle = 9001, 0, 400
    assert cuda.cuStreamWaitEvent(None, event, 0) == race
    cuda.cuEventRecord(event, None)
    assert cuda.cuStreamWaitEvent(None, event, 0) == success
    cuda.cuEventDestroy_v2(event)
    assert cuda.cuStreamWaitEvent(None, event, 0) == invalid_handle
