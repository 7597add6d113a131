"""`map` and `reduce` with `cluster=`: a worker's side."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gapless._arrays.call import ChunkedCall
from gapless._arrays.fold import CollectingSink, Fold
from gapless._arrays.geometry import Plan
from gapless._arrays.operands import Operand
from gapless._arrays.options import MapOptions
from gapless._arrays.supervision import Supervisor
from gapless._arrays.wholes import Whole
from gapless._cluster import runs
from gapless._cluster.inputs import Reference
from gapless._cluster.stateless import Stateless
from gapless._cluster.writing import Destination, SharedOutput
from gapless._core import nests
from gapless._engine.item import Item
from gapless._engine.settings import Settings
from gapless._engine.stage import RunState
from gapless._formats import files
from gapless._formats.locations import is_path
from gapless._formats.stored import StoredArray
from gapless._frameworks.state import Snapshot


class Share:
    """A worker's part in a call. It lasts from task to task, so whole arrays are uploaded once."""

    def __init__(
        self, fn: Any, sent: Sequence[Any], require_wanted: Callable[[], None], *,
        options: MapOptions, settings: Settings, combine: Any,
    ) -> None:  # fmt: skip
        arrays = [_received(array) for array in sent]
        callbacks = settings.before, settings.after
        reached = Snapshot(*callbacks, shared=False, most_bytes=0).packages
        self.may_wait_for_tasks = not reached.isdisjoint(("dask", "distributed", "xarray"))
        """Whether a callback may. It runs on a thread of its own, which Dask knows nothing of."""
        settings = dataclasses.replace(
            settings,
            before=settings.before and Stateless("before", settings.before),
            after=settings.after and Stateless("after", settings.after),
        )
        # The wrapper has state of its own, which would keep the checks from trying `finish`.
        # guard: finish-is-checked-on-a-cluster
        if not Snapshot(options.finish, shared=False, most_bytes=0, muted=True).inert:
            options = dataclasses.replace(options, finish=Stateless("finish", options.finish))
        call = self._call = ChunkedCall(fn, arrays, options, settings)
        call.keeps_wholes = True
        roots = [fn, *(c for c in call.constants if not isinstance(c, Operand))]
        self._fn = Stateless("fn", call.launch, roots, call.link)
        self._supervisor = Supervisor(call, combine, is_local=False, callbacks=callbacks)
        self._require_wanted, self._combine = require_wanted, combine
        self._merge = None
        # guard: combine-with-state-is-refused-on-a-cluster
        if combine is not None and not combine.is_default:
            self._merge = Stateless("combine", combine.merge_chunks, combine.functions, call.link)

    def memory(self) -> int | None:
        return self._call.settings.memory

    def check(self, destinations: Mapping[Any, Destination]) -> None:
        for destination in destinations.values():
            destination.require_reach()

    def write(self, run: range, *, plan: Plan, to: Mapping[Any, Destination]) -> Any:
        """Return the addresses of the drafts' arrays, once this run can no longer be lost."""
        call = self._call
        self.check(to)
        call.follow(plan)
        outputs = {key: SharedOutput(destination, plan) for key, destination in to.items()}
        sink = call.sink(outputs, positional=True)
        with sink.taking(run):
            self._supervisor.run(run, sink, self._apply)
        # Where all its tiles were skipped, the draft's own zeros are the result.
        return sink.finish(call.link) if sink.has_results else {}

    def perform(self, run: range, *, plan: Plan, step: Callable[[ChunkedCall], Any]) -> Any:
        self._call.follow(plan)
        return step(self._call)

    def parts(self, run: range, *, plan: Plan) -> list[Any]:
        call, sink = self._call, CollectingSink()
        call.follow(plan)
        self._supervisor.run(run, sink, self._apply)
        return sink.parts

    def fold(self, run: range, total: Any, *batches: list[Any], plan: Plan) -> runs.Total:
        link = self._call.link
        fold, state = Fold(self._combine, self._merge), RunState(link, None)
        parts = [part for batch in batches for part in batch]
        if not link.decided:
            link.decide(Item(run.start, parts[0]))
        with link.scope():
            if total is not None:
                fold.total, fold.unrounded = link.private(link.put((total.value, total.unrounded)))
            for index, part in zip(run, parts, strict=True):
                item = Item(index, part, plan.chunk(index), link)
                state.run("compute", item, lambda item: fold.receive(item, link.put(item.value)))
                if item.error is not None:
                    raise item.error
            return runs.Total(*link.get((fold.total, fold.unrounded)))

    def _apply(self, chunks: tuple[Any, ...]) -> Any:
        self._require_wanted()
        return self._fn(chunks)


def sendable(array: Any, call: ChunkedCall) -> Any:
    if isinstance(array, Whole):
        value = nests.map_leaves(lambda leaf: _loaded(leaf, call), array.value)
        return Whole(sendable(value, call))
    if is_path(array):
        array = files.open(array)
    return Reference(array) if isinstance(array, StoredArray) else array


def _loaded(leaf: Any, call: ChunkedCall) -> Any:
    """Another library's lazy array may name a file that is another on a worker, or is not there."""
    operand = next((one for one in call.wholes if one.array is leaf), None)
    # guard: lazy-whole-is-read-by-the-client
    if operand is None or isinstance(operand.host, np.ndarray) or isinstance(leaf, StoredArray):
        return leaf
    return call.link.device.stage(operand.read_all(call.link.device))


def _received(array: Any) -> Any:
    if isinstance(array, Whole):
        return Whole(_received(array.value))
    return array.open() if isinstance(array, Reference) else array
