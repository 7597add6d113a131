"""A call of `map` or `reduce`: its arrays, its callbacks, and running a line over its chunks."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

from gapless._arrays import alignment, axis_names, planning
from gapless._arrays.cropping import Cropping, OutAxes
from gapless._arrays.geometry import Chunk, Plan, lengths_along
from gapless._arrays.operands import Operand
from gapless._arrays.options import MapOptions
from gapless._arrays.progress import Progress
from gapless._arrays.readers import ChunkReader
from gapless._arrays.sink import JoiningSink
from gapless._arrays.source import ChunkSource, appetite
from gapless._arrays.tiles.computing import Computing
from gapless._arrays.tiles.grouping import Grouping, refuse_table
from gapless._arrays.tiles.groups import GroupPlan
from gapless._arrays.wholes import Whole, Wholes, call_with
from gapless._core import checks
from gapless._core.checks import show
from gapless._core.dtypes import Shape
from gapless._core.markers import SKIP
from gapless._core.spelling import option
from gapless._engine.credits import DEEPEST
from gapless._engine.line import Line
from gapless._engine.options import advise_chunk, make_link, memory_budget
from gapless._engine.settings import Settings
from gapless._engine.sinks import Sink
from gapless._frameworks import leaves, tensors
from gapless._graphs.wrapper import graphed


class Checking(Protocol):
    @property
    def active(self) -> bool: ...
    @property
    def nbytes(self) -> int: ...
    def is_due_within(self, count: int) -> bool: ...
    def proceed(self) -> None: ...
    def catch_up(self) -> None: ...
    def finish(self) -> None: ...


class ChunkedCall:
    """One call of `map` or `reduce`. Making it checks the arguments, and starts nothing."""

    plan: Plan
    """Set by `make_plan` or `follow`."""
    keeps_wholes = False
    """Whether whole arguments stay on the device from one `run` to the next."""
    starts_halved = False
    """Whether `fn` has already found no room for the chunk that "auto" picks."""
    overwritten: Sequence[Operand] = ()
    """The inputs that results replace in place."""

    def __init__(
        self, fn: Any, arrays: Sequence[Any], options: MapOptions, settings: Settings
    ) -> None:
        checks.function("fn", fn)
        self.fn, self.options, self.settings = fn, options, settings
        self.inputs = [
            Operand(array, f"array {number}")
            for number, array in enumerate(arrays)
            if not isinstance(array, Whole)
        ]
        if not self.inputs:
            raise TypeError(
                f"{settings.verb} has no array to cut. Pass at least one after fn, "
                "not wrapped in gapless.whole."
            )
        self.options = axis_names.by_number(options, self.inputs)
        self._wholes = Wholes(arrays)
        self.wholes = self._wholes.operands
        alignment.require_one_order(self.inputs + self.wholes)
        self._uploaded: dict[int, Any] | None = None
        given = [operand.array for operand in self.inputs + self.wholes]
        given += self._wholes.leaves
        self.link = make_link(options.device, options.using, fn, any(map(tensors.is_tensor, given)))
        graphed(fn, self.link, options.graph)  # to refuse now what cannot be recorded
        self._graphed: Callable[..., Any] | None = None
        self.grouping = Grouping(self.options, self.inputs, self.link)
        settings.memory = memory_budget(options.memory, self.link.device)

    @property
    def constants(self) -> list[Any]:
        """The whole arguments' leaves, with host arrays as operands, then their nests' forms."""
        return [*self._wholes.leaves, *self._wholes.forms]

    def make_plan(self, grains: Sequence[Sequence[int]] = ()) -> None:
        given, memory = self.options, self.settings.memory
        assert memory is not None
        checks.choice("tail", given.tail, ("short", "pad"))
        checks.choice("crop", given.crop, (True, False))
        plan = planning.make_plan(
            self.inputs, axis=given.axis, chunk=given.chunk, multiple_of=given.multiple_of,
            halo=given.halo, boundary=given.boundary, tail="pad" if given.batch else given.tail,
            crop=given.crop or given.blend is not None, scale=given.scale,
            memory=memory // (given.batch or 1), grains=grains,
            appetite=appetite(self.inputs, self.settings.before is not None),
        )  # fmt: skip
        if given.memory is not None:
            planning.require_room(self.inputs, plan, memory, given.memory)
        self._grains = grains
        self.cut_into((self.starts_halved and planning.halved(plan)) or plan)
        if self.out_axes.has_table:
            refuse_table(given)

    def cut_into(self, tiles: Plan) -> None:
        """Follow a plan of these chunks, or of groups of them."""
        self.follow(self.grouping.plan(tiles, self.settings.memory or 0, self._grains))

    def quiet(self) -> Self:
        """Return the call for extra runs, which show no progress and record no graph."""
        quiet = copy.copy(self)
        quiet.options = dataclasses.replace(self.options, progress=False, graph=False)
        return quiet

    @property
    def tiles(self) -> Plan:
        """The chunks that `fn` gets, where those of `plan` are groups of them."""
        return self.plan.tiles if isinstance(self.plan, GroupPlan) else self.plan

    @property
    def out_axes(self) -> OutAxes:
        return OutAxes(self.options.out_axis, self.tiles, self.options.finish is not None)

    def _cropping(self) -> Cropping:
        moved = self.settings.after is not None or self.options.finish is not None
        return Cropping(self.tiles, self.out_axes, moved, self.options.blend is not None)

    def follow(self, plan: Plan) -> None:
        settings, self.plan = self.settings, plan
        steps = [cut.step for cut in plan.cuts]
        nbytes = planning.chunk_bytes(self.inputs, plan.cuts, steps)
        settings.expected = 2 * nbytes  # until a result shows its size, it is taken to be as large
        storage = [[o.storage[axis] for axis in plan.axes] for o in self.inputs if o.storage]
        settings.facts = {
            "chunk": steps, "chunks": plan.count, "chunk_bytes": nbytes, "storage_chunks": storage,
            "lengths": [cut.length for cut in plan.cuts], "units": [cut.unit for cut in plan.cuts],
            "graph": self.options.graph, "grouped": isinstance(plan, GroupPlan),
        }  # fmt: skip

    def bytes_in(self, run: range) -> int:
        """Return the size of the inputs in a run of chunks, without halos."""
        plan = self.plan
        return (plan.size_before(run.stop) - plan.size_before(run.start)) * self._per_position

    def progress(self, runs: Sequence[range]) -> Progress:
        return Progress(self.options.progress, self.settings.verb, sum(map(self.bytes_in, runs)))

    @property
    def _per_position(self) -> int:
        total = sum(math.prod(o.shape) * o.dtype.itemsize for o in self.inputs)
        return total // max(1, self.plan.size)

    def axes_of(self, outputs: Mapping[Any, Any]) -> dict[Any, Shape]:
        """Return, for each output, the axes along which results are joined in it."""
        return self.out_axes.of(list(outputs))

    def sink(
        self, outputs: Any, positional: bool = False, written: Callable[[range], None] | None = None
    ) -> JoiningSink:
        return JoiningSink(
            self.plan,
            outputs,
            self._cropping(),
            self.link.device,
            has_after=self.settings.after is not None,
            positional=positional or self.options.resume or bool(self.overwritten),
            written=written,
        )

    def apply(self, chunks: tuple[Any, ...]) -> Any:
        """Call `fn` on one item's chunks, with the whole arguments in their places."""
        return refuse_skip("fn", call_with(self.fn, self._upload(), *chunks))

    def launch(self, chunks: tuple[Any, ...]) -> Any:
        """Do `apply` for the result's sake, by a graph if the option asks for one."""
        if not self.options.graph:
            return self.apply(chunks)
        if self._graphed is None:
            bound = functools.partial(call_with, self.fn, self._upload())
            self._graphed = graphed(bound, self.link, True)
        return refuse_skip("fn", self._graphed(*chunks))

    def read(self, chunk: Chunk) -> tuple[Any, ...]:
        """Return a private copy of one chunk of each input, outside the line."""
        readers = (ChunkReader(operand, chunk.plan, self.link.device) for operand in self.inputs)
        return tuple(reader.read(chunk, private=True) for reader in readers)

    def reach(self) -> list[Any]:
        """Return what `apply` could change: `fn`, and the whole arguments as it gets them."""
        return [self.fn, *self._upload().values()]

    def _upload(self) -> dict[int, Any]:
        if self._uploaded is None:
            self._uploaded = self._wholes.upload(self.link)
        return self._uploaded

    def run(
        self, run: range, sink: Sink, compute: Callable[[Any], Any] | None = None,
        check: Checking | None = None, meanwhile: Callable[[], object] | None = None,
    ) -> None:  # fmt: skip
        """Take these chunks through a line. `compute` stands in for `launch`.

        `check` shares the memory around the chunks that it looks at, and may still call `apply` at
        the end. `meanwhile` may be called while the first chunk is on its way.
        """
        source = ChunkSource(
            self.inputs, self.plan, self.link.device, run,
            for_callback=self.settings.before is not None, overwritten=self.overwritten,
            memory=self.settings.memory, out=self.options.out,
        )  # fmt: skip
        shown, per_position = run.start, self._per_position
        bar = self.progress([range(run.start, self.plan.count)])
        # These refer to the call, so kept in its own settings they would keep its arrays alive.
        before = self.settings.before and self._keeping_length(self.settings.before)
        settings = source.adjust(self.settings)
        # guard: chunk-to-try-is-named
        settings = dataclasses.replace(settings, before=before, advise=self._advise)
        compute = compute or self.launch
        if isinstance(plan := self.plan, GroupPlan):
            if self.options.batch is not None:
                count = {"count_batched": lambda: plan.count_tiles(range(run.start, shown))}
                settings.facts = settings.facts | count
            placed, in_place = check.proceed if check else None, bool(self.overwritten)
            cropping = self._cropping()
            compute = self.grouping.stages(plan, cropping, settings, compute, placed, in_place)
        expected, sharing = settings.expected, check is not None
        # So many of `fn`'s chunks may be let in before the first of them is computed.
        ahead = DEEPEST * -(-self.tiles.count // self.plan.count)
        # guard: check-shares-the-memory
        settings.expected *= 1 + sharing
        line = Line(source, compute, sink, self.link, settings)
        try:
            for item in line.started(meanwhile) if meanwhile else line:
                assert isinstance(item.place, Chunk)
                skipped = self.bytes_in(range(shown, item.index)) if item.index > shown else 0
                bar.advance(skipped + item.place.size * per_position)
                shown = item.index + 1
                if check is not None and (sharing or check.active):
                    if sharing:
                        with self.link.scope():
                            check.catch_up()
                    sharing = check.is_due_within(ahead)
                    # guard: borders-share-the-memory
                    line.intake.credits.set_aside(check.nbytes)
                    line.intake.credits.weigh(max(expected, item.nbytes) * (1 + sharing))
            if check is not None:
                with self.link.scope():
                    # guard: verdict-comes-before-publishing
                    check.finish()
            if isinstance(compute, Computing):
                compute.finish_check.conclude()
        finally:
            line.close(interrupted=True)
            self.drop_wholes()
            bar.close()

    def drop_wholes(self) -> None:
        if not self.keeps_wholes:
            self._uploaded = self._graphed = None

    def _keeping_length(self, before: Callable[..., Any]) -> Callable[[Any], Any]:
        given = self.options
        is_tile = self.plan.tiled and self.settings.verb == "map"
        may_skip = is_tile or given.batch is not None or given.blend is not None

        def prepare(chunks: tuple[Any, ...]) -> Any:
            axes = self.plan.axes
            lengths = lengths_along(chunks[0].shape, axes)
            result = before(*chunks)
            if result is SKIP and may_skip:
                return SKIP
            refuse_skip("before", result)
            made = tuple(result) if isinstance(result, tuple | list) else (result,)
            for part in made:
                if leaves.host_array(part) is None:
                    raise TypeError(
                        f"before returned {show.repr(part)}, which is no numeric array on the "
                        "host. Return the chunks that fn should get: an array, or a tuple of them."
                    )
                shape = tuple(part.shape)
                if lengths_along(shape, axes) != lengths:
                    raise ValueError(
                        f"before returned shape {shape} for a chunk of shape "
                        f"{tuple(chunks[0].shape)}. It must keep the length along axis; "
                        "change that in fn or in after."
                    )
            return made

        return prepare

    def _advise(self) -> str:
        plan, batch = self.tiles, self.options.batch
        if batch and batch > 1:
            smaller_batch = option("batch", batch // 2)
            return f"gapless: fn ran out of memory on batches of {batch}. Try {smaller_batch}."
        steps = plan.sides
        if max(steps) <= 1:
            return "gapless: the chunk is already 1. Cut a longer axis, or tiles, or pass depth=1."
        units = [cut.unit for cut in plan.cuts]
        smaller = [max(u, step // 2 // u * u) for step, u in zip(steps, units, strict=True)]
        now, then = (tuple(each) if plan.tiled else each[0] for each in (steps, smaller))
        return advise_chunk(now, then)


def refuse_skip(maker: str, result: Any) -> Any:
    # guard: skip-is-refused-in-map
    if result is SKIP:
        raise ValueError(
            f"{maker} returned gapless.SKIP, which only a stream takes, or before for a tile. "
            "In map, return an array of length 0 to add nothing."
        )
    return result
