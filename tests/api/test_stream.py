"""What a stream promises: overlap, ownership of buffers, and its options."""

import gc
import itertools
import os
import threading
import types

import numpy as np
import pytest
from support import LARGE, PATIENCE, assert_same, host, run_quietly

import gapless as gl
from gapless._devices.choice import choose
from gapless._devices.views import view_of
from gapless._native import Sim

sizes = pytest.mark.parametrize("size", [4, LARGE])


def double(x):
    return x * 2


def numbered(count, size=4):
    return (np.full(size, float(n)) for n in range(count))


def values(results):
    """The one value that fills each result."""
    return [np.unique(host(y)).item() for y in results]


# Overlap


@sizes
def test_the_source_and_both_callbacks_work_while_fn_does(device, size):
    meeting = threading.Barrier(4, timeout=PATIENCE)

    def meet_at(index):
        def stage(x):
            if gl.current().index == index:
                meeting.wait()
            return x

        return stage

    def source():
        yield from numbered(3, size)
        meeting.wait()

    results = gl.stream(meet_at(1), source(), before=meet_at(2), after=meet_at(0), device=device)
    assert values(results) == [0, 1, 2]


def test_the_source_and_the_device_work_while_the_consumer_does(card):
    launched, reading, consuming = [], threading.Event(), threading.Event()
    queued = threading.Event()

    def source():
        yield from numbered(2, LARGE)
        queued.set()
        assert consuming.wait(PATIENCE)
        reading.set()

    def fn(x):
        assert queued.wait(PATIENCE)
        launched.append(gl.current().index)
        return x * 2

    with gl.stream(fn, source(), device=card) as results:
        first = next(results)
        consuming.set()
        assert reading.wait(PATIENCE)
        assert launched == [0, 1]
        assert values([first, *results]) == [0, 2]


def test_a_result_is_delivered_while_the_card_is_busy_with_the_next():
    context = choose("sim").context

    def fn(n):
        # The first result is held until the second is launched. A hold stops earlier work too.
        Sim.hold(context, 0, False)
        context.synchronize(0)
        Sim.hold(context, 0, True)
        return np.full(LARGE, float(n))

    with gl.stream(fn, range(2), device="sim") as results:
        try:
            first = next(results)
            assert results.stats.delivered == 1
        finally:
            Sim.hold(context, 0, False)
        assert values([first, *results]) == [0, 1]


def test_after_works_while_the_consumer_does(device):
    meeting = threading.Barrier(2, timeout=PATIENCE)

    def after(y):
        if gl.current().index == 1:
            meeting.wait()
        return y

    with gl.stream(double, list(numbered(2)), after=after, device=device) as results:
        next(results)
        meeting.wait()
        assert values(results) == [2]


@sizes
@pytest.mark.parametrize(
    "options",
    [{}, {"before": np.copy, "after": np.copy}, {"download": False}, {"on_full": "drop_oldest"}],
    ids=["plain", "callbacks", "staying", "dropping"],
)
def test_a_result_does_not_wait_for_the_next_input(device, size, options):
    answered = threading.Semaphore(0)

    def source():
        for x in numbered(8, size):
            yield x
            assert answered.acquire(timeout=PATIENCE)

    got = []
    for y in gl.stream(double, source(), device=device, **options):
        got.append(y)
        answered.release()
    assert values(got) == list(range(0, 16, 2))


@pytest.mark.parametrize("stage", ["before", "after"])
def test_workers_run_at_once_and_results_keep_their_order(device, stage):
    finished = [threading.Event() for _ in range(8)]

    def last_first(x):
        index = gl.current().index
        assert index == 7 or finished[index + 1].wait(PATIENCE)
        finished[index].set()
        return x

    results = gl.stream(double, numbered(8), workers=8, device=device, **{stage: last_first})
    assert values(results) == list(range(0, 16, 2))


def test_depth_1_is_the_plain_loop_on_the_calling_thread(device):
    log = []

    def note(name, x=None):
        log.append((name, threading.get_ident()))
        return x

    stages = {name: lambda x, name=name: note(name, x) for name in ("before", "fn", "after")}
    source = (note("read", x) for x in numbered(3, LARGE))
    for _ in gl.stream(source=source, depth=1, device=device, **stages):
        note("use")
    names = ["read", "before", "fn", "after", "use"] * 3
    assert log == [(name, threading.get_ident()) for name in names]


def test_a_stream_as_a_source_runs_its_fn_on_the_calling_thread(device):
    threads = set()

    def fn(x):
        threads.add(threading.get_ident())
        return x + 1

    inner = gl.stream(fn, numbered(20, LARGE), download=False, device=device)
    assert values(gl.stream(fn, inner, device=device)) == list(range(2, 22))
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize("depth", [1, 2, 5])
def test_the_source_is_at_most_depth_items_ahead(device, depth):
    used = 0

    def source():
        for n in range(50):
            # An item is delivered just before the loop below counts it.
            assert n - used <= depth
            yield np.ones(4)

    for _ in gl.stream(double, source(), depth=depth, device=device):
        os.sched_yield()
        used += 1
    assert used == 50


# Buffers


@sizes
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("before", [None, lambda x: x])
def test_the_source_may_refill_one_array(device, size, pinned, before):
    buffer = gl.pinned_empty(size, device=device) if pinned else np.empty(size)

    def source():
        for n in range(20):
            buffer[...] = n
            yield buffer

    results = list(gl.stream(lambda x: x, source(), before=before, workers=2, device=device))
    assert values(results) == list(range(20))


@sizes
@pytest.mark.parametrize("stage", ["before", "after"])
def test_a_callback_may_refill_one_array(device, size, stage):
    buffer = np.empty(size)
    options = {stage: lambda x: np.add(x, 1, out=buffer)}
    results = list(gl.stream(lambda x: x, numbered(20, size), device=device, **options))
    assert values(results) == list(range(1, 21))


@sizes
@pytest.mark.parametrize("download", [True, False])
def test_fn_may_keep_its_input_change_it_and_return_it_again(device, size, download):
    kept = []

    def running_sum(x):
        if kept:
            kept[0] += x
        else:
            kept.append(x)
        return kept[0]

    results = list(gl.stream(running_sum, numbered(20, size), download=download, device=device))
    assert values(results) == list(itertools.accumulate(range(20)))


@sizes
def test_fn_never_changes_the_callers_arrays(device, size):
    def spoil(x):
        x *= 2
        return x

    items = list(numbered(5, size))
    assert values(gl.stream(spoil, items, device=device)) == [0, 2, 4, 6, 8]
    assert values(items) == [0, 1, 2, 3, 4]


@sizes
@pytest.mark.parametrize("view", [lambda y: y[1:], memoryview, np.from_dlpack])
def test_a_view_outlives_its_result(device, size, view):
    views = [view(y) for y in gl.stream(double, numbered(30, size), device=device)]
    gc.collect()
    gl.stream(lambda x: x - 99, numbered(30, size), device=device).run()
    gl.release()
    assert values(views) == list(range(0, 60, 2))


def test_a_result_is_a_view_of_a_pinned_buffer(card):
    (y,) = gl.stream(double, numbered(1, LARGE), device=card)
    assert choose(card).context.is_pinned(view_of(y))
    assert y.flags.writeable


def test_results_past_the_pools_cap_come_in_ordinary_memory(device, monkeypatch):
    gl.release()
    pool = choose(device).pool
    monkeypatch.setattr(pool, "cap", pool.held + 40 * LARGE)
    results = list(gl.stream(double, numbered(30, LARGE), device=device))
    assert values(results) == list(range(0, 60, 2))
    assert pool.held <= pool.cap


@pytest.mark.parametrize("source", ["varying()", "gl.frames('/dev/zero', 2**20, 'u1')"])
@pytest.mark.parametrize("on_full", ["block", pytest.param("drop_oldest", marks=pytest.mark.slow)])
def test_an_endless_source_with_a_slow_consumer_holds_memory_flat(device, source, on_full):
    program = f"""
        import itertools, time, numpy as np, gapless as gl

        def varying():
            for n in itertools.count():
                yield np.ones(2**20 + n * 977 % 2**18, "u1")

        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * 4096

        for n, y in enumerate(gl.stream(lambda x: x + 1, {source}, on_full={on_full!r})):
            time.sleep(0.001)
            if n == 100:
                settled = resident()
            if n == 400:
                break
        print((resident() - settled) >> 20)
    """
    # A leak of every item would be 300 MiB.
    assert int(run_quietly(program, GAPLESS_DEVICE=device)) < 60


# Items and options


def test_other_leaves_pass_through_and_numpy_scalars_travel(device):
    token = object()
    item = {"token": token, "text": np.array(["a"]), "int": 3, "scalar": np.float32(2)}

    def fn(item):
        assert isinstance(item["scalar"], gl.current().xp.ndarray)
        return item

    (result,) = gl.stream(fn, [types.MappingProxyType(item)], device=device)
    assert type(result) is types.MappingProxyType
    assert (result["token"], result["text"].tolist(), result["int"]) == (token, ["a"], 3)
    assert_same(result["scalar"], np.array(2, "f4"))


def test_tensors_in_give_tensors_out_under_the_callers_modes(device):
    torch = pytest.importorskip("torch")

    def fn(x):
        assert torch.is_inference_mode_enabled()
        return x * 2

    with torch.inference_mode():
        source = (torch.full((LARGE,), n, dtype=torch.bfloat16) for n in range(5))
        results = list(gl.stream(fn, source, device=device))
    assert {(y.dtype, y.device.type) for y in results} == {(torch.bfloat16, "cpu")}
    assert values(y.float() for y in results) == [0, 2, 4, 6, 8]


def test_current_describes_the_item_in_every_stage(device):
    def note(log):
        here = gl.current()
        assert (here.start, here.stop, here.core) == (None, None, None)
        return [*log, here.index, here.device]

    results = gl.stream(note, [[], gl.SKIP, []], before=note, after=note, device=device)
    assert list(results) == [[index, choose(device).name] * 3 for index in (0, 2)]


def test_run_drains_the_stream_and_returns_its_stats(device):
    saved = []
    odd = gl.stream(lambda n: n if n % 2 else gl.SKIP, range(7), after=saved.append, device=device)
    stats = odd.run()
    assert saved == [1, 3, 5]
    assert (stats.received, stats.delivered, stats.skipped, stats.dropped) == (7, 3, 4, 0)
    assert stats["delivered"] == 3


def test_a_slow_consumer_gets_fresh_items_when_dropping(device):
    wanted, made = threading.Semaphore(0), threading.Semaphore(0)

    def bursts():
        yield np.zeros(4)
        for start in range(0, 500, 100):
            assert wanted.acquire(timeout=PATIENCE)
            yield from (np.full(4, start + n + 1.0) for n in range(100))
            made.release()

    with gl.stream(lambda x: x, bursts(), on_full="drop_oldest", device=device) as results:
        for start in range(0, 500, 100):
            assert values([next(results)]) == [start]
            wanted.release()
            assert made.acquire(timeout=PATIENCE)
            assert results.stats.dropped == 99 * (start // 100 + 1)
        assert values(results) == [500]
    assert (results.stats.received, results.stats.dropped) == (501, 495)


def test_few_items_are_launched_behind_a_slow_one_when_dropping(device):
    launched, fresh, outrun = [], threading.Semaphore(0), threading.Event()

    def source():
        for n in range(10):
            yield np.full(4, n)
            # Until it has been launched, or the line has shown that it is full.
            fresh.acquire(timeout=0.02)
        outrun.set()

    def fn(x):
        launched.append(outrun.is_set())
        fresh.release()
        return x

    def slow(y):
        assert outrun.wait(PATIENCE)
        return y

    results = gl.stream(fn, source(), after=slow, on_full="drop_oldest", device=device)
    assert values(results)[-1] == 9
    assert launched.count(False) <= 2


def test_nothing_is_read_before_the_first_next(device):
    source = numbered(3)
    with gl.stream(double, source, device=device) as results:
        assert results.stats.received == 0
        assert values([next(source)]) == [0]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"fn": None}, TypeError, "fn=None"),
        ({"source": 3}, TypeError, "source=3"),
        ({"source": "tcp://127.0.0.1:1"}, TypeError, "gapless.frames"),
        ({"source": numbered}, TypeError, r"generator \(called\)"),
        ({"on_full": "drop"}, ValueError, "on_full='drop'"),
        ({"on_full": "drop_oldest", "depth": 1}, ValueError, "depth=1"),
        ({"download": "no"}, ValueError, "download='no'"),
        ({"download": False, "after": print}, ValueError, "download=False"),
        ({"before": 1}, TypeError, "before=1"),
        ({"workers": 0}, ValueError, "workers=0"),
        ({"depth": 0}, ValueError, "depth=0"),
        ({"using": "tf"}, ValueError, "using='tf'"),
        ({"device": "gpu"}, ValueError, "device='gpu'"),
    ],
)
def test_a_wrong_argument_is_refused_by_the_call(options, error, words):
    with pytest.raises(error, match=words):
        gl.stream(**{"fn": double, "source": [], **options})


def test_a_file_gives_its_lines_and_a_path_is_pointed_to_frames(tmp_path):
    (tmp_path / "raw").write_bytes(b"\1\n\2")
    with open(tmp_path / "raw", "rb") as file:
        assert list(gl.stream(len, file)) == [2, 1]
    with pytest.raises(TypeError, match=r"gapless\.frames"):
        gl.stream(double, tmp_path / "raw")


GROUPED = {
    "itself": (lambda groups: groups, lambda item: item),
    "enumerated": (enumerate, lambda item: item[1]),
    "in a dict": (lambda groups: ({"key": k, "frames": g} for k, g in groups), dict.values),
    "behind a skip": (lambda groups: itertools.chain([gl.SKIP], groups), lambda item: item),
}


@pytest.mark.parametrize("form", GROUPED)
@pytest.mark.parametrize("options", [{}, {"batch": 2}, {"batch": 2, "depth": 1}], ids=str)
def test_the_groups_of_a_groupby_keep_their_members(device, options, form):
    def frames():
        buffer = np.zeros(1)
        for number in range(7):
            buffer[0] = number
            yield buffer

    wrap, unwrap = GROUPED[form]
    groups = wrap(itertools.groupby(frames(), lambda frame: int(frame[0]) // 3))
    results = map(unwrap, gl.stream(lambda item: item, groups, device=device, **options))
    got = [(key, [frame[0] for frame in group]) for key, group in results]
    assert got == [(0, [0, 1, 2]), (1, [3, 4, 5]), (2, [6])]


@pytest.mark.parametrize("options", [{}, {"batch": 2}, {"before": lambda item: item}])
def test_a_group_may_first_come_in_a_later_item(device, options):
    groups = (group for _, group in itertools.groupby(range(7), lambda n: n // 3))
    source = itertools.chain([()] * 20, groups)
    results = list(gl.stream(lambda item: item, source, device=device, **options))
    assert list(map(list, results[20:])) == [[0, 1, 2], [3, 4, 5], [6]]


HIDDEN = {
    "map": lambda group: map(int, group),
    "generator": lambda group: (n for n in group),
    "chain": lambda group: itertools.chain([], group),
}


def hidden_groups(form):
    return (HIDDEN[form](group) for _, group in itertools.groupby(range(60), lambda n: n // 3))


@pytest.mark.parametrize("form", HIDDEN)
@pytest.mark.parametrize("options", [{}, {"before": lambda g: np.array([*g]), "batch": 2}])
def test_a_group_inside_another_iterator_keeps_its_members(device, form, options):
    results = gl.stream(lambda item: item, hidden_groups(form), device=device, **options)
    assert list(map(list, results)) == list(map(list, hidden_groups(form)))


@pytest.mark.parametrize("options", [{}, {"before": lambda item: item, "workers": 2}])
def test_such_a_group_is_refused_in_a_batch(device, options):
    with pytest.raises(ValueError, match=r"groupby.*list\(group\)"):
        next(gl.stream(lambda item: item, hidden_groups("map"), batch=2, device=device, **options))
