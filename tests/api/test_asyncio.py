import asyncio
import threading

import numpy as np
import pytest
from senders import counts, sending, series
from support import LARGE, PATIENCE, assert_same, host, notes, random_array

import gapless as gl
from gapless._codecs import card as decoder
from gapless._devices import waiting
from gapless._engine.line import Line


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE), debug=True)


async def collect(results):
    return [host(y) async for y in results]


async def refilling(x):
    buffer = np.empty_like(x[0])
    for buffer[...] in x:
        yield buffer
        await asyncio.sleep(0)


LINES = [{}, {"batch": 3}, {"batch": 3, "wait": 0.001}, {"before": abs, "after": abs}]


@pytest.mark.parametrize("options", LINES, ids=lambda options: "-".join(options))
@pytest.mark.parametrize("make", [list, iter, refilling])
@pytest.mark.parametrize("length", [4, LARGE])
def test_async_for_gives_the_plain_loops_results(device, options, make, length):
    x, threads = random_array((7, length)), set()

    def fn(x):
        threads.add(threading.current_thread())
        return x * 2

    async def main():
        return await collect(gl.stream(fn, make(x), **options, device=device))

    assert_same(np.array(run(main())), x * 2)
    assert threads == {threading.current_thread()}


def test_streams_nest_and_may_be_made_outside_the_loop(no_leaks):
    x = random_array((5, 3))
    inner = gl.stream(np.negative, refilling(x), device="sim")
    assert_same(np.array(run(collect(gl.prefetch(inner, device="sim")))), -x)


@pytest.mark.parametrize("ending", ["end", "error", "leaving"])
def test_the_loops_thread_never_waits(card, ending, monkeypatch, tmp_path):
    x, on_the_loop = random_array((12, LARGE)), []

    def noted(function):
        def call(*arguments, **options):
            if threading.current_thread() is threading.main_thread():
                on_the_loop.append(function.__name__)
            return function(*arguments, **options)

        return call

    def fn(x):
        if ending == "error" and gl.current().index == 5:
            raise KeyError
        return x

    async def main():
        paths = {"out": tmp_path / "y.npy", "record": tmp_path / "x.npy"}
        async with gl.stream(fn, refilling(x), **paths, device=card) as results:
            async for _ in results:
                if ending == "leaving":
                    break

    for owner, name in [(waiting, "wait"), (waiting, "settle"), (Line, "_discard")]:
        monkeypatch.setattr(owner, name, noted(getattr(owner, name)))
    try:
        run(main())
    except KeyError:
        assert ending == "error"
    assert on_the_loop == []
    assert len(np.load(tmp_path / "y.npy")) == {"end": 12, "error": 5, "leaving": 1}[ending]


@pytest.mark.parametrize(
    "options", [{}, {"batch": 100_000, "wait": 9}, {"batch": 100_000}], ids=str
)
def test_a_stream_that_always_has_work_lets_other_tasks_run(options):
    feed, seen = gl.Feed(3000), set()
    for _ in range(3000):
        feed.put(np.ones(2))
    feed.close()

    async def main():
        results = gl.stream(abs, feed, **options, device="cpu")
        consumer = asyncio.create_task(collect(results))
        while not consumer.done():
            seen.add(results.stats.received)
            await asyncio.sleep(0)

    run(main())
    assert len(seen) > 3


@pytest.mark.parametrize("options", LINES, ids=lambda options: "-".join(options))
def test_cancelling_closes_the_stream_and_returns_the_feeds_items(options, no_leaks):
    feed, gate = gl.Feed(), threading.Event()
    options = {**options, "after": lambda y: (gate.wait(PATIENCE), y)[1]}

    async def main():
        for number in range(5):
            await feed.aput(np.full(2, number))
        results = gl.stream(abs, feed, **options, device="sim")
        consumer = asyncio.create_task(collect(results))
        while results.stats.received < 5:
            await asyncio.sleep(0)
        consumer.cancel()
        await asyncio.wait([consumer])
        assert consumer.cancelled()
        feed.close()
        assert [x[0] for x in feed] == list(range(5))
        gate.set()
        assert await collect(results) == []

    try:
        run(main())
    finally:
        gate.set()
    for thread in threading.enumerate():
        if thread.name.startswith("gapless"):
            thread.join(PATIENCE)


def test_leaving_ends_an_async_source_that_is_waiting():
    ended = []

    async def camera():
        try:
            yield np.ones(3)
            await asyncio.Event().wait()
        finally:
            ended.append(True)

    async def main():
        async with gl.stream(abs, camera(), device="cpu") as results:
            await anext(results)
        assert ended == [True]

    run(main())


def test_an_async_sources_error_follows_its_items():
    got = []

    async def camera():
        yield np.ones(3)
        raise KeyError("gone")

    async def main():
        async for y in gl.stream(abs, camera(), batch=4, device="cpu"):
            got.append(y)

    with pytest.raises(KeyError) as raised:
        run(main())
    assert (len(got), "read stage" in notes(raised.value)) == (1, True)


def test_an_async_source_is_read_without_pause_when_items_may_be_dropped():
    async def main():
        done = asyncio.Event()

        async def camera():
            for number in range(100):
                yield np.full(2, number)
            done.set()

        results = gl.stream(abs, camera(), on_full="drop_oldest", device="cpu")
        await anext(results)
        await done.wait()
        assert [0, *(y[0] for y in await collect(results))][-1] in (0, 99)
        assert results.stats.received == 100
        assert results.stats.dropped > 50

    run(main())


def test_a_plain_loop_over_an_async_source_is_refused_and_does_not_hang():
    async def main():
        with pytest.raises(TypeError, match="async for"):
            next(gl.stream(abs, gl.stream(abs, refilling(np.ones((2, 2))))))

    run(main())


def test_two_tasks_at_once_are_refused_and_the_first_goes_on():
    async def main():
        feed = gl.Feed()
        async with gl.stream(abs, feed, device="cpu") as results:
            first = asyncio.ensure_future(anext(results))
            await asyncio.sleep(0)
            with pytest.raises(RuntimeError, match="one task at a time"):
                await anext(results)
            feed.put(np.ones(1))
            assert await first == 1

    run(main())


def test_closing_from_another_thread_ends_the_wait():
    async def main():
        results = gl.stream(abs, gl.Feed(), device="cpu")
        consumer = asyncio.create_task(collect(results))
        await asyncio.to_thread(results.close)
        assert await consumer == []

    run(main())


def test_aput_waits_for_room_and_a_cancelled_one_puts_nothing():
    async def main():
        feed = gl.Feed(capacity=1)
        puts = [asyncio.create_task(feed.aput(np.full(2, n))) for n in range(4)]
        await asyncio.sleep(0)
        assert [put.done() for put in puts] == [True, False, False, False]
        puts[2].cancel()
        await asyncio.wait([puts[2]])
        async with gl.stream(abs, feed, device="cpu") as results:
            assert [(await anext(results))[0] for _ in range(3)] == [0, 1, 3]
        await asyncio.gather(puts[1], puts[3])

    run(main())


def test_each_caller_of_a_service_gets_its_own_answer(device):
    async def main():
        feed = gl.Feed(capacity=8)

        async def call(number):
            answer = asyncio.get_running_loop().create_future()
            await feed.aput((answer, np.full(3, number)))
            return (await answer)[0]

        async def serve():
            double = lambda batch: (batch[0], batch[1] * 2)  # noqa: E731
            async for answer, y in gl.stream(double, feed, batch=16, wait=0.001, device=device):
                answer.set_result(y)

        server = asyncio.create_task(serve())
        assert await asyncio.gather(*map(call, range(50))) == list(range(0, 100, 2))
        feed.close()
        await server

    run(main())


@pytest.mark.parametrize("options", LINES[:3], ids=lambda options: "-".join(options))
def test_a_detectors_frames_are_packed_and_recorded_beside_the_loop(options, tmp_path, monkeypatch):
    x, pack, threads = counts(6), decoder.pack, set()
    monkeypatch.setattr(decoder, "pack", lambda *a: threads.add(threading.get_ident()) or pack(*a))
    with sending(series(x), "dectris") as address:
        frames, path = gl.frames(address), tmp_path / "x.h5"
        results = gl.stream(lambda item: item[1], frames, record=path, **options, device="sim")
        assert_same(np.array(run(collect(results))), x)
    assert threads
    assert threading.get_ident() not in threads
    assert_same(gl.open(tmp_path / "x.h5")[...], x)


@pytest.mark.parametrize("ending", ["put", "close"])
def test_an_aput_that_is_cancelled_as_room_appears_puts_nothing(ending):
    async def main():
        feed = gl.Feed(1)
        await feed.aput(0)
        first, second = (asyncio.create_task(feed.aput(number)) for number in (1, 2))
        await asyncio.sleep(0)
        assert next(iter(feed)) == 0
        first.cancel()
        if ending == "close":
            feed.close()
        await asyncio.wait([first, second], timeout=PATIENCE)
        feed.close()
        return first.cancelled(), second.done(), list(feed)

    assert run(main()) == (True, True, [2])


def test_a_source_that_raises_a_base_exception_does_not_pass_for_ended():
    class Abort(BaseException):
        pass

    async def source():
        yield np.ones(2)
        raise Abort

    async def main():
        return [y async for y in gl.stream(lambda x: x, source())]

    with pytest.raises(Abort):
        run(main())


def test_a_task_that_is_cancelled_as_it_leaves_a_stream_has_returned_the_items(monkeypatch):
    feed, closing, gate, discard = gl.Feed(), threading.Event(), threading.Event(), Line._discard

    def held(line, interrupted):
        closing.set()
        gate.wait(PATIENCE)
        discard(line, interrupted)

    async def take_one():
        async with gl.stream(abs, feed, device="cpu") as results:
            await anext(results)

    async def main():
        consumer = asyncio.create_task(take_one())
        await asyncio.to_thread(closing.wait, PATIENCE)
        for _ in range(5):
            consumer.cancel()
            await asyncio.sleep(0)
        assert not consumer.done()
        gate.set()
        await asyncio.wait([consumer])
        return consumer.cancelled(), [x[0] for x in feed]

    monkeypatch.setattr(Line, "_discard", held)
    with feed:
        for number in range(5):
            feed.put(np.full(2, number))
    try:
        assert run(main()) == (True, [1, 2, 3, 4])
    finally:
        gate.set()
