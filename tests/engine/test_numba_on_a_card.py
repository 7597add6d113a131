"""The waits, holds and copies between Numba's arrays and CuPy's memory."""

import numpy as np
import pytest
from engine.samples import MEMORY, SIZES, arrays, assert_all_same
from support import assert_same

import gapless as gl


@SIZES
@MEMORY
def test_a_launch_is_ordered_without_a_wait_on_the_host(numba, card, size, empty):
    given = arrays(size, empty)
    with card.on(stream := card.new_stream()):

        def launch(x):
            assert gl.current().stream.ptr == stream.ptr
            return gl.empty_like(x).assign(x)

        assert_all_same(gl.stream(launch, given, using="numba"), given)
    assert numba.awaited == []


@SIZES
def test_an_array_keeps_its_memory_for_as_long_as_it_is_kept(numba, size):
    given = arrays(size)
    assert_all_same([x.get() for x in list(gl.prefetch(given, using="numba"))], given)


@SIZES
def test_a_result_that_numba_allocated_may_be_reduced(numba, card, size):
    x = np.concatenate(given := arrays(size))

    def last(total, part):
        assert isinstance(part, card.ndarray)
        return total.assign(part)

    with card.on(card.new_stream()):
        total = gl.reduce(lambda x: x.copy(), x, chunk=size, combine=last, using="numba")
    assert_same(total, given[-1])


def test_the_caller_may_drop_its_stream_between_results(numba, card):
    given = arrays(16)
    results = gl.stream(lambda x: x.copy(), given, using="numba", depth=2)
    for x in given:
        with card.on(card.new_stream()):
            assert_same(next(results), x)


@SIZES
@pytest.mark.parametrize("before", [None, lambda x: x])
def test_a_source_may_refill_an_array_of_numbas(numba, card, size, before):
    given, kept = arrays(size), []

    def source():
        buffer = numba.DeviceNDArray((size,), "f8")
        for x in given:
            yield buffer.assign(numba.array(x))

    def launch(x):
        kept.append(x)  # the real one would not be freed under a queued kernel
        with numba.on(card.current_stream()):
            return gl.empty_like(x).assign(x)

    with card.on(card.new_stream()):
        assert_all_same(gl.stream(launch, source(), before=before, using="numba"), given)
