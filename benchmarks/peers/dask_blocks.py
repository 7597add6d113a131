"""Dask's threaded scheduler over CuPy blocks, with a stream for each thread.

`from_array` would copy the input, and `store` would hash the output and copy each block once more.
So each task reads and writes its own part of the arrays, and the graph is built beforehand.
"""

import threading

import cupy
import dask

from benchmarks.peers import Work, parts
from gapless._core.dtypes import Array
from gapless._devices.machine import cores

SETTINGS = [
    {"threads": cores(), "mib": 16},
    {"threads": cores(), "mib": 64},
    {"threads": max(1, cores() // 4), "mib": 64},
]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)


def prepare(x: Array, y: Array, threads: int, mib: int) -> Work:
    own = _PerThread()

    def double(part: slice) -> None:
        with own.stream:
            (cupy.asarray(x[part]) * 2).get(out=y[part])

    # With a name and `pure=False`, Dask has no cause to hash the arrays that `double` refers to.
    task = dask.delayed(double, name="double", pure=False)
    tasks = [task(part) for part in parts(len(x), mib)]
    return lambda: dask.compute(*tasks, scheduler="threads", num_workers=threads)
