"""`map` and `reduce` with `cluster=`: the client's side."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gapless._arrays import targets
from gapless._arrays.call import ChunkedCall
from gapless._arrays.options import MapOptions
from gapless._arrays.outputs import NewOutput
from gapless._arrays.sink import JoiningSink, all_skipped
from gapless._cluster import inputs, runs, writing
from gapless._cluster.session import Session, require_client
from gapless._cluster.share import Share, sendable
from gapless._cluster.worker import own_thread_given_up
from gapless._core import checks
from gapless._engine.settings import Settings
from gapless._frameworks.choice import FRAMEWORKS
from gapless._output.drafts import Address


class ClusterRunner:
    """Making it checks the arguments. The client needs no GPU, and never calls `fn`."""

    def __init__(
        self, fn: Any, arrays: Sequence[Any], options: MapOptions, settings: Settings, combine: Any
    ) -> None:
        require_client(options.cluster)
        if options.using is not None:
            checks.choice("using", options.using, FRAMEWORKS)
        here = dataclasses.replace(options, device="cpu", using=None)
        self.call = ChunkedCall(fn, arrays, here, settings)
        for operand in self.call.inputs:
            inputs.require_stored(operand)
        if combine is None:
            writing.require_shareable(options.out)
        # The callbacks that workers need travel in `settings`.
        there = dataclasses.replace(options, cluster=None, out=None, after=None, progress=False)
        self._recipe = functools.partial(
            Share, fn, options=there, settings=settings, combine=combine
        )
        self._arrays = arrays
        self._performed = 0

    def open(self, closing: contextlib.ExitStack) -> None:
        """Have every worker open the inputs and its device. One plan must suit all their cards."""
        settings = self.call.settings
        closing.enter_context(own_thread_given_up())
        sent = [sendable(array, self.call) for array in self._arrays]
        recipe = functools.partial(self._recipe, sent)
        self._session = Session(self.call.options.cluster, settings.verb, recipe)
        closing.callback(self._session.close)
        self._session.open()
        settings.memory = min(self._session.ask(Share.memory))

    def write(self, missing: Sequence[range], sink: JoiningSink) -> None:
        call, session, outputs = self.call, self._session, sink.outputs or {}
        drafts = targets.drafts_of(outputs)
        resumed = call.options.resume and all(draft.lasting for draft in drafts.values())
        with (
            writing.permitted(drafts, resumed) as destinations,
            contextlib.closing(call.progress(missing)) as bar,
            # Tasks are cancelled before their permit is revoked, which they would log as an error.
            contextlib.closing(session),
        ):
            session.ask(functools.partial(Share.check, destinations=destinations))
            step = functools.partial(Share.write, plan=call.plan, to=destinations)
            done: list[range] = []
            for run, addresses in runs.spread(session, step, missing):
                if addresses:
                    _adopt(outputs, addresses)
                done.append(run)
                # A journal describes the drafts' arrays, which skipped tiles do not make.
                while done and all(draft.addresses for draft in drafts.values()):
                    run_done = done.pop()
                    if sink.written is not None:
                        sink.written(run_done)
                bar.advance(call.bytes_in(run))
            if done:
                raise all_skipped()

    def fold(self) -> Any:
        call, session, plan = self.call, self._session, self.call.plan
        make_parts = functools.partial(Share.parts, plan=plan)
        fold = functools.partial(Share.fold, plan=plan)
        relay = runs.Relay(session, make_parts, fold, plan.count)
        with (
            contextlib.closing(call.progress([range(plan.count)])) as bar,
            # Ctrl-C can stop one close before it begins, but not both.
            # guard: clusters-reduce-is-closed-twice
            contextlib.closing(session),
        ):
            return relay.run(lambda run: bar.advance(call.bytes_in(run)))

    def perform(self, step: Callable[[ChunkedCall], Any]) -> Any:
        session, plan = self._session, self.call.plan
        # Dask tells tasks apart by their first chunk, and may still remember the last of these.
        self._performed -= 1
        run = range(self._performed, self._performed)
        session.submit(functools.partial(Share.perform, plan=plan, step=step), run)
        key, run = next(iter(session.completed()))
        return session.result(key, run)

    def shrink(self, error: BaseException) -> bool:
        """Other workers have gone on with the plan."""
        return False


def _adopt(outputs: Mapping[Any, Any], addresses: Mapping[Any, Address]) -> None:
    for key, draft in targets.drafts_of(outputs).items():
        output: NewOutput = outputs[key]
        if not draft.addresses:
            output.go_on(draft.adopt(addresses[key]))
