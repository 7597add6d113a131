"""How far a source may be read ahead, when its items hold buffers inside objects.

Those pass uncopied, so the source could refill them under an item in flight. It therefore waits for
each of its first items, as in the plain loop, while a `Study` learns what it does. One that refills
a ring of buffers goes on waiting, so that no buffer is taken again before its item is through.

A `before` on one thread makes items as a source does, and has a pace of its own.
"""

import collections
import math
import time
from typing import Any

from gapless._core import nests
from gapless._core.markers import SKIP
from gapless._engine.credits import Credits
from gapless._engine.item import Counts
from gapless._engine.settings import Settings
from gapless._frameworks import groups, leaves
from gapless._frameworks.looks import find
from gapless._frameworks.study import Study

_LONGEST_PAUSE = 1.0  # seconds, in all, for a source that should be read without one
_SHORT_WAIT = 0.1  # seconds. A batch that is launched so soon can be waited for, full or not.


class Pace:
    """Other threads only set `through` and add to `_prepared`, so it has no lock."""

    def __init__(self, settings: Settings, counts: Counts, credits: Credits) -> None:
        self.through = 0
        """The consumer is done with the items before this index."""
        self.in_step = False
        """Whether to wait for each item, however large the ring."""
        self._settings, self._counts, self._credits = settings, counts, credits
        size = settings.batch or 1
        self._room = settings.depth * size
        self._study = Study(self._room + 2 * size, settings.drops)
        hurried = settings.wait is not None and settings.wait <= _SHORT_WAIT
        # guard: batch-that-is-soon-due-is-waited-for
        self._fewest = 1 if hurried else size  # items that must be read before the first goes on
        # The items that may read a buffer: until `before` has had them, and from then on.
        self._unprepared: collections.OrderedDict[int, set[int]] = collections.OrderedDict()
        self._held: collections.deque[int] = collections.deque()
        self._prepared: dict[int, Any] = {}  # what each can read after `before`, or None for all
        self._due: float = -1  # the last item that the source waits for
        self._deadline = math.inf
        self._grouped = False  # whether the items hide groups of a `groupby`

    @property
    def protects(self) -> bool:
        """Whether the items that the source may refill were out of its reach when it went on."""
        study = self._study
        return study.ring < math.inf and not any(look.exposed for look in study.looks)

    def time_to_wait(self) -> float:
        """Return for how long the source must not be resumed, unless an item is released."""
        self._release()
        held, unprepared = self._held, self._unprepared
        if held and held[0] <= self._due:
            # Only `before` can tell whether the later items fill the batch, as it may skip them.
            # guard: open-batch-is-not-waited-for
            waits = len(held) >= self._fewest or bool(unprepared)
        else:
            waits = next(iter(unprepared), math.inf) <= self._due
        return max(0.0, self._deadline - time.monotonic()) if waits else 0.0

    def resume(self, holds_last: bool = True) -> None:
        """Call this just before the source is read. See `Study.resume`."""
        self._release()
        self._study.resume(holds_last)

    def see(self, value: Any, index: int) -> bool:
        """Take the item that was read, and maybe hold it. Return whether to show the next too."""
        study, settings = self._study, self._settings
        if value is not SKIP:
            parts, first = nests.leaves(value), self._counts.first_in_flight()
            suspect = study.see(parts, index, first, self._is_alone)
            # guard: source-waits-for-its-objects
            if self._hides_group(parts) or suspect:
                self._track(parts, index)
        # Another stream reads ahead, and takes each read for the end of the item before.
        # guard: outer-stream-waits-for-each-item
        lasts = self._grouped or self._counts.follows_a_pace
        ring = 1 if lasts or self.in_step else study.ring
        # The other half is for a stage that looks back at earlier frames, as the plain loop may.
        # guard: half-a-ring-is-in-flight
        window = max(1, ring // 2) if ring < math.inf else ring
        self._due = max(self._due, index + 1 - window)
        if study.refills and window < self._room:
            settings.facts["refills"] = True
        if study.refills or self._grouped:
            self._deadline = math.inf
        # guard: dropping-source-pauses-briefly
        elif settings.drops and (self._held or self._unprepared):
            self._deadline = min(self._deadline, time.monotonic() + _LONGEST_PAUSE)
        return lasts or not study.ended

    def prepared(self, value: Any, index: int) -> bool:
        """Take what `before` made of an item, or SKIP for a drop. Tell whether it was awaited."""
        if (addresses := self._unprepared.get(index)) is None:
            return False
        parts = nests.leaves(value)
        if self._fewest > 1:
            # guard: group-that-before-passes-to-a-batch-is-refused
            if self._grouped and groups.hides_group(parts):
                raise groups.refusal()
            # To wait for a batch may be impossible, so only what is seen counts.
            self._prepared[index] = addresses & find(parts).keys()
        else:
            # guard: object-that-before-passes-on-is-waited-for
            self._prepared[index] = set() if all(map(_is_copied, parts)) else None
        return True

    def _track(self, parts: list[Any], index: int) -> None:
        if self._settings.before is None:
            self._held.append(index)
        else:
            self._unprepared[index] = set(find(parts)) if self._fewest > 1 else set()

    def _release(self) -> None:
        held, unprepared = self._held, self._unprepared
        while (index := next(iter(unprepared), None)) in self._prepared:
            assert index is not None
            del unprepared[index]
            if (exposed := self._prepared.pop(index)) is not None:
                self._study.narrow(index, exposed)
            # guard: object-that-before-passes-to-a-batch-is-waited-for
            if exposed is None or exposed:
                held.append(index)
        while held and held[0] < self.through:
            self._study.narrow(held.popleft(), set())

    def _is_alone(self) -> bool:
        """Tell whether the first batch is still open, and `before` has been waited for."""
        # guard: accumulator-in-an-early-batch-is-no-refill
        is_open = self._settings.batch is not None and not self._credits.admitted
        return is_open and time.monotonic() < self._deadline

    def _hides_group(self, parts: list[Any]) -> bool:
        # guard: hidden-group-is-waited-for
        if not groups.hides_group(parts):
            return False
        # guard: hidden-group-in-a-batch-is-refused
        if self._fewest > 1 and self._settings.before is None:
            raise groups.refusal()
        self._grouped = True
        return True


def _is_copied(leaf: Any) -> bool:
    return leaf is SKIP or type(leaf) in leaves.INERT or leaves.host_array(leaf) is not None
