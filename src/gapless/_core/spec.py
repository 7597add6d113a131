"""The shape and dtype of an array that does not exist yet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from gapless._core import checks
from gapless._core.dtypes import DType, Shape, native


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """The shape and dtype of one input or output of a `Persistent` kernel.

    Parameters
    ----------
    shape : int or tuple of int
        ``()`` is a single number.
    dtype : dtype-like
        A boolean, integer, float or complex type. It is kept in native byte order.

    Examples
    --------
    >>> spec = gl.Spec(512, "f4")
    >>> spec, spec.nbytes
    (Spec((512,), 'float32'), 2048)
    """

    shape: Shape
    dtype: DType

    def __init__(self, shape: int | Sequence[int], dtype: npt.DTypeLike) -> None:
        lengths = shape if isinstance(shape, tuple | list) else [shape]
        fix = "a length of 0 or more, or a tuple of them"
        shape = tuple(checks.integer("shape", length, 0, fix) for length in lengths)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", _number_type(dtype))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype.name!r})"


def is_number_type(dtype: DType) -> bool:
    """Tell whether a GPU has numbers of this type. It has no long double."""
    return dtype.kind in "biufc" and dtype.char not in "gG"


def _number_type(given: npt.DTypeLike) -> DType:
    fault = (
        "is not a type of number that a GPU has. "
        'Pass a boolean, integer, float or complex dtype, such as "f4".'
    )
    return np.dtype(native(checks.dtype("dtype", given, is_number_type, fault)).str)
