"""`frames`: arrays from a socket, a pipe or a file."""

import numbers
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from gapless._core import checks
from gapless._core.errors import Error
from gapless._core.markers import END, PENDING, HostOnly
from gapless._devices import waiting
from gapless._devices.choice import choose
from gapless._devices.device import Device
from gapless._engine.item import Source
from gapless._engine.link import Link
from gapless._engine.settings import Settings
from gapless._frames import messages
from gapless._frames.endpoints import Endpoint, address, endpoint_of, scheme_of
from gapless._frames.framing import Framing
from gapless._frames.message_frames import PlainFrames
from gapless._frames.reading import MOST_AHEAD, Reading
from gapless._native import Wakeup

if TYPE_CHECKING:
    from gapless._frames.dectris import DetectorFrames

Tail = Literal["error", "short", "drop"]

_LONGEST_TIMEOUT = 1e6  # seconds; sockets take no more than about twice this


class Frames:
    """What `frames` returns: an iterable, and a context manager that ends its reading."""

    def __init__(self, endpoint: Endpoint, framing: Framing, offset: int, tail: str) -> None:
        self._endpoint, self._framing, self._offset, self._tail = endpoint, framing, offset, tail
        self._current: Reading | None = None  # of an endpoint that does not restart
        self._lent = False  # whether a stream has that reading
        self._loops: dict[Wakeup, Reading] = {}

    def __iter__(self) -> Iterator[Any]:
        device, reading, wakeup = choose(), self._reading(), waiting.new_wakeup()
        self._loops[wakeup] = reading
        try:
            while (item := reading.read(wakeup, device, MOST_AHEAD)) is not END:
                if item is PENDING:
                    waiting.wait(wakeup)
                else:
                    yield item
        finally:
            del self._loops[wakeup]
            if self._endpoint.restarts:
                reading.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the loops over these frames, and discard what was read ahead for them.

        A socket or file that was passed in stays open. A stream is ended by its own `close`.
        """
        for wakeup, reading in list(self._loops.items()):
            reading.close()
            wakeup.wake()
        if self._current is not None and not self._lent:
            self._current.close()

    def __repr__(self) -> str:
        framing, name = self._framing, self._endpoint.name
        return f"<frames of shape {framing.shape} and dtype {framing.dtype} from {name}>"

    def __gapless_source__(self, link: Link, settings: Settings) -> "FrameSource":
        # A source that is read without pause holds no frame back, however many are posted.
        ahead = MOST_AHEAD if settings.drops else settings.depth * (settings.depth > 1)
        source = FrameSource(self._reading(), link.device, min(ahead, MOST_AHEAD))
        source.in_files = self._endpoint.path
        source.owned = self._framing.dtype.isnative
        # `before` should get each frame as it arrives, even while the caller is away.
        source.blocks = settings.before is not None or not self._endpoint.native
        source.live = self._endpoint.native
        self._lent = True
        return source

    def _reading(self) -> Reading:
        current = self._current
        if current is not None and not current.closed and not self._lent:
            return current
        if current is not None and not current.ended and (current.started or not current.closed):
            raise Error(
                f"The frames from {self._endpoint.name} "
                + ("were left in mid-stream" if current.closed else "are being read by a stream")
                + ", so the next byte may not be the start of a frame. Keep to one stream, "
                "or call gapless.frames on a source that stands at the start of a frame."
            )
        reading = Reading(self._endpoint, self._framing, self._offset, self._tail)
        self._current, self._lent = None if self._endpoint.restarts else reading, False
        return reading


class FrameSource(Source):
    """Frames as the source of a line. They lie in its device's buffers, and need no snapshot."""

    stable = True

    def __init__(self, reading: Reading, device: Device, ahead: int) -> None:
        self._reading, self._device, self._ahead = reading, device, ahead

    def read(self, wakeup: Wakeup) -> Any:
        item = self._reading.read(wakeup, self._device, self._ahead)
        self.receipt = self._reading.receipt
        return (HostOnly(item[0]), item[1]) if type(item) is tuple else item

    def close(self) -> None:
        self._reading.close()


@overload
def frames(
    source: str, *, timeout: float | None = None, max_bytes: int = ..., channel: str | None = None
) -> "DetectorFrames": ...
@overload
def frames(
    source: Any, shape: Any, dtype: Any, *, offset: int = 0, header: Any = None,
    length_prefix: str | None = None, overlap: int = 0, tail: Tail = "error",
    timeout: float | None = None, max_bytes: int = ...,
) -> Frames: ...  # fmt: skip
def frames(
    source: Any,
    shape: Any = None,
    dtype: Any = None,
    *,
    offset: int = 0,
    header: Any = None,
    length_prefix: str | None = None,
    overlap: int = 0,
    tail: Tail = "error",
    timeout: float | None = None,
    max_bytes: int = 2**30,
    channel: str | None = None,
) -> Any:
    """Return an iterable of the arrays in a stream of bytes or of messages.

    A native thread reads ahead while the caller works. Each array is the caller's to keep.

    Parameters
    ----------
    source
        "tcp://host:port" (it connects), a connected socket, a listening socket (it accepts one
        peer), a binary file or pipe, or a path. Nothing is opened until the first frame is wanted.
        With a pyzmq socket or "zmq://host:port" (PULL, connects), each message is one frame.
        "dectris://host:port" is one series of a detector's Stream V2, whose items are
        `(header, frame)`. The object's `start` is then the start message, and `missing` counts
        the images that never came.
    shape, dtype
        Of one frame. A detector says them itself.
    offset
        Bytes to skip once, at the start.
    header
        A dtype that is read before each frame. Items are then `(header, frame)`, and in a stream
        the header stays on the host.
    length_prefix
        A `struct` framing for a byte count that follows any header. One entry of `shape` may then
        be -1.
    overlap
        That many of `shape`'s rows repeat the end of the previous frame. The first is all new.
    tail
        What a last, partial frame gets: "error", "short" (its whole rows) or "drop".
    timeout
        Seconds without a byte after which `Timeout` is raised. By default a socket's own.
    max_bytes
        The largest frame to accept, which bounds what a length prefix can ask for.
    channel
        Which of a detector's channels to take. By default the first.

    Raises
    ------
    FrameError
        After the last whole frame, if the source ends or fails in mid-frame, or if a length prefix
        or a message fits no frame.

    Examples
    --------
    >>> np.arange(7, dtype="u2").tofile("samples.raw")
    >>> [frame.tolist() for frame in gl.frames("samples.raw", 4, "u2", overlap=2, tail="short")]
    [[0, 1, 2, 3], [2, 3, 4, 5], [4, 5, 6]]
    """
    scheme, of_bytes = scheme_of(source), (offset, length_prefix, overlap, tail)
    if scheme == "dectris":
        _refuse(source, "describes its own frames", shape=shape, dtype=dtype, header=header)
        _refuse_for_messages(source, *of_bytes)
        return _detector(source, _seconds(timeout), channel, max_bytes)
    _refuse(source, 'is no "dectris://" address', channel=channel)
    if scheme == "zmq" or messages.is_socket(source):
        _refuse_for_messages(source, *of_bytes)
        framing = Framing(shape, dtype, header, None, 0, max_bytes, delimited=True)
        return _messages(source, _seconds(timeout), framing)
    framing = Framing(shape, dtype, header, length_prefix, overlap, max_bytes)
    offset = checks.integer("offset", offset, 0)
    checks.choice("tail", tail, ("error", "short", "drop"))
    return Frames(endpoint_of(source, _seconds(timeout)), framing, offset, tail)


def _messages(source: Any, timeout: float | None, framing: Framing) -> PlainFrames:
    if not isinstance(source, str):
        own = messages.check_socket(source)
        return PlainFrames(source, "the ZeroMQ socket", timeout or own, framing)
    messages.library()
    return PlainFrames(address(source), source, timeout, framing)


def _detector(url: str, timeout: float | None, channel: Any, max_bytes: Any) -> Any:
    from gapless._frames.dectris import DetectorFrames  # only it needs the decoders

    if not isinstance(channel, str | None):
        raise TypeError(
            f'channel={checks.show.repr(channel)} is not a name. Pass one such as "threshold_1".'
        )
    max_bytes = min(checks.integer("max_bytes", max_bytes, 1), sys.maxsize // 2)
    messages.library()
    return DetectorFrames(address(url), url, timeout, channel, max_bytes)


def _refuse_for_messages(source: Any, offset: Any, prefix: Any, overlap: Any, tail: Any) -> None:
    given = {"offset": offset or None, "length_prefix": prefix, "overlap": overlap or None}
    _refuse(source, "sends whole messages", **given, tail=None if tail == "error" else tail)


def _refuse(source: Any, reason: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(
                f"{name}={checks.show.repr(value)} does not apply, because "
                f"{checks.show.repr(source)} {reason}. Leave it out."
            )


def _seconds(timeout: Any) -> float | None:
    if timeout is None:
        return None
    fault = (
        f"timeout={checks.show.repr(timeout)} is no time to wait. Pass seconds above 0, or None."
    )
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(fault)
    seconds = float(timeout)
    if not seconds > 0:
        raise ValueError(fault)
    return seconds if seconds < _LONGEST_TIMEOUT else None
