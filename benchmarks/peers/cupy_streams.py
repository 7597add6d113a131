"""CuPy streams by hand: each thread stages one chunk while its other is on the card."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.peers import Work, parts
from benchmarks.peers.cupy_slot import Slot
from gapless._core.dtypes import Array
from gapless._devices.machine import cores

SETTINGS = [{"threads": cores(), "mib": mib} for mib in (8, 16, 32)]


def prepare(x: Array, y: Array, threads: int, mib: int) -> Work:
    pairs = [(Slot(mib), Slot(mib)) for _ in range(threads)]
    pool = ThreadPoolExecutor(threads)

    def carry(pair: tuple[Slot, Slot], left: Iterator[slice]) -> None:
        for slot, part in zip(itertools.cycle(pair), left):
            slot.land()
            slot.launch(x[part], y[part])
        for slot in pair:
            slot.land()

    def work() -> None:
        # One iterator for all, so that a thread which is held up leaves its share to the others.
        left = iter(parts(len(x), mib))
        list(pool.map(carry, pairs, itertools.repeat(left)))

    return work
