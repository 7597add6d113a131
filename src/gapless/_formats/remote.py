"""Arrays behind URLs. All the ranges of bytes behind a box are asked for at once."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from gapless._core.dtypes import Array, Layout, Shape
from gapless._core.sizes import KIB, MIB
from gapless._formats.boxes import Box, lengths, whole_box, within
from gapless._formats.locations import Location
from gapless._formats.plain import FileArray, packed
from gapless._formats.stored import StoredArray, changed
from gapless._formats.urls import Request, Url, fetch, require_all

_RANGE = 4 * MIB  # longer runs are split, since one connection seldom fills a network
_GAP = 64 * KIB  # a request costs about as much as reading this
_AT_ONCE = 128  # requests


class Wanted(NamedTuple):
    """All of one object of a store, or a range of it. A negative start counts from its end."""

    key: str
    start: int | None = None
    stop: int | None = None


Read = Callable[[Sequence[Wanted]], list[bytes | None]]


def read_ranges(requests: Sequence[Request], required: bool = False) -> list[bytes | None]:
    """Do `fetch`, with one request for ranges that lie close together."""
    merged: list[Request] = []
    places = {}
    for one in sorted(dict.fromkeys(requests), key=lambda one: (id(one.url), one.start or 0)):
        if merged and (both := _merged(merged[-1], one)) is not None:
            merged[-1] = both
        else:
            merged.append(one)
        places[one] = len(merged) - 1
    replies = require_all(merged) if required else fetch(merged)
    return [_part(replies[places[one]], merged[places[one]], one) for one in requests]


def _merged(first: Request, second: Request) -> Request | None:
    if first.url is not second.url or first.start is None or second.start is None:
        return None
    if first.stop is None or second.stop is None:
        return None
    stop = max(first.stop, second.stop)
    is_close = second.start - first.stop <= _GAP and stop - first.start <= _RANGE
    return first._replace(stop=stop) if is_close else None


def _part(reply: bytes | None, asked: Request, wanted: Request) -> bytes | None:
    if reply is None or asked.start is None or wanted.start is None or wanted.stop is None:
        return reply
    return reply[wanted.start - asked.start : wanted.stop - asked.start]


@contextlib.contextmanager
def unchanged(url: Url) -> Iterator[None]:
    """Read by what a file's header said. No descriptor keeps a file that has been replaced."""
    replies = url.replies
    try:
        yield
    except (OSError, ValueError):
        with contextlib.suppress(OSError):  # the first failure says more
            _require_same(url)
        raise
    if not url.is_confirmed(since=replies):
        # guard: bytes-of-a-replaced-url-are-refused
        _require_same(url)


def _require_same(url: Url) -> None:
    if url.has_changed():
        raise changed(url)


class RemoteArray(StoredArray):
    """An array in the file behind one URL."""

    is_remote = True
    holds_files = reads_blocks = False

    def __init__(self, location: Location, layout: Layout) -> None:
        super().__init__(location, *layout)
        self.url, self.paths = cast(Url, location.path), []

    def stamps(self) -> list[os.stat_result] | None:
        return self.url.stamps()

    def versions(self) -> dict[str, Hashable]:
        return {str(self.url): self.url.version()}

    def require_same_layout(self) -> None:
        # guard: url-that-has-changed-is-refused
        if self.url.has_changed():
            raise changed(self.location)


class RemotePlain(RemoteArray):
    def __init__(self, location: Location, offset: int, layout: Layout, strides: Shape) -> None:
        super().__init__(location, layout)
        self._offset, self._strides = offset, strides
        size = self.url.stat().st_size
        if self.nbytes and size < (end := self._request(whole_box(self.shape)).stop or 0):
            raise ValueError(
                f"{self.url} is truncated: it has {size} bytes, and an array of {self.dtype} "
                f"{self.shape} from byte {offset} needs {end}. Upload it again."
            )

    def read(self, box: Box) -> Array:
        values, runs = np.empty(lengths(box), self.dtype), self._runs(box)
        with unchanged(self.url):
            while some := list(itertools.islice(runs, _AT_ONCE)):
                replies = require_all(list(map(self._request, some)))
                for run, data in zip(some, replies, strict=True):
                    part = np.ndarray(lengths(run), self.dtype, data, 0, self._strides)
                    values[within(run, box)] = part
        return values

    def _request(self, box: Box) -> Request:
        start = self._offset + sum(
            s.start * step for s, step in zip(box, self._strides, strict=True)
        )
        return Request(self.url, start, start + self._extent(box))

    def _extent(self, box: Box) -> int:
        reach = (step * (n - 1) for n, step in zip(lengths(box), self._strides, strict=True))
        return sum(reach) + self.dtype.itemsize

    def _runs(self, box: Box) -> Iterator[Box]:
        """Cut a box into parts that each lie in one range of bytes, with only short gaps."""
        long = [axis for axis, length in enumerate(lengths(box)) if length > 1]
        if not long:
            yield box
            return
        axis = max(long, key=self._strides.__getitem__)
        side, step = box[axis], self._strides[axis]
        layer = (*box[:axis], slice(0, 1), *box[axis + 1 :])
        spare = step - math.prod(lengths(layer)) * self.dtype.itemsize
        count = max(1, _RANGE // step) if spare <= _GAP else 1
        for start in range(side.start, side.stop, count):
            run = (*box[:axis], slice(start, min(start + count, side.stop)), *box[axis + 1 :])
            yield from self._runs(run) if count == 1 else [run]


def plain_array(
    location: Location, offset: int, layout: Layout, strides: Shape | None = None
) -> StoredArray:
    """Return numbers that lie as they would in memory, in a file or behind a URL."""
    if isinstance(location.path, Url):
        return RemotePlain(location, offset, layout, strides or packed(layout))
    return FileArray(location, location.path.open("rb"), offset, layout, strides)
