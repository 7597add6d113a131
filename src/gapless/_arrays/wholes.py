"""The arguments of `map` and `reduce` that are not cut."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from gapless._arrays.operands import Operand
from gapless._arrays.sliceables import is_sliceable
from gapless._core import nests
from gapless._engine.link import Link
from gapless._frameworks import leaves


class Whole:
    """An argument of `map` or `reduce` that is not cut."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Wholes:
    """A call's whole arguments, by their places among all its arguments."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.operands: list[Operand] = []
        """The arrays in them that are on the host or in files."""
        self._values = {
            number: self._opened(number, argument.value)
            for number, argument in enumerate(arguments)
            if isinstance(argument, Whole)
        }

    @property
    def leaves(self) -> list[Any]:
        """With `operands` in the place of their arrays."""
        return nests.leaves(self._values)

    @property
    def forms(self) -> list[str]:
        """Of those that are nests."""
        forms = nests.map_leaves(lambda _: None, self._values).values()
        return [repr(form) for form in forms if form is not None]

    def upload(self, link: Link) -> dict[int, Any]:
        def read(leaf: Any) -> Any:
            return leaf.read_all(link.device) if isinstance(leaf, Operand) else leaf

        return link.put(nests.map_leaves(read, self._values)) if self._values else {}

    def _opened(self, number: int, value: Any) -> Any:
        def opened(leaf: Any) -> Any:
            is_path = leaf is value and isinstance(leaf, str | os.PathLike)
            if (
                not (is_path or is_sliceable(leaf))
                or hasattr(leaf, "__cuda_array_interface__")
                or leaves.on_gpu(leaf)
            ):
                return leaf
            self.operands.append(Operand(leaf, f"array {number}"))
            return self.operands[-1]

        return nests.map_leaves(opened, value)


def call_with(fn: Any, wholes: Mapping[int, Any], *chunks: Any) -> Any:
    """Call `fn` on chunks, with the uploaded whole arguments in their places."""
    arguments = list(chunks)
    for number, value in wholes.items():
        arguments.insert(number, value)
    return fn(*arguments)
