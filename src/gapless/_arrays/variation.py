"""Why callbacks give another result for the same chunk: by chance, or because they carry state."""

import enum
from collections.abc import Callable

from gapless._arrays.call import ChunkedCall
from gapless._arrays.operands import Operand
from gapless._core.dtypes import Array
from gapless._frameworks.state import Change, Snapshot

TRIES = 16
"""A function that picks one of a few results gives the same one several times in a row."""
_REPLAYS = 4


class Variation(enum.Enum):
    NONE = enum.auto()
    CHANCE = enum.auto()
    STATE = enum.auto()


class CallState(Snapshot):
    """All that a call's callbacks can change."""

    def __init__(self, call: ChunkedCall) -> None:
        wholes = (c.host if isinstance(c, Operand) else c for c in call.constants)
        callbacks = call.fn, call.settings.before, call.settings.after, call.options.finish
        super().__init__(*callbacks, *wholes, muted=True)

    @property
    def may_draw(self) -> bool:
        """Whether the code names a generator, which may be one that cannot be seen."""
        return self._draws

    def change(self) -> Change:
        return self.change_to(self.again())

    def put_back(self) -> bool:
        """Return whether nothing is left that is seen to have changed, as an iterator would be."""
        self.restore(self.again())
        return not self.change()

    def put_back_generators(self) -> None:
        self.restore(self.again(), only=self._generators)


def variation(
    call: ChunkedCall, compute: Callable[[], Array], result: Array,
    differ: Callable[[Array, Array], bool],
) -> Variation:  # fmt: skip
    """Find out by calling `compute` again, which has just given `result`."""
    start = CallState(call)
    first = compute()
    change, varies = start.change(), differ(first, result)
    has_state = change not in (Change.NONE, Change.DRAWN)
    # guard: carried-state-is-not-chance
    if varies and has_state and _shows(start, compute, first, differ):
        return Variation.STATE
    if not varies and (start.may_draw or change is Change.DRAWN):
        varies = any(differ(compute(), result) for _ in range(TRIES))
    return Variation.CHANCE if varies else Variation.NONE


def _shows(
    start: CallState, compute: Callable[[], Array], first: Array,
    differ: Callable[[Array, Array], bool],
) -> bool:  # fmt: skip
    """Tell whether what has changed since `start`, generators aside, decides the result."""

    def with_same_numbers() -> Array:
        start.put_back_generators()
        return compute()

    # guard: log-is-not-carried-state
    if not differ(second := with_same_numbers(), first):
        return False
    # A generator that cannot be seen would do that too, but not twice in the same way.
    for _ in range(_REPLAYS):
        is_back = start.put_back()
        # guard: unseen-generator-is-not-carried-state
        if differ(compute(), first) or differ(with_same_numbers(), second):
            return not (is_back or start.may_draw)
    return True
