"""The waits, holds and copies between JAX's stream and the current one."""

import numpy as np
import pytest
from engine.samples import MEMORY, SIZES, arrays, assert_all_same
from support import assert_same

import gapless as gl


@SIZES
@MEMORY
def test_jax_waits_for_the_upload_and_the_download_for_jax(jax, size, empty):
    given = arrays(size, empty)
    assert_all_same(gl.stream(jax.numpy.copy, given, using="jax"), given)


@SIZES
def test_a_block_is_not_reused_while_jax_has_yet_to_read_it(jax, size):
    given, kept = arrays(size), []
    gl.stream(lambda x: kept.append(x.copy()), given, using="jax").run()
    assert_all_same([x.get() for x in kept], given)


@SIZES
def test_fn_may_donate_the_state_that_it_returned(jax, size):
    given, state = arrays(size), jax.Array((size,), "f8")

    def step(index):
        nonlocal state
        state = state.donated().assign(jax.array(given[index]))
        return state

    assert_all_same(gl.stream(step, range(len(given)), using="jax"), given)


@SIZES
def test_batches_and_totals_stay_jaxs_arrays(jax, size):
    given = arrays(size)
    assert_all_same([x.get() for x in list(gl.prefetch(given, using="jax"))], given)
    x, last = np.concatenate(given), lambda total, part: total.donated().assign(part)
    assert_same(gl.reduce(jax.numpy.copy, x, chunk=size, combine=last, using="jax"), given[-1])


def test_empty_arrays_and_host_arrays_pass(jax):
    (results,) = gl.stream(lambda x: (x, np.ones(2)), [np.empty((0, 3))], using="jax")
    assert_all_same(results, [np.empty((0, 3)), np.ones(2)])


def test_a_dtype_that_jax_would_narrow_is_an_error(jax):
    jax.x64 = False
    with pytest.raises(TypeError, match=r"float64 into float32.*jax_enable_x64"):
        gl.map(lambda x: x, np.ones(4), using="jax")


def test_a_card_that_jax_does_not_see_is_an_error_that_names_the_plugin(jax):
    jax.__version__ = "0.7.0"
    jax.local_devices().clear()
    with pytest.raises(gl.DeviceError, match=r"cannot use cuda:0.*jax\[cuda13\]"):
        gl.map(lambda x: x, np.ones(4), using="jax")
