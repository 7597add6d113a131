"""Holoscan 5: lanes of two operators, one to launch chunks and one to land them, a thread each."""

import queue

import holoscan

from benchmarks.peers import Work, parts
from benchmarks.peers.cupy_slot import Slot
from gapless._core.dtypes import Array
from gapless._devices.machine import cores

SETTINGS = [{"lanes": max(1, cores() // 2), "mib": mib} for mib in (16, 32)]

_SLOTS = 3  # in each lane
_PATIENCE = 10  # seconds; an operator that failed never returns its slot


def prepare(x: Array, y: Array, lanes: int, mib: int) -> Work:
    chunks = parts(len(x), mib)
    graph = holoscan.Graph("double", default_clock=holoscan.RealtimeClock)
    for lane in range(min(lanes, len(chunks))):
        _add_lane(graph, lane, [(x[part], y[part]) for part in chunks[lane::lanes]], mib)
    plan = holoscan.compile(graph)
    plan.require_no_errors()

    def work() -> None:
        with holoscan.run_async(plan) as session:
            session.wait(timeout=_PATIENCE)
        if session.termination != holoscan.RunTermination.COMPLETED:
            raise RuntimeError(session.summary())

    return work


def _add_lane(graph: holoscan.Graph, lane: int, jobs: list[tuple[Array, Array]], mib: int) -> None:
    free: queue.SimpleQueue[Slot] = queue.SimpleQueue()
    for _ in range(_SLOTS):
        free.put(Slot(mib))

    class Launch(holoscan.Operator):  # type: ignore[misc]
        launched = holoscan.Output("launched", holoscan.pyobject)

        def __init__(self) -> None:
            super().__init__()
            self.left = iter(jobs)

        def setup(self, spec: holoscan.OperatorSpec) -> None:
            spec.output(self.launched, max_emits_per_compute=1)

        def contract(self) -> holoscan.Contract:
            at_once = holoscan.OnClock(period=holoscan.time.us(1))
            return holoscan.Contract().trigger(at_once).complete_after(len(jobs))

        def compute(self, context: holoscan.ExecutionContext) -> None:
            slot = free.get(timeout=_PATIENCE)
            slot.launch(*next(self.left))
            self.launched.emit(slot)

    class Land(holoscan.Operator):  # type: ignore[misc]
        launched = holoscan.Input("launched", holoscan.pyobject)

        def setup(self, spec: holoscan.OperatorSpec) -> None:
            spec.input(self.launched, queue_depth=_SLOTS)

        def contract(self) -> holoscan.Contract:
            return holoscan.Contract().trigger(holoscan.OnEach(self.launched))

        def compute(self, context: holoscan.ExecutionContext) -> None:
            slot = self.launched.receive_data()
            slot.land()
            free.put(slot)

    launch, land = graph.op(Launch, f"launch{lane}"), graph.op(Land, f"land{lane}")
    graph.add_flow(launch["launched"], land["launched"])
    for operator in (launch, land):
        graph.partition(operator.name).add(operator)
