"""The plain CuPy loop: up, compute, down, one chunk after another."""

import cupy

from benchmarks.peers import Work, parts
from gapless._core.dtypes import Array

SETTINGS = [{"mib": 8}, {"mib": 64}]


def prepare(x: Array, y: Array, mib: int) -> Work:
    def work() -> None:
        for part in parts(len(x), mib):
            (cupy.asarray(x[part]) * 2).get(out=y[part])

    return work
