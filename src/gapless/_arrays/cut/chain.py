"""`before`, `fn`, `finish` and `after` as one function of host arrays, for use outside a line.

So a halo that two of them share is seen to be too small, and one of them may undo what another did.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gapless._arrays.call import ChunkedCall
from gapless._arrays.cut.state import fixed_in, state_of
from gapless._arrays.cut.subject import Compute, Subject
from gapless._arrays.cut.trials import Trials
from gapless._arrays.fold import Combine
from gapless._arrays.geometry import Chunk, Plan, index_along, lengths_along
from gapless._arrays.harmless import NoTrial
from gapless._core import nests
from gapless._core.current import Current, running, working_on
from gapless._core.markers import SKIP
from gapless._engine.options import make_link
from gapless._frameworks import leaves, tensors
from gapless._frameworks.muting import muted
from gapless._frameworks.state import Snapshot

Callbacks = tuple[Callable[..., Any] | None, Callable[[Any], Any] | None]  # before and after


class Chain:
    """Make it before the first real call. One that `precedes_after` has left that out."""

    def __init__(
        self, call: ChunkedCall, callbacks: Callbacks, combine: Combine | None,
        precedes_after: bool = False,
    ) -> None:  # fmt: skip
        self.call, self.combine = call, combine
        self._before, self._after = before, after = callbacks
        self.name = " then ".join(["before"] * bool(before) + ["fn"] + ["after"] * bool(after))
        tiles = Subject.of_tiles(call)
        self.inner = tiles.followed() if after or precedes_after else tiles
        """The part that runs on the device."""
        self._outer = self.inner if precedes_after else tiles
        self.plan = plan = self.inner.plan
        self._crops = after is not None and plan.crop and plan.has_halo
        if self._crops:
            # The halo is cropped inside the function, which must find all of it in each chunk.
            cuts = (dataclasses.replace(cut, boundary=cut.boundary or "edge") for cut in plan.cuts)
            self.plan = dataclasses.replace(plan, cuts=tuple(cuts), crop=False)
        self._functions = [*callbacks, call.options.finish, *(combine.functions if combine else ())]
        self.initial = Snapshot(*self._functions, muted=True, fixed=fixed_in(call))
        """Of all but `fn`."""

    @property
    def has_kept_no_state(self) -> bool:
        """Whether the real calls of all but `fn` have changed nothing."""
        # guard: callback-with-state-is-not-called-again
        return not (self.initial.unknown or self.initial.change_to(self.initial.again()))

    @property
    def is_inert(self) -> bool:
        roots = [*self._functions, self.call.fn, *self.call.constants]
        return Snapshot(*roots, shared=False, muted=True, most_bytes=0).inert

    def state(self) -> Snapshot:
        return state_of(self.call, *self._functions)

    def subject(self, plan: Plan) -> Subject:
        return dataclasses.replace(self._outer, plan=plan, tiles=plan)

    def trials(self, compute: Compute | None = None) -> Trials:
        """`compute` stands in for the part that runs on the device."""
        host, merge = make_link("cpu", "numpy", None, False), self._merge if self.combine else None
        return Trials(host, functools.partial(self.apply, compute=compute), merge, 0)

    def apply(self, arrays: tuple[Any, ...], compute: Compute | None = None) -> Any:
        link, lengths = self.call.link, lengths_along(arrays[0].shape, self.plan.axes)
        with self._stage("before"):
            prepared = self.prepare(arrays)
        with self._stage("compute"):
            result = link.get(link.compute(compute or self.inner.apply, link.put(prepared)))
        if self._after is not None:
            with self._stage("after"):
                result = self._after(self._cropped(result, lengths) if self._crops else result)
        return nests.map_leaves(_on_host, result)

    def prepare(self, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        if self._before is None:
            return arrays
        pairs = zip(arrays, self.call.inputs, strict=True)
        made = self._before(*(tensors.as_tensor(a) if o.is_tensor else a for a, o in pairs))
        if made is SKIP:
            raise NoTrial
        return tuple(made) if isinstance(made, tuple | list) else (made,)

    def download(self, total: Any) -> Any:
        return nests.map_leaves(_on_host, self.call.link.get(total))

    @contextlib.contextmanager
    def at(self, index: int, chunk: Chunk, stage: str = "before") -> Iterator[Current]:
        with working_on(Current(index, chunk, stage, self.call.link)) as current, muted():
            yield current

    def _cropped(self, result: Any, lengths: Sequence[Any]) -> Any:
        plan = self.plan
        pairs = list(zip(plan.cuts, lengths, strict=True))
        kept = [slice(cut.scaled(cut.low), cut.scaled(n - cut.high)) for cut, n in pairs]

        def crop(leaf: Any) -> Any:
            if lengths_along(leaf.shape, plan.axes) != [cut.scaled(n) for cut, n in pairs]:
                raise NoTrial
            return leaf[index_along(len(leaf.shape), plan.axes, kept)]

        return nests.map_leaves(crop, result)

    def _merge(self, first: Any, second: Any) -> Any:
        link, combine = self.call.link, self.combine
        assert combine is not None
        with self._stage("compute"):
            pair = link.put([first, second])
            return self.download(link.compute(lambda pair: combine.merge(*pair), pair))

    @contextlib.contextmanager
    def _stage(self, stage: str) -> Iterator[None]:
        """Each callback sees the call's own device, where the check around it sees the host."""
        outer = running.item
        assert outer is not None
        assert isinstance(outer._place, Chunk)
        with self.at(outer._index, outer._place, stage) as current:
            yield
        # guard: callback-that-asks-where-it-is-is-not-checked
        if current._asked:
            raise NoTrial


def _on_host(leaf: Any) -> Any:
    return leaves.host_array(leaf) if tensors.is_tensor(leaf) else leaf
