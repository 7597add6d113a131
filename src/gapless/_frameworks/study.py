"""Learning from a source's first items whether it refills the buffers inside their objects.

What changes in an item between `resume` and `see` is the source's doing, if no stage had the item
meanwhile. Each of the first items is compared with the one before, which shows a ring of one
buffer. The very first is remembered: in a larger ring, its buffer comes back before any other.

No item is held that the plain loop would have dropped, since a pool may be waiting for its slot.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from gapless._frameworks import buffers
from gapless._frameworks.looks import Look, Memo, Step, find

# Items that are looked at. A shared buffer that has not changed may be a constant, or a blank
# frame, which is likelier where the items have no other array.
_FEW_LOOKS, _MOST_LOOKS = 3, 8
_LONGEST_RING = 256  # that is looked for, unless more items can be in flight


class Study:
    def __init__(self, most_in_flight: int, drops: bool = False) -> None:
        self._drops, self._longest = drops, max(_LONGEST_RING, 2 * most_in_flight)
        self.loses = drops
        """Whether an item may be freed ahead of its turn, while it still counts as in flight."""
        self._seen = self._numbered = self._rounds = 0
        self._last: Look | Memo | None = None
        self._kept: list[Memo] = []
        self._found: int | None = None  # the ring

    @property
    def refills(self) -> bool:
        return self._found is not None

    @property
    def ring(self) -> float:
        """How many buffers the source takes in turn. Until it `refills`, the fewest it may."""
        if self._found or self._last is not None:
            return self._found or 1
        return min((memo.ring for memo in self._kept), default=math.inf)

    @property
    def looks(self) -> Sequence[Look | Memo]:
        """The items that the next will be compared with."""
        return self._kept if self._last is None else [self._last, *self._kept]

    @property
    def ended(self) -> bool:
        """Whether the source passes for one that refills nothing."""
        begun = self._numbered > 0 or self._seen >= _MOST_LOOKS
        return begun and not self.refills and not self.looks

    def narrow(self, index: int, exposed: set[int]) -> None:
        """Note that an item can now read no other addresses than these."""
        for look in self.looks:
            if look.index == index and not look.exposed <= exposed:
                look.narrow(exposed)

    def resume(self, holds_last: bool = True) -> None:
        """Call this just before the source goes on, saying if a loop's variable has its item."""
        # guard: before-gets-its-only-slot-back
        if not holds_last:
            self._let_go()
        for look in self.looks:
            look.resume()

    def see(
        self, parts: list[Any], index: int, first_in_flight: int, is_alone: Callable[[], bool]
    ) -> bool:
        """Take an item's leaves, and tell whether they hold buffers. Raise if it spoilt another.

        `is_alone` tells whether no stage can have been at work since `resume`.
        """
        if self.refills:
            return any(map(buffers.is_wrapper, parts))
        self._seen += 1
        if found := find(parts):
            self._numbered += 1
            look = Look(index, self._numbered, parts, found)
            for known in list(self.looks):
                step = self._compare(known, look, found, first_in_flight, is_alone)
                if known is self._last:
                    self._go_on(known, look, step)
                elif step is not None and isinstance(known, Memo):
                    self._go_round(known, look, step.ring)
            if look.number == 1:
                self._last = look
        else:
            # guard: item-is-not-held-past-the-next
            self._let_go()
        if self.refills or self._seen > self._longest:
            self._last = None
        self._kept = [k for k in self._kept if k.names and self._seen < k.ends and not self.refills]
        return bool(found)

    def _compare(
        self,
        known: Look | Memo,
        look: Look,
        found: dict[int, Any],
        first_in_flight: int,
        is_alone: Callable[[], bool],
    ) -> Step | None:
        # guard: first-buffer-that-returns-shows-a-ring
        earlier = known.recall(look, found, self.loses) if isinstance(known, Memo) else known
        if earlier is None:
            return None
        step = Step(earlier, look, found, known.ignored if isinstance(known, Memo) else set())
        if first_in_flight <= earlier.index:
            step.refuse_if_spoilt(is_alone())
        self._learn(earlier, look, step)
        return step

    def _let_go(self) -> None:
        if self._last is not None:
            self._last = self._memo_of(self._last)

    def _memo_of(self, last: Look | Memo) -> Memo:
        return last if isinstance(last, Memo) else Memo(last, set(), math.inf, self._longest)

    def _learn(self, earlier: Look, look: Look, step: Step) -> None:
        # To wait for each item is to drop none, so that takes more evidence.
        # guard: camera-in-each-item-keeps-dropping
        changed = step.rewrapped if self._drops and step.has_own else step.changed
        if (changed | step.borrowed_again) - earlier.exposed:
            self._found = min(step.ring, self._found or step.ring)
        # guard: buffer-taken-out-of-its-object-is-followed
        look.loose |= step.loose

    def _go_on(self, last: Look | Memo, look: Look, step: Step | None) -> None:
        if last.number == 1:
            first = self._memo_of(last)
            first.ignore(look.names)
            self._kept.append(first)
        # guard: blank-frames-are-waited-out
        most = _MOST_LOOKS if step and step.shared and not step.has_own else _FEW_LOOKS
        # A stage may compare a frame with the one before, which is what a second buffer is for.
        # guard: double-buffer-is-found-in-step
        # guard: source-that-refills-nothing-is-read-ahead
        self._last = look if self._seen <= most else None

    def _go_round(self, kept: Memo, look: Look, ring: int) -> None:
        """Something of a kept item is back, perhaps blank. See what the next round does to it."""
        self._rounds += 1
        # guard: blank-rounds-are-waited-out
        if self._rounds <= _MOST_LOOKS:
            self._kept.append(Memo(look, kept.ignored, ring, self._seen + 2 * ring + _MOST_LOOKS))
        # guard: constant-that-returns-hides-no-ring
        kept.ignore(look.names)
