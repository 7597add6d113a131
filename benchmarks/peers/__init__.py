"""The ways to compute y = 2x on a GPU, one to a module.

A module has `SETTINGS`, the keyword arguments worth trying, and `prepare(x, y, **setting)`,
which makes what can be made beforehand and returns the call to time. The arrays are flat float32,
and their size is a multiple of every chunk size.
"""

from collections.abc import Callable

Work = Callable[[], object]


def length(mib: int) -> int:
    """Return how many float32 fill `mib` MiB."""
    return mib << 18


def parts(total: int, mib: int) -> list[slice]:
    return [slice(at, at + length(mib)) for at in range(0, total, length(mib))]
