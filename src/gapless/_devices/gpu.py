"""A card behind a table of driver functions, which CUDA fills or the simulator does."""

import math

from gapless._core.dtypes import Array, DType, Shape
from gapless._devices import machine
from gapless._devices.device import Device
from gapless._devices.pool import array_on
from gapless._devices.views import Host, view_of
from gapless._native import Context, Driver, Pages, Route, Stream, Transfer

_UP = Route.UP


class Gpu(Device):
    context: Context

    def __init__(self, kind: str, driver: Driver, ordinal: int) -> None:
        self.kind, self.name = kind, f"{kind}:{ordinal}"
        self.driver, self.ordinal = driver, ordinal
        self.context = Context(driver, ordinal)
        super().__init__()
        self.memory = driver.memory(ordinal)
        self._up, self._down = Stream(self.context), Stream(self.context)
        self._checked = kind == "sim"

    @property
    def description(self) -> str:
        return self.driver.name(self.ordinal)

    def take(self, shape: Shape, dtype: DType) -> Array:
        array = self.pool.take(shape, dtype)
        if self._checked:
            self.context.declare(view_of(array), True)
        return array

    def is_pinned(self, host: Host) -> bool:
        return self.context.is_pinned(view_of(host))

    def declare_read(self, host: Host) -> None:
        """Say that the host now reads what a download wrote, so that the simulator can object."""
        if self._checked:
            self.context.declare(view_of(host), False)

    def move(
        self, route: Route, host: Host, address: int, stream: int, keep: object,
        timed: bool = False, original: int = 0,
    ) -> Transfer:  # fmt: skip
        """Copy between `host` and the device's `address`, after the work now queued on `stream`.

        Later work goes on beside the copy, and `keep` lives until it has ended. Pinned memory is
        copied directly, and the transfer then has an `end` event for streams to wait on. Other
        memory goes through the mover. With `original`, `address` first gets a copy of the bytes
        there, so that later work may change them.
        """
        own = (self._up if route is _UP else self._down).handle
        piece = self.piece(getattr(host, "job_size", 0) or host.nbytes)
        view = view_of(host)
        return self.mover.move(route, view, address, stream, own, piece, keep, timed, original)

    def pinned_empty(self, shape: Shape, dtype: DType) -> Array:
        pages = Pages(math.prod(shape) * dtype.itemsize, self.context, self.threads)
        return array_on(pages, shape, dtype)

    def _preferred_cores(self) -> list[int]:
        return machine.cores_near(self.driver.bus(self.ordinal))
