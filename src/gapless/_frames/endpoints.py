"""From the `source` of `frames` to an open reader: addresses, paths, sockets and file objects."""

import contextlib
import errno
import fcntl
import functools
import io
import os
import re
import select
import socket
import stat
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gapless._core.checks import show
from gapless._core.errors import Timeout
from gapless._frames.byte_readers import ByteReader, DescriptorReader, ObjectReader
from gapless._frames.keepalive import keep_alive
from gapless._native.reader import Kind

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_ADDRESS = re.compile(r"[a-z]+://(?:\[([^\]\s/]+)\]|([^:\s/@\[\]]+)):([0-9]{1,5})/?", re.IGNORECASE)
_PIPE_SIZE = 1 << 20  # the default of 64 KiB wakes the reader 64 times for a 1080p frame
_SOURCES = '"tcp://host:port", a socket, a binary file or pipe, or a path'

Opened = tuple[ByteReader, int]
"""A reader, and how much of the offset is still to be read and dropped."""


@dataclass(frozen=True)
class Endpoint:
    name: str
    open: Callable[[int], Opened]
    """Takes the offset."""
    restarts: bool
    """Each `open` starts anew, rather than wherever the last reader left off."""
    native: bool = True
    path: str | None = None


def endpoint_of(source: Any, timeout: float | None) -> Endpoint:
    if isinstance(source, str) and _URL.match(source):
        return Endpoint(source, functools.partial(_connect, address(source), timeout), True)
    if isinstance(source, str | os.PathLike):
        path = _existing(source)
        opener = functools.partial(_open_path, path, timeout)
        return Endpoint(show.repr(path), opener, True, path=path)
    if isinstance(source, socket.socket):
        return _socket_endpoint(source, timeout or source.gettimeout() or None)
    return _file_endpoint(source, timeout)


# Addresses and sockets


def scheme_of(source: Any) -> str | None:
    is_url = isinstance(source, str) and _URL.match(source)
    return str(source).partition(":")[0].lower() if is_url else None


def address(url: str) -> tuple[str, int]:
    match, known = _ADDRESS.fullmatch(url), scheme_of(url) in ("tcp", "zmq", "dectris")
    if match is None or not known or not 0 < int(match[3]) < 65536:
        raise ValueError(
            f'source={show.repr(url)} is not a TCP address. Pass "tcp://host:port", '
            'as in "tcp://camera:5000" or "tcp://[::1]:5000", the same with zmq:// or dectris://, '
            "or else a connected socket."
        )
    return match[1] or match[2], int(match[3])


def _connect(address: tuple[str, int], timeout: float | None, offset: int) -> Opened:
    where = f"port {address[1]} of {address[0]}"
    try:
        connection = socket.create_connection(address, timeout)
    except TimeoutError as error:
        raise Timeout(f"Nothing answered at {where}. Check the address.") from error
    except OSError as error:
        error.add_note(f"gapless.frames could not connect to {where}. Start the sender first.")
        raise
    with connection:
        return _open_connected(connection, timeout, offset)


def _open_connected(connection: socket.socket, timeout: float | None, offset: int) -> Opened:
    keep_alive(connection)
    return DescriptorReader(connection.fileno(), Kind.SOCKET, timeout), offset


def _open_listener(listener: socket.socket, timeout: float | None, offset: int) -> Opened:
    keep_alive(listener)
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    # A peer that has connected already has inherited nothing.
    # guard: early-peer-is-kept-alive
    if (listener.fileno(), select.POLLIN) in waiting.poll(0):
        with listener.accept()[0] as peer:
            return _open_connected(peer, timeout, offset)
    return DescriptorReader(listener.fileno(), Kind.LISTENER, timeout), offset


def _socket_endpoint(source: socket.socket, timeout: float | None) -> Endpoint:
    if source.fileno() < 0:
        raise ValueError("source is a closed socket. Pass one that is connected or listening.")
    if source.type != socket.SOCK_STREAM:
        raise ValueError(
            f"source is a socket of {source.type!r}, whose messages are no stream of bytes. "
            "Receive them in a generator, and pass that to gapless.stream."
        )
    listens = bool(source.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    if not listens and _never_connected(source):
        raise ValueError("source is a socket without a peer. Call its connect or listen first.")
    name = f"the peer of {source.getsockname() or 'the socket'}"
    # A subclass, as for TLS, may do more than the descriptor knows of.
    # guard: tls-is-read-through-object
    if type(source) is not socket.socket:
        return Endpoint(name, functools.partial(_through, source, listens, timeout), listens, False)
    open_socket = _open_listener if listens else _open_connected
    return Endpoint(name, functools.partial(open_socket, source, timeout), listens)


def _never_connected(source: socket.socket) -> bool:
    try:
        source.getpeername()
    except OSError:
        # A connection that was reset has no peer either, but it has a port, and may hold frames.
        name = source.getsockname()
        return not isinstance(name, tuple) or name[1] == 0
    return False


def _through(source: socket.socket, listens: bool, timeout: float | None, offset: int) -> Opened:
    previous = source.gettimeout()

    def restore() -> None:
        with contextlib.suppress(OSError):  # its owner may have closed it
            source.settimeout(previous)

    source.settimeout(timeout)
    if not listens:
        keep_alive(source)
        return ObjectReader(source.recv_into, timeout, restore), offset
    try:
        peer, _ = source.accept()
    except TimeoutError as error:
        raise Timeout(f"No peer connected within {timeout} s. Start the sender.") from error
    finally:
        restore()
    keep_alive(peer)
    peer.settimeout(timeout)
    return ObjectReader(peer.recv_into, timeout, peer.close), offset


# Paths and files


def _existing(source: str | os.PathLike[str]) -> str:
    path = os.path.abspath(os.path.expanduser(source))
    try:
        folder = stat.S_ISDIR(os.stat(path).st_mode)
    except OSError as error:
        error.add_note(f"gapless.frames takes {_SOURCES}.")
        raise
    if folder:
        raise IsADirectoryError(errno.EISDIR, "source is a folder. Pass a file in it", path)
    return path


def _open_path(path: str, timeout: float | None, offset: int) -> Opened:
    # Opening a named pipe would otherwise wait for its writer, beyond the reach of the timeout.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        return _by_descriptor(descriptor, b"", timeout, offset)
    finally:
        os.close(descriptor)


def _file_endpoint(source: Any, timeout: float | None) -> Endpoint:
    _check_file(source)
    name = show.repr(getattr(source, "name", None) or source)
    # guard: gzip-is-read-through-object
    if type(source.raw if type(source) is io.BufferedReader else source) is io.FileIO:
        return Endpoint(name, functools.partial(_open_file, source, timeout), False)
    if timeout is not None and not (isinstance(source, io.IOBase) and source.seekable()):
        raise ValueError(
            f"timeout={timeout} cannot interrupt the reads of a {type(source).__name__}. "
            "Pass the socket or pipe itself, or set a timeout on that object."
        )
    if isinstance(raw := getattr(source, "raw", source), socket.SocketIO):  # from `makefile`
        keep_alive(raw._sock)  # type: ignore[attr-defined]
    read_into = getattr(source, "readinto", None) or functools.partial(_read_into, source)
    return Endpoint(name, lambda offset: (ObjectReader(read_into), offset), False, False)


def _check_file(source: Any) -> None:
    shown = f"source={show.repr(source)}"
    if isinstance(source, io.TextIOBase):
        fix = "sys.stdin.buffer" if source is sys.stdin else 'a file opened with "rb"'
        raise TypeError(f"{shown} gives text, not bytes. Pass {fix}.")
    if isinstance(source, bytes | bytearray | memoryview):
        raise TypeError(f"source is a {type(source).__name__}. Pass io.BytesIO(source).")
    if not hasattr(source, "readinto") and not hasattr(source, "read"):
        raise TypeError(f"{shown} cannot be read. Pass {_SOURCES}.")
    if getattr(source, "closed", False):
        raise ValueError(f"{shown} is closed. Keep it open until the frames have been read.")
    if type(source) is io.BufferedWriter or (type(source) is io.FileIO and not source.readable()):
        raise ValueError(f'{shown} is not open for reading. Open it with "rb".')


def _read_into(source: Any, view: memoryview) -> int | None:
    piece = source.read(len(view))
    if piece is None:
        return None
    view[: len(piece)] = piece
    return len(piece)


def _open_file(source: Any, timeout: float | None, offset: int) -> Opened:
    # guard: files-own-buffer-is-read-first
    first = _take_buffered(source) if type(source) is io.BufferedReader else b""
    return _by_descriptor(source.fileno(), first, timeout, offset)


def _take_buffered(source: io.BufferedReader) -> bytes:
    """Empty the object's buffer, so that the rest can be read by descriptor.

    A thread that waited inside the object would hold its lock: closing the pipe would hang, and
    with stdin the interpreter would abort at exit.
    """
    descriptor = source.fileno()
    blocking = os.get_blocking(descriptor)
    os.set_blocking(descriptor, False)
    try:
        return source.read1() or b""
    finally:
        os.set_blocking(descriptor, blocking)


def _by_descriptor(descriptor: int, first: bytes, timeout: float | None, offset: int) -> Opened:
    first, offset = first[offset:], max(0, offset - len(first))
    status = os.fstat(descriptor)
    if stat.S_ISFIFO(status.st_mode):
        with contextlib.suppress(OSError):  # the user's allowance for pipes may be spent
            if fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ) < _PIPE_SIZE:
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
    elif stat.S_ISREG(status.st_mode) and offset:
        step = min(offset, max(0, status.st_size - os.lseek(descriptor, 0, os.SEEK_CUR)))
        os.lseek(descriptor, step, os.SEEK_CUR)
        offset -= step
    return DescriptorReader(descriptor, Kind.FILE, timeout, first), offset
