"""Finds the chunk whose total is least like the others'. A burst that no sample met lies there."""

from typing import Any

import numpy as np

from gapless._arrays.cut.trials import Trials, thinned
from gapless._core import nests
from gapless._core.dtypes import Array
from gapless._frameworks import agreement

_VALUES = 256  # of each leaf
_MOST_WAITING = 256  # totals. A chunk of the user's own may be one of millions.


class OddTotal:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._waiting: dict[int, list[Any]] = {}  # by the chunk's index, still on the device
        self._tables: list[Array] = []  # each row has an index, and then the leaves' sizes

    def note(self, index: int, result: Any) -> None:
        blocks = map(self._trials.block, nests.leaves(result))
        self._waiting[index] = self._trials.keep([thinned(x, _VALUES) for x in blocks]).leaves
        if len(self._waiting) == _MOST_WAITING:
            self._measure()

    def indexes(self) -> list[int]:
        """Return that chunk's for each leaf."""
        self._measure()
        if sum(map(len, self._tables)) < 2:
            return []
        table = np.concatenate(self._tables)
        odd = abs(table[:, 1:] - np.median(table[:, 1:], 0)).argmax(0)
        return sorted(set(map(int, table[odd, 0])))

    def _measure(self) -> None:
        waiting, self._waiting = self._waiting, {}
        if waiting:
            totals = zip(waiting, self._trials.download(list(waiting.values())), strict=True)
            rows = [[index, *map(agreement.magnitude, leaves)] for index, leaves in totals]
            self._tables.append(np.array(rows))
