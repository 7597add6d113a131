import gc
import itertools
import queue
import threading
import weakref

import numpy as np
import pytest
from support import LARGE, PATIENCE, assert_same, host, wait_until

import gapless as gl

LINES = {
    "plain": {},
    "alone": {"depth": 1},
    "callbacks": {"before": lambda x: np.add(x, 0, out=x), "after": lambda y: y, "workers": 2},
    "batches": {"batch": 4},
    "hurried": {"batch": 4, "wait": 0.001},
    "members": {"batch": 4, "after": lambda y: y},
    "counted": {"batch": 4, "progress": "auto"},
}


def filled(count, length=3, **options):
    feed = gl.Feed(**options)
    for number in range(count):
        feed.put(np.full(length, number))
    return feed


def numbers(results):
    return [int(host(y)[0]) for y in results]


def spoil(x):
    y = x + 0
    x[...] = -1
    return y


@pytest.mark.parametrize("length", [3, LARGE])
def test_a_camera_may_refill_its_buffer_as_soon_as_put_returns(device, length, no_leaks):
    feed, buffer = gl.Feed(capacity=2), np.empty(length)

    def camera():
        with feed:
            for number in range(20):
                buffer[:] = number
                feed.put({"number": number, "frame": buffer})

    results = gl.stream(lambda item: (item["number"], item["frame"] * 2), feed, device=device)
    (thread := threading.Thread(target=camera)).start()
    kept = list(results)
    thread.join()
    assert [number for number, _ in kept] == list(range(20))
    for number, y in kept:
        assert_same(y, np.full(length, 2.0 * number))


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("taken", [0, 1, 4, 6])
def test_the_next_stream_goes_on_where_the_last_was_closed(device, line, taken):
    feed = filled(30)
    feed.close()
    with gl.stream(spoil, feed, **LINES[line], device=device) as first:
        assert numbers(itertools.islice(first, taken)) == list(range(taken))
    assert first.stats.delivered == taken
    assert numbers(gl.stream(spoil, feed, device=device)) == list(range(taken, 30))


def test_an_item_that_before_has_changed_returns_as_it_was_put():
    feed = filled(9)
    feed.close()
    with gl.stream(lambda x: x, feed, before=spoil, device="cpu") as results:
        next(results)
    assert numbers(feed) == list(range(1, 9))


@pytest.mark.parametrize("batch", [None, 4])
def test_skipped_items_stay_out_and_the_one_that_failed_returns(batch):
    def check(x):
        if x[0] == 6:
            raise KeyError
        return gl.SKIP if x[0] % 2 else x

    feed, got = filled(10), []
    feed.close()
    with pytest.raises(KeyError):
        got.extend(gl.stream(lambda x: x, feed, before=check, batch=batch, device="cpu"))
    assert (numbers(got), numbers(feed)) == ([0, 2, 4], [6, 7, 8, 9])


@pytest.mark.parametrize("line", LINES)
def test_a_closed_stream_takes_nothing_of_the_next_scan(line, no_leaks):
    feed = filled(4)
    with gl.stream(lambda x: x, feed, **LINES[line], device="sim") as results:
        if line in ("batches", "members", "counted", "alone"):
            feed.close()
        assert numbers(itertools.islice(results, 4)) == [0, 1, 2, 3]
    assert not [t for t in threading.enumerate() if t.name.startswith("gapless")]
    if "closed" not in repr(feed):
        feed.put(np.full(3, 7))
        feed.close()
        assert numbers(feed) == [7]


def test_a_full_feed_blocks_its_producer_and_closing_keeps_that_item():
    feed = filled(2, capacity=2)
    (producer := threading.Thread(target=feed.put, args=[np.full(3, 2)])).start()
    wait_until(lambda: feed._blocked or not producer.is_alive())
    producer.join(0.05)
    assert producer.is_alive()
    feed.close()
    producer.join(PATIENCE)
    assert numbers(feed) == [0, 1, 2]
    with pytest.raises(gl.Error, match="closed"):
        feed.put(np.ones(3))


def test_a_full_feed_may_drop_its_oldest_and_counts_them():
    feed = filled(10, capacity=3, on_full="drop_oldest")
    feed.close()
    assert (feed.dropped, numbers(feed)) == (7, [7, 8, 9])


@pytest.mark.parametrize(
    "options", [{"on_full": "drop_oldest"}, {"batch": 4, "wait": 0}, {}], ids=str
)
def test_a_stream_lets_go_of_the_items_that_it_is_done_with(options):
    class Token:
        pass

    feed, tokens = gl.Feed(capacity=200), weakref.WeakSet()
    with gl.stream(lambda item: item[1], feed, **options, device="cpu") as results:
        for number in range(200):
            tokens.add(token := Token())
            feed.put((token, np.full(3, number)))
        while next(results)[0] != 199:
            pass
        feed.put((None, np.ones(3)))
        next(results)
        gc.collect()
        assert len(tokens) <= 10


def test_producers_on_many_threads_lose_nothing_and_keep_their_order():
    feed = gl.Feed(capacity=3)

    def produce(name):
        for number in range(50):
            feed.put((name, np.full(2, number)))

    producers = [threading.Thread(target=produce, args=[name]) for name in "abcd"]
    for producer in producers:
        producer.start()
    with gl.stream(lambda item: item, feed, device="cpu") as results:
        got = list(itertools.islice(results, 200))
    for name in "abcd":
        assert numbers(y for sender, y in got if sender == name) == list(range(50))


@pytest.mark.parametrize("options", [{"capacity": 0}, {"capacity": 1.5}, {"on_full": "drop"}])
def test_wrong_options_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        gl.Feed(**options)


@pytest.mark.parametrize("wrap", [lambda q: q, lambda q: iter(q.get, None)], ids=["bare", "iter"])
@pytest.mark.parametrize("options", [{}, {"on_full": "drop_oldest"}, {"batch": 2, "wait": 0}])
def test_closing_leaves_no_reader_on_a_queue(wrap, options):
    frames = queue.Queue()
    frames.put(np.ones(3))
    with gl.stream(lambda x: x, wrap(frames), **options, device="cpu") as results:
        next(results)
        wait_until(lambda: frames.not_empty._waiters)
    wait_until(lambda: not frames.not_empty._waiters)
    frames.put("the next scan")
    assert frames.get(timeout=PATIENCE) == "the next scan"


@pytest.mark.parametrize("sentinel", [None, "stop", -1])
def test_a_queues_sentinel_ends_the_stream(sentinel):
    frames = queue.Queue()
    for item in (np.zeros(3), np.ones(3), sentinel, "after it"):
        frames.put(item)
    assert numbers(gl.stream(lambda x: x, iter(frames.get, sentinel), device="cpu")) == [0, 1]
    assert frames.get_nowait() == "after it"


@pytest.mark.parametrize("batch", [None, 1])
def test_an_item_that_a_generator_gives_too_late_is_said_to_be_lost(batch):
    asked, more, closed = (threading.Event() for _ in range(3))

    def camera():
        try:
            yield np.ones(3)
            asked.set()
            more.wait()
            yield np.ones(3)
        finally:
            closed.set()

    with gl.stream(lambda x: x, camera(), batch=batch, device="cpu") as results:
        next(results)
        asked.wait(PATIENCE)
    with pytest.warns(RuntimeWarning, match="camera.* is lost. Pass a gapless.Feed"):  # noqa: PT031
        more.set()
        closed.wait(PATIENCE)


@pytest.mark.parametrize("options", [{"progress": "auto"}, {"out": "y.npy"}], ids="-".join)
def test_a_reporting_stream_returns_the_failed_item_first(options, tmp_path, monkeypatch):
    def fn(x):
        return gl.SKIP if x[0] == 1 else x + 0 // (2 - int(x[0]))

    monkeypatch.chdir(tmp_path)
    feed = filled(4)
    feed.close()
    with pytest.raises(ZeroDivisionError):
        gl.stream(fn, feed, **options, depth=1, device="cpu").run()
    assert numbers(feed) == [2, 3]


def test_a_recording_stream_may_close_before_it_has_read(tmp_path):
    feed = filled(2)
    gl.stream(lambda x: x, feed, record=tmp_path / "items.npy").close()
    feed.close()
    assert numbers(feed) == [0, 1]
    assert not list(tmp_path.iterdir())


def test_items_that_return_to_the_feed_do_not_count_as_dropped(device):
    feed = gl.Feed()
    for number in range(10):
        feed.put(np.full(2, number))
    feed.close()
    results = gl.stream(lambda _: 1 / 0, feed, on_full="drop_oldest", device=device)
    with pytest.raises(ZeroDivisionError):
        next(results)
    left = len(list(feed))
    assert left
    assert results.stats.dropped == 10 - left
