"""Memory for `map`'s results. The system zeroes new pages more slowly than the link fills them,
so the pages of a large result that was dropped serve the next result of about that size.
"""

import math

import numpy as np

from gapless._core.dtypes import Array, DType, Shape
from gapless._core.sizes import MIB
from gapless._devices import machine
from gapless._devices.pool import Token, size_class
from gapless._native import Lease, Pages

_WORTH_IT = 32 * MIB  # below this, malloc keeps what is freed anyway

# Dropped results. The system may reclaim their pages at any time, so they cost it nothing.
_dropped: list[Token] = []


def new_result(shape: Shape, dtype: DType) -> Array:
    nbytes = math.prod(shape) * dtype.itemsize
    if not _WORTH_IT <= nbytes <= machine.memory() // 4:
        return np.empty(shape, dtype)
    size = size_class(nbytes)
    token = _recycled(size) or (Pages(size, None, 1), 0)
    return np.ndarray(shape, dtype, Lease(token, size, _dropped, True))  # type: ignore[arg-type]


def release() -> None:
    _dropped.clear()


def _recycled(size: int) -> Token | None:
    """Take dropped pages of this size. The others are freed if there are none, or past the cap."""
    idle = []
    try:
        while True:  # one at a time, because any thread may be adding or taking
            idle.append(_dropped.pop())
    except IndexError:
        pass
    found = next((token for token in idle if token[0].size == size), None)
    room = 0 if found is None else machine.memory() // 4
    for token in idle:
        if token is not found and (room := room - token[0].size) >= 0:
            _dropped.append(token)
    return found
