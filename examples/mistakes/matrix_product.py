"""pageable-copy: a batch of matrix products on four streams, and still no overlap.

The copies are "async", but from ordinary memory they hold the host. --fixed pins the memory.
--gapless leaves it as it is and calls gl.map. --cublas swaps the kernel for a much faster one.
"""

import sys
import time

import cupy as cp
import cupyx
import numpy as np
from workload import FIXED, download, upload

BATCH, N, STREAMS, TILE = 48, 2048, 4, 16

_product = cp.RawKernel(
    """
    extern "C" __global__ void product(const float* a, const float* b, float* c, int n) {
      __shared__ float rows[16][16], columns[16][16];
      size_t matrix = size_t(blockIdx.z) * n * n;
      int x = threadIdx.x, y = threadIdx.y;
      int row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
      float sum = 0;
      for (int tile = 0; tile < n; tile += 16) {
        rows[y][x] = a[matrix + row * n + tile + x];
        columns[y][x] = b[matrix + (tile + y) * n + column];
        __syncthreads();
        for (int k = 0; k < 16; ++k) sum += rows[y][k] * columns[k][x];
        __syncthreads();
      }
      c[matrix + row * n + column] = sum;
    }
    """,
    "product",
)


def multiply(a, b, c):
    if "--cublas" in sys.argv:
        return cp.matmul(a, b, out=c)
    _product((N // TILE, N // TILE, len(a)), (TILE, TILE), (a, b, c, np.int32(N)))
    return c


def by_hand(a, b, c):
    lanes = [
        (cp.cuda.Stream(), [cp.empty((1, N, N), np.float32) for _ in range(3)])
        for _ in range(STREAMS)
    ]
    for stream, blocks in lanes:
        with stream:
            multiply(*blocks)  # loads the kernel
    cp.cuda.Device().synchronize()
    started = time.perf_counter()
    for i in range(BATCH):
        stream, blocks = lanes[i % STREAMS]
        upload(blocks[0], a[i], stream)
        upload(blocks[1], b[i], stream)
        with stream:
            multiply(*blocks)
        download(c[i], blocks[2], stream)
    cp.cuda.Device().synchronize()
    return time.perf_counter() - started


def with_gapless(a, b, c):
    import gapless as gl

    for _ in range(2):  # the first call starts the threads and fills the pools
        started = time.perf_counter()
        gl.map(lambda a, b: multiply(a, b, gl.empty_like(a)), a, b, out=c)
    return time.perf_counter() - started


empty = cupyx.empty_pinned if FIXED else np.empty
a, b, c = (empty((BATCH, N, N), np.float32) for _ in range(3))
a[:], b[:], c[:] = np.arange(BATCH, dtype=np.float32)[:, None, None], 2, 0
seconds = (with_gapless if "--gapless" in sys.argv else by_hand)(a, b, c)
np.testing.assert_array_equal(c[:, ::99, ::99], a[:, ::99, ::99] * 2 * N)
print(f"{1e3 * seconds:.1f} ms")
