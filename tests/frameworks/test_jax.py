"""JAX on a card. Each test makes JAX's stream lag, so that a missing wait gives wrong numbers."""

import numpy as np
import pytest
from support import assert_same, random_array

import gapless as gl

pytestmark = pytest.mark.gpu
ON_JAX = {"using": "jax", "device": "cuda"}


@pytest.fixture(scope="module")
def jax():
    return pytest.importorskip("jax")


@pytest.fixture(scope="module")
def lag(jax):
    """Queues `count` products of some milliseconds each, and returns the last."""
    matrix = jax.numpy.eye(4096, dtype="f4")
    square = jax.jit(lambda a: jax.numpy.matmul(a, a, precision="highest"))
    square(matrix).block_until_ready()

    def queue(count=2):
        product = matrix
        for _ in range(count):
            product = square(product)
        return product

    return queue


@pytest.mark.parametrize("chunk", [2, 200])
def test_fn_gets_jax_arrays_and_its_results_are_waited_for(jax, lag, chunk):
    def double(x):
        assert isinstance(x, jax.Array)
        assert gl.current().xp is jax.numpy
        lag()
        return x * 2

    x = random_array((12 * chunk, 4096), "f4")
    assert_same(gl.map(double, x, chunk=chunk, **ON_JAX), x * 2)


def test_an_input_is_not_reused_while_jax_has_yet_to_read_it(jax, lag):
    total = jax.numpy.zeros(4096, "i4")

    def add(x):
        nonlocal total
        lag()
        total = total + x.sum(axis=0)

    x = random_array((4000, 4096), "i4")
    gl.map(add, x, chunk=200, **ON_JAX)
    assert np.array_equal(total, x.sum(axis=0))


def test_fn_may_donate_its_input(jax):
    x = random_array((1000, 1024), "f4")
    assert_same(gl.map(jax.jit(lambda x: x + x, donate_argnums=0), x, chunk=100, **ON_JAX), x * 2)


def test_the_host_does_not_wait_for_jax(jax, lag):
    products, were_ready = [], []

    def step(x):
        were_ready.extend(product.is_ready() for product in products[-1:])
        products.append(lag(count))
        return x + products[-1][0, 0]

    x = np.ones((2, 8), "f4")
    for count in (1, 20):  # noqa: B007 (the first round compiles)
        assert_same(gl.map(step, x, chunk=1, **ON_JAX), x + 1)
    assert were_ready[-1] is False


@pytest.mark.parametrize("dtype", ["f8", "i8", "c16"])
def test_a_dtype_that_jax_would_narrow_is_an_error(jax, dtype):
    with pytest.raises(TypeError, match="jax_enable_x64"):
        gl.map(lambda x: x, np.ones(4, dtype), **ON_JAX)


def test_float64_works_once_it_is_enabled(jax):
    x = random_array(1000)
    with jax.enable_x64(True):
        assert_same(gl.map(lambda x: x + x, x, chunk=300, **ON_JAX), x * 2)


def test_halos_whole_arrays_and_empty_results(jax):
    x, w = random_array((50, 8), "i4"), np.arange(8, dtype="i4")
    y, none = gl.map(
        lambda x, w: (x[2:] * w - x[:-2], x[:0] > 0),
        x, gl.whole(w), chunk=25, halo=1, boundary="wrap", crop=False, **ON_JAX,
    )  # fmt: skip
    assert_same(y, np.roll(x, -1, 0) * w - np.roll(x, 1, 0))
    assert_same(none, np.empty((0, 8), bool))


def test_reduce_stream_and_prefetch(jax):
    x = random_array((6, 100_000), "i4")
    assert gl.reduce(lambda x: x.sum(), x, chunk=2, **ON_JAX) == x.sum()
    assert_same(np.stack(list(gl.stream(lambda x: x + 1, x, **ON_JAX))), x + 1)
    batches = list(gl.prefetch(x, **ON_JAX))
    assert all(isinstance(batch, jax.Array) for batch in batches)
    assert_same(np.stack(batches), x)
