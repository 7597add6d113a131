"""The waits, holds and copies that PyTorch needs, as the framework and beside CuPy."""

import numpy as np
import pytest
from engine.samples import MEMORY, SIZES, arrays, assert_all_same
from support import LARGE, assert_same, random_array

import gapless as gl


@SIZES
@MEMORY
def test_fn_runs_on_torchs_current_stream_and_may_refill_its_result(torch, size, empty):
    given = arrays(size, empty)
    with torch.on(stream := torch.new_stream()):
        buffer = torch.Tensor((size,), "f8")

        def refill(x):
            assert gl.current().stream is stream
            return buffer.copy_(x)

        assert_all_same(gl.stream(refill, given, using="torch"), given)
        assert_all_same(gl.stream(refill, given, after=np.copy, using="torch"), given)
        kept = list(gl.stream(refill, given, download=False, using="torch"))
        assert_all_same([y.get() for y in kept], given)


@SIZES
@pytest.mark.parametrize("using", ["torch", "cupy"])
@pytest.mark.parametrize("lazy", [np.conj, np.negative])
def test_a_lazy_result_arrives_with_its_values_and_not_its_memory(torch, size, using, lazy):
    given = [random_array(size, "c16", seed=seed) for seed in range(4)]

    def fn(index):
        y = torch.array(given[index])
        y.lazy = lazy
        return y

    with torch.on(torch.new_stream()):
        assert_all_same(gl.stream(fn, range(4), using=using), map(lazy, given))


@SIZES
def test_a_strided_result_is_gathered_before_fn_refills_it(torch, size):
    given, buffer = arrays(size), torch.Tensor((size,), "f8")
    results = gl.stream(lambda x: buffer.copy_(x)[::2], given, using="torch")
    assert_all_same(results, [x[::2] for x in given])


def test_arrays_stored_in_another_order_are_transposed_on_the_card(torch):
    x = np.asfortranarray(random_array((LARGE // 100, 400)))
    assert_same(gl.map(lambda x: x, x, chunk=len(x) // 2, out=x * 0, using="torch"), x)


@SIZES
@pytest.mark.parametrize("before", [None, lambda x: x])
def test_a_source_may_refill_a_tensor_on_the_card(torch, size, before):
    given, kept = arrays(size), []

    def source():
        buffer = torch.Tensor((size,), "f8")
        for x in given:
            yield buffer.copy_(torch.array(x))

    def keep(x):
        kept.append(x)
        return x.clone()

    with torch.on(torch.new_stream()):
        assert_all_same(gl.stream(keep, source(), before=before), given)
        # Each is freed with its copy still queued, which is safe only on the stream that made it.
        assert_all_same([kept.pop(0).clone().get() for _ in given], given)


@SIZES
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_result_of_cupys_is_waited_for_and_lives_until_it_is_copied(
    torch, card, size, own_stream
):
    given = arrays(size)
    with torch.on(torch.new_stream()), card.on(card.new_stream() if own_stream else card.legacy):
        results = gl.stream(lambda n: card.array(given[n]), range(len(given)), using="torch")
        assert_all_same(results, given)


def test_a_reversed_result_of_cupys_is_refused_before_torch_aborts_on_it(torch, card):
    with pytest.raises(ValueError, match=r"strides \(-8,\).*Return a copy"):
        gl.map(lambda x: card.from_dlpack(x)[::-1], np.ones(4), using="torch")


@pytest.mark.parametrize("using", ["torch", "cupy"])
def test_a_sparse_result_stays_on_the_card_and_may_be_refilled(torch, using):
    given, buffer = arrays(16), torch.Tensor((16,), "f8")
    buffer.layout = "sparse_coo"
    results = list(gl.stream(lambda n: buffer.copy_(torch.array(given[n])), range(6), using=using))
    assert_all_same([y.get() for y in results], given)


def test_fn_runs_on_the_streams_card_when_the_caller_has_moved_to_another(torch):
    results = gl.stream(lambda _: torch.cuda.current_device(), range(9), using="torch")
    with torch.cuda.device(1):
        assert set(results) == {0}
        assert torch.cuda.current_device() == 1


def test_the_source_and_before_have_the_callers_current_card(torch):
    def note(seen):
        return [*seen, torch.cuda.current_device()]

    with torch.cuda.device(1):
        source = (note([]) for _ in range(2))
        results = gl.stream(list, source, before=note, using="torch")
        assert list(results) == [[1, 1]] * 2


@pytest.mark.parametrize("using", ["torch", "cupy"])
@pytest.mark.parametrize("reader", ["the source", "before"])
def test_other_threads_see_what_the_caller_queued_before_the_call(torch, card, using, reader):
    given, framework = arrays(16), torch if using == "torch" else card
    with framework.on(framework.new_stream()):
        made = [framework.array(x) for x in given]
        if reader == "before":
            results = gl.stream(lambda x: x, range(6), before=made.__getitem__, using=using)
        else:
            results = gl.stream(lambda x: x, iter(made), using=using)
        assert_all_same(results, given)
