"""Which dtypes can travel, and how their bytes are laid out."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

_OPAQUE = "torch."

NARROW_FLOATS = ("bfloat16", "float8_")
"""How PyTorch's names begin for the floats that ml_dtypes has too, and that a float32 can hold."""


class Layout(NamedTuple):
    """The shape and dtype of an array that may be anywhere."""

    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def opaque(name: str, itemsize: int) -> DType:
    """Return a stand-in for a PyTorch dtype that NumPy lacks. It can be copied, and no more."""
    return np.dtype([(_OPAQUE + name, f"u{itemsize}")])


def opaque_name(dtype: DType) -> str | None:
    """Return the name that `opaque` was given, or None for any other dtype."""
    if dtype.names and dtype.names[0].startswith(_OPAQUE):
        return dtype.names[0].removeprefix(_OPAQUE)
    return None


def travels(dtype: DType) -> bool:
    return (
        dtype.kind in "biufc"
        or opaque_name(dtype) is not None
        or dtype.type.__module__ == "ml_dtypes"
    )


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def swap_width(dtype: DType) -> int:
    """Return the size of the numbers whose bytes must be reversed, or 0."""
    # guard: big-endian-numbers-are-swapped
    if dtype.isnative:
        return 0
    # guard: each-half-of-complex-number-is-swapped
    return dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
