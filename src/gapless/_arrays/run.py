"""The steps of `map` and of `reduce`, which are the same wherever their chunks are run."""

import contextlib
import gc
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from gapless._arrays import claiming, targets
from gapless._arrays.call import ChunkedCall
from gapless._arrays.changes import Watch
from gapless._arrays.outputs import Output
from gapless._arrays.runner import Runner
from gapless._arrays.sink import JoiningSink, all_skipped
from gapless._arrays.tiles.groups import GroupPlan
from gapless._arrays.tiles.sizing import TooHeavy, Weight
from gapless._core.errors import CutError


def run_map(runner: Runner) -> Any:
    call, out = runner.call, runner.call.options.out
    outputs = None if out is None else targets.outputs_for(out, call.inputs + call.wholes)
    watch = Watch(call.inputs + call.wholes, targets.given(outputs or {}).values())
    with contextlib.ExitStack() as closing:
        for output in (outputs or {}).values():
            closing.callback(output.close)
        runner.open(closing)
        _plan(call, outputs)
        _weigh_ahead(runner)
        if outputs is not None:
            axes, resume = call.axes_of(outputs), bool(call.options.resume)
            targets.prepare_drafts(outputs, axes, call.inputs[0], call.plan, resume)
        journal = claiming.claim(runner, outputs, closing)

        def write() -> JoiningSink:
            sink = call.sink(outputs, written=journal.record if journal else None)
            try:
                runner.write(journal.missing() if journal else [range(call.plan.count)], sink)
            except CutError:
                # The next run would not compute the chunks again that have shown it, and go on.
                # guard: refusal-takes-back-its-run
                if journal:
                    journal.roll_back()
                raise
            return sink

        with (
            targets.reading(call.inputs + call.wholes),
            watch.checking(journal.roll_back if journal else None),
        ):
            sink = _until_it_fits(runner, write)
        if journal:
            journal.save()
        results = sink.finish(call.link)
        if journal:
            journal.discard()
    return results if out is None else targets.like(out, results)


def run_reduce(runner: Runner) -> Any:
    watch = Watch(runner.call.inputs + runner.call.wholes)
    with contextlib.ExitStack() as closing:
        runner.open(closing)
        runner.call.make_plan()
        with targets.reading(runner.call.inputs + runner.call.wholes), watch.checking():
            return _until_it_fits(runner, runner.fold)


def _until_it_fits(runner: Runner, work: Callable[[], Any]) -> Any:
    while True:
        try:
            return work()
        except Exception as error:
            if not runner.shrink(error):
                raise
            # The error's frames hold what `fn` had allocated.
            traceback.clear_frames(error.__traceback__)
            if isinstance(error, TooHeavy):
                continue  # a collection takes 0.1 s once PyTorch is imported
        gc.collect()


def _weigh_ahead(runner: Runner) -> None:
    """A journal or a cluster must have the final groups, and those depend on the results' size."""
    call = runner.call
    fixed = call.options.resume or call.options.cluster is not None
    # guard: groups-are-final-before-a-journal
    if fixed and isinstance(call.plan, GroupPlan):
        if (weight := runner.perform(_weigh)) is None:
            raise all_skipped()
        call.follow(call.grouping.regrouped(weight))


def _weigh(call: ChunkedCall) -> Weight | None:
    """Compute the first batch that is not skipped, only to learn how large results are."""
    quiet = call.quiet()
    quiet.grouping = call.grouping.weighing()
    try:
        quiet.run(range(call.plan.count), quiet.sink(None))
    except TooHeavy as found:
        return found.weight
    return None


def _plan(call: ChunkedCall, outputs: Mapping[Any, Output] | None) -> None:
    """The outputs' storage chunks count too, but only a plan can say along which axes."""
    call.make_plan()
    if outputs is not None and (
        grains := targets.storage_grains(outputs, call.axes_of(outputs), call.plan)
    ):
        call.make_plan(grains)
