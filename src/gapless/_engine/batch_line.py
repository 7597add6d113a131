"""A line whose items are batches, and which takes and gives the user's items one at a time."""

import collections
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from gapless._core.errors import FrameError
from gapless._core.markers import END, PENDING, SKIP, Marker
from gapless._engine import dealing
from gapless._engine.batch_by_batch import BatchByBatch, is_at_hand
from gapless._engine.batch_intake import BatchIntake
from gapless._engine.intake import Intake
from gapless._engine.item import Item, Source
from gapless._engine.item_by_item import ItemByItem
from gapless._engine.line import Line
from gapless._engine.link import Link, is_plain
from gapless._engine.settings import Settings
from gapless._engine.sinks import Sink
from gapless._engine.stacking import Batch
from gapless._frameworks import leaves, tensors


class BatchLine(Line):
    """Without `fn` it gives whole batches. Its counts are of the user's items either way."""

    def __init__(
        self,
        source: Source,
        fn: Callable[[Any], Any] | None,
        sink: Sink,
        link: Link,
        settings: Settings,
    ) -> None:
        self.ready: collections.deque[Any] = collections.deque()
        """Results that the caller may take as they are. They already count as delivered."""
        self._members: collections.deque[Item] = collections.deque()  # those that need more
        self._sharing, self._shared = dealing.Sharing(), True
        self._each = settings.after
        self._indices: Sequence[int] = ()  # those of `ready` are the last of these
        self._dealt = 0  # the index that follows that batch
        self._finished = 0  # the index of the batch that is being delivered
        sink = sink if fn is None else dealing.Columns(sink)
        super().__init__(source, fn, sink, link, dataclasses.replace(settings, after=None))
        counts = self.intake.counts
        settings.facts["count_batched"] = lambda: counts.delivered + counts.skipped
        self._eager = self._eager or self._each is not None

    def _intake_type(self, source: Source) -> type[Intake]:
        settings = self._settings
        hurried = settings.wait is not None and not is_at_hand(source)
        singly = hurried or settings.drops or settings.before is not None or source.load is not None
        return ItemByItem if singly else BatchByBatch

    def _drive(self) -> Item | Literal[Marker.END, Marker.PENDING]:
        intake = self.intake
        while not self._state.closed:
            if self.ready:
                result = Item(self._indices[-len(self.ready)], self.ready[0])
                # Ctrl-C comes only at a call, so none may follow once a result has passed.
                self._passing.passed = result.index + 1
                del self.ready[0]
                return result
            self._passing.passed = max(self._passing.passed, self._dealt)
            self._end_consuming()
            item = self._next_member() or self._advance()
            if item is None:
                busy = self._members or self._uploading or self._launched
                return END if intake.ended and not busy else PENDING
            count = len(item.indices) if isinstance(item, Batch) else 1
            if item.value is SKIP:
                intake.counts.skipped += count
                self._passing.passed = _following(item)
            elif isinstance(item, Batch) and self._fn is not None:
                self._deal(item)
                item.value, item.members = None, []
                self._begin_consuming()
            else:
                self._begin_consuming()
                self._passing.passed = _following(item)
                intake.counts.delivered += count
                return item
        return END

    def _begin_consuming(self) -> None:
        if self._observer is not None:
            self._consuming = self._observer.enter("consumer", self._finished)

    def _launch(self) -> bool:
        if not super()._launch():
            return False
        batch = self._launched[-1]
        if self._each is not None and isinstance(batch, Batch) and self._state.wants(batch):
            batch.members = self._split(batch)
            downloads = [each for each in batch.transfers if each[0] == "download"]
            for member in batch.members:
                # guard: after-waits-for-batch
                member.needs, member.transfers = batch.needs, downloads
                self._afters.submit(member)
        return True

    def _after(self, item: Item) -> None:
        assert self._each is not None
        link = self._link
        # Its argument is copied too, because `after` may keep it, and with it the whole batch.
        argument = link.present(link.duplicate(item.value))
        item.value = link.duplicate(self._each(argument), link.finished, item.index)

    def _finish(self) -> Item | None:
        try:
            # guard: next-batch-waits-for-members
            item = None if self._members else super()._finish()
        except FrameError as error:
            # guard: frames-before-damaged-one-are-delivered
            if not self._divide(getattr(error, "sound_items", None)):
                raise
            return None
        if item is not None:
            self._finished = item.index
        return item

    def _divide(self, count: int | None) -> bool:
        """Start again with the first items of the failed batch. Tell whether that can be done."""
        batch, intake = self._launched[0], self.intake
        if count is None or not isinstance(batch, Batch) or batch.values is None:
            return False
        assert isinstance(intake, BatchIntake)
        # The later ones are no longer wanted, and only wait for their transfers to be stopped.
        intake.arrived.extendleft(
            reversed([*intake.divide(batch, count), *self._launched, *self._uploading])
        )
        for queue in (self._launched, self._uploading, self._undecoded):
            queue.clear()
        intake.wakeup.wake()
        return True

    def _split(self, batch: Batch) -> list[Item]:
        results = zip(batch.indices, dealing.deal(batch, dealing.views), strict=True)
        members = [Item(index, result, None, self._link) for index, result in results]
        for member in members:
            member.stream = batch.stream
        return members

    def _deal(self, batch: Batch) -> None:
        if self._each is not None:
            return self._members.extend(batch.members)
        if self._sink.lends and self._link.adapter.xp is sys.modules.get("jax.numpy"):
            # JAX takes only aligned memory, which a row need not be. Its own rows are copies.
            with self._link.scope():
                batch.value = self._link.open(batch)
            return self._members.extend(self._split(batch))
        self._shared = self._sharing.allows(batch)
        if self._sink.lends:
            return self._members.extend(self._split(batch))
        self._link.landed(batch.value)
        results = dealing.deal(batch, self._host_rows)
        self._indices = indices = batch.indices
        if dealing.may_skip(batch):
            self._indices = [i for i, r in zip(indices, results, strict=True) if r is not SKIP]
            results = [result for result in results if result is not SKIP]
        self.intake.counts.skipped += len(batch.indices) - len(results)
        self.intake.counts.delivered += len(results)
        self._dealt = _following(batch)
        return self.ready.extend(results)

    def _host_rows(self, column: Any) -> Sequence[Any]:
        link, rows = self._link, dealing.views(column)
        if not self._shared and not isinstance(column, list):
            rows = list(map(link.duplicate, rows))
        if type(column) is not np.ndarray or leaves.host_array(column) is None:
            return list(map(link.present, rows))
        if link.adapter.present(column) is column:
            return rows
        show = tensors.imported().from_numpy if is_plain(column) else link.adapter.present
        return list(map(show, rows))

    def _next_member(self) -> Item | None:
        members = self._members
        # guard: member-waits-for-after
        if not members or not self.intake.wakeup.watch_all(members[0].needs):
            return None
        if members[0].error is not None:
            raise members[0].error
        member = members.popleft()
        if self._sink.lends and member.value is not SKIP:
            self._open(member)
        return member

    def _open(self, member: Item) -> None:
        """Make a row of a batch on the device ready on the stream that is current now."""
        link = self._link
        with link.scope():
            member.value = link.open(member)
            if not self._shared:
                member.value = link.retain(member, member.value)
                member.value = link.open(member)

    def _discard(self, interrupted: bool) -> None:
        passed = self._indices[-len(self.ready)] if self.ready else self._dealt
        self._passing.passed = max(self._passing.passed, passed)
        self.intake.counts.delivered -= len(self.ready)
        self.ready.clear()
        for batch in list(self._launched):
            if isinstance(batch, Batch):
                self._members.extend(batch.members)
                batch.members = []
        try:
            super()._discard(interrupted)
        finally:
            while self._members:
                self._members.pop().forget()


def _following(item: Item) -> int:
    return (item.indices[-1] if isinstance(item, Batch) else item.index) + 1
