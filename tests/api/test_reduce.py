import collections
import operator

import numpy as np
import pytest
from support import LARGE, assert_same, notes, random_array

import gapless as gl


@pytest.mark.parametrize("width", [3, LARGE])
@pytest.mark.parametrize(
    "combine", [lambda a, b: a + b, lambda a, b: a.__iadd__(b), lambda a, b: b.__iadd__(a)]
)
def test_fn_may_refill_its_result_and_combine_may_work_in_place(device, width, combine):
    x, buffers = random_array((6, width), "i8"), []

    def fn(part):
        buffers.append(buffers[0] if buffers else part[0].copy())
        buffers[0][...] = part.sum(axis=0)
        return buffers[0]

    assert_same(gl.reduce(fn, x, combine=combine, chunk=2, device=device), x.sum(axis=0))


def test_combine_applies_to_each_part_and_numbers_count_too(device):
    x = random_array(10, "i8")

    def fn(part):
        parts = {"sum": part.sum(), "count": len(part), "both": (part.sum(), (part * 2).sum())}
        return parts if gl.current().index % 2 else dict(reversed(parts.items()))

    assert gl.reduce(fn, x, chunk=3, device=device) == {
        "sum": x.sum(),
        "count": 10,
        "both": (x.sum(), 2 * x.sum()),
    }


def test_before_sees_each_chunk_and_after_the_total(device):
    x, w = np.arange(6.0), np.array(2.0)
    total = gl.reduce(
        lambda c, w: (c * w).sum(),
        x,
        gl.whole(w),
        before=lambda c: c + 1,
        after=lambda t: [float(t)],
        chunk=2,
        device=device,
    )
    assert total == [42.0]


def test_an_empty_input_gives_fns_result_for_the_empty_chunk(device):
    assert_same(gl.reduce(lambda c: c.sum(axis=0), np.ones((0, 2)), device=device), np.zeros(2))


@pytest.mark.parametrize(
    "option",
    [
        {"halo": 1},
        {"boundary": "wrap"},
        {"tail": "pad"},
        {"crop": False},
        {"scale": 2},
        {"out": np.ones(1)},
        {"out_axis": 0},
        {"resume": True},
    ],
)
def test_options_for_halos_padding_and_output_are_refused(option):
    with pytest.raises(ValueError, match=rf"does not take {next(iter(option))}=.*gapless\.map"):
        gl.reduce(pytest.fail, np.ones(4), **option)


def test_an_unknown_option_is_a_type_error():
    with pytest.raises(TypeError, match="chunks"):
        gl.reduce(pytest.fail, np.ones(4), chunks=2)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda c: None, "returned None"),
        (lambda c: (c.sum(),) * (1 + gl.current().index), "same form"),
    ],
)
def test_results_that_cannot_be_combined_are_errors(device, fn, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gl.reduce(fn, np.ones(4), chunk=2, device=device)


@pytest.mark.parametrize(("option", "note"), [("combine", "item 1"), ("after", "after stage")])
def test_an_exception_in_combine_or_after_comes_out_as_itself(device, option, note):
    with pytest.raises(ZeroDivisionError) as caught:
        gl.reduce(
            lambda c: c.sum(), np.ones(4), chunk=2, **{option: lambda *_: 1 / 0}, device=device
        )
    assert note in notes(caught.value)


@pytest.mark.parametrize("options", [{"chunk": 2}, {"memory": 64}], ids=["chunk", "auto"])
def test_a_total_in_float16_does_not_stop_growing(device, options):
    x = np.full(400, 0.25, "f2")
    x[0] = 2048
    total = gl.reduce(lambda c: {"sum": c.sum(), "n": len(c)}, x, device=device, **options)
    assert total["sum"].dtype == "f2"
    assert total == {"sum": x.sum(), "n": 400}


def test_nor_does_one_in_bfloat16():
    torch = pytest.importorskip("torch")
    x = torch.ones(600, 3, dtype=torch.bfloat16)
    total = gl.reduce(lambda c: c.sum(0), x, chunk=1, device="cpu")
    assert (total.dtype, total.tolist()) == (x.dtype, [600] * 3)


@pytest.mark.parametrize(("dtype", "value"), [("u2", 60_000), ("i1", -100), ("u4", 2**31)])
def test_the_sum_of_items_is_numpys(device, dtype, value):
    frames = np.full((5, 3), value, dtype)
    for count in (1, 5):
        total = gl.reduce(lambda frame: frame, list(frames[:count]), device=device)
        assert_same(total, frames[:count].sum(0))


def test_a_sum_over_chunks_or_by_a_given_combine_keeps_its_dtype(device):
    x = np.full((5, 3), 200, "u1")
    expected = x.sum(0, dtype="u1")
    assert_same(gl.reduce(lambda c: c.sum(0, dtype="u1"), x, chunk=2, device=device), expected)
    assert_same(gl.reduce(lambda f: f, list(x), combine=operator.add, device=device), expected)


@pytest.mark.parametrize("wrap", [lambda f: f, gl.whole], ids=["each", "whole"])
def test_a_combine_that_forgets_to_return_is_refused(device, wrap):
    def add(total, part):
        total += part

    with pytest.raises(TypeError, match="combine returned None"):
        gl.reduce(lambda c: c.sum(0), np.ones((6, 2)), chunk=2, combine=wrap(add), device=device)


@pytest.mark.parametrize("name", ["max", "sum", "any", "mean"])
def test_a_reduction_is_no_combine(name):
    with pytest.raises(TypeError, match=rf"combine is {name}, .* axis.*np\.maximum"):
        gl.reduce(pytest.fail, np.ones(4), combine=getattr(np, name))


@pytest.mark.parametrize("collect", [list, collections.Counter])
def test_the_error_for_lists_and_counters_leads_on(collect):
    def total(**options):
        return gl.reduce(lambda c: collect(c.tolist()), x, chunk=999, device="cpu", **options)

    x = np.arange(1500)
    with pytest.raises(ValueError, match=r"^.{,400}combine=gapless\.whole\(operator\.add\)"):
        total()
    assert total(combine=gl.whole(operator.add)) == collect(x.tolist())


@pytest.mark.parametrize("name", ["pandas.Series", "xarray.DataArray"])
def test_labelled_items_do_not_wrap_around_either(name):
    module, kind = name.split(".")
    labelled, items = getattr(pytest.importorskip(module), kind), [np.full(2, 200, "u1")] * 3
    assert gl.reduce(labelled, iter(items), device="cpu").values.tolist() == [600, 600]
