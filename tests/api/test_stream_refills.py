"""A source may refill a buffer inside objects that pass uncopied: it then waits for each item."""

import asyncio
import gc
import itertools
import mmap
import queue
import signal
import threading
import types

import numpy as np
import pytest
from support import PATIENCE

import gapless as gl
from gapless._diagnosis import run_rules
from gapless._diagnosis.readers import files
from gapless._engine import intake, pace, stage
from gapless._frameworks import buffers

COUNT = 20
NUMBERS = list(range(COUNT))
REFUSAL = r"inside a Frame has changed.*Give each one a copy"


class Frame:
    def __init__(self, data):
        self.data = data


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    monkeypatch.setattr(pace, "_LONGEST_PAUSE", 2 * PATIENCE)


def same(value):
    return value


def data(frame):
    return frame.data


def first(frame):
    return int(frame.data[0])


def refilled(wrap=Frame, buffer=None, numbers=NUMBERS):
    buffer = np.zeros(6) if buffer is None else buffer
    for number in numbers:
        buffer[0] = number
        yield wrap(buffer)


def one_object():
    frame = Frame(np.zeros(6))
    return refilled(lambda _: frame, frame.data)


def one_object_with_new_arrays():
    frame = Frame(None)
    for number in NUMBERS:
        frame.data = np.full(6, number)
        yield frame


def borrowed():
    return np.frombuffer(mmap.mmap(-1, 48))


def one_object_around_borrowed_memory():
    frame = Frame(borrowed())
    return refilled(lambda _: frame, frame.data)


def ring(size, wrap=Frame, make=lambda: np.zeros(6), numbers=NUMBERS):
    for number, buffer in zip(numbers, itertools.cycle([make() for _ in range(size)])):
        buffer[0] = number
        yield wrap(buffer)


def ring_of_objects(size, replace=False, numbers=NUMBERS):
    for number, frame in zip(numbers, itertools.cycle([Frame(np.zeros(6)) for _ in range(size)])):
        frame.data = np.zeros(6) if replace else frame.data
        frame.data[0] = number
        yield frame


def data_arrays():
    return refilled(pytest.importorskip("xarray").DataArray)


SOURCES = {
    "new objects": refilled,
    "namespaces": lambda: refilled(lambda b: types.SimpleNamespace(data=b[:3])),
    "DataArrays": data_arrays,
    "one object": one_object,
    "one object with new arrays": one_object_with_new_arrays,
    "borrowed": lambda: refilled(lambda b: Frame(b[:]), borrowed()),
    "one object around borrowed": one_object_around_borrowed_memory,
    "two buffers": lambda: ring(2),
    "five buffers": lambda: ring(5),
    "five borrowed buffers": lambda: ring(5, lambda b: Frame(b[:]), borrowed),
    "five objects": lambda: ring_of_objects(5),
    "five objects with new arrays": lambda: ring_of_objects(5, replace=True),
    "after a skip each": lambda: itertools.chain.from_iterable(
        (each, gl.SKIP) for each in refilled()
    ),
}


class Counted:
    """An iterator that tells when it has given so many items."""

    def __init__(self, items, count):
        self._items, self._left, self.reached = iter(items), count, threading.Event()

    def __iter__(self):
        return self

    def __next__(self):
        item, self._left = next(self._items), self._left - 1
        if not self._left:
            self.reached.set()
        return item


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("reader", ["before", "fn", "after", "consumer"])
def test_each_stage_sees_the_plain_loops_values(device, source, reader):
    stages = {"fn": same, "consumer": same, reader: first}
    fn, consumer = stages.pop("fn"), stages.pop("consumer")
    results = gl.stream(fn, SOURCES[source](), **stages, device=device)
    assert [consumer(y) for y in results] == NUMBERS


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    "options",
    [{}, {"workers": 3}, {"batch": 4}, {"batch": 4, "depth": 1}, {"on_full": "drop_oldest"}],
    ids=str,
)
def test_before_may_take_the_array_out(device, source, options):
    if "five" in source and "on_full" in options:
        pytest.skip("some are dropped before the ring has gone round")
    results = gl.stream(same, SOURCES[source](), before=data, device=device, **options)
    assert [int(y[0]) for y in results] == NUMBERS


@pytest.mark.parametrize("kind", ["bytearray", "tensor"])
def test_other_buffers_are_seen(kind):
    buffer = bytearray(6) if kind == "bytearray" else pytest.importorskip("torch").zeros(6)
    assert list(gl.stream(first, refilled(buffer=buffer), device="cpu")) == NUMBERS


@pytest.mark.parametrize("is_one_object", [True, False])
def test_a_tensor_around_an_array_is_waited_for(is_one_object):
    frame = Frame(pytest.importorskip("torch").from_numpy(np.zeros(6)))
    source = refilled((lambda _: frame) if is_one_object else Frame, frame.data)
    assert [first(y) for y in gl.stream(same, source, device="cpu")] == NUMBERS


@pytest.mark.parametrize("size", [10, 2**24])
def test_a_view_of_an_array_that_was_resized_is_not_read(size, monkeypatch):
    buffer, read = np.zeros(2**23, "u1"), []

    def source():
        yield Frame(buffer[:])
        buffer.resize(size, refcheck=False)
        read.clear()
        yield Frame(buffer[:])

    def note(view, count):
        read.append(view[-1:].ctypes.data - buffer.ctypes.data)
        return b""

    monkeypatch.setattr(buffers, "_read", note)
    gl.stream(lambda frame: None, source(), device="cpu").run()
    assert all(0 <= offset < size for offset in read)


def test_a_sample_of_large_records_is_small():
    records = np.zeros(1000, [("image", "u2", (32, 32))])
    assert 0 < len(buffers.sample_of(records)) < records.nbytes / 100


def test_a_change_in_one_pixel_is_seen():
    image = np.zeros(100_000)
    source = refilled(lambda _: Frame(image), image[7:])
    assert list(gl.stream(lambda frame: int(frame.data[7]), source, device="cpu")) == NUMBERS


@pytest.mark.parametrize("before", [same, lambda frame: lambda: frame], ids=["same", "closure"])
def test_an_object_that_before_passes_on_is_waited_for(device, before):
    results = gl.stream(same, refilled(), before=before, device=device)
    assert [first(y() if callable(y) else y) for y in results] == NUMBERS


def test_before_may_replace_the_array_in_its_object(device):
    def double(frame):
        frame.data = frame.data * 2
        return frame

    results = gl.stream(first, refilled(), before=double, device=device)
    assert list(results) == [2 * n for n in NUMBERS]


def test_the_first_frames_may_be_blank_or_missing(device):
    numbers = [0] * 5 + NUMBERS
    source = itertools.chain([gl.SKIP] * 20, [None], refilled(numbers=numbers))
    assert [first(y) for y in gl.stream(same, source, device=device) if y] == numbers
    results = gl.stream(same, refilled(numbers=numbers), before=first, batch=30, device=device)
    assert list(results) == numbers


def test_a_masked_array_may_reach_before_beside_an_object(device):
    source = refilled(lambda b: (np.ma.zeros(2), Frame(b)))
    results = gl.stream(same, source, before=lambda item: first(item[1]), device=device)
    assert list(results) == NUMBERS


def test_prefetch_and_a_stream_of_a_stream(device):
    assert [first(y) for y in gl.prefetch(refilled(), device=device)] == NUMBERS
    for options in ({"after": first}, {"before": first}, {"before": first, "batch": 3}):
        inner = gl.prefetch(refilled(), device=device)
        assert list(gl.stream(same, inner, device=device, **options)) == NUMBERS


def test_reduce(device):
    total = gl.reduce(lambda x: x * x, refilled(), before=data, device=device)
    assert total[0] == sum(n * n for n in NUMBERS)
    assert gl.reduce(first, one_object(), device=device) == sum(NUMBERS)


def test_async_for(device):
    async def take():
        found = []
        async for frame in gl.stream(same, refilled(), device=device):
            await asyncio.sleep(0)
            found.append(first(frame))
        return found

    assert asyncio.run(asyncio.wait_for(take(), PATIENCE)) == NUMBERS


def test_a_recording(device, tmp_path):
    path = tmp_path / "out.npy"
    gl.stream(same, refilled(), after=data, out=path, device=device).run()
    assert np.load(path)[:, 0].tolist() == NUMBERS


def test_later_items_overlap_once_before_has_taken_the_array_out(device):
    source = Counted(refilled(), 5)
    with gl.stream(same, source, before=data, device=device) as results:
        next(results)
        assert source.reached.wait(PATIENCE)


def test_the_source_goes_on_for_a_consumer_that_was_away(device, monkeypatch):
    idle, read_on = threading.Event(), intake.Intake.read_on
    monkeypatch.setattr(intake.Intake, "read_on", lambda self: (read_on(self), idle.set())[0])
    found = []
    for frame in gl.stream(lambda frame: idle.clear() or frame, refilled(), device=device):
        assert idle.wait(PATIENCE)
        found.append(first(frame))
    assert found == NUMBERS


def accumulate(item):
    item[1].data += 1


SHARED = Frame(np.arange(6.0))
MAPPED = Frame(borrowed())
RIGHT = {
    "new arrays": (3, lambda n: Frame(np.full(6, n)), same),
    "constant": (8, lambda n: Frame(SHARED.data), same),
    "constant beside an array": (3, lambda n: (np.ones(2), SHARED), same),
    "borrowed constant": (3, lambda n: (np.ones(2), MAPPED), same),
    "bytes": (0, lambda n: Frame(np.frombuffer(b"constant")), same),
    "accumulator": (8, lambda n: (n, SHARED), accumulate),
}


@pytest.mark.parametrize("program", RIGHT)
def test_a_source_that_refills_nothing_is_soon_read_ahead(device, program):
    waited, make, fn = RIGHT[program]
    source = Counted(map(make, NUMBERS), waited + 5)
    with gl.stream(fn, source, device=device) as results:
        for _ in range(waited + 1):
            next(results)
        assert source.reached.wait(PATIENCE)


@pytest.mark.parametrize("make", [same, lambda tensor: tensor.numpy()], ids=["tensor", "array"])
def test_a_configuration_may_hold_what_a_tensor_shares_with_numpy(make):
    config = Frame(make(pytest.importorskip("torch").from_numpy(np.ones(3))))
    source = Counted(((n, config) for n in NUMBERS), 13)
    with gl.stream(same, source, device="cpu") as results:
        list(itertools.islice(results, 9))
        assert source.reached.wait(PATIENCE)


def test_a_buffer_that_fn_has_let_go_may_come_again(device, monkeypatch):
    monkeypatch.setattr(pace, "_SHORT_WAIT", -1)
    resumed, freed, seen = threading.Event(), threading.Event(), threading.Event()

    def frames():
        buffer = np.zeros(6)  # stands for the memory that an allocator gives out twice
        yield Frame(buffer)
        resumed.set()
        assert freed.wait(PATIENCE)
        buffer[0] = 1
        yield Frame(buffer)
        seen.set()

    def fn(batch):
        assert resumed.wait(PATIENCE)
        (frame,) = batch
        number, frame.data = first(frame), None
        freed.set()
        assert seen.wait(PATIENCE)
        return [number]

    assert list(gl.stream(fn, frames(), batch=4, wait=0, device=device)) == [0, 1]


@pytest.mark.parametrize("options", [{}, {"before": same}, {"depth": 1}], ids=["", "before", "1"])
@pytest.mark.parametrize(
    "source",
    [
        refilled,
        one_object,
        one_object_with_new_arrays,
        SOURCES["borrowed"],
        lambda: enumerate(one_object()),
        lambda: ring(3),
        lambda: ring(3, make=borrowed),
        lambda: enumerate(ring_of_objects(3)),
    ],
)
def test_objects_in_a_batch_are_refused_before_any_result(device, source, options):
    results = gl.stream(same, source(), batch=4, device=device, **options)
    with pytest.raises(ValueError, match=REFUSAL):
        next(results)


@pytest.mark.parametrize("options", [{"batch": 4}, {"on_full": "drop_oldest"}], ids=str)
def test_the_camera_may_be_in_every_item_beside_a_copy(device, options):
    source = Counted(((each.data.copy(), each) for each in one_object()), COUNT)
    with gl.stream(lambda item: item[0], source, device=device, **options) as results:
        found = [int(next(results)[0]) for _ in range(4)]
        assert source.reached.wait(PATIENCE)
        assert [*found, *(int(y[0]) for y in results)][-1] == COUNT - 1


def test_a_frame_may_name_its_camera_and_still_be_dropped(device):
    frames = (types.SimpleNamespace(data=each.data.copy(), camera=each) for each in one_object())
    source = Counted(frames, COUNT)
    with gl.stream(first, source, on_full="drop_oldest", device=device) as results:
        found = list(itertools.islice(results, 4))
        assert source.reached.wait(PATIENCE)
        assert [*found, *results][-1] == COUNT - 1


@pytest.mark.parametrize(
    "options", [{}, {"batch": 4, "wait": 0.001}, {"on_full": "drop_oldest"}], ids=str
)
def test_a_source_may_wait_for_each_answer(device, options):
    answered = threading.Semaphore(0)

    def source():
        for frame in refilled():
            yield frame
            assert answered.acquire(timeout=PATIENCE)

    for number, frame in enumerate(gl.stream(same, source(), device=device, **options)):
        assert first(frame) == number
        answered.release()
    assert number == COUNT - 1


def test_a_dropping_source_does_not_wait_long_for_its_first_item(device, monkeypatch):
    monkeypatch.setattr(pace, "_LONGEST_PAUSE", 0.01)
    source = Counted((Frame(np.full(2, n)) for n in NUMBERS), COUNT)

    def fn(frame):
        assert source.reached.wait(PATIENCE)
        return first(frame)

    assert list(gl.stream(fn, source, on_full="drop_oldest", device=device))[-1] == COUNT - 1


@pytest.mark.parametrize("ending", ["close", "drop", "interrupt"])
def test_a_source_that_waits_is_closed(device, ending, no_leaks):
    closed = threading.Event()

    def source():
        try:
            yield from refilled()
        finally:
            closed.set()

    def fn(frame):
        if first(frame) == 3:
            signal.raise_signal(signal.SIGINT)

    results = gl.stream(fn, source(), device=device)
    assert list(itertools.islice(results, 3)) == [None] * 3
    if ending == "interrupt":
        with pytest.raises(KeyboardInterrupt):
            next(results)
    elif ending == "close":
        results.close()
    else:
        del results
    assert closed.wait(PATIENCE)


@pytest.mark.parametrize("refills", [True, False])
def test_a_trace_says_why_the_source_waits(refills, tmp_path):
    with gl.trace() as trace:
        source = refilled(Frame if refills else lambda b: Frame(b.copy()))
        gl.stream(first, source, device="cpu").run()
    trace.save(tmp_path / "trace.json")
    for report in (trace.report(), run_rules.report_on(*files.load(tmp_path / "trace.json"))):
        assert ("refilled-source" in [each.code for each in report.findings]) == refills


@pytest.fixture
def resting(monkeypatch):
    """Return a function that waits until the reader has read as far ahead as it may."""
    changed, state = threading.Condition(), {"idle": False, "ended": False}
    read_on, note_through = intake.Intake.read_on, intake.Intake.note_through

    def reading(self):
        through = self.pace and self.pace.through
        more = read_on(self)
        with changed:
            state["idle"], state["ended"] = through == (self.pace and self.pace.through), not more
            changed.notify_all()
        return more

    def noting(self, index):
        with changed:
            if self.threads and self.pace is not None and self.pace.through != index:
                state["idle"] = False
            note_through(self, index)

    def wait():
        with changed:
            assert changed.wait_for(lambda: state["idle"] or state["ended"], PATIENCE)

    monkeypatch.setattr(intake.Intake, "read_on", reading)
    monkeypatch.setattr(intake.Intake, "note_through", noting)
    return wait


MANY = list(range(60))


@pytest.mark.parametrize("size", [2, 3, 4, 7, 12])
def test_a_slow_consumer_of_a_ring_may_look_back_a_frame(device, size, resting):
    def pairs(frames, pause):
        return [(pause(), first(a), first(b)) for a, b in itertools.pairwise(frames)]

    results = gl.stream(same, ring(size, numbers=MANY), depth=16, device=device)
    found, plain = pairs(results, resting), pairs(ring(size, numbers=MANY), lambda: None)
    # As a larger ring first goes round, its first frame is gone while the second is in use.
    assert found[size > 3 :] == plain[size > 3 :]


def test_a_large_ring_is_still_read_ahead(device):
    source = Counted(ring(12, numbers=MANY), 35)
    with gl.stream(first, source, device=device) as results:
        assert list(itertools.islice(results, 31)) == MANY[:31]
        assert source.reached.wait(PATIENCE)


def test_the_first_rounds_of_a_ring_may_be_blank(device, resting):
    numbers = [0] * 12 + MANY
    results = gl.stream(same, ring(5, numbers=numbers), device=device)
    assert [resting() or first(y) for y in results] == numbers


def test_a_ring_may_go_with_tables_that_take_turns(device, resting):
    tables = itertools.cycle([Frame(np.zeros(2)), Frame(np.ones(2))])
    source = zip(ring(30, numbers=MANY), tables, strict=False)
    results = gl.stream(same, source, depth=40, device=device)
    assert [resting() or first(y) for y, _ in results] == MANY


def test_a_ring_may_skip_frames(device, resting):
    source = (each if first(each) % 7 < 3 else gl.SKIP for each in ring(4, numbers=MANY))
    found = [resting() or first(y) for y in gl.stream(same, source, depth=16, device=device)]
    assert found == [n for n in MANY if n % 7 < 3]


def test_accumulators_may_take_turns(device):
    sums = [Frame(np.zeros(2)), Frame(np.zeros(2))]
    source = zip(NUMBERS, itertools.cycle(sums))
    gl.stream(lambda b: [accumulate(x) for x in zip(*b, strict=True)], source, batch=4).run()
    gl.stream(accumulate, zip(NUMBERS, itertools.cycle(sums)), device=device).run()
    assert [first(each) for each in sums] == [COUNT, COUNT]


def test_fn_may_accumulate_while_the_second_batch_is_filled(device):
    sums, resumed, added = Frame(np.zeros(2)), threading.Event(), threading.Event()

    def source():
        yield [1], sums
        yield [1, 2], sums
        resumed.set()
        assert added.wait(PATIENCE)
        yield [1, 2], sums

    def fn(batch):
        assert resumed.wait(PATIENCE)
        sums.data += len(batch[1])
        added.set()

    gl.stream(fn, source(), batch=4, device=device).run()
    assert first(sums) == 3


def test_a_pool_gets_back_the_buffer_of_a_frame_that_is_dropped(device):
    pool = queue.Queue()

    class Pooled(Frame):
        def __del__(self):
            pool.put(self.data)

    def source():
        for number in NUMBERS:
            frame = Pooled(pool.get(timeout=PATIENCE))
            frame.data[0] = number
            yield frame

    pool.put(np.zeros(6))
    pool.put(np.zeros(6))
    assert list(gl.stream(first, source(), device=device)) == NUMBERS


@pytest.mark.parametrize("size", [4, 5, 9])
@pytest.mark.parametrize("source", [ring, ring_of_objects])
@pytest.mark.parametrize("options", [{}, {"before": same, "workers": 2}], ids=["", "before"])
def test_a_ring_that_holds_a_batch_waits_for_it(device, source, size, options, resting):
    results = gl.stream(same, source(size, numbers=MANY), batch=4, device=device, **options)
    assert [resting() or first(y) for y in results] == MANY


def test_a_batch_that_is_soon_due_is_waited_for(device):
    results = gl.stream(same, ring(2), batch=4, wait=0.001, device=device)
    assert [first(y) for y in results] == NUMBERS


@pytest.mark.parametrize(
    "options", [{}, {"before": same}, {"batch": 2}], ids=["", "before", "batch"]
)
def test_a_dropping_stream_spoils_no_frame_of_a_ring(device, options):
    source = Counted(enumerate(ring(20, numbers=MANY)), 21)
    results = gl.stream(same, source, on_full="drop_oldest", device=device, **options)
    found = []
    for n, y in results:
        assert len(found) < 4 or source.reached.wait(PATIENCE)
        found.append((n, first(y)))
    assert all(n == number for n, number in found)
    assert found[-1][0] == MANY[-1]


@pytest.mark.parametrize("options", [{"after": same}, {"batch": 4}], ids=["after", "batch"])
@pytest.mark.parametrize("size", [4, 12])
def test_a_stream_of_a_stream_of_a_ring(device, options, size, resting):
    inner = gl.prefetch(ring(size, numbers=MANY), device=device)
    results = gl.stream(same, inner, device=device, **options)
    assert [resting() or first(y) for y in results] == MANY


@pytest.mark.parametrize("source", ["new objects", "one object", "borrowed", "five buffers"])
@pytest.mark.parametrize("options", [{}, {"depth": 1}, {"before": same}, {"before": data}])
def test_an_async_source_waits_as_an_iterator_does(device, source, options):
    async def frames():
        for frame in SOURCES[source]():
            yield frame

    async def take():
        found = []
        async for y in gl.stream(same, frames(), device=device, **options):
            await asyncio.sleep(0)
            found.append(first(y) if isinstance(y, Frame) else int(y[0]))
        return found

    assert asyncio.run(asyncio.wait_for(take(), PATIENCE)) == NUMBERS


@pytest.mark.parametrize("source", SOURCES)
def test_before_waits_as_a_source_does(device, source):
    frames = (each for each in SOURCES[source]() if each is not gl.SKIP)
    results = gl.stream(same, NUMBERS, before=lambda _: next(frames), after=same, device=device)
    assert [first(y) for y in results] == NUMBERS


@pytest.mark.parametrize("ending", ["close", "drop", "interrupt"])
def test_a_before_that_waits_is_ended_and_not_called_again(device, ending, no_leaks, monkeypatch):
    frames, closed, waits = Counted(refilled(), 2), threading.Event(), threading.Event()
    work_off = stage.PacedStage._work_off

    def noting(self, wakeup):
        work_off(self, wakeup)
        if self._orders:
            waits.set()

    class Pipeline:
        def __init__(self):
            self.results = gl.stream(self.fn, self.source(), before=self.before, device=device)

        def source(self):
            try:
                yield from itertools.count()
            finally:
                closed.set()

        def before(self, _):
            return next(frames)

        def fn(self, frame):
            assert waits.wait(PATIENCE)
            if ending == "interrupt":
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(stage.PacedStage, "_work_off", noting)
    pipeline = Pipeline()
    if ending == "drop":
        next(pipeline.results)
        del pipeline
        assert any((gc.collect(), closed.wait(PATIENCE / 100))[1] for _ in range(100))
    elif ending == "close":
        next(pipeline.results)
        pipeline.results.close()
    else:
        with pytest.raises(KeyboardInterrupt):
            next(pipeline.results)
    assert closed.wait(PATIENCE)
    assert not frames.reached.is_set()


@pytest.mark.parametrize("size", [4, 9])
def test_before_may_have_a_ring_with_a_depth_of_one(device, size):
    frames = ring(size)
    options = {"before": lambda _: next(frames), "batch": 4, "depth": 1, "device": device}
    assert [first(y) for y in gl.stream(same, NUMBERS, **options)] == NUMBERS


def test_a_late_refill_is_refused_ahead_of_the_items_that_it_spoilt(device, resting):
    blank = 12
    source = refilled(numbers=[0] * blank + NUMBERS[1:])
    with gl.stream(same, source, depth=8, device=device) as results:
        found = []
        with pytest.raises(ValueError, match=REFUSAL):
            found.extend(resting() or y for y in results)
    assert len(found) < blank - 1
