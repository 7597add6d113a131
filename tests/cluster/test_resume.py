"""On a cluster, the workers tell a changed function from a random one."""

import numpy as np
import pytest

import gapless as gl


def test_a_random_function_goes_on_and_a_changed_one_does_not(client):
    np.save("x.npy", x := np.arange(80.0).reshape(40, 2))
    options = {"chunk": 4, "out": ("a.npy", "b.npy"), "resume": True, "device": "cpu"}

    def noisy(x, factor=2, stop=None):
        if gl.current().index == stop:
            raise InterruptedError
        return x + np.random.default_rng().random(x.shape), x * factor

    with pytest.raises(InterruptedError):
        gl.map(lambda x: noisy(x, stop=6), "x.npy", **options)
    options |= {"cluster": client, "after": lambda pair: pair}
    with pytest.raises(ValueError, match=r"result\[1\] of chunk 0 is not"):
        gl.map(lambda x: noisy(x, 3), "x.npy", **options)
    first, second = gl.map(noisy, "x.npy", **options)
    assert np.array_equal(np.floor(first[:]), x)
    assert np.array_equal(second[:], x * 2)
