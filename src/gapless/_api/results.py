"""`Stream`: the results of a line, as its user takes them."""

import collections
import inspect
import operator
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import TYPE_CHECKING, Any, Self

from gapless._core import checks, nests
from gapless._core.markers import END, PENDING
from gapless._engine import branches
from gapless._engine.batch_line import BatchLine
from gapless._engine.item import Source
from gapless._engine.line import Line
from gapless._engine.link import Link
from gapless._engine.settings import Settings
from gapless._native import Wakeup

if TYPE_CHECKING:
    from gapless._api.awaiting import LoopDriver

_NOTHING = object  # a callable without effect, and without Python code
_LAZY = frozenset({GeneratorType, AsyncGeneratorType, CoroutineType})
_COLLECTIONS = frozenset({set, frozenset, collections.deque})  # which are no nests


@dataclass(frozen=True)
class Stats:
    """What has become of a stream's items. `received` is the other three plus those in flight."""

    received: int
    delivered: int
    skipped: int
    dropped: int

    def __getitem__(self, name: str) -> int:
        return dict(vars(self))[name]  # type: ignore[no-any-return]


class Stream:
    """The results of `stream` or `prefetch`, in order: an iterator and a context manager.

    It is both in asyncio too, where cancelling a wait for a result closes it.
    """

    # Python code in a finalizer would swallow a Ctrl-C, so a closed stream's runs none.
    # `weakref.finalize` would keep the stream for good wherever `fn` leads back to it.
    _on_drop: Callable[[], object] = _NOTHING
    __del__ = property(operator.attrgetter("_on_drop"))
    _loop_driver: "LoopDriver | None" = None

    def __init__(self, line: Line) -> None:
        self._line = line
        # Results that the line counts as delivered, and has yet to give.
        self._ready = line.ready if isinstance(line, BatchLine) else collections.deque[Any]()
        # guard: dropped-stream-is-closed
        self._on_drop = line.close

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            if (item := self._line.next()) is END:
                raise StopIteration
        except BaseException:
            if self._line.closed:
                self._on_drop = _NOTHING
            raise
        return item.value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._line.close(interrupted=kind is KeyboardInterrupt)
        self._on_drop = _NOTHING

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[Any]:
        return (self._loop_driver or self._drive_by_loop()).next(self)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is GeneratorExit:  # which allows no wait
            return self.close()
        interrupted = kind is not None and not issubclass(kind, Exception)
        return await (self._loop_driver or self._drive_by_loop()).close(self, interrupted)

    def _drive_by_loop(self) -> "LoopDriver":
        from gapless._api.awaiting import LoopDriver  # asyncio is slow to import

        self._loop_driver = LoopDriver(self._line)
        return self._loop_driver

    def run(self) -> Stats:
        """Take every result and drop it, for a stream whose work is done in `fn` or `after`."""
        with self:
            _drop(self)
        return self.stats

    def close(self) -> None:
        """Discard the items in flight, end the threads, and close a source that is a generator."""
        self._line.close()
        self._on_drop = _NOTHING

    @property
    def stats(self) -> Stats:
        intake = self._line.intake
        counts = intake.counts
        received, skipped = counts.received, counts.skipped + counts.skipped_early
        dropped = counts.dropped
        if intake.drops and self._line.closed:
            dropped = received - counts.delivered - skipped - counts.returned
        return Stats(received, counts.delivered - len(self._ready), skipped, dropped)

    def __gapless_source__(self, link: Link, settings: Settings) -> Source:
        return InnerStream(self, settings.batch is not None)


class BatchStream(Stream):
    """Takes the results of a batch without asking the line for each."""

    def __next__(self) -> Any:
        try:
            # Not `popleft`, after which Ctrl-C could come and lose the result.
            result = self._ready[0]
            del self._ready[0]
        except IndexError:
            pass
        else:
            return result
        return super().__next__()


class InnerStream(Source):
    """A stream as another's source. Its `fn` must run on the calling thread, so it is polled."""

    tied = stable = True

    def __init__(self, stream: Stream, batched: bool) -> None:
        self._stream, self._intake = stream, stream._line.intake
        for pace in filter(None, (self._intake.pace, self._intake.befores_pace)):
            # An open batch holds items that this takes to be through.
            # guard: inner-stream-of-a-batch-is-in-step
            pace.in_step = batched
        self.awaited = self._intake.source.awaited

    @property
    def tasks(self) -> Sequence[Any]:  # type: ignore[override]
        return self._intake.source.tasks

    @property
    def pulled(self) -> bool:  # type: ignore[override]
        # A stream that waits for its consumer takes each `read` for the consumer's return.
        # guard: outer-stream-keeps-the-pace
        return self._intake.pace is not None or self._intake.befores_pace is not None

    def read(self, wakeup: Wakeup) -> Any:
        item = self._stream._line.poll(wakeup)
        self.counts.follows_a_pace = self.pulled
        return item if item is END or item is PENDING else item.value

    def close(self) -> None:
        self._stream.close()


def _drop(values: Iterable[Any]) -> None:
    for value in values:
        # guard: dropped-generator-is-refused
        if (kind := type(value)) in _LAZY:
            _refuse_unstarted(value)
        elif kind in _COLLECTIONS:
            _drop(each for each in tuple(value) if type(each) in _LAZY)
        elif not nests.is_leaf(kind):
            _drop(branches.children(value))


def _refuse_unstarted(lazy: Any) -> None:
    name = lazy.__qualname__
    if type(lazy) is not GeneratorType:
        if type(lazy) is AsyncGeneratorType or inspect.getcoroutinestate(lazy) == "CORO_CREATED":
            raise TypeError(f"{name} {checks.IS_ASYNC}")
    elif inspect.getgeneratorstate(lazy) == inspect.GEN_CREATED:
        raise TypeError(
            f"{name} is a generator, and run() drops each result, so its body would never run. "
            "Pass a function without yield, or loop over the stream and over each result."
        )
