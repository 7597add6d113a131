"""Objects that are no nests pass uncopied, so a refill that nothing waits for is refused."""

import collections
import ctypes
import dataclasses
import gc
import itertools
import mmap
import threading
import types
import weakref

import numpy as np
import pytest

import gapless as gl
from gapless._frameworks import buffers, refills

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


WRAPPERS = {
    "plain": Plain,
    "slots": Slotted,
    "namespace": lambda b: types.SimpleNamespace(data=b),
    "nested": lambda b: {"frame": (1, Plain({"parts": [Slotted(b.T)]}))},
    "DataArray": lambda b: pytest.importorskip("xarray").DataArray(b),
    "Dataset": lambda b: pytest.importorskip("xarray").Dataset(
        {"a": (("y", "x"), b)}, coords={"y": [1, 2], "x": [1, 2, 3]}, attrs={"unit": "K"}
    ),
    "DataFrame": lambda b: pytest.importorskip("pandas").DataFrame(b, copy=False),
    "columns": lambda b: pytest.importorskip("pandas").DataFrame(
        {"a": b[0], "b": b[1]}, copy=False
    ),
    "Series": lambda b: pytest.importorskip("pandas").Series(b[0], copy=False),
}


def same(value):
    return value


def refiller(wrap, count=1, shape=(2, 3)):
    """Return a function that wraps the next of its buffers, filled with a number."""
    ring = itertools.cycle([np.zeros(shape, "f4") for _ in range(count)])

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


def first_result(stage, make, device):
    """Stream with the first item held in `after` until the stage's third has been looked at."""
    ahead, see = threading.Event(), refills.Watch.see

    def noting(watch, leaf, index):
        try:
            see(watch, leaf, index)
        finally:
            if index == 2:
                ahead.set()

    def hold(value):
        assert ahead.wait(30)
        return value

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(refills.Watch, "see", noting)
        return next(stream_with(stage, make, after=hold, depth=8, device=device))


@pytest.fixture
def reads(monkeypatch):
    """The types of the buffers that have been read. None is in fact."""
    found = []
    monkeypatch.setattr(buffers, "_read", lambda buffer, _: found.append(type(buffer)) or b"0")
    return found


def put_all(items):
    feed = gl.Feed()
    for item in items:
        feed.put(item)
    feed.close()
    return feed


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_buffer_that_is_refilled_inside_new_objects_is_refused(device, wrapper):
    WRAPPERS[wrapper](np.zeros((2, 3)))
    with pytest.raises(ValueError, match=REFUSAL):
        first_result("fn", refiller(WRAPPERS[wrapper]), device)


@pytest.mark.parametrize(
    ("stage", "options"),
    [("source", {}), ("source", {"before": same}), ("before", {}), ("after", {})],
    ids=["source", "source with before", "before", "after"],
)
def test_it_is_refused_within_a_batch(device, stage, options):
    make = refiller(Plain, 2, (300, 400))
    with pytest.raises(ValueError, match=REFUSAL):
        list(stream_with(stage, make, batch=12, depth=1, device=device, **options))


def test_many_wrappers_in_each_item_hide_no_refill():
    makers = [refiller(Plain) for _ in range(32)]
    with pytest.raises(ValueError, match=REFUSAL):
        put_all([make(n) for make in makers] for n in range(3))


BUFFERS = {
    "array": lambda: np.zeros(4),
    "bytearray": lambda: bytearray(4),
    "memoryview": lambda: memoryview(bytearray(8))[2:],
    "frombuffer": lambda: np.frombuffer(bytearray(4), "u1"),
    "ctypes": lambda: (ctypes.c_uint16 * 4)(),
    "tensor": lambda: pytest.importorskip("torch").zeros(4),
}


@pytest.mark.parametrize("kind", BUFFERS)
def test_a_feed_refuses_any_kind_of_buffer_that_is_refilled(kind):
    buffer = BUFFERS[kind]()

    def frames():
        for n in range(3):
            buffer[0] = n
            yield Plain(buffer)

    with pytest.raises(ValueError, match=REFUSAL):
        put_all(frames())


@pytest.mark.parametrize("options", [{}, {"batch": 4, "wait": 0.001}], ids=str)
def test_a_feed_in_lock_step_may_refill(device, options):
    feed, make, kept = gl.Feed(), refiller(Plain), []
    with gl.stream(same, feed, device=device, **options) as results:
        for n in range(10):
            feed.put(make(n))
            kept.append(next(results))
            assert kept[-1].data[0, 0] == n


def test_a_buffer_is_free_once_its_item_is_delivered(device):
    make = refiller(Plain)
    items = (None if n % 100 else make(n) for n in range(500))
    reports = [(y, y.data[0, 0]) for y in gl.stream(same, items, device=device) if y]
    assert [number for _, number in reports] == [0, 100, 200, 300, 400]


def test_a_buffer_that_one_result_holds_is_not_read(reads):
    camera = Plain(np.zeros(4))
    gl.stream(lambda _: Plain([camera, np.zeros(4)]), range(5), after=same, device="cpu").run()
    assert not reads


def test_memory_that_may_be_gone_is_not_read(reads):
    memory, released = mmap.mmap(-1, 4096), memoryview(bytearray(4))
    array = np.ndarray(4096, "u1", buffer=memory)
    borrowed = [array[1:], (ctypes.c_char * 8).from_address(array.ctypes.data), released]
    memory.close()
    released.release()
    put_all((np.ones(2), Plain(list(borrowed))) for _ in range(5))
    assert not reads


def test_a_tensor_subclass_and_a_borrowed_tensor_are_not_read(reads):
    torch = pytest.importorskip("torch")
    shared = [torch.nn.UninitializedParameter(), torch.from_numpy(np.zeros(4))]
    put_all(Plain(list(shared)) for _ in range(5))
    assert not reads


def test_what_has_been_compared_can_still_be_resized():
    tensor, data = pytest.importorskip("torch").zeros(4), bytearray(4)
    feed = gl.Feed()
    with memoryview(data) as view:
        for _ in range(5):
            feed.put(Plain([tensor, data, view]))
    tensor.resize_(1000)
    data.extend(bytes(1000))
    assert (len(tensor), len(data)) == (1000, 1004)


def test_an_array_can_be_resized_once_the_stream_and_the_feed_have_closed(device):
    table = np.zeros(4)
    feed = put_all(Plain(table) for _ in range(5))
    results = gl.stream(lambda _: Plain(table), feed, after=same, device=device)
    assert len(list(results)) == 5
    table.resize(8, refcheck=False)


def test_an_array_that_cannot_be_sampled_passes():
    shared = np.zeros((1,) * 40)
    assert len(list(put_all(Plain(shared) for _ in range(5)))) == 5


def test_the_search_is_short(monkeypatch):
    listed, list_them = [], gc.get_referents
    monkeypatch.setattr(gc, "get_referents", lambda x: listed.append(type(x)) or list_them(x))
    put_all(Plain(kind.fromkeys(range(9))) for kind in [collections.OrderedDict] * 2)
    put_all([Plain(collections.Counter(range(9)))])
    assert set(listed) == {Plain}
    listed.clear()
    put_all([[Plain(np.zeros(2)) for _ in range(1000)]])
    assert len(listed) <= 100


@pytest.mark.parametrize("stage", ["source", "before", "fn", "after"])
@pytest.mark.parametrize(
    ("wrap", "count", "depth"),
    [(lambda b: Plain(b.copy()), 1, None), (Plain, 1, 1), (Plain, 5, 2)],
    ids=["copies", "plain loop", "ring"],
)
def test_a_refill_that_no_item_can_see_gives_the_plain_loops_results(
    device, stage, wrap, count, depth
):
    results = stream_with(stage, refiller(wrap, count), depth=depth, device=device)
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
    items = put_all((n, Plain(sums) if wrap is Plain else sums) for n in range(40))
    gl.stream(fn, items, device=device).run()
    assert sums.data.tolist() == [2 * sum(range(40))] * 2


def test_fn_may_return_its_accumulator(device):
    sums = Plain(np.zeros(2))

    def fn(number):
        sums.data += number
        return sums

    assert list(gl.stream(fn, range(12), after=same, device=device)) == [sums] * 12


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


def test_a_source_may_assign_to_one_dataset(device):
    dataset = pytest.importorskip("xarray").Dataset()

    def source():
        for n in range(12):
            dataset["a"] = ("x", np.full(4, n))
            yield dataset

    results = list(gl.stream(same, source(), device=device))
    assert [int(y["a"][0]) for y in results] == list(range(12))


@pytest.mark.parametrize("combine", [np.add, {"s": np.add}], ids=["one", "each"])
def test_reduce_combines_the_variables_of_a_dataset(combine):
    xr, x = pytest.importorskip("xarray"), np.arange(600.0).reshape(100, 2, 3)

    def fn(chunk):
        return xr.Dataset({"s": (("y", "x"), chunk.sum(0))})

    assert gl.reduce(fn, x, combine=combine, chunk=10, device="cpu").identical(fn(x))


@pytest.mark.parametrize("source", [list, iter, put_all], ids=["list", "iterator", "feed"])
@pytest.mark.parametrize(
    "options", [{}, {"batch": 4}, {"batch": 4, "before": same}], ids=["plain", "batch", "before"]
)
def test_a_dataset_that_every_item_names_may_accumulate(device, source, options):
    sums = pytest.importorskip("xarray").Dataset({"a": ("x", np.zeros(3))})

    def fn(item):
        for each in item if options else [item]:
            each["a"].values += 1
        return item

    first = gl.stream(fn, source([sums] * 40), after=same, device=device, **options)
    gl.stream(same, (each for each in first), device=device).run()
    assert sums["a"].values.tolist() == [40] * 3


def test_a_table_may_change_once_pandas_has_no_other_view_of_it(device):
    table = pytest.importorskip("pandas").DataFrame(np.zeros((3, 2)))

    def change(number):
        table.iloc[0, 0] = number
        return table.copy(deep=False)

    results = gl.stream(lambda view: int(view.iloc[0, 0]), map(change, range(200)), device=device)
    assert list(results) == list(range(200))
