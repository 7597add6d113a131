"""Finds the chunk whose total is least like the others'. A burst that no sample met lies there."""

from typing import Any

import numpy as np

from gapless._arrays.cut.trials import Trials, thinned
from gapless._core import nests
from gapless._frameworks import agreement

_VALUES = 256  # of each leaf


class OddTotal:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._totals: dict[int, list[Any]] = {}  # by the chunk's index, still on the device

    def note(self, index: int, result: Any) -> None:
        blocks = map(self._trials.block, nests.leaves(result))
        self._totals[index] = self._trials.keep([thinned(x, _VALUES) for x in blocks]).leaves

    def indexes(self) -> list[int]:
        """Return that chunk's for each leaf."""
        totals = self._trials.download(list(self._totals.values()))
        sizes = np.array([list(map(agreement.magnitude, leaves)) for leaves in totals])
        if len(sizes) < 2:
            return []
        indexes, odd = list(self._totals), abs(sizes - np.median(sizes, 0)).argmax(0)
        return sorted({indexes[number] for number in odd})
