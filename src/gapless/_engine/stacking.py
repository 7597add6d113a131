"""Many items as one: which may share a batch, and the copy that stacks them."""

import collections
import itertools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from gapless._core.dtypes import Array, native, swap_width, travels
from gapless._core.markers import HostOnly
from gapless._core.sizes import KIB
from gapless._devices.device import Device
from gapless._devices.views import view_of
from gapless._engine import attributes, branches
from gapless._engine.item import Item
from gapless._frameworks import leaves, tensors
from gapless._frameworks.buffers import standing_for
from gapless._native import HostView, Transfer

WORTH_THE_MOVER = 32 * KIB
"""A smaller array is copied sooner than it is handed over."""

IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes})

_array_form = operator.attrgetter("shape", "dtype")
_tensor_form = operator.attrgetter("shape", "dtype", "is_cpu", "layout")


class Batch(Item):
    """Several of the user's items, as one of the line's. Its index is that of the first."""

    __slots__ = ("indices", "lists", "members", "outline", "values")

    def __init__(self, indices: Sequence[int], link: Any) -> None:
        super().__init__(indices[0], None, None, link)
        self.indices = indices
        self.values: Sequence[Any] | None = None  # kept where one of them may prove damaged
        self.lists: tuple[type, ...] = (ListItem,)  # those that are nests in `fn`'s result
        self.outline: Any = None  # of `fn`'s result, whose columns are then in `value`
        self.members: list[Item] = []  # its results one by one, where `after` takes them

    def describe(self) -> str:
        first, last = self.indices[0], self.indices[-1]
        return super().describe() if first == last else f"items {first} to {last}"


class ListItem(list[Any]):
    """A list that each item had. In a result it is a nest, where other lists are dealt out."""


def form_of(value: Any) -> object:
    """Return what the items of one batch have in common: their nests, shapes and dtypes."""
    kind = type(value)
    if kind is np.ndarray:
        return (value.shape, value.dtype) if travels(value.dtype) else None
    if kind in IMMUTABLE or kind is HostOnly:
        return None
    if branches.is_nest(value):
        return kind, branches.names(value), *map(form_of, branches.children(value))
    if tensors.is_host_tensor(value):
        return value.shape, tensors.numpy_dtype(value.dtype)
    if (array := leaves.host_array(value)) is not None:
        return array.shape, array.dtype
    if _is_on_device(value):
        return kind, value.shape, value.dtype, str(getattr(value, "device", None))
    return (kind, value.layout) if hasattr(kind, "__gapless_stack__") else None


def are_alike(values: Sequence[Any]) -> bool:
    """Tell, without a Python call for each, whether these are bare host arrays of one form."""
    first = values[0]
    if type(first) is not np.ndarray and not tensors.is_host_tensor(first):
        return False
    if len(set(map(type, values))) > 1:
        return False
    form = _array_form if type(first) is np.ndarray else _tensor_form
    return operator.countOf(map(form, values), form(first)) == len(values)


def copy_if_alike(value: Any, row: Array) -> bool:
    if type(value) is not np.ndarray or value.shape != row.shape or value.dtype != row.dtype:
        return False
    HostView.of_array(value, 0).copy_to(row)
    return True


def stack_arrays(device: Device, arrays: Sequence[Any]) -> tuple[Array, list[Transfer]]:
    """Stack host arrays of one form in a buffer of the pool. It is full once the transfers end."""
    first = leaves.host_array(arrays[0])
    assert first is not None
    stacked = device.take((len(arrays), *first.shape), native(first.dtype))
    if not first.size:
        return stacked, []
    kinds, small = set(map(type, arrays)), first.nbytes < WORTH_THE_MOVER
    if small and (torch := tensors.imported()) is not None and kinds == {torch.Tensor}:
        # Seeing each as an array would take ten times as long as its copy.
        with torch.no_grad():
            torch.stack(arrays, out=tensors.as_tensor(stacked))
        return stacked, []
    hosts: Any = arrays if kinds == {np.ndarray} else map(leaves.host_array, arrays)
    views = map(HostView.of_array, hosts, itertools.repeat(swap_width(first.dtype)))
    if small:
        # NumPy's own copies would let go of the GIL for each array.
        collections.deque(map(HostView.copy_to, views, stacked.reshape(len(arrays), -1)), 0)
        return stacked, []
    copy, piece = device.mover.copy, device.piece(stacked.nbytes)
    return stacked, [copy(view_of(r), view, piece) for r, view in zip(stacked, views, strict=True)]


class Stacker:
    """Makes the batches of one line."""

    def __init__(self, device: Device, dealt: bool, from_threads: bool) -> None:
        self._device = device
        self._dealt = dealt  # whether `fn` gets the batches, and its results are dealt out
        self._from_threads = from_threads  # whether other threads have handled the items

    def fill(self, batch: Batch, values: Sequence[Any]) -> None:
        try:
            batch.value, batch.owned = self._stack(batch, values), True
        finally:
            batch.values = None if batch.values is None else values

    def _stack(self, batch: Batch, values: Sequence[Any]) -> Any:
        first = values[0]
        if branches.is_nest(first):
            columns = zip(*map(branches.children, values), strict=True)
            stacks = [self._stack(batch, column) for column in columns]
            if self._dealt and type(first) is list:
                return ListItem(stacks)
            if isinstance(first, list):
                # guard: items-own-list-is-a-nest
                batch.lists += (type(first),)
            nest = branches.rebuild(first, stacks)
            attributes.gather(nest, values, self._dealt)
            return nest
        if form_of(first) is None:
            return HostOnly(_listed(values))
        if hasattr(first, "__gapless_stack__"):
            batch.values = ()
            return first.__gapless_stack__(values)
        if _is_on_device(first):
            return self._stack_on_device(batch, values)
        batch.tensors = batch.tensors or tensors.is_tensor(first)
        stacked, transfers = stack_arrays(self._device, values)
        # guard: upload-waits-for-stacking
        batch.needs += transfers
        batch.transfers += [("", transfer) for transfer in transfers]
        return stacked

    def _stack_on_device(self, batch: Batch, arrays: Sequence[Any]) -> Any:
        first = arrays[0]
        if leaves.is_numba(first):
            raise TypeError(
                "batch cannot stack Numba's device arrays. Yield cupy.asarray(array), which "
                "copies nothing, or host arrays."
            )
        module = "cupy" if leaves.is_cupy(first) else "jax.numpy"
        stacked = sys.modules["torch" if tensors.is_tensor(first) else module].stack(arrays)
        if not self._from_threads:
            return stacked
        # Another stream may reuse the parts once they are dropped, and this waits for the copy.
        batch.foreign = True
        return leaves.keep(stacked)


def _is_on_device(leaf: Any) -> bool:
    return leaves.is_block(leaf) or leaves.is_jax(leaf) or leaves.is_numba(leaf)


def _listed(values: Sequence[Any]) -> list[Any]:
    if IMMUTABLE.issuperset(map(type, values)):
        return list(values)
    return [
        each.value if type(each) is HostOnly else standing_for(each, leaves.copy_other(each))
        for each in values
    ]
