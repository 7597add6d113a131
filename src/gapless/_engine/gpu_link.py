"""The link to a card: which stream each copy takes, and every wait that orders it."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from gapless._core import nests
from gapless._core.dtypes import Array, Layout, native
from gapless._core.errors import ContextLost, DeviceError, Error
from gapless._core.sizes import MIB
from gapless._devices.device import SMALL, Device
from gapless._devices.gpu import Gpu
from gapless._devices.views import Host, storage_order
from gapless._engine.item import Item
from gapless._engine.link import INLINE, DeviceLeaf, Link
from gapless._frameworks import foreign, leaves
from gapless._frameworks.adapter import LEGACY_STREAM, NO_SCOPE, Borrowed
from gapless._native import Route, Transfer

_UP, _DOWN, _copy_in_stream = Route.UP, Route.DOWN, Transfer.direct
# Up to this size, the driver's own blocking copy of pageable memory beats waking the mover.
_BY_THE_DRIVER = 3 * MIB // 2


def link_to(device: Device, using: str | None) -> Link:
    return GpuLink(device, using) if isinstance(device, Gpu) else Link(device, using)


class GpuLink(Link):
    asynchronous = True
    device: Gpu
    stream: int

    def __init__(self, device: Gpu, using: str | None) -> None:
        super().__init__(device, using)
        self._context = device.context
        self._real = device.kind == "cuda"
        self.checks_reads = not self._real
        self._followed = False

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        if not self.decided:
            return NO_SCOPE
        stream, user_stream = self.adapter.stream()
        if self._followed and stream != self.stream:
            # `fn` may carry state that work on the old stream has yet to write.
            # guard: new-stream-waits-for-old
            self._order(self.stream, stream)
        self.stream, self.user_stream, self._followed = stream, user_stream, True
        return self.adapter.scope()

    def order_threads(self) -> None:
        if self._real:
            # A new thread is on the legacy stream, which need not wait for the caller's.
            for stream in leaves.current_streams(self.device.ordinal) - {LEGACY_STREAM}:
                # guard: other-threads-wait-for-callers-stream
                self._order(stream, LEGACY_STREAM)

    def _order(self, first: int, then: int) -> None:
        self._context.record(first).order_before(then)

    def _hold(self, item: Item, memory: Any, stream: int) -> None:
        """Keep `memory` from being reused until the work queued on `stream` so far has run."""
        item.transfers.append(("", Transfer.hold(self._context, stream, memory)))

    # Up

    def _upload(self, item: Item, host: Host, alone: bool) -> DeviceLeaf:
        nbytes, order = host.nbytes, None
        item.nbytes += nbytes
        if nbytes > SMALL and (order := storage_order(host)) is not None:
            # The device transposes far faster than the host.
            host = host.transpose(order)
        dtype, device, context, stream = host.dtype, self.device, self._context, self.stream
        in_order = dtype.isnative
        block = self.allocate(host.shape, dtype if in_order else native(dtype))
        if not nbytes:
            return DeviceLeaf(block)
        address = self.adapter.address(block)
        if type(host) is np.ndarray:
            bare, started = item.value is host, self.timed and time.perf_counter()
            # The driver takes these bytes along with the call, which leaves nothing to wait for.
            if bare and nbytes <= INLINE and in_order and context.send(host, address, stream):
                if started:
                    item.transfers.append(("upload", Transfer.ended(started, nbytes)))
                return DeviceLeaf(block)
            # With no kernel to overlap, the events between two streams would only delay a frame.
            if nbytes <= SMALL or (bare and alone and item.owned and device.is_pinned(host)):
                # guard: small-upload-is-staged
                host = host if item.owned else device.stage(host)
                transfer = _copy_in_stream(context, _UP, host, address, stream, block, self.timed)
                item.transfers.append(("upload", transfer))
                return DeviceLeaf(block)
        # The block may have been freed by a kernel that is still queued.
        # guard: upload-waits-for-block
        transfer = device.move(_UP, host, address, stream, block, self.timed)
        item.transfers.append(("upload", transfer))
        filled = transfer.end
        if filled is None:
            # The mover uses streams of its own, so only the host can tell when it is through.
            # guard: fn-waits-for-mover
            item.needs.append(transfer)
        return DeviceLeaf(block, order, filled)

    def _rehome(self, item: Item, leaf: Any) -> Any:
        if not leaves.on_gpu(leaf):
            return leaf
        # The reader's stream allocated it, and would reuse it without waiting for this one.
        # guard: readers-device-array-is-copied
        # guard: readers-tensor-is-copied
        copy = leaf.copy() if leaves.is_cupy(leaf) else leaf.clone()
        # guard: readers-device-array-is-held
        self._hold(item, leaf, leaves.stream_of(leaf) if self._is_here(leaf) else self.stream)
        return copy

    def _is_here(self, leaf: Any) -> bool:
        card = leaf.data.device_id if leaves.is_cupy(leaf) else leaf.get_device()
        return bool(card == self.device.ordinal)

    def _arrange(self, item: Item, leaf: DeviceLeaf) -> Any:
        block, order = leaf.block, leaf.order
        if leaf.filled is not None:
            # Kernels must not read the block before the direct copy has filled it.
            # guard: kernels-wait-for-direct-upload
            leaf.filled.order_before(self.stream)
        # guard: block-of-another-stream-is-copied
        if order is None and item.stream == self.stream:
            return block
        if order is not None:
            # guard: card-puts-axes-back-in-order
            block = self.adapter.permute(block, tuple(np.argsort(order).tolist()))
        copy = self._copy(block)
        if item.stream != self.stream:
            # The caller has changed stream. The old one would reuse the block without waiting.
            # guard: block-of-another-stream-is-held
            self._hold(item, block, self.stream)
        return copy

    # On the device

    def compute(self, fn: Callable[[Any], Any], value: Any) -> Any:
        adapter, stream = self.adapter, self.stream
        if stream == LEGACY_STREAM:
            return fn(value)
        side = adapter.side_stream(stream)
        if side is not None:
            # Work on the side stream must see the uploads, and the blocks' earlier lives ended.
            # guard: side-stream-waits-before-fn
            self._order(stream, side)
        try:
            return fn(value)
        finally:
            # Asked again, because `fn` may have been the first to import Numba.
            side = adapter.side_stream(stream)
            if side is not None:
                # The result is not there, and the arguments are not free, until that work has run.
                # guard: stream-waits-for-side-stream
                self._order(side, stream)

    def empty(self, shape: Any, dtype: Any) -> Any:
        # guard: side-stream-waits-for-gl-empty
        return self._for_either_stream(super().empty(shape, dtype))

    def put(self, value: Any, meanwhile: Callable[[], object] | None = None) -> Any:
        # guard: side-stream-waits-for-whole-arrays
        return self._for_either_stream(super().put(value, meanwhile))

    def _for_either_stream(self, value: Any) -> Any:
        """Return what was made during `fn`, which is later than `compute` ordered the two."""
        if (other := self.adapter.side_stream(self.stream)) is not None:
            self._order(self.stream, other)
        return value

    def _adopt(self, item: Item, leaf: Any) -> Any | None:
        block = self.adapter.adopt(leaf)
        if block is not None or not self._real:
            return block
        if (borrowed := foreign.borrow(leaf, self.device.ordinal)) is None:
            return self.adapter.adopt_host(leaf)
        on_host = isinstance(borrowed.array, np.ndarray)
        return borrowed.array if on_host else self._copy_borrowed(item, borrowed)

    def _copy_borrowed(self, item: Item, borrowed: Borrowed) -> Any:
        """Another allocator owns the memory, and knows nothing of our copy out of it."""
        block = self.adapter.view(borrowed)
        theirs = None if borrowed.stream == self.stream else borrowed.stream
        if theirs is not None:
            # guard: borrowed-result-is-waited-for
            self._order(theirs, self.stream)
        # guard: borrowed-result-is-copied
        copy = self._copy(block)
        if theirs is not None:
            # `fn` may refill it there.
            # guard: owner-of-borrowed-result-waits-for-copy
            self._order(self.stream, theirs)
        # guard: borrowed-result-is-held
        self._hold(item, (borrowed, block), self.stream)
        return copy

    def _copy(self, block: Any) -> Any:
        described = self.adapter.describe_contiguous(block)
        if described is None:
            return super()._copy(block)
        # The driver's own copy takes a third of the time of a framework's on the host.
        address, shape, dtype = described
        copy = self.allocate(shape, dtype)
        self._context.copy(self.adapter.address(copy), address, copy.nbytes, self.stream)
        return copy

    def _is_block(self, leaf: Any) -> bool:
        if self._real:
            return leaves.is_block(leaf)
        # As on a real card, an array of the other byte order can only be the host's.
        return (array := leaves.host_array(leaf)) is not None and array.dtype.isnative

    def layout_of(self, leaf: Any) -> Layout | None:
        if self._real and leaves.is_block(leaf):
            return self.adapter.layout(leaf)
        return super().layout_of(leaf)

    # Down

    def _download(self, item: Item, leaf: Any, target: Host | None) -> Any:
        adapter, device, stream = self.adapter, self.device, self.stream
        if (described := adapter.describe_contiguous(leaf)) is not None:
            address, shape, dtype = described
        elif self._is_block(leaf := self._own(item, leaf)) and (layout := self.layout_of(leaf)):
            address, (shape, dtype) = 0, layout
        else:
            return self._copy_down(item, leaf, target)
        item.nbytes += (nbytes := leaf.nbytes)
        if nbytes <= SMALL:
            buffer = target = device.take(shape, dtype)
            if not nbytes:
                return target
            if not address:
                # guard: strided-result-is-compacted
                address = adapter.address(leaf := adapter.compact(leaf))
            # The copy is queued before anything that `fn` does next, so it needs no snapshot.
            transfer = _copy_in_stream(
                self._context, _DOWN, buffer, address, stream, leaf, self.timed
            )
        else:
            host = target = device.take(shape, dtype) if target is None else target
            if (order := storage_order(target)) is not None:
                host, leaf, address = target.transpose(order), adapter.permute(leaf, order), 0
            # `fn` may refill the array that it returned while the download is still reading.
            # guard: large-result-is-copied
            block = self.allocate(shape, dtype) if address else self._copy(leaf)
            at = adapter.address(block)
            # guard: download-waits-for-fn
            transfer = device.move(_DOWN, host, at, stream, block, self.timed, address)
        item.transfers.append(("download", transfer))
        # guard: after-waits-for-small-download
        # guard: after-waits-for-large-download
        item.needs.append(transfer)
        return target

    def landed(self, value: Any) -> None:
        if self.checks_reads:
            for leaf in nests.leaves(value):
                if isinstance(leaf, np.ndarray) and leaves.host_array(leaf) is not None:
                    self.device.declare_read(leaf)

    # Outside the line

    def carry_up(self, array: Array) -> Any:
        if 0 < array.nbytes <= _BY_THE_DRIVER:
            block = self.allocate(array.shape, array.dtype)
            if self._context.send(array, self.adapter.address(block), self.stream):
                return self.adapter.expose(block)
        return super().carry_up(array)

    def carry_down(self, result: Any, out: Array | None) -> Array | None:
        described = self.adapter.describe_contiguous(result)
        if described is None or not described[1] or result.nbytes > _BY_THE_DRIVER:
            return super().carry_down(result, out)
        address, shape, dtype = described
        array = np.empty(shape, dtype)
        if out is not None and (out.shape, out.dtype) != (shape, dtype):
            return None
        self._context.receive(array, address, self.stream)
        if out is None:
            return array
        # Not straight into `out`: the driver refuses memory that is registered in part.
        out[...] = array
        return out

    def diagnose(self, error: BaseException) -> None:
        if isinstance(error, DeviceError):
            raise error
        try:
            self._context.record(0).done()
        except ContextLost as lost:
            # guard: lost-context-is-one-error
            raise lost from error
        except Error:
            pass  # not fatal, so the error that led here says more
