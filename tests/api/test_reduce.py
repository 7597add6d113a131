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
