"""`graph=True` gives the plain call's results, or refuses with the reason."""

import collections
import ctypes
import enum
import itertools
import multiprocessing
import operator
import os
import queue
import random
import threading

import numpy as np
import pandas as pd
import pytest
from engine.samples import arrays, assert_all_same
from support import notes

import gapless as gl
from gapless._engine.options import make_link
from gapless._graphs import capturers, graph, wrapper
from gapless._native import Sim


@pytest.fixture(autouse=True)
def _stand_ins_are_libraries(monkeypatch):
    """Their insides are no more `fn`'s state than a real framework's are."""
    visit = graph.Reach._visit

    def visit_own(self, value):
        if not hasattr(value, "launches") and not (
            isinstance(value, type) and "stand_ins" in value.__module__
        ):
            visit(self, value)

    monkeypatch.setattr(graph.Reach, "_visit", visit_own)
    monkeypatch.setattr(graph, "_LEAST_WATCH", 0.01)
    monkeypatch.setattr(capturers, "_streams", capturers._Streams())


@pytest.fixture(params=["cupy", "torch"])
def xp(request):
    xp = request.getfixturevalue("card" if request.param == "cupy" else "torch")
    xp.run = lambda fn, source, **options: gl.stream(
        fn, source, graph=True, using=request.param, **options
    )
    return xp


def changed(x, change):
    return type(x)(x.shape, "f8").assign(x, change)


def doubled(x):
    return changed(changed(x, np.negative), lambda values: values * -2)


@pytest.mark.parametrize("options", [{}, {"batch": 2}, {"download": False}, {"depth": 1}])
@pytest.mark.parametrize("size", [8, 50_000])
def test_replays_give_the_plain_calls_results(xp, size, options):
    given = arrays(size) * 2
    with xp.on(xp.new_stream()):
        results = [y.get() if hasattr(y, "get") else y for y in xp.run(doubled, given, **options)]
    assert_all_same(results, [x * 2 for x in given])
    assert xp.launches == len(given) // options.get("batch", 1) - 1


def test_a_strided_argument_is_gathered(card):
    link = make_link("auto", "cupy", None)
    fn = wrapper.graphed(doubled, link, True)
    with link.scope():
        for x in arrays(8):
            assert_all_same([fn(card.array(x)[::2]).get()], [x[::2] * 2])


def test_other_leaves_that_are_passed_on_come_from_the_current_item(xp):
    given = [{"x": x, "name": str(n), "mask": None} for n, x in enumerate(arrays(8))]

    def fn(item):
        return item["name"], doubled(item["x"]) if item["mask"] is None else None

    for batch in (None, 2):
        if batch:
            fn = lambda item: (item["name"], doubled(item["x"]))  # noqa: E731
        names, results = zip(*xp.run(fn, given * 2, batch=batch), strict=True)
        assert list(names) == [item["name"] for item in given * 2]
        assert_all_same(results, [item["x"] * 2 for item in given * 2])


def test_state_on_the_card_is_updated_once_for_each_item(card):
    count = card.array(np.zeros(1))
    results = gl.stream(lambda x: count.assign(count, lambda n: n + 1), arrays(8), graph=True)
    assert [y.item() for y in results] == list(range(1, len(arrays(8)) + 1))
    assert card.launches


def test_the_cards_random_numbers_are_those_of_the_plain_loop(torch):
    torch.draws  # noqa: B018
    results = gl.stream(lambda x: torch.rand(), arrays(8), graph=True, using="torch")
    assert [y.item() for y in results] == list(range(1, len(arrays(8)) + 1))


@pytest.mark.parametrize("kind", ["variable", "entry", "element", "shape"])
def test_a_value_that_the_caller_changes_takes_effect(card, kind):
    gain, gains, array, other = 1, {"gain": 1}, np.ones(1), np.ones(1)

    def fn(x):
        factor = gain * gains["gain"] * array[0] * other.size
        return changed(x, lambda values: values * factor)

    got = []
    for y in gl.stream(fn, np.ones((16, 1)), graph=True, depth=1):
        got.append(y.item())
        if len(got) == 5:
            gain, gains["gain"], array[0] = (
                1 + (kind == k) for k in ("variable", "entry", "element")
            )
            other.resize(1 + (kind == "shape"), refcheck=False)
    assert got == [1] * 5 + [2] * 11
    assert card.launches > 8


class Tuning:
    gain = 1


class FinerTuning(Tuning):
    pass


@pytest.mark.parametrize(
    ("make", "read", "add"),
    [
        (dict, lambda held: held.get("gain", 1), lambda held: held.update(gain=2)),
        (list, lambda held: 1 + len(held), lambda held: held.append(0)),
        (lambda: collections.deque([0]), len, lambda held: held.append(0)),
        (lambda: {1}, max, lambda held: held.symmetric_difference_update({1, 2})),
        (Tuning, lambda held: held.gain, lambda held: setattr(held, "gain", 2)),
        (lambda: FinerTuning, lambda held: held.gain, lambda held: setattr(held, "gain", 2)),
        (lambda: np.ones(9999), lambda held: held[7], lambda held: held.fill(2)),
        (lambda: pd.Series([1]), lambda held: held[0], lambda held: operator.setitem(held, 0, 2)),
        (lambda: bytearray(b"\1\2"), lambda held: held[0], bytearray.reverse),
        (lambda: ctypes.c_int(1), lambda held: held.value, lambda held: setattr(held, "value", 2)),
        (lambda: [1] * 20_000, max, lambda held: operator.setitem(held, -1, 2)),
        (dict, lambda _: int(os.environ["GAIN"]), lambda _: os.environ.update(GAIN="2")),
    ],
    ids=[
        *("dict", "list", "deque", "set", "object", "class", "array", "Series", "bytes"),
        *("ctypes", "long list", "environment"),
    ],
)
def test_an_entry_that_the_caller_adds_takes_effect(card, monkeypatch, make, read, add):
    monkeypatch.setenv("GAIN", "1")
    held, got = make(), []

    def fn(x):
        factor = read(held)
        return changed(x, lambda values: values * factor)

    for y in gl.stream(fn, np.ones((12, 1)), graph=True, depth=1):
        got.append(y.item())
        if len(got) == 5:
            add(held)
    assert got == [1] * 5 + [2] * 7
    assert card.launches > 6


def test_a_value_that_changes_between_skipped_items_takes_effect(card):
    gain, got = 1, []

    def fn(x):
        factor = gain
        return changed(x, lambda values: values * factor)

    def after(y):
        nonlocal gain
        got.append(y.item())
        gain = 1 if len(got) < 5 else 2
        return gl.SKIP

    gl.stream(fn, np.ones((8, 1)), after=after, graph=True, depth=1).run()
    assert got == [1] * 5 + [2] * 3


Side = enum.Enum("Side", "LEFT RIGHT")


@pytest.mark.parametrize(
    "marks", [(False, True), tuple(Side), (Tuning(), Tuning()), (int, float), (abs, doubled)]
)
def test_a_leaf_that_fn_tells_apart_by_is_gives_the_plain_calls_results(xp, marks):
    def fn(item):
        return item[1], doubled(item[0]) if item[1] is marks[1] else item[0]

    # Zeros hide the difference from the check of the first replay.
    given = [(np.full(2, n // 4, "f8"), marks[n // 2 % 2]) for n in range(12)]
    passed, results = zip(*xp.run(fn, given), strict=True)
    assert list(passed) == [mark for _, mark in given]
    assert_all_same(results, [x * 2 if mark is marks[1] else x for x, mark in given])
    assert xp.launches >= 9


def test_any_other_use_of_such_a_leaf_is_refused(xp):
    with pytest.raises(ValueError, match="it uses True, a leaf that is no array"):
        xp.run(lambda item: item[0] if item[1] else None, [(np.ones(2), True)] * 2).run()


def test_shapes_that_keep_changing_use_up_no_memory(xp, monkeypatch):
    monkeypatch.setattr(wrapper, "MOST_GRAPHS", 3)
    used = []
    for y in xp.run(doubled, [np.ones(1000 + n // 2) for n in range(40)], depth=1):
        assert (y == 2).all()
        Sim.trim()
        used.append(Sim.census()["used"])
    assert max(used[20:]) < 1.2 * max(used[:10])


def test_a_replay_writes_to_no_memory_that_others_have_been_given(card):
    given, made = arrays(8) * 2, []
    with gl.stream(doubled, given, graph=True, depth=1) as results:
        assert_all_same(itertools.islice(results, 3), [x * 2 for x in given[:3]])
        # A first call runs on the stream on which the recording freed its intermediate array.
        allocate = lambda x: made.extend(card.array(np.ones(8)) for _ in range(8))  # noqa: E731
        gl.stream(allocate, given[:1], graph=True).run()
        assert_all_same(results, [x * 2 for x in given[3:]])
    assert_all_same([array.get() for array in made], np.ones((8, 8)))


def test_later_shapes_take_the_place_of_earlier_ones(card, monkeypatch):
    monkeypatch.setattr(wrapper, "MOST_GRAPHS", 1)
    monkeypatch.setattr(wrapper, "_MISSES_TO_START_ANEW", 4)
    gl.stream(doubled, [np.ones(1)] * 2 + [np.ones(2)] * 16, graph=True).run()
    assert card.launches == 11


def counting():
    calls = itertools.count()
    return lambda x: (next(calls), x)[1]


def keeping():
    kept = []
    return lambda item: kept.append(item[0].shape)


def queueing():
    results = queue.Queue()
    return lambda item: results.put(1)


def reading(value):
    return lambda: lambda item: item[0] if value else None


def on_another_stream(item):
    xp, y = item[0].framework, gl.empty_like(item[0])
    current = xp.current_stream().ptr
    xp.context.synchronize(current)
    with xp.on(xp.legacy):
        y.assign(item[0])
    xp.context.synchronize(0)
    return y


def forgiving(item):
    try:
        return item[0] if item[1] else None
    except TypeError:
        return None


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: lambda item: item[0].get(), "raised RuntimeError: operation not permitted"),
        (counting, "its Python changes state"),
        (keeping, "its Python changes state"),
        (queueing, "it can reach queue.Queue"),
        (reading(threading.Event()), "it can reach threading.Event"),
        (reading([multiprocessing.Value]), "it can reach multiprocessing"),
        (reading([np.ones(200_000)]), "too much to watch"),
        (reading([None] * 60_000), "too much to watch"),
        (lambda: lambda item: print(end=""), "it can reach print"),
        (lambda: lambda item: random.random(), "draws random numbers on the host"),
        (lambda: lambda item: gl.current().index, "asks gl.current"),
        (lambda: lambda item: item[1].upper(), "it uses 'b', a leaf that is no array"),
        (lambda: lambda item: item[1] * 2, "nor use a leaf that is no array"),
        (lambda: forgiving, "it uses 'b'"),
        (lambda: lambda item: type(item[1]) is str, "first replay differs"),
        (lambda: lambda item: slice(item[1]), "returns a slice"),
        (lambda: on_another_stream, "first replay differs"),
    ],
)
def test_what_a_replay_would_get_wrong_is_refused(xp, make, reason):
    results = xp.run(make(), list(zip(arrays(8), "abcd", strict=False)))
    next(results)
    with pytest.raises(ValueError, match=reason) as caught:
        next(results)
    assert notes(caught.value).endswith("on item 1")
    assert (xp.capture, xp.pool, getattr(xp, "generator_captures", False)) == (None, None, False)
    assert xp.current_stream() is xp.legacy


def test_an_array_of_the_other_framework_is_refused(card, torch):
    with pytest.raises(ValueError, match="of another framework"):
        gl.stream(lambda x: None, [card.array(np.ones(2))] * 2, graph=True, using="torch").run()


def test_a_cache_that_fills_once_is_no_state(xp):
    cache = {}
    fn = lambda x: cache.setdefault("fn", doubled)(x)  # noqa: E731
    assert_all_same(xp.run(fn, arrays(8)), [x * 2 for x in arrays(8)])


def test_random_numbers_that_another_thread_draws_are_not_fns(card):
    done = threading.Event()

    def draw():
        while not done.wait(0.0002):
            random.random()

    threading.Thread(target=draw, daemon=True).start()
    try:
        assert gl.stream(doubled, arrays(8), graph=True).run().delivered == len(arrays(8))
    finally:
        done.set()


@pytest.mark.parametrize("using", ["numba", "jax"])
def test_the_other_frameworks_are_refused_at_the_call(request, using):
    request.getfixturevalue(using)
    with pytest.raises(ValueError, match="CuPy and PyTorch only"):
        gl.stream(doubled, [], graph=True, using=using)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_without_a_gpu_fn_is_simply_called(device):
    fn = lambda x: gl.current().index  # noqa: E731
    assert list(gl.stream(fn, np.ones((3, 1)), graph=True, device=device)) == [0, 1, 2]


def test_the_option_is_true_or_false():
    with pytest.raises(ValueError, match="graph='yes' is not known"):
        gl.stream(doubled, [], graph="yes")
