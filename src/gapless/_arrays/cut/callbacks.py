"""Checks the cut of `before`, `fn` and `after` together, while none of them is running.

They count as one function of host arrays, so a halo that two of them share is seen to be too
small, and one of them may undo what another did.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from gapless._arrays.call import ChunkedCall
from gapless._arrays.cut.check import CutCheck
from gapless._arrays.cut.comparisons import GLANCE, LONGEST_GLANCE
from gapless._arrays.cut.keeper import Keeper, undone
from gapless._arrays.cut.subject import Subject
from gapless._arrays.cut.trials import NoTrial, Trials
from gapless._arrays.cut.windows import Span
from gapless._arrays.fold import Combine
from gapless._arrays.geometry import Chunk, Plan, index_along, lengths_along
from gapless._core import nests
from gapless._core.current import Current, running, working_on
from gapless._core.errors import CutError, DeviceError
from gapless._core.markers import SKIP
from gapless._core.sizes import round_up
from gapless._engine.item import Item
from gapless._engine.options import make_link
from gapless._frameworks import agreement, leaves, tensors
from gapless._frameworks.muting import muted
from gapless._frameworks.state import Snapshot

Callbacks = tuple[Callable[..., Any] | None, Callable[[Any], Any] | None]  # before and after

_MOST_READS, _MOST_TRIES = 32, 4


class CallbackCheck:
    """`cuts` are the numbers of the plan's cuts to check."""

    def __init__(
        self, call: ChunkedCall, callbacks: Callbacks, cuts: Sequence[int], combine: Combine | None
    ) -> None:
        self._call, self._cuts, self._combine = call, cuts, combine
        self._before, self._after = callbacks
        self._subject = Subject.of_tiles(call)
        self._plan = self._subject.plan
        self._functions = [*callbacks, call.options.finish, *(combine.functions if combine else ())]
        self._initial = Snapshot(*self._functions, muted=True)
        self._fault_at = 0.0  # as a fraction of the chunks

    def run_first(self) -> bool:
        """Check now if nothing can change, or if it would be too late afterwards. Say whether."""
        call = self._call
        urgent = call.overwritten or call.options.resume
        if not urgent and (call.wholes or not self._is_inert()):
            return False
        with _harmless():
            if not call.link.decided:
                with undone(self._initial), self._at(0, self._plan.chunk(0)):
                    call.link.decide(Item(0, self._prepare(self._call.read(self._plan.chunk(0)))))
            with call.link.scope(), undone(self._state()) as state:
                self._check(state)
        return True

    def run_last(self) -> None:
        """Check once the real calls have been made, if they have changed nothing."""
        # guard: callback-with-state-is-not-called-again
        if self._initial.unknown or self._initial.change_to(self._initial.again()):
            return
        # guard: last-calls-are-undone
        with _harmless(), self._call.link.scope(), Keeper(self._state()).undoing() as state:
            self._check(state)

    def _is_inert(self) -> bool:
        roots = [*self._functions, self._call.fn, *self._call.constants]
        return Snapshot(*roots, shared=False, muted=True, most_bytes=0).inert

    def _state(self) -> Snapshot:
        return Snapshot(*self._functions, *self._call.reach(), muted=True)

    def _check(self, state: Snapshot) -> None:
        """Short chunks are cheap, but only the call's own can refuse it."""
        plan = self._plan
        if self._after is not None and plan.crop and plan.has_halo:
            # The halo is cropped inside the function, which must find all of it in each chunk.
            cuts = (dataclasses.replace(cut, boundary=cut.boundary or "edge") for cut in plan.cuts)
            plan = dataclasses.replace(plan, cuts=tuple(cuts), crop=False)
        short = plan if state.compiled else self._shortened(plan)
        if short != plan:
            try:
                if self._passes(short, _spread(short.count), state) or not self._call.overwritten:
                    return
            except (NoTrial, DeviceError):
                raise
            except Exception:
                pass  # a fault to confirm, or a function that takes only some lengths
        first = [int(self._fault_at * plan.count)]
        others = range(plan.count) if self._call.overwritten else _spread(plan.count)
        self._passes(plan, dict.fromkeys([*first, *others]), state)

    def _shortened(self, plan: Plan) -> Plan:
        cuts, size = list(plan.cuts), max(1, math.prod(self._call.inputs[0].shape))
        for number in self._cuts:
            cut = cuts[number]
            rows = min(LONGEST_GLANCE, 4 * GLANCE * cut.length // size)
            least = round_up(max(4 * cut.unit, 2 * (cut.low + cut.high)), cut.unit)
            step = max(least, Span(cut, cut.extent(0), plan.crop).width(max(rows, least)))
            if not cut.padded and step <= cut.step // 2:
                cuts[number] = dataclasses.replace(cut, step=step)
        return dataclasses.replace(plan, cuts=tuple(cuts))

    def _passes(self, plan: Plan, indexes: Iterable[int], state: Snapshot) -> bool:
        """Try the chunks that vary. Return whether one of them was telling."""
        combine = self._combine
        host = make_link("cpu", "numpy", None, False)
        trials = Trials(host, self._apply, self._merge if combine else None, 0)
        names = ["before"] * bool(self._before) + ["fn"] + ["after"] * bool(self._after)
        check = CutCheck(
            trials, dataclasses.replace(self._subject, plan=plan, tiles=plan), self._cuts,
            combine=combine, in_place=False, ahead=None, prompt=True,
            maker=" then ".join(names),
        )  # fmt: skip
        tries = 0
        for index in indexes:
            arrays = self._call.read(chunk := plan.chunk(index))
            if not any(agreement.varies_along(a, x) for a in arrays for x in plan.axes):
                continue
            self._fault_at, tries = index / plan.count, tries + 1
            with self._at(index, chunk):
                check.observe(self._apply, arrays, state)
                check.finish()
            if state.change_to(state.again()):
                raise NoTrial
            if not check.active or tries == _MOST_TRIES:
                break
        return not check.active

    def _apply(self, arrays: tuple[Any, ...]) -> Any:
        link, lengths = self._call.link, lengths_along(arrays[0].shape, self._plan.axes)
        with self._stage("before"):
            prepared = self._prepare(arrays)
        with self._stage("compute"):
            result = link.get(link.compute(self._subject.apply, link.put(prepared)))
        if self._after is not None:
            with self._stage("after"):
                result = self._after(self._cropped(result, lengths))
        return nests.map_leaves(_on_host, result)

    def _prepare(self, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        if self._before is None:
            return arrays
        pairs = zip(arrays, self._call.inputs, strict=True)
        made = self._before(*(tensors.as_tensor(a) if o.is_tensor else a for a, o in pairs))
        if made is SKIP:
            raise NoTrial
        return tuple(made) if isinstance(made, tuple | list) else (made,)

    def _cropped(self, result: Any, lengths: Sequence[Any]) -> Any:
        plan = self._plan
        if not (plan.crop and plan.has_halo):
            return result
        pairs = list(zip(plan.cuts, lengths, strict=True))
        kept = [slice(cut.scaled(cut.low), cut.scaled(n - cut.high)) for cut, n in pairs]

        def crop(leaf: Any) -> Any:
            if lengths_along(leaf.shape, plan.axes) != [cut.scaled(n) for cut, n in pairs]:
                raise NoTrial
            return leaf[index_along(len(leaf.shape), plan.axes, kept)]

        return nests.map_leaves(crop, result)

    def _merge(self, first: Any, second: Any) -> Any:
        link, combine = self._call.link, self._combine
        assert combine is not None
        with self._stage("compute"):
            total = link.compute(lambda pair: combine.merge(*pair), link.put([first, second]))
            return nests.map_leaves(_on_host, link.get(total))

    @contextlib.contextmanager
    def _at(self, index: int, chunk: Chunk, stage: str = "before") -> Iterator[Current]:
        with working_on(Current(index, chunk, stage, self._call.link)) as current, muted():
            yield current

    @contextlib.contextmanager
    def _stage(self, stage: str) -> Iterator[None]:
        """Each callback sees the call's own device, where the check around it sees the host."""
        outer = running.item
        assert outer is not None
        assert isinstance(outer._place, Chunk)
        with self._at(outer._index, outer._place, stage) as current:
            yield
        # guard: callback-that-asks-where-it-is-is-not-checked
        if current._asked:
            raise NoTrial


def _on_host(leaf: Any) -> Any:
    return leaves.host_array(leaf) if tensors.is_tensor(leaf) else leaf


def _spread(count: int) -> list[int]:
    """Return some indexes from all over, the middle first, where data is least often blank."""
    golden = (math.sqrt(5) - 1) / 2
    full = max(1, count - 1)  # the last chunk may be short
    return list(dict.fromkeys(int((0.5 + n * golden) % 1 * full) for n in range(_MOST_READS)))


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    """Any other error is the real calls' to raise, in its turn."""
    try:
        yield
    except (CutError, DeviceError):
        raise
    except Exception:
        pass
