"""With `batch`, only `fn` sees batches: everything else sees the items of the plain loop."""

import collections
import dataclasses
import itertools
import os
import socket
import threading
import types
import weakref

import numpy as np
import pytest
from support import LARGE, PATIENCE, assert_same, host, notes, random_array

import gapless as gl
from gapless._engine import dealing

Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True)
class Sample:
    parts: dict
    label: int


def same(x):
    return x


def numbered(count, size=3):
    return [random_array(size, seed=seed) for seed in range(count)]


def refilled(given):
    buffer = np.empty(max(x.size for x in given))
    for x in given:
        buffer[: x.size] = x
        yield buffer[: x.size]


def noting(sizes):
    def fn(x):
        sizes.append(len(x))
        return x * 2

    return fn


def assert_all(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        assert_same(host(got), wanted)


WAYS = pytest.mark.parametrize(
    "options",
    [{}, {"depth": 1}, {"wait": 1e3}, {"before": same, "after": same, "workers": 3}],
    ids=["whole", "plain", "wait", "callbacks"],
)
SOURCES = pytest.mark.parametrize("source", [list, refilled])


@WAYS
@SOURCES
@pytest.mark.parametrize("size", [0, 3, LARGE // 8])
def test_fn_gets_batches_and_the_caller_the_plain_loops_results(device, options, source, size):
    given, sizes = numbered(11, size), []
    results = gl.stream(noting(sizes), source(given), batch=4, device=device, **options)
    assert_all(list(results), [x * 2 for x in given])
    assert sizes == [4, 4, 3]
    assert vars(results.stats) == {"received": 11, "delivered": 11, "skipped": 0, "dropped": 0}


@WAYS
@SOURCES
def test_an_item_of_another_shape_starts_a_new_batch(device, options, source):
    given, sizes = [random_array(size, seed=size) for size in (2, 2, 3, 3, 3, 3, 2)], []
    results = gl.stream(noting(sizes), source(given), batch=3, device=device, **options)
    assert_all(results, [x * 2 for x in given])
    assert sizes == [2, 3, 1, 1]


@pytest.mark.parametrize("size", [4, LARGE // 8])
def test_any_dtype_byte_order_and_stride_is_stacked_by_value(device, size):
    x = random_array((size, 2))
    given = [x, x[::-1], np.asfortranarray(x), x.astype(">f8"), x.astype("f4"), x > 50]
    expected = [each.astype(each.dtype.newbyteorder("=")) for each in given]
    assert_all(gl.stream(same, given, batch=8, device=device), expected)


def test_single_numbers_stay_arrays_without_axes(device):
    results = list(gl.stream(same, np.arange(5.0), batch=2, device=device))
    assert [(type(y), y.shape, float(y)) for y in results] == [
        (np.ndarray, (), n) for n in range(5)
    ]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x, n: (x, str(n)),
        lambda x, n: [x, n],
        lambda x, n: Pair({"x": x}, None),
        lambda x, n: {"x": x, "name": b"%d" % n, "none": ()},
        lambda x, n: collections.OrderedDict(both=(x, x), n=n),
        lambda x, n: Sample({"x": x, "tags": ["a", str(n)]}, n),
        lambda x, n: {"x": x, "y": -x} if n % 2 else {"y": -x, "x": x},
    ],
)
@pytest.mark.parametrize("options", [{}, {"after": same}, {"download": False}])
def test_a_nest_comes_back_as_it_went_in(device, wrap, options):
    given = [wrap(np.full(2, n), n) for n in range(5)]
    results = gl.stream(same, given, batch=2, device=device, **options)
    assert list(map(repr, results)) == list(map(repr, given))


def test_a_mapping_that_cannot_be_written_is_stacked_and_left_alone(device):
    given = [types.MappingProxyType({"x": (np.full(2, n), n)}) for n in range(3)]
    results = gl.stream(same, given, batch=2, device=device)
    assert [repr(dict(y)) for y in results] == [repr(dict(x)) for x in given]


@dataclasses.dataclass(frozen=True)
class Scan:
    x: np.ndarray


class Record(dict):
    pass


def with_attributes(kind, number):
    item = kind(x=np.full(2, number))
    vars(item).update(name=f"scan {number}", unit="K", weights=np.ones(3))
    return item


@pytest.mark.parametrize("kind", [Scan, Record, collections.UserDict])
@pytest.mark.parametrize("options", [{}, {"after": same}, {"download": False}])
def test_each_result_keeps_the_other_attributes_of_its_own_item(device, kind, options):
    given = [with_attributes(kind, number) for number in range(5)]
    results = gl.stream(same, given, batch=2, device=device, **options)
    assert [(y.name, y.unit) for y in results] == [(f"scan {n}", "K") for n in range(5)]
    assert [x.name for x in given] == [f"scan {n}" for n in range(5)]


@pytest.mark.parametrize("kind", [Scan, Record])
def test_other_attributes_become_lists_where_the_items_differ_in_them(device, kind):
    given = [with_attributes(kind, number) for number in range(2)]
    (batch,) = gl.prefetch(given, batch=2, device=device)
    assert (batch.name, batch.unit, batch.weights.shape) == (["scan 0", "scan 1"], "K", (3,))


class Settings:
    def __init__(self):
        self.gains = {"dark": np.ones(2), "limit": float("nan")}


@pytest.mark.parametrize(
    "make",
    [lambda: np.array([1, np.nan]), lambda: float("nan"), Settings],
    ids=["array", "nan", "object"],
)
def test_items_agree_in_attributes_that_are_alike_though_not_equal(make):
    given = [Scan(np.ones(2)), Scan(np.ones(2))]
    for item in given:
        vars(item)["flat"] = make()
    (batch,) = gl.prefetch(given, batch=2, device="cpu")
    assert type(batch.flat) is type(make())


def test_an_item_may_hold_the_shape_of_a_tensor():
    size = pytest.importorskip("torch").Size
    given = [(np.ones(2), size([number, 7])) for number in range(3)]
    results = gl.stream(same, given, batch=2, device="cpu")
    assert [shape for _, shape in results] == [(0, 7), (1, 7), (2, 7)]


@pytest.mark.parametrize("kind", ["DataFrame", "Series"])
def test_a_table_as_a_result_is_refused_with_the_way_on(kind):
    make = getattr(pytest.importorskip("pandas"), kind)
    with pytest.raises(ValueError, match=rf"returned a {kind}.*Return a list"):
        next(gl.stream(lambda x: make(x.sum(axis=1)), numbered(4), batch=2, device="cpu"))


def test_other_leaves_become_lists_and_a_list_is_dealt_out(device):
    def fn(item):
        x, names = item
        assert type(names) is list
        return [{"top": x[row, : row + 1], "name": n.upper()} for row, n in enumerate(names)], None

    results = gl.stream(fn, [(np.arange(3), name) for name in "abc"], batch=2, device=device)
    got = [(y["top"].tolist(), y["name"], none) for y, none in results]
    assert got == [([0], "A", None), ([0, 1], "B", None), ([0], "C", None)]


@pytest.mark.parametrize("download", [True, False])
@pytest.mark.parametrize(
    ("fn", "fault"),
    [
        (lambda x: x.sum(), r"shape \(\) for a batch of 4"),
        (lambda x: {"good": x, "bad": x.sum(axis=0)}, r"shape \(3,\) for a batch of 4"),
        (lambda x: [x, x], "list of 2 for a batch of 4.*tuple"),
        (lambda x: (x, 1.5), "1.5 for a batch of 4"),
    ],
)
def test_a_result_without_the_batch_axis_is_an_error(device, fn, fault, download):
    with pytest.raises(ValueError, match=fault) as caught:
        next(gl.stream(fn, numbered(9), batch=4, download=download, device=device))
    assert "(fn), on items 0 to 3" in notes(caught.value)


def test_before_and_after_see_single_items_and_their_numbers(device):
    results = gl.stream(
        lambda x: x + 100 * gl.current().index,
        range(7),
        before=lambda n: np.array([n, gl.current().index]),
        after=lambda y: (y.tolist(), gl.current().index),
        workers=3, batch=4, device=device,
    )  # fmt: skip
    assert list(results) == [([n + n // 4 * 400] * 2, n) for n in range(7)]


@pytest.mark.parametrize("stage", ["before", "after"])
def test_the_workers_share_the_items_of_one_batch(device, stage):
    everyone = threading.Barrier(3, timeout=PATIENCE)
    callback = {stage: lambda x: (everyone.wait(), x)[1]}
    assert gl.stream(same, numbered(3), batch=3, workers=3, device=device, **callback).run()


@pytest.mark.parametrize("depth", [None, 1])
@pytest.mark.parametrize("stage", ["read", "before", "compute", "after"])
def test_an_error_names_the_users_items_after_every_result_before_them(device, stage, depth):
    def fail_at(name, index, x):
        if name == stage and index == (4 if name == "compute" else 6):
            raise KeyError(name)
        return x

    given, got = numbered(20), []
    callback = lambda name: lambda x: fail_at(name, gl.current().index, x)  # noqa: E731
    options = {stage: callback(stage)} if stage in ("before", "after") else {}
    source = (fail_at("read", n, x) for n, x in enumerate(given))
    results = gl.stream(callback("compute"), source, batch=4, depth=depth, device=device, **options)
    with pytest.raises(KeyError) as caught:
        got.extend(results)
    assert_all(got, given[: 4 if stage == "compute" else 6])
    assert notes(caught.value).endswith("items 4 to 7" if stage == "compute" else "item 6")
    assert results.stats.delivered == len(got)


@WAYS
def test_an_item_that_cannot_travel_is_named(device, options):
    given, got = [*numbered(2), np.ma.array([1.0, 2, 3]), *numbered(2)], []
    with pytest.raises(TypeError, match="masked") as caught:
        got.extend(gl.stream(same, given, batch=4, device=device, **options))
    assert len(got) == 2
    assert notes(caught.value).endswith("item 2")


@pytest.mark.parametrize("stage", ["read", "before", "list", "after"])
def test_any_stage_may_skip_single_items(device, stage):
    def skip(n):
        return gl.SKIP if n % 3 == 0 else n

    sizes = []

    def fn(numbers):
        sizes.append(len(numbers))
        return list(map(skip, numbers)) if stage == "list" else numbers

    source = map(skip, range(10)) if stage == "read" else range(10)
    options = {stage: skip} if stage in ("before", "after") else {}
    results = gl.stream(fn, source, batch=4, device=device, **options)
    assert list(results) == [1, 2, 4, 5, 7, 8]
    assert sizes == ([4, 2] if stage in ("read", "before") else [4, 4, 2])
    assert vars(results.stats) == {"received": 10, "delivered": 6, "skipped": 4, "dropped": 0}


def test_fn_may_skip_a_whole_batch(device):
    fn = lambda x: x if gl.current().index else gl.SKIP  # noqa: E731
    stats = gl.stream(fn, numbered(7), batch=4, device=device).run()
    assert (stats.delivered, stats.skipped) == (3, 4)


@pytest.mark.parametrize("option", [None, "out", "progress"])
def test_only_results_that_were_taken_count_as_delivered(device, option, tmp_path):
    options = {None: {}, "out": {"out": tmp_path / "y.npy"}, "progress": {"progress": "auto"}}
    with gl.stream(same, numbered(9), batch=4, device=device, **options[option]) as results:
        next(results)
        assert results.stats.delivered == 1
    assert (results.stats.delivered, list(results)) == (1, [])


@pytest.mark.parametrize("options", [{}, {"before": same}, {"on_full": "drop_oldest"}])
def test_a_short_batch_is_launched_while_the_source_is_silent(device, options, no_leaks):
    more, given = threading.Event(), numbered(3)

    def source():
        yield from given[:2]
        assert more.wait(PATIENCE)
        yield given[2]

    with gl.stream(same, source(), batch=8, wait=0.01, device=device, **options) as results:
        assert_all(itertools.islice(results, 2), given[:2])
        more.set()
        assert_all(results, given[2:])


def test_wait_holds_for_a_stream_that_is_the_source_of_another(device):
    more = threading.Event()
    source = itertools.chain(numbered(1), iter(lambda: more.wait(PATIENCE), True))
    inner = gl.stream(same, source, batch=8, wait=0.01, device=device)
    with gl.stream(same, inner, batch=4, wait=0.01, device=device) as results:
        assert_same(next(results), numbered(1)[0])
        more.set()


def test_dropping_keeps_the_newest_batch_of_items_and_counts_the_others(device):
    taken, sent = threading.Event(), threading.Event()

    def source():
        yield from range(4)
        assert taken.wait(PATIENCE)
        yield from range(4, 50)
        sent.set()

    results = gl.stream(same, source(), batch=4, on_full="drop_oldest", device=device)
    assert next(results) == 0
    taken.set()
    assert sent.wait(PATIENCE)
    assert list(results) == [1, 2, 3, 46, 47, 48, 49]
    assert vars(results.stats) == {"received": 50, "delivered": 8, "skipped": 0, "dropped": 42}


@pytest.mark.parametrize("wait", [None, 0.01])
def test_frames_are_batched_and_their_headers_stay_on_the_host(device, wait):
    near, far = socket.socketpair()
    given = np.arange(15, dtype="i4").reshape(5, 3)

    def fn(item):
        assert type(item[0]) is list
        return item[0], item[1] * 2

    with near, far:
        far.sendall(given.tobytes())
        if wait is None:
            far.close()
        frames = gl.frames(near, 2, "i4", header="i4")
        with gl.stream(fn, frames, batch=3, wait=wait, device=device) as results:
            got = [[int(header), *y.tolist()] for header, y in itertools.islice(results, 5)]
    assert got == (given * [1, 2, 2]).tolist()


@pytest.mark.parametrize("download", [True, False])
def test_results_that_are_kept_hold_few_batches(device, monkeypatch, download):
    monkeypatch.setattr(dealing, "MOST_SHARED", 6 << 20)
    batches, allows = [], dealing.Sharing.allows

    def watch(self, batch):
        batches.append(weakref.ref(dealing._owner(getattr(batch.value, "block", batch.value))))
        return allows(self, batch)

    monkeypatch.setattr(dealing.Sharing, "allows", watch)
    given = numbered(80)
    results = gl.stream(same, given, batch=8, download=download, device=device)
    kept = list(itertools.islice(results, 0, None, 8))
    assert_all(kept, given[::8])
    assert sum(batch() is not None for batch in batches) == 3


def test_results_that_are_dropped_are_never_copied(device, monkeypatch):
    monkeypatch.setattr(dealing, "MOST_SHARED", 6 << 20)
    assert not any(y.flags.owndata for y in gl.stream(same, numbered(80), batch=8, device=device))


def test_prefetch_yields_the_batches_and_counts_the_items(device):
    given = [{"x": np.full(2, n), "name": str(n)} for n in range(5)]
    loader = gl.prefetch(given, batch=2, device=device)
    for _ in range(2):
        batches = iter(loader)
        got = [(host(batch["x"])[:, 0].tolist(), batch["name"]) for batch in batches]
        assert got == [([0, 1], ["0", "1"]), ([2, 3], ["2", "3"]), ([4], ["4"])]
        assert (len(loader), batches.stats.delivered) == (3, 5)


@pytest.mark.parametrize("options", [{}, {"before": same}, {"download": False}])
@pytest.mark.parametrize(("dtype", "size"), [("float32", 3), ("bfloat16", 3), ("float16", LARGE)])
def test_tensors_go_in_and_come_out(device, options, dtype, size):
    torch = pytest.importorskip("torch")
    given = list(torch.arange(5 * size).reshape(5, size).remainder(99).to(getattr(torch, dtype)))
    results = list(gl.stream(lambda x: x * 2, given, batch=2, device=device, **options))
    assert all(torch.equal(y.cpu(), x * 2) for x, y in zip(given, results, strict=True))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"batch": 0}, ValueError, "batch=0 is too small"),
        ({"batch": True}, TypeError, "batch=True is not an integer"),
        ({"wait": 1}, ValueError, "Pass batch too"),
        ({"batch": 2, "wait": -1}, ValueError, "wait=-1 is no time"),
        ({"batch": 2, "wait": float("nan")}, ValueError, "wait=nan is no time"),
        ({"batch": 2, "wait": "1"}, TypeError, "wait='1' is no time"),
        ({"batch": 2, "wait": 1, "depth": 1}, ValueError, "depth=1 rules out"),
    ],
)
def test_a_wrong_option_is_refused_at_the_call(options, error, words):
    with pytest.raises(error, match=words):
        gl.stream(same, [], **options)
    with pytest.raises(error, match=words):
        gl.prefetch([], **options)


@pytest.mark.parametrize("depth", [None, 1])
def test_many_small_tensors_are_stacked_in_order(device, depth, request):
    torch = pytest.importorskip("torch")
    given = torch.arange(300 * 1024.0).reshape(300, -1)
    list(gl.stream(same, given[:1], device=device))  # PyTorch's first use of a card opens files
    request.getfixturevalue("no_leaks")
    results = gl.stream(same, list(given), batch=128, depth=depth, device=device)
    assert torch.equal(torch.stack(list(results)), given)


@pytest.mark.parametrize("odd", [None, "skip", "shape", "dtype", "swapped", "strided", "error"])
@pytest.mark.parametrize("using", ["numpy", "torch"])
@pytest.mark.parametrize("depth", [None, 1])
def test_a_generator_may_change_its_items_amid_full_batches(depth, using, odd):
    wrap = pytest.importorskip("torch").from_numpy if using == "torch" else same
    buffer, expected, got, sizes = np.zeros(4, "f4"), [], [], []
    odds = {"shape": buffer[:2], "dtype": buffer.view("i4"), "strided": buffer[::-1]}
    odds |= {"skip": gl.SKIP, "swapped": buffer.view(">f4")}

    def source():
        for n in range(17):
            buffer[:] = np.arange(4) + n
            if n == 10 and odd == "error":
                raise KeyError(n)
            item = odds[odd] if n == 10 and odd else wrap(buffer)
            expected.extend([] if item is gl.SKIP else [item.tolist()])
            yield item

    fn = lambda x: sizes.append((gl.current().index, len(x))) or x  # noqa: E731
    results = gl.stream(fn, source(), batch=4, depth=depth, device="sim")
    with pytest.raises(KeyError, match="item 10") if odd == "error" else results:
        got.extend(results)
    assert [y.tolist() for y in got] == expected
    assert {type(y) for y in got} == {type(wrap(buffer))}
    assert results.stats.received == (10 if odd == "error" else 17)
    later = {"skip": [(8, 4), (13, 4)], "error": [(8, 2)]}
    later |= dict.fromkeys([None, "strided"], ((8, 4), (12, 4), (16, 1)))
    assert sizes == [(0, 4), (4, 4), *later.get(odd, [(8, 2), (10, 1), (11, 4), (15, 2)])]


def test_a_list_of_any_host_tensors_arrives_with_its_values(device):
    torch = pytest.importorskip("torch")
    x = torch.arange(6.0).reshape(2, 3)
    given = [x, x.T, x.bfloat16(), (x * 1j).conj(), x.clone().requires_grad_(), x[0, 1]]
    results = gl.stream(same, given, using="torch", device=device)
    assert all(torch.equal(y, x) for x, y in zip(given, results, strict=True))


def test_a_trace_counts_items_and_batches(device):
    with gl.trace() as trace:
        gl.stream(same, numbered(11), batch=4, after=same, device=device).run()
    assert trace.report().counts == {"items": 11, "batches": 3}


class Record(list):
    pass


@pytest.mark.parametrize("batch", [2, 3])
def test_an_item_that_is_a_lists_subclass_comes_back_whole(device, batch):
    given = [Record([x, number]) for number, x in enumerate(numbered(6))]
    for number, record in enumerate(given):
        record.name = str(number)
    results = gl.stream(same, given, batch=batch, device=device)
    for result, record in zip(results, given, strict=True):
        assert (type(result), result[1], result.name) == (Record, record[1], record.name)
        assert_same(result[0], record[0])


def test_a_files_status_keeps_its_fractions_of_a_second(device, tmp_path):
    os.utime(tmp_path, (1.5, 2.25))
    results = gl.stream(same, [(np.ones(2), tmp_path.stat())] * 3, batch=2, device=device)
    assert [status.st_mtime for _, status in results] == [2.25] * 3
