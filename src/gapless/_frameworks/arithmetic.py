"""The arithmetic that gapless does itself on the device, where the frameworks spell it apart."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from gapless._core.dtypes import Shape


class Hops(NamedTuple):
    """Windows that follow each other along an axis."""

    axis: int
    number: int
    step: int


class Arithmetic:
    """For NumPy and CuPy. Arrays are those of `Adapter.workable`, on the current stream."""

    def __init__(self, xp: ModuleType) -> None:
        self.xp = xp

    def windows(self, array: Any, hops: Sequence[Hops], shape: Shape) -> Any:
        """Return a view of windows of this shape from the corner on, with an axis for each hop."""
        strides = self._strides(array)
        outer = [strides[hop.axis] * hop.step for hop in hops]
        return self._strided(array, (*(hop.number for hop in hops), *shape), (*outer, *strides))

    def add_product(self, total: Any, values: Any, weights: Any) -> None:
        total += values * weights

    def divide(self, total: Any, weights: Any, out: Any) -> None:
        self.xp.divide(total, weights, out=out, casting="unsafe")

    def zero(self, array: Any, where: Any) -> None:
        self.xp.copyto(array, self.xp.zeros((), array.dtype), where=where)

    def _strides(self, array: Any) -> Shape:
        return tuple(array.strides)

    def _strided(self, array: Any, shape: Shape, strides: Shape) -> Any:
        return self.xp.lib.stride_tricks.as_strided(array, shape, strides)


class TorchArithmetic(Arithmetic):
    def add_product(self, total: Any, values: Any, weights: Any) -> None:
        total.addcmul_(values, weights)

    def divide(self, total: Any, weights: Any, out: Any) -> None:
        self.xp.div(total, weights, out=out)

    def zero(self, array: Any, where: Any) -> None:
        # PyTorch cannot fill its wider unsigned types. Any type of that size has the same 0.
        if not array.is_complex():
            array = array.view(getattr(self.xp, f"int{8 * array.element_size()}"))
        array.masked_fill_(where, 0)

    def _strides(self, array: Any) -> Shape:
        return tuple(array.stride())

    def _strided(self, array: Any, shape: Shape, strides: Shape) -> Any:
        return array.as_strided(shape, strides)
