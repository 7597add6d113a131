"""Items of each size and kind of memory that takes a way of its own to the card."""

import numpy as np
import pytest
from support import LARGE, assert_same, random_array

import gapless as gl

SIZES = pytest.mark.parametrize("size", [16, 20_000, LARGE])
MEMORY = pytest.mark.parametrize("empty", [np.empty, gl.pinned_empty])


def arrays(size, empty=np.empty, count=6):
    made = [empty(size) for _ in range(count)]
    for seed, array in enumerate(made):
        array[...] = random_array(size, seed=seed)
    return made


def assert_all_same(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        assert_same(got, wanted)
