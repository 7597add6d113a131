"""A call's side of `batch`, `blend` and `finish`: its plan of groups, and its stages for them."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gapless._arrays import planning
from gapless._arrays.cropping import Cropping, OutAxes
from gapless._arrays.geometry import Plan
from gapless._arrays.keeper import Rivals
from gapless._arrays.operands import Operand
from gapless._arrays.options import MapOptions
from gapless._arrays.tiles import callbacks
from gapless._arrays.tiles.computing import Computing
from gapless._arrays.tiles.finish_check import FinishCheck
from gapless._arrays.tiles.first_results import FirstResults
from gapless._arrays.tiles.groups import GroupPlan
from gapless._arrays.tiles.sizing import Sizing, Weight
from gapless._core import checks
from gapless._core.sizes import format_size
from gapless._core.spelling import option
from gapless._devices.views import storage_order
from gapless._engine.credits import Credits
from gapless._engine.link import Link
from gapless._engine.options import batch_size
from gapless._engine.settings import Settings
from gapless._frameworks.state import Snapshot

BLENDS = (None, "mean", "gaussian")
_SUMS_AND_WEIGHTS = 8  # bytes for a position of one class
# What has not been weighed may be so many times as large as the input in floats: where `memory` is
# given, and where it is the default, beside which the device has three times as much again.
_GROWTH, _GROWTH_BY_DEFAULT = 4096, 64
_GROWTH_FOR_AUTO = 64  # the tile is chosen before any result, and more would make it too small
_FIRST_SHARES = 4  # of `memory`: one for the first batch's results, and one for their copy


def refuse_table(options: MapOptions) -> None:
    """Raise if an option needs to know where each tile's result goes."""
    for name in ("blend", "resume", "cluster"):
        if getattr(options, name) not in (None, False):
            raise ValueError(
                f"{option('out_axis', options.out_axis)} joins the tiles' results end to end, and "
                f"{option(name)} needs results that lie where their tiles do. Leave out "
                f"{option(name)}, or pass one axis for each cut axis."
            )


class Grouping:
    """Making it checks the options. Without any of them, it leaves plans as they are."""

    _sizing: Sizing
    _heavy: int
    """Bytes for a position that is yet to be weighed, at worst."""

    def __init__(self, options: MapOptions, inputs: Sequence[Operand], link: Link) -> None:
        batch_size(options.batch)
        checks.choice("blend", options.blend, BLENDS)
        if options.finish is not None:
            checks.function("finish", options.finish)
        self._options, self._inputs, self._link = options, inputs, link
        self._first, self._probes = FirstResults(None), False

    def plan(self, tiles: Plan, memory: int, grains: Sequence[Sequence[int]]) -> Plan:
        """Until results have been weighed, they are taken to be as large as the inputs."""
        options, inputs = self._options, self._inputs
        if options.batch is None and options.blend is None and options.finish is None:
            return tiles
        size = max(1, tiles.size)
        each = sum(math.prod(one.shape) * one.dtype.itemsize for one in inputs) // size
        # What `before` mostly does is to make floats of an image.
        floats = sum(math.prod(one.shape) * max(4, one.dtype.itemsize) for one in inputs) // size
        self._heavy = floats * (_GROWTH_BY_DEFAULT if options.memory is None else _GROWTH)
        stored = [[one.storage[axis] for axis in tiles.axes] for one in inputs if one.storage]
        has_before = options.before is not None
        self._sizing = Sizing(
            tiles, int(options.batch or 1), options.blend, memory, each,
            Weight(each, _SUMS_AND_WEIGHTS * bool(options.blend), floats * has_before), stored,
            grains, finishes=options.finish is not None, has_before=has_before,
            has_after=options.after is not None,
            has_table=OutAxes(options.out_axis, tiles).has_table,
            rearranges=any(o.host is None or storage_order(o.host) is not None for o in inputs),
            starts_anywhere=bool(options.resume),
            # One axis may be worked on in place, where no sums are carried.
            stands_alone=options.cluster is not None or len(tiles.cuts) == 1,
        )  # fmt: skip
        if options.memory is not None:
            # guard: automatic-tile-leaves-room-for-results
            self._sizing = _with_room(self._sizing, floats * _GROWTH_FOR_AUTO)
        plan = self._first_plan()
        self._first, self._probes = FirstResults(functools.partial(self._suits, plan)), plan.probes
        return plan

    def _first_plan(self) -> GroupPlan:
        """Its first batch fits even if results are heavy, and so does all that `before` makes."""
        sizing, heavy = self._sizing, self._heavy
        batch = min(sizing.batch, sizing.tiles.count)
        first = batch * replace(sizing, weight=Weight(heavy, 0)).result_bytes
        # guard: first-tile-goes-alone
        if first * _FIRST_SHARES > sizing.memory:
            return replace(sizing.plan(), batch=1, probes=True)
        plan = replace(sizing, reserved=2 * first).plan()
        worst = replace(sizing, weight=Weight(heavy, heavy * bool(sizing.blend), heavy, heavy))
        return replace(plan, probes=self._weighs_before() and not worst.holds(plan, plan.count))

    def _weighs_before(self) -> bool:
        """A probe costs a second start, which the default memory is worth only for state's sake."""
        options = self._options
        if options.before is None or options.memory is not None:
            return options.before is not None
        return not (options.blend or Snapshot(options.before, shared=False, most_bytes=0).inert)

    def _suits(self, plan: GroupPlan, weight: Weight, in_flight: int) -> bool:
        sizing = replace(self._sizing, weight=weight)
        if plan.probes or self._must_weigh_finish(sizing, plan):
            return False
        return sizing.holds(plan) and sizing.holds(plan, min(in_flight, plan.count))

    def _must_weigh_finish(self, sizing: Sizing, plan: GroupPlan) -> bool:
        """A table's rows have no places, by which a finished tile could be joined to the rest."""
        if sizing.weight.finished is not None or self._gives_table(sizing):
            return False
        return not replace(sizing, weight=sizing.weight._replace(finished=self._heavy)).holds(plan)

    def _gives_table(self, sizing: Sizing) -> bool:
        tiles = sizing.tiles
        cropping = Cropping(tiles, OutAxes(None, tiles), False, bool(sizing.blend))
        return sizing.has_table or cropping.is_table(tiles.axes)

    def regrouped(self, weight: Weight) -> GroupPlan:
        """Return the plan whose groups suit results of this weight."""
        options, first, sizing = self._options, self._first, replace(self._sizing, weight=weight)
        # Room for more than was expected would leave the whole run with single tiles.
        kept = min(len(first.unplaced) * sizing.result_bytes, sizing.memory / _FIRST_SHARES)
        alone = bool(first.unplaced) * sizing.result_bytes
        first.suits = None
        sizing = self._sizing = replace(sizing, reserved=max(alone, kept))
        plan, is_final = sizing.plan(), options.resume or options.cluster is not None
        # guard: finish-with-state-is-weighed
        if not is_final and self._must_weigh_finish(sizing, plan):
            first.unfinished = weight
            return replace(sizing.smallest(), probes=True)
        # guard: too-little-memory-is-refused
        if options.memory is not None and sizing.least > sizing.memory:
            raise _too_little(options.memory, sizing) from None
        return plan

    def as_saved(self, saved: Any) -> tuple[GroupPlan, int] | None:
        """Return the plan that an interrupted run's `sizes` describe, and the memory it needs."""
        with contextlib.suppress(TypeError, LookupError, ValueError):
            tiles = planning.with_steps(self._sizing.tiles, saved["tile"])
            sizing, counts = replace(self._sizing, tiles=tiles), list(map(int, saved["group"]))
            if min(counts) > 0 and saved["tile"] == [cut.step for cut in tiles.cuts]:
                plan = sizing.plan_of(counts, range(len(counts)).index(saved["sweep"]))
                # A larger batch than the groups were sized for need not cost the saved work.
                while plan.batch > 1 and not sizing.holds(plan, 1):
                    plan = replace(sizing, batch=plan.batch // 2).plan_of(counts, plan.sweep)
                return plan, plan.working + plan.each
        return None

    def restart_only_if(self, allowed: Callable[[], bool]) -> None:
        """Keep to the groups, however large the first results are, unless `allowed` then holds."""
        # A probe repeats no call of `before`.
        if (suits := self._first.suits) is not None and not self._probes:
            self._first.suits = lambda weight, in_flight: suits(weight, in_flight) or not allowed()

    def weighing(self) -> "Grouping":
        """Return one whose first results raise `TooHeavy`, with their weight."""
        weighing = copy.copy(self)
        weighing._first = FirstResults(lambda *_: False, self._options.memory is not None)
        return weighing

    def stages(
        self, plan: GroupPlan, cropping: Cropping, settings: Settings, apply: Callable[[Any], Any],
        placed: Callable[[], None] | None, in_place: bool,
    ) -> Computing:  # fmt: skip
        """Return the compute stage for groups, and put the other stages into `settings`."""
        before, after = settings.before, settings.after
        settings.before = before and callbacks.Before(before, self._first)
        settings.after = after and callbacks.After(after, cropping, plan.tiled)
        settings.expected = max(settings.expected, plan.each)
        settings.memory = max(1, (settings.memory or 0) - plan.working)
        if plan.probes:
            settings.memory = 1  # with no room, the line takes one group at a time
        options, arrays = self._options, (operand.array for operand in self._inputs)
        rivals = Rivals.of((options.before, options.after), arrays, options.out)
        check = FinishCheck(self._link, cropping, options.finish, in_place, rivals)
        return Computing(
            self._link, plan, cropping, self._first, apply=apply, placed=placed,
            finish=options.finish, finish_check=check, stacks=options.batch is not None,
            has_before=before is not None, has_after=after is not None,
            in_flight=Credits(settings).limit,
        )  # fmt: skip


def _with_room(sizing: Sizing, result: int) -> Sizing:
    """Halve an automatic tile until there is room for results of so many bytes a position."""
    weight = sizing.weight._replace(result=result, sums=result * bool(sizing.blend))
    while replace(sizing, weight=weight).least > sizing.memory:
        tiles = planning.halved(sizing.tiles)
        # A shorter tile could not be checked, and one within its halos would save little.
        if tiles is None or any(
            new != old and new.step < max(2 * new.unit, planning.FEWEST_ROWS, new.low + new.high)
            for new, old in zip(tiles.cuts, sizing.tiles.cuts, strict=True)
        ):
            break
        sizing = replace(sizing, tiles=tiles)
    return sizing


def _too_little(memory: Any, sizing: Sizing) -> ValueError:
    tiles, least = sizing.tiles, sizing.least
    steps = tuple(cut.step for cut in tiles.cuts)
    chunk = option("chunk", steps if tiles.tiled else steps[0])
    # More memory would make an automatic chunk larger too.
    fixed = f" with {chunk}" if any(cut.auto for cut in tiles.cuts) else ""
    return ValueError(
        f"{option('memory', memory)} is less than one tile of {chunk} takes with its results, "
        f"which is {format_size(least)}. Pass {option('memory', least)} or more{fixed}, "
        "or a smaller chunk."
    )
