"""Objects that are no nests pass uncopied, so a buffer that is refilled inside them is refused."""

import collections
import dataclasses
import gc
import itertools
import types
import weakref

import numpy as np
import pytest

import gapless as gl

REFUSAL = r"inside a \w+ has changed.*Give each one a copy"


class Plain:
    def __init__(self, data):
        self.data = data


class Slotted:
    __slots__ = ("data",)

    def __init__(self, data):
        self.data = data


@dataclasses.dataclass
class Derived:
    whole: np.ndarray

    def __post_init__(self):
        self.data = self.whole[1:]


def object_array(data):
    array = np.empty(1, object)
    array[0] = data
    return array


WRAPPERS = {
    "plain": Plain,
    "slots": Slotted,
    "namespace": lambda b: types.SimpleNamespace(data=b),
    "nested": lambda b: {"frame": (1, Plain({"parts": [Slotted(b.T)]}))},
    "dataclass": Derived,
    "deque": lambda b: collections.deque([b]),
    "object array": object_array,
    "tensor": lambda b: Plain(pytest.importorskip("torch").from_numpy(b)),
    "DataArray": lambda b: pytest.importorskip("xarray").DataArray(b),
    "Dataset": lambda b: pytest.importorskip("xarray").Dataset({"a": (("y", "x"), b)}),
    "DataFrame": lambda b: pytest.importorskip("pandas").DataFrame(b, copy=False),
    "Series": lambda b: pytest.importorskip("pandas").Series(b[0], copy=False),
}


def same(value):
    return value


def refiller(wrap, buffers=1, shape=(2, 3)):
    """Return a function that wraps the next of its buffers, filled with a number."""
    ring = itertools.cycle([np.zeros(shape, "f4") for _ in range(buffers)])

    def make(number):
        buffer = next(ring)
        buffer[...] = float(number)
        return wrap(buffer)

    return make


def stream_with(stage, make, **options):
    if stage == "source":
        return gl.stream(same, map(make, range(12)), **options)
    stages = {"fn": same, stage: make}
    return gl.stream(stages.pop("fn"), range(12), **stages, **options)


@pytest.mark.parametrize("stage", ["source", "before", "fn", "after"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_buffer_that_is_refilled_inside_new_objects_is_refused(device, wrapper, stage):
    WRAPPERS[wrapper](np.zeros((2, 3)))
    with pytest.raises(ValueError, match=REFUSAL):
        list(stream_with(stage, refiller(WRAPPERS[wrapper]), device=device))


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        ("source", {"before": same}),
        ("source", {"batch": 4}),
        ("source", {"batch": 4, "depth": 1}),
        ("after", {"batch": 4}),
        ("fn", {"download": False}),
    ],
    ids=str,
)
def test_it_is_refused_under_any_option(device, stage, options):
    with pytest.raises(ValueError, match=REFUSAL):
        list(stream_with(stage, refiller(Plain, 2, (300, 400)), device=device, **options))


def test_prefetch_and_a_feed_refuse_it_too(device):
    with pytest.raises(ValueError, match=REFUSAL):
        list(gl.prefetch(map(refiller(Plain), range(12)), device=device))
    feed, make = gl.Feed(), refiller(Plain)
    feed.put(make(0))
    with pytest.raises(ValueError, match=REFUSAL):
        feed.put(make(1))


@pytest.mark.parametrize("stage", ["source", "before", "fn", "after"])
@pytest.mark.parametrize(
    ("wrap", "buffers", "depth"),
    [(lambda b: Plain(b.copy()), 1, None), (Plain, 1, 1), (Plain, 5, 2)],
    ids=["copies", "plain loop", "ring"],
)
def test_a_refill_that_no_item_can_see_gives_the_plain_loops_results(
    device, stage, wrap, buffers, depth
):
    results = stream_with(stage, refiller(wrap, buffers), depth=depth, device=device)
    assert [y.data[0, 0] for y in results] == list(range(12))


@pytest.mark.parametrize("wrap", [same, Plain, Derived], ids=["bare", "in object", "dataclass"])
def test_an_accumulator_that_every_item_names_stays_itself(device, wrap):
    sums = Derived(np.zeros(3)) if wrap is Derived else Plain(np.zeros(2))

    def fn(item):
        number, state = item
        (state.data if wrap is Plain else state).data[...] += number

    items = ((n, Plain(sums) if wrap is Plain else sums) for n in range(40))
    gl.stream(fn, items, device=device).run()
    assert sums.data.tolist() == [sum(range(40))] * 2


def test_new_objects_may_share_a_constant_and_stay_themselves(device):
    table = np.arange(5.0)
    made = [Plain(table) for _ in range(12)]
    assert list(gl.stream(same, iter(made), device=device)) == made


@pytest.mark.parametrize("options", [{}, {"batch": 3}, {"batch": 3, "depth": 1}], ids=str)
def test_each_stage_may_change_its_items_array_and_wrap_it_anew(device, options):
    def step(item):
        if isinstance(item, list):
            return list(map(step, item))
        item.data += 1
        return Plain(item.data)

    made = [Plain(np.full(2, n)) for n in range(12)]
    results = gl.stream(step, iter(made), before=step, after=step, device=device, **options)
    assert [y.data[0] for y in results] == [n + 3 for n in range(12)]
    if not options:
        results = gl.stream(step, gl.stream(step, made, device=device), device=device)
        assert [y.data[0] for y in results] == [n + 5 for n in range(12)]


def test_nothing_lazy_is_loaded(tmp_path):
    class Lazy:
        @property
        def data(self):
            raise AssertionError

        def __array__(self, *_, **__):
            raise AssertionError

    class Mapped(np.memmap):
        nbytes = property(lambda self: pytest.fail("the memmap was looked at"))

    mapped = Mapped(tmp_path / "x.raw", mode="w+", shape=4)
    items = (Plain([Lazy(), mapped]) for _ in range(3))
    assert gl.stream(same, items, device="cpu").run().delivered == 3


def test_no_object_is_kept_alive(device):
    with gl.stream(lambda n: Plain(np.ones(2)), range(40), device=device) as results:
        first = next(results)
        gone = weakref.ref(first), weakref.ref(first.data)
        del first
        next(results)
        gc.collect()
        assert [each() for each in gone] == [None, None]


def test_a_dataset_passes_whole(device):
    xr = pytest.importorskip("xarray")
    item = xr.Dataset({"a": ("x", [1, 2])}, coords={"time": [3]}, attrs={"unit": "K"})
    assert next(gl.stream(same, [item], device=device)).identical(item)
