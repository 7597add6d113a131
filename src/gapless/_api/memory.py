"""Host memory that users ask for or give back."""

import math
from typing import Any

import numpy as np

from gapless._core import checks
from gapless._core.dtypes import Array
from gapless._core.errors import OutOfMemory
from gapless._core.sizes import format_size
from gapless._devices import choice, machine


def pinned_empty(shape: Any, dtype: Any = float, *, device: str = "auto") -> Array:
    """Return an uninitialised NumPy array in page-locked memory, which needs no staging copy.

    Without a GPU it is an ordinary array. The memory is freed when its last view is gone.

    Examples
    --------
    >>> x = gl.pinned_empty((2, 3), "f4")
    >>> x[...] = 1
    >>> gl.map(lambda x: x + 1, x, out=x).tolist()
    [[2.0, 2.0, 2.0], [2.0, 2.0, 2.0]]
    """
    lengths = tuple(
        checks.integer("shape", n, 0) for n in (shape if np.iterable(shape) else [shape])
    )
    kind = np.dtype(dtype)
    if kind.hasobject:
        raise TypeError(
            f"dtype={kind} holds Python objects, which cannot be pinned. Pass a numeric one."
        )
    nbytes = math.prod(lengths) * kind.itemsize
    if nbytes > machine.memory():
        raise OutOfMemory(
            f"shape={lengths} takes {format_size(nbytes)}, more than this host has. "
            "Keep the array in a file, and pass its path."
        )
    return choice.choose(device).pinned_empty(lengths, kind)


def release() -> None:
    """Give back the host buffers and the threads that gapless keeps between calls.

    Results and open streams are not affected. Device memory belongs to the framework's own cache.

    Examples
    --------
    >>> gl.release()
    """
    choice.release()
