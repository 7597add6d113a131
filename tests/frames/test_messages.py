import itertools
import threading

import numpy as np
import pytest
from senders import pushing, sending
from support import LARGE, PATIENCE, assert_same, random_array, wait_until

import gapless as gl
from gapless._frames import messages

zmq = pytest.importorskip("zmq")


@pytest.fixture
def pair():
    with zmq.Context() as context, context.socket(zmq.PAIR) as a, context.socket(zmq.PAIR) as b:
        a.linger = b.linger = 0
        a.bind("inproc://frames")
        b.connect("inproc://frames")
        yield a, b


@pytest.mark.parametrize("options", [{}, {"batch": 2}, {"before": np.negative}, {"depth": 1}])
@pytest.mark.parametrize(("length", "dtype"), [(5, "f8"), (LARGE, "f8"), (LARGE, ">i4")])
def test_each_message_is_a_frame(device, options, length, dtype, no_leaks):
    x = random_array((6, length), dtype)
    with sending(x) as address:
        frames = gl.frames(address, length, dtype)
        with gl.stream(lambda x: abs(x) * 2, frames, **options, device=device) as results:
            assert_same(np.array(list(itertools.islice(results, 6))), x * 2)


def test_frames_by_themselves_are_the_callers_and_may_have_headers_and_any_length(pair):
    sender, receiver = pair
    sent = np.arange(20_000, dtype="u8")
    sender.send(sent, copy=False)
    sender.send_multipart([np.uint64(7).tobytes(), np.ones((2, 1), "u8")])
    with gl.frames(receiver, (-1, 1), "u8", header=[("id", "u8")]) as frames:
        (first, x), (second, y) = itertools.islice(frames, 2)
    assert (first["id"], second["id"], y.tolist()) == (0, 7, [[1], [1]])
    assert_same(x[:, 0], sent[1:])
    x[:] = 0
    assert sent[-1] == 19_999


@pytest.mark.parametrize("options", [{}, {"on_full": "drop_oldest"}, {"before": abs}])
def test_closing_leaves_no_reader_on_the_users_socket(pair, options, no_leaks):
    sender, receiver = pair
    sender.send(np.ones(3))
    with gl.stream(abs, gl.frames(receiver, 3, "f8"), **options, device="sim") as results:
        next(results)
    assert not [t for t in threading.enumerate() if t.name.startswith("gapless")]
    sender.send(b"the next scan")
    assert receiver.recv() == b"the next scan"


def test_a_frame_that_comes_during_the_wait_ends_it_and_so_does_closing(pair):
    sender, receiver = pair
    frames, got = gl.frames(receiver, 3, "f8"), []
    (reader := threading.Thread(target=lambda: got.extend(frames))).start()
    for count in range(1, 30):
        sender.send(np.full(3, float(count)))
        wait_until(lambda count=count: len(got) == count)
    frames.close()
    reader.join(PATIENCE)
    assert (reader.is_alive(), [x[0] for x in got]) == (False, list(range(1, 30)))


@pytest.mark.parametrize(
    ("size", "words"),
    [(0, "2 .* has 0 bytes, but shape"), (25, "has 25 bytes.* takes 24"), (3 << 20, "more than")],
)
def test_a_message_of_the_wrong_size_is_an_error_after_the_whole_frames(size, words, no_leaks):
    got = []
    with sending([np.ones(3), np.ones(3), bytes(size), np.ones(3)]) as address:
        results = gl.stream(abs, gl.frames(address, 3, "f8", timeout=5), device="sim")
        with pytest.raises(gl.FrameError, match=words):
            got.extend(results)
    assert len(got) == 2


def test_a_silent_sender_is_a_timeout_after_the_whole_frames(pair):
    sender, receiver = pair
    sender.send(np.ones(3))
    receiver.rcvtimeo, got = 50, []
    with pytest.raises(gl.Timeout, match=r"0.05 s, while waiting for frame 1"):
        got.extend(gl.stream(abs, gl.frames(receiver, 3, "f8"), device="cpu"))
    assert len(got) == 1


def test_a_sender_that_starts_again_is_followed():
    with pushing() as (sender, address):
        frames = iter(gl.frames(address, 1, "f8", timeout=PATIENCE))
        threading.Thread(target=sender.send, args=[np.ones(1)]).start()
        assert next(frames) == 1
    with zmq.Context() as context, context.socket(zmq.PUSH) as sender:
        sender.bind(address.replace("zmq", "tcp"))
        threading.Thread(target=sender.send, args=[np.zeros(1)]).start()
        assert next(frames) == 0
        frames.close()


def test_events_of_a_lost_sender_are_read_while_nobody_takes_frames(no_leaks):
    # Some 2,000 unread ones would block libzmq's thread, and with it `close`, for good.
    with pushing() as (sender, address):
        frames = gl.frames(address, 1, "f8", timeout=PATIENCE)
        reading = iter(frames)
        (first := threading.Thread(target=sender.send, args=[np.ones(1)])).start()
        assert next(reading) == 1
        first.join()
        peer = frames._pass.messages._peer
        peer.refused_at = 0.0  # which only the event of a new try takes back
    with frames:
        wait_until(lambda: peer.refused_at is None)


def test_a_slow_consumer_holds_the_sender_back():
    frame = np.zeros(1 << 20)
    with pushing() as (sender, address), gl.frames(address, frame.shape, "f8") as frames:
        sender.sndhwm, reading = 2, iter(frames)
        (first := threading.Thread(target=sender.send, args=[frame])).start()
        next(reading)
        first.join()
        socket = frames._pass.messages._socket
        assert socket.rcvhwm * frame.nbytes <= 64 << 20
        assert frame.nbytes <= socket.maxmsgsize <= 4 * frame.nbytes


def test_frames_that_are_dropped_close_their_connection(no_leaks):
    with sending([np.ones(3)]) as address:
        results = gl.stream(abs, gl.frames(address, 3, "f8"), device="cpu")
        next(results)
        del results


def test_two_readers_at_once_are_refused(pair):
    frames = gl.frames(pair[1], 3, "f8")
    with gl.stream(abs, frames), pytest.raises(gl.Error, match="being read already"):
        gl.stream(abs, frames)


@pytest.mark.parametrize(
    "options", [{"offset": 4}, {"length_prefix": "<I"}, {"overlap": 1}, {"channel": "a"}]
)
def test_options_of_other_sources_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}=.* does not apply"):
        gl.frames("zmq://127.0.0.1:1", 3, "f8", **options)


def test_a_socket_that_cannot_receive_is_refused():
    with pushing() as (socket, _), pytest.raises(ValueError, match="type PUSH"):
        gl.frames(socket, 3, "f8")


@pytest.mark.timeout(PATIENCE)
def test_each_absence_of_the_sender_is_a_warning_and_the_wait_goes_on(monkeypatch, recwarn):
    monkeypatch.setattr(messages, "_LONG_ABSENCE", 0.05)
    with pushing() as (_, address):
        frames = gl.frames(address, 1, "f8")

    def warned(number):
        return sum(f"frame {number} goes on" in str(each.message) for each in recwarn)

    def send_once_missed():
        for number in range(2):
            wait_until(lambda: warned(number), 0.01)  # noqa: B023
            with zmq.Context() as context, context.socket(zmq.PUSH) as sender:
                sender.bind(address.replace("zmq", "tcp"))
                sender.send(np.full(1, number, "f8"))

    (thread := threading.Thread(target=send_once_missed, daemon=True)).start()
    with frames:
        assert [x[0] for x in itertools.islice(frames, 2)] == [0, 1]
    thread.join()
    assert (warned(0), warned(1)) == (1, 1)


def test_a_sender_that_is_only_silent_is_not_absent():
    with pushing() as (sender, address), gl.frames(address, 1, "f8") as frames:
        threading.Thread(target=sender.send, args=[np.ones(1)]).start()
        reading = iter(frames)
        assert next(reading) == 1
        assert not frames._pass.messages._peer.take_absence()
        reading.close()
