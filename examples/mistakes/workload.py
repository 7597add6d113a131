"""What the programs here have in common: chunks that go up, through a kernel, and down.

Each program makes one mistake, and leaves it out when given --fixed.
"""

import sys
import time

import cupy as cp
import cupyx
import numpy as np

FIXED = "--fixed" in sys.argv
ROUNDS = 2500  # makes the kernel about as slow as a copy, on an H100

_count_up = cp.RawKernel(
    """
    extern "C" __global__ void count_up(float* x, int rounds) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      float value = x[i];
      for (int round = 0; round < rounds; ++round) value += 1.0f;
      x[i] = value;
    }
    """,
    "count_up",
)


class Workload:
    def __init__(self, chunks=24, length=1 << 22, streams=4, empty=cupyx.empty_pinned):
        self.x, self.y = (empty((chunks, length), np.float32) for _ in range(2))
        self.x[:] = np.arange(chunks, dtype=np.float32)[:, None]
        self.y[:] = 0
        self.streams = [cp.cuda.Stream() for _ in range(streams)]
        self.blocks = [cp.empty(length, np.float32) for _ in range(streams)]
        _count_up.compile()

    def __iter__(self):
        """Yield each chunk, the place for its result, its device block and its stream."""
        self._started = time.perf_counter()
        for i, (x, y) in enumerate(zip(self.x, self.y, strict=True)):
            turn = i % len(self.streams)
            yield x, y, self.blocks[turn], self.streams[turn]

    def finish(self, expected=lambda x: x):
        cp.cuda.Device().synchronize()
        seconds = time.perf_counter() - self._started
        np.testing.assert_allclose(self.y[:, ::999], expected(self.x[:, ::999]) + ROUNDS, rtol=1e-4)
        print(f"{1e3 * seconds:.1f} ms")


def upload(block, x, stream):
    block.data.copy_from_host_async(x.ctypes.data, x.nbytes, stream)


def compute(block, stream):
    with stream:
        _count_up((block.size // 256,), (256,), (block, np.int32(ROUNDS)))


def download(y, block, stream):
    block.data.copy_to_host_async(y.ctypes.data, y.nbytes, stream)
