"""`Feed`: items that other threads or tasks put in, as the source of a stream."""

import asyncio
import collections
import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from gapless._core import checks, h5py_lock, nests
from gapless._core.errors import Error
from gapless._core.markers import END, PENDING
from gapless._devices import waiting
from gapless._devices.choice import choose
from gapless._devices.device import SMALL
from gapless._engine.item import Counts, Source
from gapless._engine.link import Link, is_small_array
from gapless._engine.settings import Settings
from gapless._engine.turn import Turn
from gapless._frameworks import leaves
from gapless._frameworks.refills import UNWATCHED, RefillError, Watch
from gapless._frameworks.study import Study
from gapless._native import Transfer, Wakeup

# A producer's thread gets the GIL from a consumer in pure Python only every 5 ms, and the device
# would run dry. So after a consumer has had it for long, it is offered to the producer: for the
# time that a thread takes to wake, and then for as long as a `put` may take. In seconds.
_LONG_AWAY, _TO_WAKE, _TO_PUT = 1e-3, 30e-6, 1e-3


class _Entry(NamedTuple):
    value: Any
    on_device: bool
    """Whether it holds device arrays, which `fn` would get as they are."""


Ticket = Transfer | asyncio.Future[None]
"""What a blocked producer waits for: a thread's latch, or a task's future."""


class Feed:
    """A queue of items for a stream, which any thread or task may fill.

    When a stream closes, the items that it took and did not deliver return to the front, so the
    next stream goes on from there.

    Parameters
    ----------
    capacity
        How many items may wait for a stream to take them.
    on_full
        What `put` does then: "block", or "drop_oldest", which `dropped` counts.

    Examples
    --------
    >>> feed, frame = gl.Feed(), np.zeros(2)
    >>> for n in range(3):
    ...     frame[:] = n
    ...     feed.put(frame)
    >>> feed.close()
    >>> [y.tolist() for y in gl.stream(lambda x: x * 2, feed)]
    [[0.0, 0.0], [2.0, 2.0], [4.0, 4.0]]
    """

    def __init__(
        self, capacity: int = 64, on_full: Literal["block", "drop_oldest"] = "block"
    ) -> None:
        checks.choice("on_full", on_full, ("block", "drop_oldest"))
        self._capacity = checks.integer("capacity", capacity, 1)
        self._drops, self._dropped, self._closed = on_full == "drop_oldest", 0, False
        self._entries: collections.deque[_Entry] = collections.deque()
        self._blocked: collections.OrderedDict[Ticket, _Entry] = collections.OrderedDict()
        # A task may be cancelled until it runs again, so until then it only has a place kept.
        self._invited: dict[Any, _Entry] = {}
        self._readers: set[Wakeup] = set()
        self._putting = False  # only a hint, so several producers may share it
        self._has_thread = False
        self._link = Link(choose("cpu"), None)
        self._gone = 0  # how many entries have been taken or dropped
        self._counts = Counts()  # of the stream that reads it
        # A cycle would keep the items of a feed that nobody holds until the next collection.
        self._watch = Watch(functools.partial(Feed._first_in_flight, weakref.proxy(self)))
        self._study: Study | None = Study(capacity)
        self._refusal: str | None = None
        # The collector may close a stream on a thread that holds this.
        self._lock = threading.RLock()

    @property
    def dropped(self) -> int:
        """How many items have made way for newer ones."""
        return self._dropped

    def put(self, item: Any) -> None:
        """Add a copy of `item`, so its buffers are free when this returns.

        An item that is a DataArray, a DataFrame or a Series is copied too. Any other object that
        is no tuple, list, mapping or dataclass passes as itself, and to refill a buffer inside
        one before its result is delivered is a `ValueError`, here and in the stream.
        """
        admitted = Transfer.latch()
        try:
            self._putting = self._has_thread = True
            if not self._offer(self._copy(item), admitted):
                # guard: full-feed-blocks
                waiting.settle([admitted], waiting.new_wakeup(spin=False))
        except BaseException:
            self._withdraw(admitted)
            raise
        finally:
            self._putting = False

    async def aput(self, item: Any) -> None:
        """Do `put` without blocking the event loop. If it is cancelled, the item stays out."""
        entry = self._copy_if_small(item) or await asyncio.to_thread(self._copy, item)
        if self._offer(entry, None):
            return
        admitted = asyncio.get_running_loop().create_future()
        try:
            if not self._offer(entry, admitted):
                h5py_lock.lend_until(admitted)
                await admitted
                with self._lock:
                    self._let_in(admitted)
        except BaseException:
            # guard: cancelled-aput-adds-nothing
            self._withdraw(admitted)
            raise

    def close(self) -> None:
        """Take no more items. A stream ends once it has had those that were put, blocked or not."""
        with self._lock:
            self._closed, self._watch, self._study = True, UNWATCHED, None
            self._admit()
            # A stream must be able to end without those tasks, whose loop it may be blocking.
            for ticket in tuple(self._invited):
                self._let_in(ticket)
            self._wake_readers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        wakeup, taken = waiting.new_wakeup(), dict[int, _Entry]()
        while (entry := self._take(wakeup, taken, 0)) is not END:
            if entry is PENDING:
                waiting.wait(wakeup)
            else:
                yield entry.value

    def __repr__(self) -> str:
        state = "closed Feed" if self._closed else "Feed"
        return f"<{state} with {len(self._entries)} of {self._capacity} items>"

    def __gapless_source__(self, link: Link, settings: Settings) -> "FeedSource":
        # From now on the copies land in the memory that uploads fastest.
        self._link = Link(link.device, None)
        return FeedSource(self, settings)

    def _first_in_flight(self) -> int:
        """Count the items that have left both this and the stream that took them."""
        with self._lock:
            counts = self._counts
            # guard: feeds-delivered-item-is-not-in-flight
            return self._gone - max(0, counts.received - counts.first_in_flight())

    def _copy(self, item: Any) -> _Entry:
        # As a whole item it is the data. Beside other values it may be an accumulator.
        # guard: feed-copies-labelled-array
        if type(item) not in _COMMONEST and leaves.is_labelled(item):
            return _Entry(leaves.copy_labelled(item), False)
        try:
            # guard: feed-copies
            value = self._link.duplicate(item, self._watch, self._gone + len(self._entries))
            parts = nests.leaves(value)
            if self._study is not None:
                self._examine(parts)
        except RefillError as error:
            self._refuse(str(error))
            raise
        return _Entry(value, any(map(_is_on_device, parts)))

    def _examine(self, parts: list[Any]) -> None:
        """Raise if the producer has refilled a buffer, since it cannot be made to wait."""
        with self._lock:
            if (study := self._study) is None:
                return
            # The producer may have waited for the result of an item that has been delivered.
            # guard: producer-that-waits-for-each-answer-may-refill
            first = self._first_in_flight()
            # An object that is a whole item, again and again, is no accumulator.
            # guard: one-object-in-a-feed-is-refused
            alone = len(parts) == 1 or not self._gone
            study.loses = bool(self._dropped or self._counts.dropped or self._counts.skipped)
            study.see(parts, self._gone + len(self._entries), first, lambda: alone)
            # guard: feed-gives-the-only-slot-back
            study.resume(holds_last=False)
            if study.ended:
                self._study = None

    def _refuse(self, message: str) -> None:
        """End the feed, whose items may be wrong, and with it the stream."""
        with self._lock:
            self._refusal = message
            # guard: feeds-refusal-stops-items-in-flight
            self._counts.refuse(RefillError(message))
            self.close()

    def _copy_if_small(self, item: Any) -> _Entry | None:
        """Return None for an item whose copy would hold up the event loop."""
        parts = item if type(item) is tuple else (item,)
        if _SHARED.issuperset(type(part) for part in parts if not is_small_array(part)):
            copies = [part if type(part) in _SHARED else part.copy() for part in parts]
            return _Entry(tuple(copies) if parts is item else copies[0], False)
        # A device array is copied here, behind the work that this thread has queued on it.
        found = nests.leaves(item)
        small = sum(getattr(leaves.host_array(leaf), "nbytes", 0) for leaf in found) <= SMALL
        small = small and not leaves.is_labelled(item)
        return self._copy(item) if small or any(map(_is_on_device, found)) else None

    def _offer(self, entry: _Entry, ticket: Ticket | None) -> bool:
        """Tell whether the entry went in. If not, `ticket` ends when there is a place for it."""
        with self._lock:
            if self._closed:
                raise Error(
                    "This Feed is closed, so the item was not put. Stop the producer before "
                    "closing the Feed, or make a new one."
                )
            while self._drops and len(self._entries) >= self._capacity:
                del self._entries[0]
                self._dropped += 1
                self._gone += 1
            if len(self._entries) + len(self._invited) >= self._capacity:
                if ticket is not None:
                    self._blocked[ticket] = entry
                return False
            self._entries.append(entry)
            if self._readers:
                self._wake_readers()
            return True

    def _withdraw(self, ticket: Ticket) -> None:
        with self._lock:
            self._blocked.pop(ticket, None)
            if ticket in self._invited:
                del self._invited[ticket]
                self._admit()
                self._wake_readers()

    def _take(self, wakeup: Wakeup, taken: dict[int, _Entry], index: int) -> Any:
        """Move the first entry to `taken[index]` and return it. Else return END or PENDING."""
        with self._lock:
            # guard: spoilt-feed-gives-nothing
            if self._refusal is not None:
                raise RefillError(self._refusal)
            if not self._entries:
                if self._closed:
                    return END
                self._readers.add(wakeup)
                return PENDING
            # With no call between the two, Ctrl-C finds the entry in exactly one place.
            entry = taken[index] = self._entries[0]
            del self._entries[0]
            self._gone += 1
            if self._blocked:
                self._admit()
            return entry

    def _give_way(self) -> None:
        """Let a producer that is waiting for the GIL put its item."""
        pause = waiting.new_wakeup(spin=False)
        with self._lock:
            self._readers.add(pause)
        if not self._entries and not pause.wait(_TO_WAKE) and self._putting:
            pause.wait(_TO_PUT)
        with self._lock:
            self._readers.discard(pause)

    def _admit(self) -> None:
        entries, invited = self._entries, self._invited
        while self._blocked and (self._closed or len(entries) + len(invited) < self._capacity):
            ticket, entry = next(iter(self._blocked.items()))
            if isinstance(ticket, Transfer):
                # With no call between these, Ctrl-C neither loses the entry nor strands its thread.
                del self._blocked[ticket]
                entries += (entry,)
                ticket.open()
            else:
                resolve_soon(ticket)
                invited[ticket] = entry
                del self._blocked[ticket]

    def _let_in(self, ticket: asyncio.Future[None]) -> None:
        entry = self._invited.pop(ticket, None)
        if entry is not None and not ticket.cancelled():
            self._entries.append(entry)
            self._wake_readers()

    def _wake_readers(self) -> None:
        for wakeup in tuple(self._readers):
            wakeup.wake()
        self._readers.clear()


class FeedSource(Source):
    """Keeps each item, unchanged, until its line has no more use for it."""

    live = True

    def __init__(self, feed: Feed, settings: Settings) -> None:
        self._feed = feed
        self._taken: collections.OrderedDict[int, _Entry] = collections.OrderedDict()
        self._index = self._passed = 0
        self.counts = Counts()  # until its line's come, which may be released without a `read`
        self._released, self._asked = False, 0.0
        # `before` should get each item as it arrives, and may change it.
        self.blocks = settings.before is not None

    def read(self, wakeup: Wakeup) -> Any:
        feed = self._feed
        if feed._has_thread and not feed._entries:
            self._share_the_gil(wakeup)
        with feed._lock:
            if self._released:
                return END
            if self._passed != self.counts.passed:
                self._forget_passed()
            feed._counts = self.counts
            entry = feed._take(wakeup, self._taken, self._index)
        if entry is END or entry is PENDING:
            return entry
        self._index += 1
        # guard: feeds-item-is-kept-unchanged
        self.stable = not self.blocks and not entry.on_device
        return entry.value

    def forget(self, index: int) -> None:
        with self._feed._lock:
            self._taken.pop(index, None)

    def release(self) -> None:
        feed = self._feed
        with feed._lock:
            self._released = True
            self._forget_passed()
            # guard: undelivered-items-return-to-feed
            feed._entries.extendleft(reversed(self._taken.values()))
            feed._gone, feed._counts = feed._gone - len(self._taken), Counts()
            self.counts.returned += len(self._taken)
            self._taken.clear()
            feed._wake_readers()

    def _share_the_gil(self, wakeup: Wakeup) -> None:
        # An event loop lets go of it by itself.
        consumed = self._passed != self.counts.passed and type(wakeup) is not Turn
        if consumed and time.perf_counter() - self._asked > _LONG_AWAY:
            self._feed._give_way()
        self._asked = time.perf_counter()

    def _forget_passed(self) -> None:
        taken, self._passed = self._taken, self.counts.passed
        while taken and next(iter(taken)) < self._passed:
            taken.popitem(last=False)


_COMMONEST = (np.ndarray, tuple, dict)  # kinds of item
_SHARED = frozenset({type(None), bool, int, float, str, bytes, asyncio.Future})
"""The commonest leaves that need no copy."""


def _is_on_device(leaf: Any) -> bool:
    return leaves.on_gpu(leaf) or leaves.is_jax(leaf) or leaves.is_numba(leaf)


def resolve_soon(future: "asyncio.Future[None]") -> None:
    """End the wait for a future from any thread, unless it has been cancelled."""
    with contextlib.suppress(RuntimeError):  # its loop has closed
        future.get_loop().call_soon_threadsafe(_resolve, future)


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
