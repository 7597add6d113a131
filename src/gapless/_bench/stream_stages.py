"""Stages of a chosen length: a kernel, and a consumer in pure Python."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from gapless._bench.harness import Bench, Figure

_SOURCE = r"""
__device__ unsigned long long nanoseconds() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

extern "C" __global__ void add(const unsigned short* x, unsigned short* y, long long count,
                               long long step, int added, unsigned long long length) {
  const unsigned long long start = nanoseconds();
  const long long first = blockIdx.x * blockDim.x + threadIdx.x;
  for (long long i = first; i < count; i += gridDim.x * blockDim.x) y[i] = x[i * step] + added;
  if (first == 0)
    while (nanoseconds() - start < length) {}
}
"""


class Kernel:
    """Computes `y = x[::step] + added` on uint16, in `seconds`. Off the GPU it takes no time."""

    def __init__(self, bench: Bench, seconds: float) -> None:
        self.seconds = seconds
        self.on_gpu = bench.device.kind == "cuda"
        self.xp: Any = bench.framework("cupy") if self.on_gpu else np
        self._kernel = self.xp.RawKernel(_SOURCE, "add") if self.on_gpu else None

    def __call__(self, x: Any, y: Any = None, added: int = 1, step: int = 1) -> Any:
        y = self.xp.empty_like(x) if y is None else y
        if self._kernel is None:
            y.flat = x.reshape(-1)[::step] + added
        else:  # pragma: needs a GPU
            numbers = np.int64(y.size), np.int64(step), np.int32(added)
            self._kernel((512,), (256,), (x, y, *numbers, np.uint64(self.seconds * 1e9)))
        return y

    def to_host(self, x: Any) -> Any:
        return x.get() if self.on_gpu else x

    def wait(self) -> None:
        if self.on_gpu:  # pragma: needs a GPU
            self.xp.cuda.get_current_stream().synchronize()

    def alone(self, bench: Bench, launch: Callable[[], object], count: int) -> Figure:
        """Return the seconds that each of many launches in a row takes."""

        def launch_all() -> None:
            for _ in range(count):
                launch()
            self.wait()

        return bench.time(launch_all).per(count)


def hold_the_gil(until: float) -> None:
    while time.perf_counter() < until:
        pass
