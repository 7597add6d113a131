"""A sender that vanishes is noticed, because the kernel probes each connection that is read."""

import contextlib
import errno
import io
import os
import socket
import threading

import pytest
from support import PATIENCE, wait_until

import gapless as gl

KEEPALIVE = socket.SOL_SOCKET, socket.SO_KEEPALIVE


class Wrapped(socket.socket):
    """Is read through its methods, as a TLS socket is."""


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        yield listener


def seconds_to_notice(sender):
    """By the options of the other end of `sender`'s connection, which this process holds too."""
    for number in os.listdir("/proc/self/fd"):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(int(number), socket.AF_INET, socket.SOCK_STREAM) as end,
        ):
            if end.getpeername() == sender.getsockname():
                idle, gap, count = (
                    end.getsockopt(socket.IPPROTO_TCP, option)
                    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)
                )
                return end.getsockopt(*KEEPALIVE) and idle + gap * count
    raise AssertionError("The connection has no other end.")


def receive(source, connect):
    """Read a frame from the socket that `connect` gives, and return `seconds_to_notice`."""
    senders = []

    def send():
        senders.append(connect())
        senders[0].sendall(b"abcd")

    (thread := threading.Thread(target=send)).start()
    with contextlib.closing(gl.frames(source, 4, "u1", timeout=PATIENCE)) as frames:
        assert next(reading := iter(frames)).tobytes() == b"abcd"
        thread.join()
        with senders[0]:
            seconds = seconds_to_notice(senders[0])
        assert list(reading) == []
    return seconds


def test_a_connection_to_an_address_is_probed(listener):
    address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
    assert receive(address, lambda: listener.accept()[0]) == 60


@pytest.mark.parametrize("kind", [socket.socket, Wrapped])
def test_a_peer_that_connected_before_the_reading_began_is_probed(listener, kind):
    sender = socket.create_connection(listener.getsockname())
    with kind(fileno=os.dup(listener.fileno())) as source:
        assert receive(source, lambda: sender) == 60


def test_a_peer_that_connects_later_is_probed(listener):
    def connect():
        wait_until(lambda: listener.getsockopt(*KEEPALIVE), 0.01)
        return socket.create_connection(listener.getsockname())

    assert receive(listener, connect) == 60


@pytest.mark.parametrize("kind", [socket.socket, Wrapped])
@pytest.mark.parametrize("own", [False, True])
def test_a_connected_socket_is_probed_and_its_owners_times_are_kept(listener, kind, own):
    with kind() as source:
        source.connect(listener.getsockname())
        if own:
            source.setsockopt(*KEEPALIVE, True)
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
                source.setsockopt(socket.IPPROTO_TCP, option, 9)
        assert receive(source, lambda: listener.accept()[0]) == (90 if own else 60)


def test_the_socket_behind_a_file_object_is_probed(listener):
    with (
        socket.create_connection(listener.getsockname()) as receiver,
        listener.accept()[0] as sender,
        receiver.makefile("rb") as file,
        contextlib.closing(gl.frames(file, 4, "u1")),
    ):
        assert seconds_to_notice(sender) == 60


def test_a_lost_peer_is_not_taken_for_a_short_timeout():
    class Lost(io.RawIOBase):
        def readinto(self, view):
            raise OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT))

    with pytest.raises(gl.FrameError, match=r"failed.*Connection timed out"):
        list(gl.frames(Lost(), 4, "u1"))
