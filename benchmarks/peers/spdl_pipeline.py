"""SPDL: one stage launches chunks from pinned buffers, the next lands them, on many threads."""

import queue
import threading

from spdl.pipeline import PipelineBuilder

from benchmarks.peers import Work, parts
from benchmarks.peers.cupy_slot import Slot
from gapless._core.dtypes import Array
from gapless._devices.machine import cores

SETTINGS = [{"threads": max(1, cores() // 2), "mib": mib} for mib in (16, 32)]

_PATIENCE = 10  # seconds; a stage that failed never returns its slot


def prepare(x: Array, y: Array, threads: int, mib: int) -> Work:
    chunks = parts(len(x), mib)
    free: queue.SimpleQueue[Slot] = queue.SimpleQueue()
    for _ in range(3 * threads):
        free.put(Slot(mib))

    def launch(part: slice) -> Slot:
        slot = free.get(timeout=_PATIENCE)
        slot.launch(x[part], y[part])
        return slot

    def land(slot: Slot) -> bool:
        slot.land()
        free.put(slot)
        return True

    def work() -> None:
        pipeline = (
            PipelineBuilder()
            .add_source(chunks)
            .pipe(launch, concurrency=threads)
            .pipe(land, concurrency=threads)
            .add_sink(threads)
            .build(num_threads=2 * threads, max_failures=0)
        )
        try:
            for _ in chunks:
                pipeline.get_item(timeout=_PATIENCE)
        finally:
            # Stopping can take a tenth of a second, and the result is whole before it.
            threading.Thread(target=pipeline.stop).start()

    return work
