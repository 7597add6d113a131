"""ZeroMQ messages, taken without blocking. libzmq's own thread receives them, without the GIL."""

import contextlib
import functools
import operator
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from gapless._core.errors import Error, FrameError, Timeout
from gapless._core.extras import require
from gapless._core.markers import END, PENDING
from gapless._engine import closing
from gapless._frames import keepalive
from gapless._frames.peer import Peer
from gapless._frames.watcher import Watcher
from gapless._native import Wakeup

_RECEIVERS = ("PULL", "SUB", "XSUB", "PAIR", "DEALER")
_LONG_ABSENCE = 10.0  # seconds without a peer, for which libzmq would go on trying in silence


def library() -> Any:
    return require("zmq", "zmq", "A ZeroMQ source")


def is_socket(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("zmq"), "Socket", ()))


def check_socket(socket: Any) -> float | None:
    """Refuse a socket that cannot serve. Return its own timeout."""
    if socket.closed:
        raise ValueError("source is a closed ZeroMQ socket. Pass one that is bound or connected.")
    if (kind := library().SocketType(socket.type).name) not in _RECEIVERS:
        raise ValueError(
            f"source is a ZeroMQ socket of type {kind}, which cannot take one message after "
            f"another. Pass one of {', '.join(_RECEIVERS)}."
        )
    return socket.rcvtimeo / 1000 if socket.rcvtimeo > 0 else None


class Bounds(NamedTuple):
    """What a connection of our own may hold."""

    largest: int
    """Bytes of a message."""
    waiting: int
    """Messages."""


class Messages:
    """One connection, which opens at the first `receive`. Any thread may use it or close it."""

    # As for `Stream`: once it is closed, no Python code runs in its finalizer.
    _on_drop: Callable[[], object] = object
    __del__ = property(operator.attrgetter("_on_drop"))

    def __init__(self, source: Any, name: str, timeout: float | None, bounds: Bounds) -> None:
        """`source` is a socket, which stays open, or a host and a port."""
        self.name, self.closed = name, False
        self._zmq, self._source, self._timeout, self._bounds = library(), source, timeout, bounds
        self._socket: Any = None
        self._peer: Peer | None = None
        self._watcher: Watcher | None = None
        self._silent_since: float | None = None
        self._lock, self._pid = threading.RLock(), closing.pid

    def receive(self, wakeup: Wakeup, wanted: str) -> Any:
        """Return a message's bytes, or END, or PENDING until `wakeup` fires."""
        if self._pid != closing.pid:
            raise Error(
                "These frames were being read before the process forked, and their socket stayed "
                "with the parent. Call gapless.frames in the child."
            )
        with self._lock:
            if self.closed:
                return END
            watcher = self._watcher or self._open()
            # Before the try, because the descriptor signals only once.
            watcher.notify(wakeup)
            if (message := self._next()) is None:
                return self._keep_waiting(watcher, wanted)
            watcher.excuse(wakeup)
            self._silent_since = None
            return message

    def close(self) -> None:
        if self._pid != closing.pid:
            return
        with self._lock:
            self.closed, self._socket, self._peer = True, None, None
        if (watcher := self._watcher) is not None:
            # guard: closing-ends-zeromqs-watcher
            watcher.stop()
        # Only now, so that a second call can finish what Ctrl-C has cut short.
        self._watcher, self._on_drop = None, object

    def _open(self) -> Watcher:
        with contextlib.ExitStack() as owned:
            if is_socket(self._source):
                self._socket = self._source
            else:
                self._connect(owned, *self._source)
            # guard: zeromqs-events-are-always-read
            chores = {} if self._peer is None else {self._peer.descriptor: self._peer.follow}
            self._watcher = Watcher(self._socket.fd, chores, owned)
            self._on_drop = functools.partial(self._watcher.stop, wait=False)
        return self._watcher

    def _connect(self, owned: contextlib.ExitStack, host: str, port: int) -> None:
        zmq, context = self._zmq, self._zmq.Context()
        owned.callback(context.term)
        socket = self._socket = context.socket(zmq.PULL)
        owned.callback(socket.close, 0)
        # guard: zeromq-holds-little
        socket.maxmsgsize, socket.rcvhwm = self._bounds
        socket.ipv6, socket.tcp_keepalive = ":" in host, 1
        probes = keepalive.SCHEDULE.values()
        socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = probes
        self._peer = Peer(zmq, socket, owned)
        socket.connect(f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}")

    def _next(self) -> memoryview | None:
        zmq = self._zmq
        try:
            # Through the class, so that a socket of zmq.asyncio returns no future.
            parts = [zmq.Socket.recv(self._socket, zmq.DONTWAIT, copy=False)]
            while parts[-1].more:
                parts.append(zmq.Socket.recv(self._socket, zmq.DONTWAIT, copy=False))
        except zmq.Again:
            return None
        except zmq.ZMQError as error:
            raise FrameError(f"Reading from {self.name} failed: {error}.") from error
        return memoryview(parts[0] if len(parts) == 1 else b"".join(parts))

    def _keep_waiting(self, watcher: Watcher, wanted: str) -> Any:
        now, due, peer = time.monotonic(), [], self._peer
        if peer is not None and peer.refused_at is not None:
            peer.follow()  # the watcher may be behind
        if peer is not None and (refused_at := peer.refused_at) is not None:
            due.append(refused_at)
            # guard: oversized-message-is-error
            if now >= due[0]:
                raise FrameError(
                    f"{self.name} sent more than {self._bounds.largest} bytes as {wanted}, or does "
                    "not speak ZeroMQ. Check the address, shape, dtype and max_bytes."
                )
        if self._timeout is not None:
            self._silent_since = self._silent_since or now
            due.append(self._silent_since + self._timeout)
            if now >= due[-1]:
                raise Timeout(
                    f"Nothing came from {self.name} for {self._timeout:g} s, while waiting for "
                    f"{wanted}. Check the sender, or pass a longer timeout."
                )
        # guard: absent-sender-is-reported
        elif peer is not None and (absent_since := peer.absent_since) is not None:
            if now < absent_since + _LONG_ABSENCE:
                due.append(absent_since + _LONG_ABSENCE)
            elif peer.take_absence():
                self._report_absence(wanted)
        if due:
            watcher.wake_by(min(due))
        return PENDING

    def _report_absence(self, wanted: str) -> None:
        warnings.warn(
            f"There has been no connection to {self.name} for {_LONG_ABSENCE:g} s, and the wait "
            f"for {wanted} goes on. Check the address and the sender, or pass a timeout.",
            RuntimeWarning,
            stacklevel=1,
        )
