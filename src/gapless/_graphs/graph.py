"""One shape's graph: how it is captured, when it is refused, and the check of its first replay."""

import enum
import gc
import time
from collections.abc import Callable, Container, Sequence
from typing import Any, NoReturn

import numpy as np

from gapless._core import checks, nests
from gapless._core.current import Current, running
from gapless._core.errors import DeviceError, Error, is_out_of_memory
from gapless._engine.gpu_link import GpuLink
from gapless._engine.link import Link
from gapless._engine.stacking import IMMUTABLE
from gapless._frameworks import agreement, leaves
from gapless._frameworks.state import Change
from gapless._graphs.capturers import Capturer
from gapless._graphs.reach import Reach, is_nameable

_ATTEMPTS = 3
_LEAST_WATCH = 0.05  # seconds in which another thread may show that it draws random numbers


class Unrecordable(Error, ValueError):
    """A graph would not give what `fn` gives."""


def _refusal(reason: str, fix: str) -> Unrecordable:
    return Unrecordable(f"graph=True cannot record fn: {reason}. {fix}, or leave graph out.")


class _Passed:
    """Stands for a leaf that is no array. Any use of it but passing it on is noted, and fails."""

    __slots__ = ("position", "uses")

    def __init__(self, position: int, uses: list[int]) -> None:
        object.__setattr__(self, "position", position)
        object.__setattr__(self, "uses", uses)

    def _use(self, *_: Any, **__: Any) -> NoReturn:
        object.__getattribute__(self, "uses").append(_position(self))
        raise TypeError("this leaf is no array, and its value is not known to a graph")


def _position(passed: _Passed) -> int:
    return int(object.__getattribute__(passed, "position"))


# All else fails by itself. These have a default, or Python hides their failure.
for _name in ("getattribute", "bool", "eq", "ne", "hash", "repr", "str", "format", "index", "len"):
    setattr(_Passed, f"__{_name}__", _Passed._use)


class _Site:
    """The link as `gl.current()` shows it during a capture, where no other stream may wait."""

    def __init__(self, link: GpuLink) -> None:
        self.xp, self.user_stream, self.device_name = link.xp, link.user_stream, link.device_name
        self._link = link

    def empty(self, shape: Any, dtype: Any) -> Any:
        return Link.empty(self._link, shape, dtype)

    def empty_like(self, array: Any) -> Any:
        return self.empty(array.shape, array.dtype)


class Graph:
    """`capture` runs on the capturer's stream, and all else on the caller's."""

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: tuple[Any, ...],
        capturer: Capturer,
        link: GpuLink,
    ) -> None:
        self._fn, self._capturer, self._link = fn, capturer, link
        self.turn: int | None = None
        """The consumer's, at which `is_current` last held."""
        self._copy, self._adapter = link.device.context.copy, link.adapter
        self._named: dict[int, Any] = {}  # the leaves for which alone this graph serves, by id
        given = nests.leaves(arguments)
        for leaf in filter(leaves.is_block, given):
            if link.adapter.adopt(leaf) is None:
                raise _refusal(
                    f"its item has a {type(leaf).__name__} of another framework than using names",
                    "Convert it with from_dlpack",
                )
        self._inputs = [(n, self._unlike(x)) for n, x in enumerate(given) if leaves.is_block(x)]
        self._targets = [
            (n, link.adapter.address(x), x.nbytes) for n, x in self._inputs if x.nbytes
        ]

    def capture(self, arguments: tuple[Any, ...], lends: bool) -> None:
        self.reach = self._capture_stateless(arguments)
        self.is_current = self.reach.watch()
        self._outputs = nests.leaves(self._result)
        self._passes = any(type(leaf) is _Passed for leaf in self._outputs)
        for leaf in self._outputs:
            if type(leaf) is not _Passed and id(leaf) not in self._named:
                self._check_output(leaf, lends)

    def _unlike(self, array: Any) -> Any:
        """Return a fixed input whose values are not this array's, so that its replay is news."""
        block = self._link.allocate(*self._adapter.layout(array))
        block[...] = 0 if _on_host(self._link, array)[0].tobytes().strip(b"\0") else 1
        return block

    def _capture_stateless(self, arguments: tuple[Any, ...]) -> Reach:
        """Capture, and return what `fn` reaches. No kernel runs, so what changes is Python's."""
        shared = True
        for _ in range(_ATTEMPTS):
            before, start = Reach(self._fn, shared), time.monotonic()
            if before.outward is not None:
                raise _refusal(
                    f"it can reach {before.outward}, and a replay runs none of its Python",
                    "Move that into before or after",
                )
            # guard: what-cannot-be-watched-is-refused
            if before.is_too_large:
                raise _refusal(
                    "it uses over 1 MiB of arrays or 50,000 objects on the host, too much to watch "
                    "for a change",
                    "Give it only the values that it needs, or put them on the device",
                )
            self._capture_for_leaves(arguments, before)
            after, took = Reach(self._fn, shared), time.monotonic() - start
            # guard: python-state-is-refused
            if (change := before.change_to(after)) is Change.NONE:
                return before
            if change is not Change.DRAWN:
                break
            # The source or a callback may have drawn them, and may go on doing so.
            time.sleep(max(_LEAST_WATCH, took))
            shared = shared and after.change_to(Reach(self._fn, shared)) is Change.NONE
        what = "draws random numbers on the host" if change is Change.DRAWN else "changes state"
        raise _refusal(
            f"its Python {what}, and a replay runs none of its Python",
            "Keep state in device arrays that it updates in place, or move that into before",
        )

    def _capture_for_leaves(self, arguments: tuple[Any, ...], reach: Reach) -> None:
        """Stand-ins show any use of a leaf but `is`, which takes a capture with the leaf itself."""
        self._capture_once(arguments, ())
        others = (x for x in nests.leaves(arguments) if x is not None and not leaves.is_block(x))
        self._named = {id(x): x for x in others if is_nameable(x, reach.reached)}
        # guard: nameable-leaf-is-captured-as-it-is
        if self._named:
            self._capture_once(arguments, self._named)

    def _capture_once(self, arguments: tuple[Any, ...], real: Container[int]) -> None:
        given, inputs, uses = nests.leaves(arguments), dict(self._inputs), list[int]()
        passed = [
            x if x is None or id(x) in real else _Passed(n, uses) for n, x in enumerate(given)
        ]
        fixed = nests.refill(arguments, [inputs.get(n, leaf) for n, leaf in enumerate(passed)])
        outer, collecting = running.item, gc.isenabled()
        running.item = here = Current(0, None, "compute", _Site(self._link))
        failure = None
        try:
            gc.disable()  # a finalizer that frees device memory would spoil the capture
            self._launch, self._result = self._capturer.capture(lambda: self._fn(*fixed))
        except Exception as error:
            if isinstance(error, DeviceError) or is_out_of_memory(error):
                raise
            failure = error
        finally:
            running.item = outer
            if collecting:
                gc.enable()
        # guard: use-of-place-is-refused
        if here._asked:
            raise _refusal(
                "it asks gl.current() where its item is, and every replay would get one answer",
                "Add the place to the item as an array, in before",
            )
        # guard: use-of-other-leaf-is-refused
        if uses:
            raise _use_of(given[uses[0]])
        if failure is not None:
            raise self._explain(failure, given) from failure

    @staticmethod
    def _explain(failure: Exception, given: Sequence[Any]) -> Unrecordable:
        reason = f"while it was being recorded it raised {type(failure).__name__}: {failure}"
        fix = (
            "A graph cannot wait for the GPU or copy to or from the host (.item(), .get(), an if "
            "on an array, a boolean mask), nor call cuBLAS, cuSOLVER or cuRAND through CuPy"
        )
        if not all(leaf is None or leaves.is_block(leaf) for leaf in given):
            fix += ", nor use a leaf that is no array other than by returning it"
        return _refusal(reason.partition("\n")[0].rstrip("."), f"{fix}. Take that out of fn")

    def _check_output(self, leaf: Any, lends: bool) -> None:
        if lends and self._adapter.tracks_gradient(leaf):
            raise _refusal(
                "its result requires grad, and no gradient passes through a replay",
                "Run it under torch.no_grad()",
            )
        constant = type(leaf) in IMMUTABLE or isinstance(leaf, enum.Enum | np.generic | np.dtype)
        if not constant and not hasattr(leaf, "shape"):
            raise _refusal(
                f"it returns a {type(leaf).__name__}, which a replay cannot make again",
                "Return arrays in tuples, lists, dicts or dataclasses",
            )

    def replay(self, given: Sequence[Any]) -> Any:
        """Return the result for arguments with these leaves."""
        adapter, stream = self._adapter, self._link.stream
        for position, address, nbytes in self._targets:
            # guard: strided-argument-is-compacted
            block = adapter.compact(given[position])
            self._copy(address, adapter.address(block), nbytes, stream)
        self._launch()
        if not self._passes:
            return self._result
        outputs = [given[_position(y)] if type(y) is _Passed else y for y in self._outputs]
        return nests.refill(self._result, outputs)

    def check(self, arguments: tuple[Any, ...], given: Sequence[Any]) -> Any:
        """Return the result for the first arguments, once a replay and a plain call agree on it.

        What the replay did to `fn`'s state is undone first. Where it cannot be, it stands alone.
        """
        link = self._link
        undo = None if self.reach.unknown else self.reach.save_card()
        if undo is None:
            return self.replay(given)
        rewind, inputs = self._capturer.save_draws(), _on_host(link, arguments)
        replayed = _on_host(link, self.replay(given))
        # guard: first-replay-is-undone
        undo()
        # guard: first-replays-draws-are-undone
        rewind()
        result = self._fn(*arguments)
        # guard: first-replay-is-compared
        if (fault := _difference(replayed, _on_host(link, result), inputs)) is not None:
            raise _refusal(
                f"its first replay differs from a plain call ({fault})",
                "It may launch on another stream than gl.current().stream, as Numba does by "
                "default, or read a clock. Mend that",
            )
        return result


def _use_of(leaf: Any) -> Unrecordable:
    return _refusal(
        f"it uses {checks.show.repr(leaf)}, a leaf that is no array, and every replay would have "
        "that value. It may only return such a leaf",
        "Make it an array, in before",
    )


def _on_host(link: Link, value: Any) -> list[Any]:
    """Return copies of the arrays in a nest, and of the numbers, which a replay would repeat."""
    found = [np.asarray(x) if type(x) in (int, float, bool) else x for x in nests.leaves(value)]
    arrays = link.get(tuple(leaf for leaf in found if hasattr(leaf, "shape")))
    return [array for array in map(leaves.host_array, arrays) if array is not None]


def _difference(replayed: list[Any], plain: list[Any], inputs: list[Any]) -> str | None:
    if len(replayed) != len(plain):
        return f"{len(replayed)} arrays against {len(plain)}"
    faults = (agreement.difference(a, b, inputs) for a, b in zip(replayed, plain, strict=True))
    return next(filter(None, faults), None)
