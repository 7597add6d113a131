import gc
import inspect
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from support import PATIENCE, assert_same, notes, random_array, wait_until

import gapless as gl
from gapless._persistent import lifetime

FOUR = gl.Spec(4, "f4")


def twice(x, y):
    for i in gl.spread(len(y)):
        y[i] = 2 * x[i]


def requests(count, length=4):
    return np.random.default_rng(0).integers(-(2**40), 2**40, (count, length))


@pytest.mark.parametrize(
    ("length", "size"),
    [(3, {}), (500, {"blocks": 3}), (700, {"threads": 33}), (5001, {"blocks": 4, "threads": 64})],
)
def test_every_answer_is_the_plain_loops(summing, length, size):
    xs, kernel = requests(40, length), summing(length, **size)
    assert_same(np.array([kernel(x) for x in xs]), np.cumsum(xs, 0))


def test_several_arrays_of_any_shape_and_dtype_travel(make):
    def step(image, flags, scale, nothing, turned, count, wave):
        for i in gl.spread(3):
            for j in range(5):
                turned[j, i] = image[i, j]
        for _ in gl.spread(1):
            count[()] = len(nothing) + (1 if flags[0] else 0) + (2 if flags[2] else 0)
            wave[0] = scale[()] * 1j

    kernel = make(
        step,
        inputs=(gl.Spec((3, 5), "u1"), gl.Spec(3, "?"), gl.Spec((), "f8"), gl.Spec(0, "i2")),
        outputs=(gl.Spec((5, 3), "i2"), gl.Spec((), "u8"), gl.Spec(1, "c16")),
    )
    image = random_array((3, 5), "u1")
    turned, count, wave = kernel(image, [False, True, True], 1.5, np.empty(0, "i2"))
    assert_same(turned, image.T.astype("i2"))
    assert_same(count, np.array(2, "u8"))
    assert_same(wave, np.array([1.5j]))


def test_a_barrier_lets_every_block_read_what_the_others_wrote(make):
    def step(x, y, copy):
        for i in gl.spread(len(x)):
            copy[i] = x[i]
        gl.barrier()
        for i in gl.spread(len(y)):
            y[i] = copy[len(y) - 1 - i]

    spec, state = gl.Spec(512, "i8"), {"copy": np.zeros(512, "i8")}
    kernel = make(step, inputs=spec, outputs=spec, state=state, blocks=16, threads=32)
    xs = requests(100, 512)
    assert_same(np.array(list(kernel.map(xs))), xs[:, ::-1])


def test_set_applies_to_later_requests_and_get_reflects_earlier_ones(make):
    def step(y, *, gain, calls, table):
        for i in gl.spread(len(y)):
            calls[i] += 1
            y[i] = gain * table[i, 1]

    tables = random_array((2, 300, 7), "f8")
    state = {"table": np.asfortranarray(tables[0], ">f8"), "calls": np.zeros(300, "i4"), "gain": 2}
    kernel = make(step, inputs=(), outputs=gl.Spec(300, "f8"), state=state, blocks=2)
    before = [kernel.submit() for _ in range(5)]
    kernel.set(gain=2**40, table=tables[1])
    after = [kernel.submit() for _ in range(5)]
    assert_same(kernel.get("calls"), np.full(300, 10, "i4"))
    assert_same(kernel.get("gain"), np.int64(2**40))
    assert_same(kernel.get("table"), tables[1])
    for tickets, expected in ((before, 2 * tables[0]), (after, 2**40 * tables[1])):
        for ticket in tickets:
            assert_same(ticket.result(), expected[:, 1])
    assert not state["calls"].any()


@pytest.mark.parametrize("make", ["interpreted"], indirect=True)
def test_a_value_that_was_got_is_not_changed_by_later_calls(summing):
    kernel = summing()
    before = kernel.get("total")
    kernel.set(total=[1, 2, 3, 4])
    assert (before.tolist(), kernel.get("total").tolist()) == ([0] * 4, [1, 2, 3, 4])


def test_state_larger_than_a_piece_arrives_whole(make, monkeypatch):
    monkeypatch.setattr(lifetime, "_LOAD_PIECE", 1024)
    table = random_array(5001, "u1")
    kernel = make(lambda table: None, inputs=(), outputs=(), state={"table": table})
    assert_same(kernel.get("table"), table)


def test_more_tickets_than_depth_each_get_their_own_answer_as_tags_wrap(summing, monkeypatch):
    monkeypatch.setattr(lifetime, "FIRST_SEQUENCE", 2**32 - 20)
    xs, kernel = requests(50), summing(depth=3)
    tickets = [kernel.submit(x) for x in xs]
    del tickets[7]
    expected = np.delete(np.cumsum(xs, 0), 7, 0)
    assert_same(np.array([ticket.result() for ticket in reversed(tickets)]), expected[::-1])
    assert all(ticket.done() for ticket in tickets)
    assert tickets[0].result() is tickets[0].result()


def test_several_threads_each_get_their_own_answers(make):
    kernel = make(twice, inputs=FOUR, outputs=FOUR, depth=2, max_stay=1e-3)
    xs = random_array((4, 100, 4), "f4")

    def send(rows):
        return [*map(kernel, rows[:50]), *kernel.map(rows[50:])]

    with ThreadPoolExecutor(4) as pool:
        assert_same(np.array(list(pool.map(send, xs))), 2 * xs)


def test_a_step_that_raises_fails_its_request_and_the_kernel_goes_on(make):
    def step(x, y):
        if x[0] < 0:
            raise ArithmeticError("negative")
        for i in gl.spread(len(y)):
            y[i] = x[i]

    kernel = make(step, inputs=FOUR, outputs=FOUR, blocks=2)
    bad, good = kernel.submit([-1, 0, 0, 0]), kernel.submit([1, 2, 3, 4])
    for ask in (bad.result, bad.result, lambda: kernel([-1, 0, 0, 0])):
        with pytest.raises(
            (ArithmeticError, RuntimeError), match=r"negative|raised an exception on"
        ):
            ask()
    assert good.result().tolist() == [1, 2, 3, 4]


def test_a_failed_ticket_raises_each_time_and_does_not_keep_its_caller_alive(interpreted):
    class Saturated(Exception):
        def __init__(self, actuator):
            super().__init__(f"actuator {actuator}")
            self.actuator = actuator

    def step():
        raise Saturated(7)

    def caller():
        ticket, local = kernel.submit(), np.ones(1)
        for _ in range(3):
            with pytest.raises(Saturated, match=r"^actuator 7\nraised in the step") as caught:
                ticket.result()
            assert caught.value.actuator == 7
        return weakref.ref(local)

    with gl.Persistent(step, inputs=(), outputs=(), device="cpu") as kernel:
        local = caller()
        gc.collect()
        assert local() is None


def test_a_step_that_could_not_be_called_gives_no_stale_answer(doubler, monkeypatch):
    def exhausted(signature):
        raise MemoryError

    doubler([1, 2, 3, 4])
    with monkeypatch.context() as patch:
        patch.setattr(inspect.Signature, "bind_partial", exhausted)
        ticket = doubler.submit([5, 6, 7, 8])
        doubler.close()
    with pytest.raises(MemoryError):
        ticket.result()


def test_on_the_cpu_a_stray_index_is_the_steps_own_exception():
    def step(x, y):
        y[4] = x[0]

    with (
        gl.Persistent(step, inputs=FOUR, outputs=FOUR, device="cpu") as kernel,
        pytest.raises(IndexError) as caught,
    ):
        kernel(np.ones(4, "f4"))
    assert "in the step" in notes(caught.value)


@pytest.fixture
def doubler(interpreted):
    with gl.Persistent(twice, inputs=FOUR, outputs=FOUR, device="cpu") as kernel:
        yield kernel


@pytest.mark.parametrize(
    "x",
    [
        np.arange(8, dtype="f4")[::-2],
        np.arange(4, dtype=">f4"),
        np.arange(4, dtype="i2"),
        np.frombuffer(bytes(range(17)), "f4", 4, 1),
        np.broadcast_to(np.float32(3), 4),
        [1, 2.5, 3, 4],
        [np.float32(1.5), 0.5, 0, True],
        list(np.arange(4, dtype="i2")),
        [np.int8(1), np.float32(0.5), np.int8(2), np.int8(3)],
        [2**70, 0, 0, 0],
        range(4),
    ],
)
def test_any_layout_and_any_safe_dtype_is_taken(doubler, x):
    assert_same(doubler(x), 2 * np.asarray(x, "f4"))


@pytest.mark.parametrize(
    ("arrays", "error", "words"),
    [
        ([np.ones(5, "f4")], ValueError, r"shape \(5,\).*\(4,\)"),
        ([np.ones((2, 2), "f4")], ValueError, r"shape \(2, 2\)"),
        ([np.ones(4)], TypeError, "float64.*safely.*float32"),
        ([np.ones(4, "i4")], TypeError, "int32"),
        ([np.ones(4, "M8[s]")], TypeError, "datetime"),
        ([np.ma.ones(4, "f4")], TypeError, "masked"),
        ([[1e300, 0, 0, 0]], ValueError, "out of the range"),
        ([[np.ma.ones((), "f4"), 0, 0, 0]], TypeError, "masked"),
        ([[np.float64(1), 0, 0, 0]], TypeError, "float64.*safely"),
        ([list(np.ones(4))], TypeError, "float64.*safely"),
        ([[[1, 2], 0, 0, 0]], TypeError, "no array"),
        ([[1j, 0, 0, 0]], TypeError, "complex"),
        ([None], TypeError, "None"),
        ([], TypeError, "has 0 arrays"),
        ([np.ones(4, "f4")] * 2, TypeError, "has 2 arrays"),
    ],
)
def test_a_wrong_request_is_refused_and_the_kernel_goes_on(doubler, arrays, error, words):
    for send in (doubler, doubler.submit):
        with pytest.raises(error, match=words):
            send(*arrays)
    assert doubler([1, 2, 3, 4]).tolist() == [2, 4, 6, 8]


def copy(x, y):
    for i in gl.spread(len(y)):
        y[i] = x[i]


def test_integers_are_taken_for_doubles_only_if_none_is_rounded():
    pair = gl.Spec(2, "f8")
    with gl.Persistent(copy, inputs=pair, outputs=pair, device="cpu") as kernel:
        assert kernel(np.array([-(2**53), 2**60])).tolist() == [-(2**53), 2**60]
        for times in (np.array([0, 2**53 + 1]), np.array([0, 2**64 - 1], "u8")):
            for request in (times, list(times)):
                with pytest.raises(TypeError, match=r"int64.*safely.*float64"):
                    kernel(request)


def test_pythons_integers_are_taken_over_the_whole_range():
    pair = gl.Spec(2, "u8")
    with gl.Persistent(copy, inputs=pair, outputs=pair, device="cpu") as kernel:
        assert kernel([2**64 - 1, 0]).tolist() == [2**64 - 1, 0]
        for outside in ([2**64, 0], [0, -1]):
            with pytest.raises(ValueError, match="out of the range of uint64"):
                kernel(outside)


def test_a_fraction_for_a_state_that_began_as_an_integer_is_refused_with_the_fix():
    def step(x, y, gain):
        y[0] = gain

    with (
        gl.Persistent(step, inputs=FOUR, outputs=FOUR, state={"gain": 1}, device="cpu") as kernel,
        pytest.raises(TypeError, match="Give its first value in state that dtype"),
    ):
        kernel.set(gain=0.5)


def test_the_exceptions_of_dropped_tickets_do_not_pile_up(monkeypatch):
    class Failure(Exception):
        pass

    def step(x, y):
        raise Failure

    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    with gl.Persistent(step, inputs=FOUR, outputs=FOUR, device="cpu") as kernel:
        first = kernel.submit(range(4))
        for _ in range(3000):
            kernel.submit(range(4))
        with pytest.raises(Failure):
            kernel(range(4))
        assert sum(type(one) is Failure for one in gc.get_objects()) < 1100
        with pytest.raises(RuntimeError, match="The step raised"):
            first.result()


def test_out_is_filled_and_returned_even_if_it_is_the_input(doubler):
    x = np.ones(4, "f4")
    assert doubler(x, out=x) is x
    assert x.tolist() == [2, 2, 2, 2]


def test_out_may_be_a_subclass_of_ndarray(doubler, tmp_path):
    out = np.memmap(tmp_path / "out", "f4", "w+", shape=4)
    assert doubler(np.ones(4, "f4"), out=out) is out
    assert out.tolist() == [2, 2, 2, 2]


def test_a_tuple_of_outputs_takes_and_gives_tuples(interpreted):
    with gl.Persistent(twice, inputs=(FOUR,), outputs=(FOUR,), device="cpu") as kernel:
        x, out = np.ones(4, "f4"), (np.zeros(4, "f4"),)
        assert kernel(x, out=out) is out
        ((y,),) = kernel.map([(x,)])
        assert out[0].tolist() == y.tolist() == [2, 2, 2, 2]
        with pytest.raises(TypeError, match="tuple of 1"):
            kernel(x, out=x)
        with pytest.raises(TypeError, match="no tuple"):
            list(kernel.map([x]))


@pytest.mark.parametrize(
    "out",
    [
        np.zeros(5, "f4"),
        np.zeros(4),
        np.zeros(8, "f4")[::2],
        np.frombuffer(bytes(16), "f4"),
        [0] * 4,
    ],
)
def test_a_wrong_out_is_refused_before_the_request_is_sent(interpreted, out):
    seen = []
    with (
        gl.Persistent(lambda y: seen.append(1), inputs=(), outputs=FOUR, device="cpu") as kernel,
        pytest.raises((TypeError, ValueError), match="out for output 0"),
    ):
        kernel(out=out)
    assert not seen


def test_an_unknown_keyword_is_refused(doubler):
    with pytest.raises(TypeError, match="only keyword is out"):
        doubler(x=np.ones(4, "f4"))


def test_map_copies_a_refilled_buffer_and_raises_after_the_answers_before(doubler):
    def source():
        x = np.empty(4, "f4")
        for index in range(40):
            x[:] = index
            yield x
        raise KeyError("dry")

    ys = []
    with pytest.raises(KeyError, match="dry"):
        ys.extend(doubler.map(source()))
    assert [y[0] for y in ys] == list(range(0, 80, 2))


def test_a_refused_set_changes_nothing(interpreted):
    state = {"small": np.int8(1), "table": np.ones(2, "f4")}
    with gl.Persistent(
        lambda small, table: None, inputs=(), outputs=(), state=state, device="cpu"
    ) as kernel:
        for wrong in ({"small": 300}, {"small": 0.5}, {"tabel": 1}, {"small": [1]}):
            with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
                kernel.set(table=[5, 5], **wrong)
        assert kernel.get("table").tolist() == [1, 1]
        assert kernel() == ()


def test_a_request_waits_while_depth_are_open(interpreted):
    go = threading.Event()

    def step(x, y):
        go.wait(PATIENCE)
        y[:] = x

    with (
        gl.Persistent(step, inputs=FOUR, outputs=FOUR, depth=2, device="cpu") as kernel,
        ThreadPoolExecutor(1) as pool,
    ):
        tickets = [kernel.submit([value] * 4) for value in (1, 2)]
        third = pool.submit(kernel.submit, [3] * 4)
        held_up = not wait([third], 0.05).done
        go.set()
        assert held_up
        assert [ticket.result()[0] for ticket in (*tickets, third.result())] == [1, 2, 3]


def test_a_submitted_request_runs_though_nobody_waits_for_it(interpreted):
    ran = threading.Event()
    with gl.Persistent(
        lambda: ran.set(), inputs=(), outputs=(), max_stay=1e-9, device="cpu"
    ) as kernel:
        wait_until(lambda: kernel._lifetime.mailbox.absent)
        kernel.submit()
        assert ran.wait(PATIENCE)


def test_submit_returns_while_the_step_runs_and_a_late_result_spoils_nothing(interpreted):
    go = threading.Event()

    def step(x, y):
        go.wait(PATIENCE)
        y[:] = x

    with gl.Persistent(step, inputs=FOUR, outputs=FOUR, timeout=None, device="cpu") as kernel:
        ticket = kernel.submit([1, 2, 3, 4])
        assert not ticket.done()
        with pytest.raises(gl.Timeout, match="still open"):
            ticket.result(timeout=0.01)
        with pytest.raises(ValueError, match="timeout=-1"):
            ticket.result(-1)
        go.set()
        assert ticket.result().tolist() == [1, 2, 3, 4]
