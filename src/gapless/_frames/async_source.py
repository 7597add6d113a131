"""An async iterable as a source. A task on its loop copies the items into a `Feed`."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

from gapless._core import nests
from gapless._core.markers import END, PENDING
from gapless._engine.item import NEEDS_A_LOOP, Source
from gapless._engine.link import Link
from gapless._engine.settings import Settings
from gapless._frames.feed import Feed, resolve_soon
from gapless._frameworks.looks import find
from gapless._frameworks.refills import UNWATCHED
from gapless._native import Wakeup


class AsyncSource(Source):
    """Once its items hold buffers inside objects, the task makes one only when it is asked to."""

    awaited = live = pulled = True

    def __init__(self, iterable: AsyncIterable[Any], link: Link, settings: Settings) -> None:
        self._iterable = iterable
        # In one turn of the loop the task fills a batch, and gives the line a next item to go on.
        self._feed = Feed((settings.batch or 1) + 1)
        self._items = self._feed.__gapless_source__(link, settings)
        # The line paces this source, and knows which items `before` has released.
        self._feed._study = None
        if settings.before is not None:
            self._feed._watch = UNWATCHED
        self._made = self._taken = 0
        self._asked: asyncio.Future[None] | None = None
        self._loop = _running_loop()
        self._error: BaseException | None = None
        self._begun = self._stopped = False
        # Another thread can start the task only on a loop that is known.
        self.tied, self.blocks = self._loop is None, self._items.blocks

    def read(self, wakeup: Wakeup) -> Any:
        if not self._begun:
            self._begin()
        self._items.counts = self.counts
        value = self._items.read(wakeup)
        if value is not PENDING:
            self._taken += 1
        elif (asked := self._asked) is not None and not asked.done() and self._taken == self._made:
            resolve_soon(asked)
        if value is END and self._error is not None:
            raise self._error
        self.stable = self._items.stable
        return value

    def forget(self, index: int) -> None:
        self._items.forget(index)

    def stop(self) -> None:
        if self._begun and not self._stopped:
            assert self._loop is not None
            with contextlib.suppress(RuntimeError):  # the loop has closed
                # guard: async-source-is-cancelled
                self._loop.call_soon_threadsafe(self._cancel)
        self._stopped = True

    def _begin(self) -> None:
        self._loop = _running_loop() or self._loop
        if self._loop is None:
            raise TypeError(NEEDS_A_LOOP)
        self._begun = True
        self._loop.call_soon_threadsafe(self._start)

    def _start(self) -> None:
        if not self._stopped:
            self.tasks = (asyncio.create_task(self._pump(), name="gapless-read"),)

    def _cancel(self) -> None:
        for task in self.tasks:
            task.cancel()

    async def _pump(self) -> None:
        try:
            await self._put_all(aiter(self._iterable))
        except BaseException as error:
            # A source that another task has cancelled must not pass for one that has ended.
            self._error = error
            if isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit):
                raise
        finally:
            self._feed.close()

    async def _put_all(self, iterator: AsyncIterator[Any]) -> None:
        try:
            while (item := await anext(iterator, END)) is not END:
                self._made += 1
                # guard: async-source-waits-to-be-asked
                if not self.counts.unpaced and (self._asked or find(nests.leaves(item))):
                    self._asked = asyncio.get_running_loop().create_future()
                await self._feed.aput(item)
                if self._asked is not None:
                    await self._asked
        finally:
            if inspect.isasyncgen(iterator):
                await iterator.aclose()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
