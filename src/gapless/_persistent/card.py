"""The backend on a GPU: the kernel's module and its device memory."""

import contextlib
import math
from typing import Any

from gapless._core.dtypes import Array
from gapless._core.errors import DeviceError, Error, OutOfMemory, from_driver
from gapless._devices.gpu import Gpu
from gapless._native import Pages
from gapless._native.mailbox import Current, Resident
from gapless._persistent import compiler, modules
from gapless._persistent.backend import KernelBackend, pages
from gapless._persistent.layout import KernelLayout
from gapless._persistent.source import KERNEL

_LEAST_CAPABILITY = (7, 0)  # loads and stores with a scope and an order


class CardBackend(KernelBackend):
    exclusive = True
    spins = (100e-6, 2e-3)

    def __init__(self, gpu: Gpu, step: Any, layout: KernelLayout, max_stay: float) -> None:
        self._gpu, self._layout = gpu, layout
        self._cuda = compiler.cuda_module("bindings.driver")
        self._deferring, self._module = False, None
        self._blocks: list[int] = []
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        watchdog = bool(self._attribute("KERNEL_EXEC_TIMEOUT"))
        check_card(gpu.description, (major, minor), watchdog, max_stay)
        with Current(gpu.context):
            self._cubin = compiler.build(step, layout, (major, minor))

    def share(self, nbytes: int) -> tuple[Array, int]:
        shared = pages(nbytes, self._gpu.context)
        with Current(self._gpu.context):
            return shared, int(self._call("cuMemHostGetDevicePointer", shared.ctypes.data, 0))

    def load(self, mapped: int, stay: float) -> Resident:
        layout, context = self._layout, self._gpu.context
        # Ctrl-C is taken after a call, so here and in `unload` each is noted before it is made.
        self._deferring = True
        # guard: frees-wait-for-kernel
        Pages.defer_frees()
        with Current(context):
            self._module = modules.take(self._gpu, self._cubin)
            if self._module is None:
                self._module = self._call("cuModuleLoadData", self._cubin)
            function = self._call("cuModuleGetFunction", self._module, KERNEL.encode())
            self._check_fit(function)
        try:
            # One call gets the block and keeps it.
            self._blocks.extend(map(context.allocate, [layout.memory_size]))
        except OutOfMemory:
            raise OutOfMemory(
                f"The GPU has no room for the kernel's {layout.memory_size:,} bytes. "
                "Free some memory, or pass less state."
            ) from None
        (self.memory,) = self._blocks
        grid = layout.blocks, layout.threads
        return Resident.kernel(context, int(function), *grid, mapped, self.memory, stay)

    def unload(self) -> None:
        context = self._gpu.context
        # A lost context is reported once, by the call that met it.
        with contextlib.suppress(Error), Current(context):
            if self._blocks:
                (block,), self._blocks = self._blocks, []
                context.free(block)
            if (module := self._module) is not None:
                self._module = None
                if (spare := modules.retire(self._gpu, self._cubin, module)) is not None:
                    self._call("cuModuleUnload", spare)
        if self._deferring:
            self._deferring = False
            Pages.resume_frees()

    def failure(self, sequence: int) -> BaseException:
        return RuntimeError(
            "The step raised an exception on the GPU, which keeps no record of it. "
            'Run it with device="cpu" to see the exception.'
        )

    def _check_fit(self, function: Any) -> None:
        threads, blocks = self._layout.threads, self._layout.blocks
        each = self._call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, 0)
        most = each * self._attribute("MULTIPROCESSOR_COUNT")
        if not self._attribute("COOPERATIVE_LAUNCH"):
            most = min(most, 1)
        if blocks > most:
            raise ValueError(
                f"blocks={blocks} cannot all be resident at once: this GPU holds {most} of this "
                f"step's blocks of {threads} threads. Pass fewer blocks or fewer threads."
            )

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        card = self._call("cuDeviceGet", self._gpu.ordinal)
        return int(self._call("cuDeviceGetAttribute", attribute, card))

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._cuda, name)(*arguments)
        if code := int(status):
            raise from_driver(code, f"{name}: {self._gpu.driver.describe(code)}")
        return results[0] if results else None


def check_card(name: str, capability: tuple[int, int], watchdog: bool, max_stay: float) -> None:
    if capability < _LEAST_CAPABILITY:
        raise DeviceError(
            f"{name} has compute capability {capability[0]}.{capability[1]}, and gl.Persistent "
            'needs 7.0 or later. Pass another device, or device="cpu".'
        )
    # The shortest watchdogs allow a kernel two seconds.
    if watchdog and max_stay > 1:
        raise ValueError(
            f"max_stay={None if math.isinf(max_stay) else max_stay} is refused on {name}: its "
            "watchdog ends a long kernel, and the process's CUDA context with it. Pass a max_stay "
            "of 1 second or less, or use a card that drives no display."
        )
