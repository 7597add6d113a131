"""The check of the cut leaves no trace in a function's state, and undoes nobody else's work."""

import enum
import gc
import random
import statistics
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from api.test_cut import ANYWHERE, BLANK_AT_THE_CUTS, STEP, X, by_length, run
from support import PATIENCE

import gapless as gl
from gapless._arrays import supervision


def stuck_rows(x):
    """The data has none. The rows that fill up a window to the chunk's shape are such."""
    return int((np.diff(x, axis=0) == 0).all(1).sum())


class Stuck:
    def __init__(self):
        self.count, self.done = 0, 0

    def __call__(self, x):
        self.count += stuck_rows(x)
        return by_length(x) + self.count

    def after(self, y):
        self.done += 1
        return y

    def report(self, y):
        return y + self.count


def in_an_attribute():
    fn = Stuck()
    return fn, lambda: fn.count


def in_a_closure():
    count = 0

    def fn(x):
        nonlocal count
        count += stuck_rows(x)
        return by_length(x) + count

    return fn, lambda: count


def in_a_list():
    found = []

    def fn(x):
        found.extend([1] * stuck_rows(x))
        return by_length(x) + len(found)

    return fn, found.__len__


def in_a_dict():
    counts = {"stuck": 0}

    def fn(x):
        counts["stuck"] += stuck_rows(x)
        return by_length(x) + counts["stuck"]

    return fn, lambda: counts["stuck"]


def in_an_array():
    count = np.zeros((), "f4")
    return lambda x: by_length(x) + np.add(count, stuck_rows(x), out=count), count.item


def in_a_tensor():
    count = torch.zeros(())
    return lambda x: by_length(x) + count.add_(stuck_rows(x)).item(), count.item


def in_a_generator():
    rng = np.random.default_rng(0)
    fresh = rng.bit_generator.state
    return (
        lambda x: by_length(x) + rng.uniform(size=stuck_rows(x)).sum(dtype="f4"),
        lambda: int(rng.bit_generator.state != fresh),
    )


def of_short_calls():
    short = []
    return lambda x: (short.extend([1] * (len(x) < STEP)), by_length(x))[1], short.__len__


WHOLE_CHUNKS = np.concatenate([X, X[::-1] / 2])[: 6 * STEP]
EXPECTED = np.concatenate([by_length(part) for part in np.split(WHOLE_CHUNKS, 6)])
COUNTERS = (
    in_an_attribute, in_a_closure, in_a_list, in_a_dict, in_an_array, in_a_tensor, in_a_generator,
    of_short_calls,
)  # fmt: skip


@pytest.mark.parametrize("where", ["cpu", "sim"])
@pytest.mark.parametrize("make", COUNTERS)
@pytest.mark.parametrize("options", [{}, {"after": lambda y: y}, {"before": lambda x: x}])
def test_what_only_the_extra_calls_change_is_put_back(where, make, options):
    fn, count = make()
    y = run(fn, WHOLE_CHUNKS, device=where, **options)
    assert count() == 0
    np.testing.assert_array_equal(y, EXPECTED)


@pytest.mark.parametrize("make", [in_an_attribute, in_a_closure])
def test_what_fn_assigns_is_put_back_beside_a_busy_thread_too(monkeypatch, make):
    fn, count = make()
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(np, "hook", lambda: pool.submit(int).result(PATIENCE), raising=False)
        y = run(lambda x: np.hook() + fn(x), WHOLE_CHUNKS, device="cpu")
    assert count() == 0
    np.testing.assert_array_equal(y, EXPECTED)


@pytest.mark.parametrize("using", [None, "torch"])
def test_a_count_on_the_device_is_put_back(device, using):
    def fn(x, short):
        short += len(x) < STEP
        return x + short

    y = run(fn, WHOLE_CHUNKS, gl.whole(np.zeros(1, "f4")), device=device, using=using)
    np.testing.assert_array_equal(y, WHOLE_CHUNKS)


@pytest.mark.parametrize("where", ["cpu", "sim"])
@pytest.mark.parametrize(("after", "done"), [("after", 6), ("report", 0)])
def test_state_that_a_callback_shares_stays_right_for_both(where, after, done):
    fn = Stuck()
    y = run(fn, WHOLE_CHUNKS, after=getattr(fn, after), device=where)
    assert (fn.count, fn.done) == (0, done)
    np.testing.assert_array_equal(y, EXPECTED)


def test_a_shared_object_that_nothing_changes_is_still_checked():
    class Job:
        scales = None

        def fn(self, x):
            if self.scales is None:
                self.scales = 1
            return ANYWHERE["centred"](x)

        def after(self, y):
            return y * self.scales

    job = Job()
    job.scales = 2
    with pytest.raises(gl.CutError):
        run(job.fn, after=job.after, device="cpu")


@pytest.fixture
def meanwhile(monkeypatch):
    """Give a function to call inside the first extra call, out of the check's sight."""

    def install(action):
        actions = [action]

        def hook(x):
            if len(x) < STEP and actions:
                actions.pop()()

        monkeypatch.setattr(np, "hook", hook, raising=False)
        return actions

    return install


class Rig:
    def __init__(self):
        self.settings, self.readings = {"gain": 1}, []

    def fn(self, x):
        np.hook(x)
        x[:] *= dict(self.settings)["gain"]  # so that all of them are within its reach
        return x

    def adjust(self):
        self.settings["mode"] = "slow"

    def read(self):
        self.readings.append(1)


@pytest.mark.parametrize("in_place", [False, True])
def test_what_another_thread_changes_meanwhile_stays(meanwhile, in_place):
    rig, x = Rig(), WHOLE_CHUNKS.copy()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rig.read).result(PATIENCE)
        meanwhile(lambda: pool.submit(rig.adjust).result(PATIENCE))
        run(rig.fn, x, out=x if in_place else None, device="cpu")
    assert rig.settings == {"gain": 1, "mode": "slow"}


def test_also_while_the_callbacks_are_tried_ahead_of_the_run(meanwhile):
    rig, x = Rig(), np.tile(WHOLE_CHUNKS, 64)
    with ThreadPoolExecutor(1) as pool:
        meanwhile(lambda: pool.submit(rig.read).result(PATIENCE))
        run(rig.fn, x, out=x, after=lambda y: y, device="cpu")
    assert rig.readings == [1]


def test_what_a_callback_changes_meanwhile_stays(meanwhile):
    rig = Rig()
    # This stands for a call of `after`, which would come at a time of its own.
    meanwhile(rig.adjust)
    run(rig.fn, WHOLE_CHUNKS, after=lambda y: y * rig.settings["gain"], device="cpu")
    assert rig.settings == {"gain": 1, "mode": "slow"}


def test_fn_is_checked_though_a_callback_with_state_reads_what_it_reads():
    dark, settings, peaks = np.ones(X.shape[1], "f4"), {"gain": 2}, []

    def fn(x):
        x -= dark
        x[:] *= settings["gain"]
        return x.cumsum(0)

    def after(y):
        peaks.append(y.max() * settings["gain"])
        return y + dark

    for out in (None, x := X.copy()):
        with pytest.raises(gl.CutError):
            run(fn, x, out=out, after=after, device="cpu")
    np.testing.assert_array_equal(x, X)


def test_or_is_a_method_of_the_same_object():
    class Job:
        def __init__(self):
            self.gain, self.done, self.peaks = 2, 0, []

        def fn(self, x):
            return (x * self.gain).cumsum(0)

        def after(self, y):
            self.done += 1
            self.peaks.append(y.max())
            return y

    job = Job()
    with pytest.raises(gl.CutError):
        run(job.fn, after=job.after, depth=1, device="cpu")


def test_the_check_leaves_nothing_for_the_collector(device):
    x = WHOLE_CHUNKS.copy()
    alive = weakref.ref(x)
    gc.disable()
    try:
        run(lambda x: x * 2, x, device=device)
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_results_that_arrive_meanwhile_stay_in_an_out_that_fn_reaches(meanwhile):
    memory = np.zeros((len(WHOLE_CHUNKS) + 1, X.shape[1]), "f4")
    memory[:STEP] = WHOLE_CHUNKS[:STEP] * 2  # so the first download changes nothing

    def fn(x):
        np.hook(x)
        x *= np.ndim(memory)
        return x

    # This stands for a download, which would end at a time of its own.
    left = meanwhile(lambda: memory[-1].fill(7))
    run(fn, WHOLE_CHUNKS, out=memory[:-1], device="cpu")
    assert not left
    np.testing.assert_array_equal(memory, [*WHOLE_CHUNKS * 2, np.full(X.shape[1], 7)])


@pytest.fixture
def calls(monkeypatch):
    """What is kept in a library is out of the check's sight."""
    monkeypatch.setattr(np, "calls", [], raising=False)
    return np.calls


@pytest.mark.parametrize("role", ["fn", "after"])
def test_a_function_with_state_is_not_called_again(calls, role):
    count = 0

    def counting(x):
        nonlocal count
        count += 1
        np.calls.append(len(x))
        return x

    functions = {"fn": lambda x: x, "after": None, role: counting}
    run(functions["fn"], WHOLE_CHUNKS, after=functions["after"], device="cpu")
    assert calls == [STEP] * 6


def test_nor_is_one_whose_state_begins_with_the_data(calls):
    x, seen = WHOLE_CHUNKS.copy(), []
    x[: 2 * STEP] = 0

    def fn(x):
        np.calls.extend(x[:, 0][x[:, 0] > 0])
        seen.extend(x[:, 0][x[:, 0] > 0])
        return x

    run(fn, x, device="cpu")
    assert calls == seen == list(x[2 * STEP :, 0])


@pytest.mark.parametrize("options", [{}, {"after": lambda y: y}])
def test_state_that_begins_to_change_after_the_check_counts_once(options):
    # With such wide rows, the callbacks are checked on a short chunk from the middle.
    x, seen = np.tile(WHOLE_CHUNKS, 64), []
    x[2 * STEP :: 10, 0] = 9

    def fn(x):
        seen.extend(x[x > 5])
        return x - len(seen)

    counts = np.cumsum([np.count_nonzero(part > 5) for part in np.split(x, 6)])
    y = run(fn, x, device="cpu", **options)
    assert len(seen) == counts[-1]
    np.testing.assert_array_equal(y, x - counts.repeat(STEP)[:, None].astype("f4"))


def test_a_filter_gets_its_last_rows_back_beside_a_busy_thread(meanwhile):
    last = np.zeros((1, X.shape[1]), "f4")

    def delay(x):
        np.hook(x)
        y = np.concatenate([last, x[:-1]])
        last[...] = x[-1]
        return y

    x = BLANK_AT_THE_CUTS
    with ThreadPoolExecutor(1) as pool:
        meanwhile(lambda: pool.submit(int).result(PATIENCE))
        y = run(delay, x, device="cpu")
    np.testing.assert_array_equal(y[1:], x[:-1])


@pytest.mark.parametrize("after", [None, lambda y: y])
@pytest.mark.parametrize("rows", [STEP - 1, STEP], ids=["extra calls", "all calls"])
def test_a_server_that_draws_random_numbers_meanwhile_does_not_end_the_check(
    monkeypatch, after, rows
):
    # This stands for its thread, as in a Dask worker.
    monkeypatch.setattr(np, "hook", lambda x: len(x) <= rows and random.random(), raising=False)

    def centred(x):
        np.hook(x)
        return x - x.mean(0)

    with pytest.raises(gl.CutError):
        run(centred, after=after, device="cpu")


class Noise(enum.Enum):
    WHITE = 0

    def draw(self):
        return random.random()


@pytest.mark.parametrize(
    "draw", [lambda: Noise.WHITE.draw(), lambda: statistics.NormalDist().samples(1)[0]]
)
def test_fn_may_draw_them_by_a_way_that_the_check_does_not_follow(draw):
    def fn(x):
        return x + np.float32(draw())

    random.seed(0)
    expected = np.concatenate([fn(part) for part in np.split(WHOLE_CHUNKS, 6)])
    random.seed(0)
    np.testing.assert_array_equal(run(fn, WHOLE_CHUNKS, device="cpu"), expected)


class Lazy:
    def __init__(self):
        self.gain, self.cancelled = 2, False

    def fn(self, x):
        np.hook(x)
        if self.gain is None:
            self.gain = 2
        return x * self.gain + self.cancelled * 0


def test_an_attribute_that_fn_does_not_assign_stays_as_a_signal_handler_set_it(meanwhile):
    job = Lazy()
    meanwhile(lambda: setattr(job, "cancelled", True))
    run(job.fn, WHOLE_CHUNKS, device="cpu")
    assert job.cancelled


def test_what_another_calls_callback_changes_meanwhile_stays(meanwhile):
    rig, asked, done = Rig(), threading.Event(), threading.Event()

    def load(number):
        if number:
            asked.wait(PATIENCE)
            rig.adjust()
            done.set()
        return np.zeros(1)

    meanwhile(lambda: (asked.set(), done.wait(PATIENCE)))
    with gl.stream(lambda x: x, [0, 1], before=load, device="cpu") as outer:
        next(outer)
        run(rig.fn, WHOLE_CHUNKS, device="cpu")
    assert rig.settings == {"gain": 1, "mode": "slow"}


def test_fn_is_checked_though_it_makes_an_object_with_a_name_that_a_callback_reads():
    class Integrator:
        def __init__(self, gain):
            self.gain = gain

        def __call__(self, x):
            return x.cumsum(0) * self.gain

    settings, peaks = types.SimpleNamespace(gain=2), []
    with pytest.raises(gl.CutError):
        run(
            lambda x: Integrator(settings.gain)(x), device="cpu",
            after=lambda y: peaks.append(y.max() * settings.gain) or y,
        )  # fmt: skip


def wide_noise():
    """Its first chunk is the only one to get a glance, and the callbacks get short ones."""
    return np.random.default_rng(0).random((4 * STEP, 2048), "f4")


def test_what_only_the_calls_with_the_callbacks_change_is_put_back():
    x, short = wide_noise(), []
    x[STEP:, 0] = 9

    def fn(x):
        short.extend([1] * bool(len(x) < STEP and x.max() > 5))
        return x

    run(fn, x, after=lambda y: y, device="cpu")
    assert not short


@pytest.mark.usefixtures("_review")
@pytest.mark.parametrize("borders", [True, False])
def test_state_that_begins_after_the_check_gets_no_calls_with_the_callbacks(
    calls, borders, monkeypatch
):
    if not borders:
        monkeypatch.setattr(supervision, "gap_checks", lambda *_: ())
    x, seen = wide_noise(), []
    x[2 * STEP :: 10, 0] = 9

    def fn(x):
        np.calls.extend(x[x > 5])
        seen.extend(x[x > 5])
        return x

    run(fn, x, after=lambda y: y, device="cpu")
    assert len(calls) == len(seen) == np.count_nonzero(x > 5)


@pytest.mark.parametrize("captured", [False, True])
def test_a_large_flat_field_leaves_the_cut_checked(captured, monkeypatch):
    monkeypatch.setattr("gapless._arrays.cut.state.MOST_BYTES", 1024)
    frames = np.random.default_rng(0).random((200, 64, 64), "f4")
    flat = frames[0] + 1

    def check(fn):
        if captured:
            return run(lambda x: fn(x, flat), frames, step=16, device="cpu")
        return gl.map(fn, frames, gl.whole(flat), memory=256 * flat.nbytes, device="cpu")

    assert np.array_equal(check(lambda x, flat: x / flat), frames / flat)
    with pytest.raises(gl.CutError):
        check(lambda x, flat: (x - x.mean(0)) / flat)
