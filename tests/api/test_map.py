"""What `map` promises beyond equal results: the contract, buffers, layouts and options."""

import collections
import gc
import threading
import weakref
from fractions import Fraction

import numpy as np
import pytest
from support import LARGE, PATIENCE, assert_same, host, random_array

import gapless as gl
from gapless._arrays import options, progress
from gapless._native import Sim

SIZES = pytest.mark.parametrize("chunk", [10, LARGE])


def xp():
    return gl.current().xp


def test_fn_runs_once_for_each_chunk_in_order_on_the_calling_thread(device):
    calls = []

    def fn(x):
        now = gl.current()
        calls.append((now.index, now.start, now.stop, len(x), threading.current_thread()))

    assert gl.map(fn, np.ones(10), chunk=4, halo=1, crop=False, device=device) is None
    me = threading.current_thread()
    assert calls == [(0, 0, 4, 5, me), (1, 4, 8, 6, me), (2, 8, 10, 3, me)]


def test_depth_1_runs_every_stage_on_the_calling_thread_in_the_plain_order(device):
    log = []

    def logged(stage):
        return lambda x: (log.append((stage, gl.current().index, threading.get_ident())), x)[1]

    gl.map(
        logged("fn"),
        np.ones(2),
        chunk=1,
        before=logged("before"),
        after=logged("after"),
        depth=1,
        device=device,
    )
    me = threading.get_ident()
    assert log == [(stage, i, me) for i in (0, 1) for stage in ("before", "fn", "after")]


def test_before_fn_and_after_work_on_three_chunks_at_once(device):
    meeting = threading.Barrier(3, timeout=PATIENCE)

    def meets_on(index):
        def stage(x):
            if gl.current().index == index:
                meeting.wait()
            return x + 1

        return stage

    y = gl.map(
        meets_on(1), np.zeros(4), chunk=1, before=meets_on(2), after=meets_on(0), device=device
    )
    assert y.tolist() == [3, 3, 3, 3]


def test_results_keep_their_order_when_workers_finish_out_of_it(device):
    second_done = threading.Event()

    def after(y):
        if gl.current().index == 0:
            assert second_done.wait(PATIENCE)
        second_done.set()
        return y

    assert gl.map(
        lambda x: x, np.arange(4), chunk=1, after=after, workers=2, device=device
    ).tolist() == [0, 1, 2, 3]


@SIZES
@pytest.mark.parametrize("stage", ["before", "fn", "after"])
def test_a_stage_may_return_one_buffer_each_time(device, chunk, stage):
    x, buffers = random_array(9 * chunk), []

    def refill(part):
        buffers.append(buffers[0] if buffers else part.copy())
        buffers[0][...] = part * 2
        return buffers[0]

    stages = {"fn": lambda part: part, stage: refill}
    assert_same(gl.map(stages.pop("fn"), x, chunk=chunk, **stages, device=device), x * 2)


@SIZES
def test_fn_may_keep_its_input_and_change_it_later(device, chunk):
    x, kept = random_array(9 * chunk), []

    def fn(part):
        for old in kept:
            old[...] = -1
        kept.append(part)
        return part

    assert_same(gl.map(fn, x, chunk=chunk, device=device), x)


@SIZES
@pytest.mark.parametrize("stage", ["before", "fn"])
def test_changing_an_argument_reaches_neither_the_callers_array_nor_the_next_halo(
    device, chunk, stage
):
    x, w = random_array(4 * chunk), np.ones(1)
    original = x.copy()

    def double(part, w=None):
        part *= 2
        if w is not None:
            w += 1
        return part

    stages = {"fn": lambda part, w: part, stage: double}
    y = gl.map(stages.pop("fn"), x, gl.whole(w), chunk=chunk, halo=3, **stages, device=device)
    assert_same(y, original * 2)
    assert_same(x, original)
    assert w == 1


@SIZES
def test_a_sliceable_may_refill_one_buffer(device, chunk):
    x, buffer = random_array(9 * chunk), gl.pinned_empty(chunk, device=device)

    class Refilling:
        shape, dtype = x.shape, x.dtype

        def __getitem__(self, part):
            buffer[...] = x[part]
            return buffer

    assert_same(gl.map(lambda c: c * 2, Refilling(), chunk=chunk, device=device), x * 2)


def test_whole_arguments_keep_their_places_and_are_uploaded_once(device):
    x, w, seen = random_array((7, 3)), random_array((3, 2), ">f8"), []

    def fn(w, x, more, y):
        seen.append(w)
        return x @ w + more["bias"] * more["gain"] + y[:, None]

    more = {"bias": np.ones(2), "gain": 3}
    y = gl.map(
        fn,
        gl.whole(w),
        x,
        gl.whole(more),
        np.arange(7),
        chunk=2,
        before=lambda x, y: (x, y + 1),
        device=device,
    )
    np.testing.assert_allclose(y, x @ w + 3 + np.arange(1, 8)[:, None])
    assert all(one is seen[0] for one in seen)


def test_a_negative_axis_counts_from_each_arrays_own_end(device):
    a, b = random_array((3, 9)), random_array(9)

    def fn(a, b):
        core = gl.current().core
        return a[core] * b[core]

    assert_same(gl.map(fn, a, b, axis=-1, chunk=4, halo=2, crop=False, device=device), a * b)


@SIZES
def test_tuples_and_dicts_are_joined_part_by_part_each_along_its_axis(device, chunk):
    x, Pair = random_array((3 * chunk, 2)), collections.namedtuple("Pair", "rows columns")
    pair = gl.map(
        lambda c: Pair(c > 50, c.T), x, chunk=chunk, halo=1, out_axis=(0, 1), device=device
    )
    assert_same(pair.rows, x > 50)
    assert_same(pair.columns, x.T)

    def in_any_order(c):
        return {"a": c, "b": -c.T} if gl.current().index % 2 else {"b": -c.T, "a": c}

    out = {"a": np.empty_like(x), "b": np.empty(x.T.shape)}
    assert (
        gl.map(in_any_order, x, chunk=chunk, out=out, out_axis={"a": 0, "b": -1}, device=device)
        is out
    )
    assert_same(out["a"], x)
    assert_same(out["b"], -x.T)


def test_after_takes_the_cropped_result_and_may_change_its_form(device):
    y = gl.map(
        lambda x: x,
        np.arange(7),
        chunk=3,
        halo=2,
        after=lambda y: {"n": np.array([len(y)])},
        device=device,
    )
    assert y["n"].tolist() == [3, 3, 1]


def test_an_empty_input_gives_one_call_with_the_empty_chunk(device):
    shapes = []

    def fn(x):
        shapes.append(x.shape)
        return x[:, :2].astype("f4")

    y = gl.map(fn, np.ones((0, 5)), halo=2, boundary="reflect", tail="pad", device=device)
    assert (shapes, y.shape, y.dtype) == ([(0, 5)], (0, 2), "f4")


def test_the_result_is_an_ordinary_array_that_later_calls_leave_alone(device):
    x = random_array(10 * LARGE)
    results = [gl.map(lambda c, k=k: c * k, x, device=device) for k in range(4)]
    for k, y in enumerate(results):
        assert (type(y), y.flags.writeable, y.flags.c_contiguous) == (np.ndarray, True, True)
        assert_same(y, x * k)


@pytest.mark.parametrize("options", [{}, {"chunk": LARGE}, {"before": abs, "after": abs}])
def test_a_call_keeps_neither_its_input_nor_its_result_alive(device, options):
    x = random_array(3 * LARGE)
    gc.disable()
    try:
        y = gl.map(lambda c, w: c + w, x, gl.whole(1) if options else x, **options, device=device)
        alive = [weakref.ref(x), weakref.ref(y)]
        del x, y
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()


def test_a_large_results_pages_are_reused_only_when_no_view_of_it_is_left():
    x = np.ones(5_000_000)
    first = gl.map(lambda c: c, x, device="cpu")
    address, view = first.ctypes.data, first[-5:]
    del first
    second = gl.map(lambda c: c * 2, x, device="cpu")
    assert view.tolist() == [1] * 5
    del view
    third = gl.map(lambda c: c * 3, x, device="cpu")
    assert (third.ctypes.data, third.min(), third.max(), second.max()) == (address, 3, 3, 2)
    shorter = gl.map(
        lambda c: c[: len(c) * (gl.current().index == 0)], x, chunk=10**6, device="cpu"
    )
    assert_same(shorter, x[: 10**6])


@pytest.mark.parametrize("length", [1, 1000, LARGE, 5 * LARGE])
@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: a * b[:, None],
        lambda a, b: a.T[:, ::2],
        lambda a, b: a[:0],
        lambda a, b: {"a": a, "b": b},
        lambda a, b: host(b),
        lambda a, b: None,
    ],
)
def test_a_single_chunk_is_treated_like_any_other(device, length, fn):
    a, b, calls = random_array((length, 3), "f4")[::-1], random_array(length, "i2"), []

    def watched(a, b):
        now = gl.current()
        calls.append((now.index, now.start, now.stop, now.core, now.device, a.flags.c_contiguous))
        return fn(a, b)

    short_way = gl.map(watched, a, b, device=device)
    np.testing.assert_equal(short_way, gl.map(watched, a, b, chunk=length, device=device))
    assert calls == [calls[1]] * 2


@pytest.mark.parametrize("length", [10, 5 * LARGE])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_single_chunk_reaches_out(device, length, dtype):
    x, out = random_array(length, "f4"), np.zeros(length, dtype)
    assert gl.map(lambda c: c * 2, x, out=out, device=device) is out
    assert np.array_equal(out, x * 2)
    with pytest.raises(ValueError, match="length"):
        gl.map(lambda c: c[1:], x, out=out, device=device)


def test_the_options_of_a_call_are_those_of_maps_signature():
    assert list(options.DEFAULTS.items()) == list(gl.map.__kwdefaults__.items())


@pytest.mark.parametrize("name", sorted(options.DEFAULTS.keys() - {"out", "using", "device"}))
def test_the_short_way_for_a_single_chunk_ignores_no_option(name):
    with pytest.raises((TypeError, ValueError, ImportError), match=name):
        gl.map(lambda x: x, np.ones(4), device="cpu", **{name: object()})


def test_gapless_works_inside_fn_and_inside_callbacks(device):
    def nested(x):
        index = gl.current().index
        y = gl.map(lambda c: c + 1, host(x), chunk=LARGE // 2, device=device)
        assert gl.current().index == index
        return y

    x = random_array(3 * LARGE)
    assert_same(
        gl.map(nested, x, chunk=LARGE, before=nested, after=nested, device=device), x + 1 + 1 + 1
    )


def test_several_threads_may_map_at_once(device):
    x, results = random_array(6 * LARGE), {}

    def work(k):
        results[k] = gl.map(lambda c: c * k, x, chunk=LARGE, device=device)

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    gl.release()
    for thread in threads:
        thread.join()
    for k in range(4):
        assert_same(results[k], x * k)


def test_callbacks_see_the_callers_context_variables(device):
    if np.lib.NumpyVersion(np.__version__) < "2.0.0":
        pytest.skip("errstate is per thread before NumPy 2")
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        gl.map(lambda x: x, np.zeros(3), after=lambda y: 1 / y, device=device)


def test_empty_gives_device_arrays_inside_fn_only(device):
    def fn(x):
        a, b = gl.empty_like(x), gl.empty((len(x), 2), "i2")
        assert type(a) is type(b) is type(x) is xp().ndarray
        a[...], b[...] = x, 7
        return a, b

    a, b = gl.map(fn, np.arange(5.0), chunk=2, device=device)
    assert_same(a, np.arange(5.0))
    assert_same(b, np.full((5, 2), 7, "i2"))
    with pytest.raises(RuntimeError, match="only inside fn"):
        gl.map(fn, np.ones(2), before=gl.empty_like, device=device)
    with pytest.raises(RuntimeError, match="inside fn, before or after"):
        gl.current()


def lengths(x, **options):
    seen = []
    gl.map(lambda c: seen.append(len(c)), x, **options)
    return seen


def test_auto_chunks_depend_on_neither_the_device_nor_the_depth_nor_the_layout(device):
    x = np.zeros((30_000, 301), "f4")
    assert len(expected := lengths(x, device="cpu")) > 1
    assert lengths(np.asfortranarray(x), device=device, depth=2, workers=3) == expected


def test_auto_chunks_respect_multiple_of_and_the_scales_denominator():
    *full, _ = lengths(
        np.zeros(100_000), memory="100kB", multiple_of=7, scale=Fraction(1, 3), after=lambda _: None
    )
    assert len(set(full)) == 1
    assert full[0] % 21 == 0


@pytest.mark.parametrize("growth", [1, 6])
@pytest.mark.parametrize("chunk", ["auto", 50_000])
def test_memory_bounds_the_device_memory_in_use(chunk, growth):
    x, budget = np.ones(2_000_000), 8 << 20
    Sim.set_memory(16 << 30)
    before = Sim.census()["used"]
    y = gl.map(lambda c: c.repeat(growth), x, chunk=chunk, memory="8MiB", depth=50, device="sim")
    assert y.sum() == len(x) * growth
    assert Sim.census()["peak"] - before <= budget


def test_an_array_larger_than_the_card_goes_through():
    Sim.set_memory(8 << 20)
    gl.release()
    x = random_array(4_000_000)
    assert_same(gl.map(lambda c: c + 1, x, memory="4MiB", device="sim"), x + 1)


@pytest.mark.slow
def test_more_than_two_to_the_31_elements(device):
    x = np.zeros(2**31 + 1000, "u1")
    x[-1000:] = np.arange(1000) % 200
    y = gl.map(lambda c: c + 1, x, chunk=len(x) if device == "cuda" else "auto", device=device)
    assert (y.shape, int(y[:-1000].min()), int(y[:-1000].max())) == (x.shape, 1, 1)
    assert_same(y[-1000:], x[-1000:] + 1)


def test_npy_files_and_memmaps_go_in_and_out(device, tmp_path):
    x = np.asfortranarray(random_array((LARGE, 3), ">f4"))
    np.save(tmp_path / "x.npy", x)
    y = gl.map(
        lambda c: c * 2,
        tmp_path / "x.npy",
        out=str(tmp_path / "y.npy"),
        chunk=LARGE // 3,
        device=device,
    )
    assert np.array_equal(y[:], x * 2)
    mapped = np.load(tmp_path / "y.npy", mmap_mode="r+")
    gl.map(lambda c: c + 1, mapped, out=mapped, halo=1, chunk=LARGE // 3, device=device)
    assert np.array_equal(np.load(tmp_path / "y.npy"), x * 2 + 1)


@pytest.mark.parametrize(
    ("option", "terminal", "patience", "shown"),
    [
        ("auto", True, 0, True),
        ("auto", True, 1000, False),
        ("auto", False, 0, False),
        (True, False, 1000, True),
        (False, True, 0, False),
    ],
)
def test_the_bar_shows_when_asked_or_after_a_while_on_a_terminal(
    monkeypatch, capsys, option, terminal, patience, shown
):
    monkeypatch.setattr(progress, "_PATIENCE", patience)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    gl.map(lambda x: x, np.ones(8), chunk=2, progress=option, device="cpu")
    out, err = capsys.readouterr()
    assert (out, "100%" in err) == ("", shown)


@pytest.mark.parametrize("error", [OSError(5, "Input/output error"), BrokenPipeError()])
def test_a_run_outlives_the_terminal_of_its_bar(monkeypatch, capsys, error):
    def write(_):
        raise error

    monkeypatch.setattr("sys.stderr.write", write)
    monkeypatch.setattr("rich.console.Console.on_broken_pipe", lambda _: pytest.fail("It exits."))
    assert gl.map(np.negative, np.ones(8), chunk=2, progress=True, device="cpu").sum() == -8
