"""Properties of `chunk="auto"`."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gapless._arrays.planning import chunk_bytes, make_plan
from gapless._core.sizes import GIB, MIB


class Described(NamedTuple):
    shape: tuple
    dtype: np.dtype = np.dtype("f4")
    storage: tuple | None = None


shapes = st.tuples(st.integers(1, 10**7), st.integers(1, 10**5))
axes = st.sampled_from([0, 1, (0, 1)])
memories = st.integers(MIB, 100 * GIB)


def plan_for(array, axis, memory=20 * GIB, multiple_of=1, **options):
    return make_plan(
        [array], axis=axis, chunk="auto", multiple_of=multiple_of, memory=memory, **options
    )


@given(shapes, axes, memories, st.integers(0, 50))
def test_a_chunk_fits_its_share_of_memory_unless_none_can(shape, axis, memory, halo):
    array = Described(shape)
    cuts = plan_for(array, axis, memory, halo=halo).cuts
    steps = [cut.step for cut in cuts]
    # Four elements, which the check of the cut needs, may take a larger share.
    share = 4 if max(steps) <= 4 else 16
    assert set(steps) == {1} or chunk_bytes([array], cuts, steps) <= memory / share


@given(shapes, axes, memories, st.integers(1, 64), st.integers(1, 12))
def test_chunks_and_halos_keep_to_multiple_of_and_the_scale(shape, axis, memory, unit, divisor):
    plan = plan_for(Described(shape), axis, memory, unit, scale=Fraction(1, divisor), halo=5)
    for cut in plan.cuts:
        assert cut.step % unit == cut.step % divisor == cut.low % divisor == 0
        assert 5 <= cut.low == cut.high < 5 + divisor


@given(shapes, axes, st.tuples(st.integers(1, 100), st.integers(1, 100)))
def test_no_storage_chunk_is_cut_through(shape, axis, storage):
    for cut in plan_for(Described(shape, storage=storage), axis).cuts:
        assert cut.step % storage[cut.axis] == 0 or cut.step >= cut.length


def test_storage_chunks_too_large_for_memory_are_cut_through():
    array = Described((10**6, 10**4), storage=(10**6, 1))
    (cut,) = plan_for(array, 0, memory=GIB).cuts
    assert chunk_bytes([array], [cut], [cut.step]) <= GIB / 16


def test_tiles_are_about_square():
    first, second = plan_for(Described((10**5, 10**5)), (0, 1)).cuts
    assert first.step == second.step == 4096
