"""Takes the arrays of an item to the device and back. This half is the same on every device."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from gapless._core import nests
from gapless._core.dtypes import Array, DType, Layout, Shape, native
from gapless._core.errors import Error, OutOfMemory, is_out_of_memory
from gapless._core.markers import HostOnly
from gapless._core.sizes import KIB, format_size
from gapless._devices import waiting
from gapless._devices.device import SMALL, Device
from gapless._devices.views import FileSpan, Host
from gapless._engine.coded import Coded
from gapless._engine.item import Item
from gapless._frameworks import leaves, tensors
from gapless._frameworks.adapter import NO_SCOPE, Adapter
from gapless._frameworks.buffers import standing_for
from gapless._frameworks.choice import adapter_for
from gapless._frameworks.groups import GROUP
from gapless._frameworks.refills import UNWATCHED, Watch
from gapless._native import Event, HostView

INLINE = 64 * KIB
"""Up to this size the driver takes a pageable upload along with the call, and does not block."""

Select = Callable[[Item, Any], Any]
"""Returns the part of a result to download, and may set `targets`. It gets the arrays as blocks."""

_PLAIN = frozenset(np.dtype(code) for code in "?bBhHiIlLefdFD")
_AS_THEY_ARE = leaves.INERT | {np.ndarray}  # no framework has anything to adopt in these


def is_plain(value: Any) -> bool:
    """Tell whether a value is just a NumPy array of ordinary numbers in native byte order."""
    return type(value) is np.ndarray and value.dtype in _PLAIN


def is_small_array(value: Any) -> bool:
    """Tell whether it is also small: the case where Python's own time is all that matters."""
    return type(value) is np.ndarray and 0 < value.nbytes <= INLINE and value.dtype in _PLAIN


class DeviceLeaf:
    """A leaf that is on the device, or on its way there, and that no user has seen."""

    __slots__ = ("block", "filled", "order")

    def __init__(self, block: Any, order: Shape | None = None, filled: Event | None = None) -> None:
        self.block = block
        self.order = order  # if not None, the block holds the array with its axes in this order
        self.filled = filled  # the end of an upload on another stream


class CodedLeaf:
    """A coded leaf whose parts are on the device, or on their way there."""

    __slots__ = ("coded", "parts")

    def __init__(self, coded: Coded, parts: list[DeviceLeaf]) -> None:
        self.coded, self.parts = coded, parts


class Link:
    """On the CPU, where the device's memory is the host's and a transfer is a copy.

    `snapshot` and `duplicate` may run on any thread; all else runs on the calling thread.
    """

    adapter: Adapter
    """Set once `decided`."""
    given: Watch
    """Over the source's items, where they are duplicated."""
    finished: Watch
    """Over what `after` returns."""
    asynchronous = False
    checks_reads = False
    """Whether `landed` does anything."""
    reads_groups = True
    """Whether a copy reads a group of `itertools.groupby` whole, which the next item empties."""
    timed = False
    """Whether direct copies get timed events, for a trace."""

    def __init__(self, device: Device, using: str | None) -> None:
        self.device = device
        self.decided = False
        if using is not None:
            self.use(using)
        self.stream: int | None = None
        self.user_stream: Any = None
        self.unwatch()

    def unwatch(self) -> None:
        """Forget what has been seen: even a weak reference keeps an array from being resized."""
        self._taken = self.given = self._returned = self.finished = UNWATCHED

    def watch(self, passed: Callable[[], int]) -> None:
        """From now on, refuse a buffer that is refilled inside objects which pass uncopied."""
        # A stage may change an array that it was given and pass it on, so each has its own.
        # guard: stages-are-watched-apart
        watches = [Watch(passed) for _ in range(4)]
        self._taken, self.given, self._returned, self.finished = watches

    # The framework

    def decide(self, item: Item) -> None:
        """Infer the framework from the first item."""
        tensor = item.tensors or any(map(tensors.is_tensor, nests.leaves(item.value)))
        self.use("torch" if tensor else None)

    def use(self, using: str | None) -> None:
        """Settle on this framework, or with None on the device's usual one."""
        self.adapter, self.decided = adapter_for(self.device, using), True

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Make the device current, and follow the caller to the stream that is current now."""
        return NO_SCOPE

    def order_threads(self) -> None:
        """Let the user's code on other threads see what the caller has queued on the device."""

    # What `current()` and `empty()` ask

    @property
    def xp(self) -> ModuleType:
        return (self.adapter if self.decided else adapter_for(self.device, None)).xp

    @property
    def device_name(self) -> str:
        return self.device.name

    def empty(self, shape: Any, dtype: Any) -> Any:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
        if min(lengths, default=0) < 0:
            raise ValueError(f"shape={shape!r} has a negative length. Pass lengths of 0 or more.")
        return self.adapter.expose(self.adapter.empty(lengths, native(self.adapter.dtype(dtype))))

    def empty_like(self, array: Any) -> Any:
        return self.empty(array.shape, array.dtype)

    # On the host

    def snapshot(self, item: Item) -> None:
        """Copy the item out of its maker's reach, into the memory that uploads fastest."""
        # guard: slight-item-is-copied
        if is_small_array(value := item.value):
            item.value, item.owned = np.empty(value.shape, value.dtype), False
            HostView.of_array(value, 0).copy_to(item.value)
            return
        item.value = nests.map_leaves(functools.partial(self._take, item), value)
        item.owned = True

    def _take(self, item: Item, leaf: Any) -> Any:
        array = leaves.host_array(leaf)
        if array is None:
            if type(leaf) in leaves.INERT:
                return leaf
            self._taken.see(leaf, item.index)
            item.foreign = item.foreign or leaves.on_gpu(leaf)
            return self._keep(leaf)
        item.tensors = item.tensors or (array is not leaf and tensors.is_tensor(leaf))
        # guard: item-is-staged
        return self.device.stage(array)

    def duplicate(self, value: Any, watch: Watch = UNWATCHED, index: int = 0) -> Any:
        """Return a copy of a host value that a user cannot tell from the original.

        `watch` is shown what passes uncopied, as part of the item `index`.
        """
        if nests.is_leaf(type(value)):
            return self._duplicate(watch, index, value)
        return nests.map_leaves(functools.partial(self._duplicate, watch, index), value)

    def _duplicate(self, watch: Watch, index: int, leaf: Any) -> Any:
        if type(leaf) in leaves.INERT:
            return leaf
        if not isinstance(leaf, np.ndarray):
            watch.see(leaf, index)
            return leaf.clone() if tensors.is_host_tensor(leaf) else self._keep(leaf)
        plain = type(leaf) is np.ndarray and leaf.flags.c_contiguous and leaf.dtype.isnative
        if plain and leaf.nbytes > SMALL and leaf.dtype.kind in "biufc":
            # guard: large-array-is-duplicated
            return self.device.stage(leaf)
        # guard: small-array-is-duplicated
        return leaf.copy(order="K")

    def _keep(self, leaf: Any) -> Any:
        # guard: groups-are-read-whole
        if type(leaf) is GROUP and self.reads_groups:
            return iter(list(map(self.duplicate, leaf)))
        return standing_for(leaf, leaves.keep(leaf))

    # Up

    def upload(self, item: Item, alone: bool = False) -> None:
        """Start to move the item's arrays. It may be opened when its `needs` have ended.

        `alone` says that the device has no other item to work on.
        """
        item.stream = self.stream or 0
        item.value = self._send(item, alone, item.value)

    def _send(self, item: Item, alone: bool, leaf: Any) -> Any:
        kind = type(leaf)
        if kind is FileSpan or (kind is np.ndarray and leaf.dtype in _PLAIN):
            return self._upload(item, leaf, alone)
        if not nests.is_leaf(kind):
            return nests.map_leaves(functools.partial(self._send, item, alone), leaf)
        if (host := leaves.host_array(leaf)) is not None:
            return self._upload(item, host, alone)
        if isinstance(leaf, Coded):
            item.nbytes, item.coded = item.nbytes + leaf.layout.nbytes, True
            return CodedLeaf(leaf, [self._send(item, alone, part) for part in leaf.parts])
        # `fn` may change it, and with no snapshot it is still the caller's own.
        return leaf if item.owned else standing_for(leaf, leaves.copy_other(leaf))

    def _upload(self, item: Item, host: Host, alone: bool) -> DeviceLeaf:
        item.nbytes += host.nbytes
        # guard: fn-on-cpu-gets-copy
        if item.owned and isinstance(host, np.ndarray):
            return DeviceLeaf(host)
        block = self.allocate(host.shape, native(host.dtype))
        transfer = self.device.start_copy(block, host)
        if transfer is not None:
            item.transfers.append(("upload", transfer))
            # guard: fn-on-cpu-waits-for-copy
            item.needs.append(transfer)
        return DeviceLeaf(block)

    def decode(self, item: Item) -> None:
        """Queue the decoding of an uploaded item that is `coded`."""

        def decode(leaf: Any) -> Any:
            if type(leaf) is CodedLeaf:
                blocks = [self._arrange(item, part) for part in leaf.parts]
                return DeviceLeaf(leaf.coded.decode(item, blocks))
            return DeviceLeaf(self._arrange(item, leaf)) if type(leaf) is DeviceLeaf else leaf

        item.checks = []
        item.value = nests.map_leaves(decode, item.value)
        item.stream = self.stream or 0

    def check_decoding(self, item: Item) -> None:
        """Raise what went wrong in `decode`. The item's `needs` must have ended."""
        checks, item.checks, item.coded = item.checks, [], False
        for check in checks:
            # guard: decoders-status-is-checked
            check()

    def open(self, item: Item) -> Any:
        """Return the item's value as `fn` takes it, ready in the order of the current stream."""
        if item.foreign:
            item.value = nests.map_leaves(functools.partial(self._rehome, item), item.value)
        return self._expose(item, item.value)

    def _expose(self, item: Item, leaf: Any) -> Any:
        if (kind := type(leaf)) is DeviceLeaf:
            return self.adapter.expose(self._arrange(item, leaf))
        if kind is HostOnly:
            return leaf.value
        if not nests.is_leaf(kind):
            return nests.map_leaves(functools.partial(self._expose, item), leaf)
        return leaf

    def _rehome(self, item: Item, leaf: Any) -> Any:
        return leaf

    def _arrange(self, item: Item, leaf: DeviceLeaf) -> Any:
        return leaf.block

    # On the device

    def compute(self, fn: Callable[[Any], Any], value: Any) -> Any:
        return fn(value)

    def _adopt(self, item: Item, leaf: Any) -> Any | None:
        return self.adapter.adopt(leaf)

    def adopt(self, leaf: Any) -> Any | None:
        """Return any array as a block, or None if it is no array. It need not be a copy."""
        block = self._adopt(Item(0, None, link=self), leaf)
        return block if block is None or self._is_block(block) else self.adopt(self.put(block))

    def layout_of(self, leaf: Any) -> Layout | None:
        """Describe a block or a host array, or return None if it is no array."""
        host = leaves.host_array(leaf)
        return None if host is None else Layout(host.shape, native(host.dtype))

    def retain(self, item: Item, result: Any) -> Any:
        """Return a copy of `fn`'s result that stays on the device, out of `fn`'s reach."""
        adapter = self.adapter

        def keep(leaf: Any) -> Any:
            if adapter.tracks_gradient(leaf):
                return leaf.clone()
            block = self._adopt(item, leaf)
            if block is None or not self._is_block(block):
                return self._duplicate(self._returned, item.index, leaf)
            item.nbytes += adapter.layout(block).nbytes
            # guard: result-that-stays-is-copied
            return DeviceLeaf(self._copy(block))

        item.stream, item.foreign = self.stream or 0, False
        return nests.map_leaves(keep, result)

    def private(self, result: Any) -> Any:
        """Return a copy of `fn`'s result, on the device, as `combine` takes it."""
        operand, retained = self.adapter.operand, self.retain(Item(0, None), result)
        return nests.map_leaves(
            lambda leaf: operand(leaf.block) if type(leaf) is DeviceLeaf else leaf, retained
        )

    def _is_block(self, leaf: Any) -> bool:
        return True

    def allocate(self, shape: Shape, dtype: DType) -> Any:
        """Return a block of the framework's, safe to use in the current stream's order."""
        try:
            return self.adapter.empty(shape, dtype)
        except Exception as error:
            raise self._lacking(Layout(shape, dtype), error) from error.__cause__

    def _copy(self, block: Any) -> Any:
        try:
            return self.adapter.snapshot(block)
        except Exception as error:
            raise self._lacking(self.adapter.layout(block), error) from error.__cause__

    def _lacking(self, layout: Layout, error: Exception) -> Exception:
        # guard: full-card-is-outofmemory
        if isinstance(error, Error) or not is_out_of_memory(error):
            return error
        return OutOfMemory(
            f"{self.device.name} has no room for another {format_size(layout.nbytes)} "
            f"({error}). Free some memory, or pass a smaller chunk, memory or depth."
        )

    # Down

    def download(self, item: Item, result: Any, select: Select | None = None) -> None:
        """Start to move `fn`'s result to the item's `targets`, or to the pool's buffers.

        `fn` may change its arrays as soon as this returns. The item's value becomes the result
        on the host, which may be read when the item's `needs` have ended.
        """
        if select is None and nests.is_leaf(type(result)):
            item.value = self._download(item, result, item.targets[0] if item.targets else None)
        else:
            result = nests.map_leaves(functools.partial(self._own, item), result)
            item.value = self._download_all(item, select(item, result) if select else result)

    def _download_all(self, item: Item, nest: Any) -> Any:
        targets = iter(item.targets or ())
        return nests.map_leaves(lambda leaf: self._download(item, leaf, next(targets, None)), nest)

    def _own(self, item: Item, leaf: Any) -> Any:
        block = None if type(leaf) in _AS_THEY_ARE else self._adopt(item, leaf)
        return leaf if block is None else block

    def _download(self, item: Item, leaf: Any, target: Host | None) -> Any:
        """Start to move one leaf. Return where it lands, or the leaf if it is no array."""
        return self._copy_down(item, self._own(item, leaf), target)

    def _copy_down(self, item: Item, leaf: Any, target: Host | None) -> Any:
        if (layout := self.layout_of(leaf)) is None:
            if type(leaf) in leaves.INERT:
                return leaf
            self._returned.see(leaf, item.index)
            return standing_for(leaf, leaves.copy_other(leaf))
        item.nbytes += layout.nbytes
        # A file is left to the writer, so that `fn` need not wait for the disk.
        if not isinstance(target, np.ndarray):
            # guard: result-keeps-its-byte-order
            if not leaf.dtype.isnative:
                return leaf.copy()
            target = self.device.take(*layout)
        self.device.copy(target, leaf)
        return target

    def landed(self, value: Any) -> None:
        """Note that the host is about to read a downloaded value."""

    def present(self, value: Any) -> Any:
        """Return a downloaded value as users get it."""
        self.landed(value)
        return nests.map_leaves(self._show, value)

    def _show(self, leaf: Any) -> Any:
        array = leaves.host_array(leaf)
        return leaf if array is None else self.adapter.present(array)

    # Outside the line

    def put(self, value: Any, meanwhile: Callable[[], object] | None = None) -> Any:
        """Upload a value and wait for it."""
        item = Item(0, value, link=self)
        # guard: put-waits
        with _carried(item):
            self.upload(item)
            if meanwhile is not None:
                meanwhile()
        if item.coded:
            self.decode(item)
            # guard: put-waits-for-decoders-status
            waiting.finish(*item.needs)
            self.check_decoding(item)
        return self.open(item)

    def get(self, result: Any) -> Any:
        """Download a value and wait for it."""
        item = Item(0, None)
        # guard: get-waits
        with _carried(item):
            self.download(item, result)
        return self.present(item.value)

    def carry_up(self, array: Array) -> Any:
        """Do `put` for one plain array, in the least time where nothing else is going on."""
        return self.put(array)

    def carry_down(self, result: Any, out: Array | None) -> Array | None:
        """Do `get` for one array, into `out` or a new one. Return None for any other result."""
        item = Item(0, None)
        block = self._adopt(item, result)
        layout = None if block is None else self.layout_of(block)
        if layout is None or not layout.shape:
            return None
        array = np.empty(*layout) if out is None else out
        if (array.shape, array.dtype) != layout:
            return None
        # guard: one-chunks-download-is-waited-for
        with _carried(item):
            landed = self._download(item, block, array)
        if landed is not array:
            self.device.copy(array, landed)
        return array

    def diagnose(self, error: BaseException) -> None:
        """Raise at once if `error` means that the device has failed, so no item can finish."""


@contextlib.contextmanager
def _carried(item: Item) -> Iterator[None]:
    """Wait for the transfers that the block starts, and stop them if anything is raised."""
    try:
        yield
        # guard: transfers-outside-the-line-are-waited-for
        waiting.finish(*(transfer for _, transfer in item.transfers))
    except BaseException:
        # guard: transfers-outside-the-line-are-stopped
        waiting.cancel(transfer for _, transfer in item.transfers)
        raise
