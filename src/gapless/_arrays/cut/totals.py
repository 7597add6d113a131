"""What the totals of a window and of its two parts say about `combine`. Pure."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gapless._arrays.cut import symptoms
from gapless._arrays.cut.vectors import fit, norm
from gapless._core.dtypes import Array
from gapless._frameworks import agreement

_LEAST_SHARE = 2.0**-3  # of a result. A long sum drifts by less.
_SLACK = 0.25  # of that share, for a seam or a correction such as n - 1
_MOVE = 2.0**-4  # of a position. Less may be another kernel's doing.
_FAIR_SHARE = 2.0**-4
_MOST_COORDINATES = 8


class Totals(NamedTuple):
    """One leaf on the host: of a window, of its two parts, and of those combined."""

    whole: Array
    first: Array
    second: Array
    combined: Array

    def rounding_marks(self, inputs: list[Array], rows: int) -> Array:
        return symptoms.suspect(self.whole, self.combined, inputs, None, rows)

    def tells(self, adds: bool) -> bool:
        """Tell whether a wrong `combine` would have shown."""
        is_sum = adds and (self.first.shape == self.second.shape or not self.is_collected)
        return symptoms.tells_of_combine(self.first, self.second, is_sum)

    @property
    def keeps_the_first(self) -> bool:
        """Whether the second part has left no trace, so that a position in it would not show."""
        first, second = self.first, self.second
        # So it is in any sum whose second part has cancelled.
        if agreement.epsilon(second.dtype) and second.size and not agreement.numbers(second).any():
            return False
        return _are_same(self.combined, first) and not _are_same(first, second)

    @property
    def keeps_the_second(self) -> bool:
        return _are_same(self.combined, self.second) and not _are_same(self.first, self.second)

    @property
    def gains_nan(self) -> bool:
        """Whether the first part has a NaN and the second none, as from a spread of 0."""
        first, second = (np.isnan(agreement.numbers(part)) for part in (self.first, self.second))
        return bool(first.any() and not second.any())

    @property
    def is_collected(self) -> bool:
        """Whether the parts were put side by side."""
        return self.combined.size == self.first.size + self.second.size

    @property
    def is_compromise(self) -> bool:
        """Whether the total is neither part's, and wrong by a fair share of their difference."""
        whole, first, second, combined = self
        if len({array.shape for array in self}) > 1 or not agreement.difference(whole, combined):
            return False
        error, gap = (np.nansum(agreement.distance(*p)) for p in ((whole, combined), self[1:3]))
        is_new = not (_are_same(combined, first) or _are_same(combined, second))
        return is_new and bool(error > _FAIR_SHARE * gap)

    def moved_by(self, rows: int) -> Array:
        """Mark the positions that a first part of so many rows has moved, and `combine` has not."""
        if self.whole.shape != self.combined.shape:
            return np.zeros((), bool)
        return agreement.apart(self.whole, self.combined, 0 if self.lacks_offset(rows) else _MOVE)

    def lacks_offset(self, rows: int) -> bool:
        """Tell whether the second part's positions, and only they, are short by so many rows."""
        if self.whole.dtype.kind not in "iu":
            return False
        marks = self.whole != self.combined
        whole, combined = self.whole[marks], self.combined[marks]
        return bool(
            0 < self.second.size <= _MOST_COORDINATES * whole.size
            and np.all(whole.astype("i8") - combined.astype("i8") == rows)
            and np.isin(combined, self.second).all()
        )


def lose_one_share(doubled: Iterable[Iterable[Totals]], marks: Array) -> bool:
    """Tell whether the marked values miss their total by one share of themselves in all windows.

    Each window holds the same rows twice, and they come in groups of one length. A sum doubles
    there, a mean stays, and a norm lies between. What cancellation leaves keeps to no such share,
    and nor does another kernel's rounding from one length to the next.
    """
    shares: list[float] = []
    for group in doubled:
        known = len(shares)
        for share in (_lost_share(totals, marks) for totals in group):
            if share is None:
                continue
            shares.append(share)
            # guard: residue-loses-no-one-share
            if not (abs(share) > _LEAST_SHARE and np.ptp(shares) < _SLACK * abs(share)):
                return False
        if len(shares) == known:
            return False
    return len(shares) > 1


def _lost_share(totals: Totals, marks: Array) -> float | None:
    """Return None for blank rows, and 0 if what is lost is no multiple of one half's result."""
    if any(array.shape != marks.shape for array in totals):
        return None
    values = np.array([agreement.numbers(array)[marks] * np.ones(1) for array in totals])
    twice, once, _, combined = values[:, np.isfinite(values).all(0)]
    if not (once.any() or twice.any()):
        return None
    if not (once.any() and twice.any()):
        return 0.0
    lost = combined - twice
    share = float(fit(once[None], lost)[0][0].real)
    return share if norm(lost - share * once) < _SLACK * norm(lost) else 0.0


def _are_same(first: Array, second: Array) -> bool:
    return first.shape == second.shape and not agreement.unequal(first, second).any()
