"""Tells from a ZeroMQ socket's events whether it has a peer, and whether libzmq hung up on it."""

import contextlib
import sys
import threading
import time
from typing import Any

# libzmq announces its next try as it loses a peer, unless it has itself hung up on that peer.
_RETRY_IS_DUE = 0.5  # seconds


class Peer:
    """Call `follow` whenever `descriptor` signals: unread events at last block libzmq's thread."""

    def __init__(self, zmq: Any, socket: Any, owned: contextlib.ExitStack) -> None:
        self._zmq, self._lock = zmq, threading.RLock()
        wanted = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        self._events = socket.get_monitor_socket(wanted)
        owned.callback(self._events.close, 0)
        owned.callback(socket.disable_monitor)
        self.descriptor: int = self._events.fd
        self.refused_at: float | None = None
        """When a peer that is gone counts as refused, on `time.monotonic`, if no try follows."""
        self.absent_since: float | None = time.monotonic()
        """None while there is a peer, or once its absence has been reported."""
        self._connected = False
        self.follow()  # the descriptor signals only once the socket has been found empty

    def take_absence(self) -> bool:
        """Tell whether the peer is still absent, only once for each absence."""
        with self._lock:
            self.follow()
            since, self.absent_since = self.absent_since, None
        return since is not None

    def follow(self) -> None:
        zmq = self._zmq
        with self._lock:
            while self._events.events & zmq.POLLIN:
                event = int.from_bytes(self._events.recv_multipart()[0][:2], sys.byteorder)
                lost = event == zmq.EVENT_DISCONNECTED
                self.refused_at = time.monotonic() + _RETRY_IS_DUE if lost else None
                if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    self._connected, self.absent_since = True, None
                elif lost and self._connected:
                    self._connected, self.absent_since = False, time.monotonic()
