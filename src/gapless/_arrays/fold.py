"""The total of `reduce`, which stays on the device."""

import functools
import inspect
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gapless._arrays.geometry import Chunk
from gapless._arrays.wholes import Whole
from gapless._core import checks, nests
from gapless._core.errors import CutError
from gapless._engine.item import Item
from gapless._engine.link import Link
from gapless._engine.sinks import Sink, ToHost
from gapless._frameworks import leaves, tensors
from gapless._frameworks.state import Snapshot

_LONGEST_LABEL = 100
_SELECTING = ("maximum", "minimum", "fmax", "fmin", "max", "min", "logical_or", "logical_and")
_BROADCASTING = (
    *_SELECTING, "add", "iadd", "mul", "multiply", "logaddexp", "logaddexp2", "hypot",
    "or_", "and_", "xor", "bitwise_or", "bitwise_and", "bitwise_xor", "logical_xor",
)  # fmt: skip


class DefaultAdd:
    """`operator.add`, told apart from one that the user has chosen."""

    def __call__(self, total: Any, part: Any) -> Any:
        # guard: booleans-are-not-added-by-default
        if _is_boolean(part):
            raise CutError(
                "fn returned booleans, whose sum over the chunks would depend on the cut. "
                "Pass combine=np.logical_and for all, or combine=np.logical_or for any; to count, "
                "return integers."
            )
        # guard: text-is-not-added-by-default
        if _is_label(part) and np.array_equal(total, part):
            raise CutError(
                f"fn returned the text {checks.show.repr(part)}, which would be repeated once for "
                "each chunk. Return only arrays and numbers, and attach the text in after=. "
                "To join it all the same, pass combine=operator.add."
            )
        return total + part

    def __repr__(self) -> str:
        return repr(operator.add)


class Combine:
    """The `combine` option: a function, `whole` of one, or a tuple or dict of either.

    `after` is only for the check of the cut.
    """

    def __init__(self, given: Any, after: Callable[[Any], Any] | None = None) -> None:
        self._given, self.after = given, after
        self.functions = [f.value if isinstance(f, Whole) else f for f in _entries(given)]
        for function in self.functions or [given]:
            checks.function("combine", function)
            _refuse_reduction(function)
        self.is_default = isinstance(given, DefaultAdd)
        self.adds = self.is_default or any(map(_adds, self.functions))
        self.selects = all(map(_selects, self.functions))
        """Whether it only ever picks one of two values, and so does not round."""
        self.is_plain = self.is_default or all(_adds(f) or _selects(f) for f in self.functions)
        """Whether each function does one of those. Any other may keep or collect positions."""

    @functools.cached_property
    def inert(self) -> bool:
        return self.is_default or Snapshot(*self.functions, shared=False).inert

    def merge(self, total: Any, part: Any) -> Any:
        return _merge(self._given, total, part, operator.call)

    def merge_chunks(self, total: Any, part: Any, hidden: bool) -> Any:
        """Like `merge`, for real results. Those of a trial's few rows may well lack a bin.

        `hidden` says that the user has not chosen the cut.
        """
        apply = functools.partial(self._without_broadcasting, hidden)
        merged = _merge(self._given, total, part, apply)
        # guard: combine-must-return-the-total
        if merged is None:
            raise TypeError(
                "combine returned None. Return the new total, also where it is changed in place."
            )
        return merged

    def _without_broadcasting(self, hidden: bool, function: Any, total: Any, part: Any) -> Any:
        is_checked = self.is_default or (hidden and _broadcasts(function))
        # guard: parts-are-not-broadcast
        if is_checked and _are_unlike(total, part):
            raise CutError(
                f"fn returned shape {tuple(part.shape)} after chunks that gave "
                f"{tuple(total.shape)}, so their values cannot be paired. Return one shape for "
                "every chunk, as with minlength= for np.bincount, or pass a combine that pads or "
                "concatenates."
            )
        return function(total, part)


class Fold(Sink):
    def __init__(self, combine: Combine, merge: Callable[..., Any] | None = None) -> None:
        """`merge` stands in for `combine.merge_chunks`."""
        self._combine, self._merge = combine, merge or combine.merge_chunks
        self.total: Any = None
        self.unrounded: Any = None
        """The total in float32, where it has narrower floats and is added by default."""

    def receive(self, item: Item, result: Any) -> None:
        link: Link = item.link
        # `fn` may refill what it returned, and `combine` may keep or change its arguments.
        # guard: part-of-total-is-copied
        part = link.private(_require_part(result))
        chunk = item.place if isinstance(item.place, Chunk) else None
        # A chunk's part has the dtype that `fn` gives the whole array. An item's has no room.
        # guard: sum-of-items-does-not-wrap-around
        if chunk is None and self._combine.is_default and any(map(_may_wrap, nests.leaves(part))):
            widen = functools.partial(_as_sum, self.total is None)
            part = link.compute(functools.partial(nests.map_leaves, widen), part)
        if self.total is None:
            self.total = part
        else:
            hidden = chunk is not None and any(cut.auto for cut in chunk.plan.cuts)
            # `combine` may launch kernels just as `fn` may, so it is ordered in the same way.
            self.total, self.unrounded = link.compute(functools.partial(self._next, hidden), part)

    def _next(self, hidden: bool, part: Any) -> tuple[Any, Any]:
        total = self._merge(self.total, part, hidden)
        # In bfloat16, 256 + 1 is 256, so such a total would stop growing.
        # guard: narrow-floats-are-rounded-once
        if not (self._combine.is_default and any(map(_is_narrow_float, nests.leaves(total)))):
            return total, None
        so_far = self.total if self.unrounded is None else self.unrounded
        unrounded = self._combine.merge(*nests.map_leaves(_as_float32, (so_far, part)))
        return _merge(_rounded_like, total, unrounded, operator.call), unrounded


class CollectingSink(ToHost):
    """Keeps each chunk's part on the host, for a fold elsewhere."""

    def __init__(self) -> None:
        self.parts: list[Any] = []

    def receive(self, item: Item, result: Any) -> None:
        super().receive(item, _require_part(result))

    def commit(self, item: Item) -> None:
        self.parts.append(item.link.present(item.value))


def _merge(combine: Any, total: Any, part: Any, apply: Callable[..., Any]) -> Any:
    if isinstance(combine, Whole):
        return combine.value(total, part)
    if _keys(total) != _keys(part):
        raise ValueError(
            f"fn returned the parts {checks.show.repr(_keys(part))} after chunks that gave "
            f"{checks.show.repr(_keys(total))}. Return the same form for every chunk. To join "
            "lists or add Counters, pass combine=gapless.whole(operator.add)."
        )
    if _is_group(combine) and not (_is_group(total) and _keys(combine) == _keys(total)):
        found = f"the parts {_keys(total)}" if _is_group(total) else "no tuple or dict"
        raise ValueError(
            f"combine has the parts {_keys(combine)}, but fn returned {found}. Pass one function "
            "for each part, or one for all."
        )
    if not _is_group(total):
        pairs = zip(nests.leaves(total), nests.leaves(part), strict=True)
        return nests.refill(total, [apply(combine, *pair) for pair in pairs])
    keys = total if isinstance(total, Mapping) else range(len(total))
    merged = [
        _merge(combine[k] if _is_group(combine) else combine, total[k], part[k], apply)
        for k in keys
    ]
    if nests.is_dataset(type(total)):
        return type(total)(dict(zip(keys, merged, strict=True)))
    return nests.refill(total, nests.leaves(merged))


def _entries(combine: Any) -> list[Any]:
    """Not `nests.leaves`, which would open a function that is a dataclass."""
    if not _is_group(combine):
        return [combine]
    members = combine.values() if isinstance(combine, Mapping) else combine
    return [entry for member in members for entry in _entries(member)]


def _refuse_reduction(function: Any) -> None:
    """`np.max(total, part)` would take the part for an axis, and even pass where that is 0."""
    try:
        second = list(inspect.signature(function).parameters.values())[1]
    except (ValueError, TypeError, IndexError):
        return
    # guard: reduction-is-no-combine
    if second.name == "axis" and second.kind is not second.KEYWORD_ONLY:
        name = getattr(function, "__name__", None) or checks.show.repr(function)
        raise TypeError(
            f"combine is {name}, whose second argument is an axis, and it would get the next part "
            "there. Pass a function of two arrays, such as np.maximum, np.add or "
            "lambda a, b: np.concatenate([a, b])."
        )


def _is_group(value: Any) -> bool:
    return isinstance(value, Mapping | tuple | list)


def _adds(function: Any) -> bool:
    return function in (operator.add, np.add)


def _selects(function: Any) -> bool:
    return getattr(function, "__name__", "") in _SELECTING


def _broadcasts(function: Any) -> bool:
    """A user's own function of such a name may pad."""
    is_own = isinstance(function, types.FunctionType | types.MethodType)
    return not is_own and getattr(function, "__name__", "") in _BROADCASTING


def _are_unlike(total: Any, part: Any) -> bool:
    """A scalar goes with any shape, since it may stand for an empty selection."""
    first, second = (tuple(getattr(leaf, "shape", ())) for leaf in (total, part))
    return bool(first and second) and (1,) * len(second) + first != (1,) * len(first) + second


def _is_label(part: Any) -> bool:
    """Longer text, or none, may be the chunk's own data, which is right to be joined."""
    if isinstance(part, str | bytes):
        return 0 < len(part) <= _LONGEST_LABEL
    return isinstance(part, np.ndarray) and part.dtype.kind in "SUT"


def _kind(leaf: Any) -> str | None:
    dtype = getattr(leaf, "dtype", None)
    return getattr(tensors.numpy_dtype(dtype) if tensors.is_tensor(leaf) else dtype, "kind", None)


def _is_boolean(leaf: Any) -> bool:
    return isinstance(leaf, bool) or _kind(leaf) == "b"


def _may_wrap(leaf: Any) -> bool:
    return _kind(leaf) in ("i", "u") and leaf.dtype.itemsize < 8


def _as_sum(is_first: bool, leaf: Any) -> Any:
    """Return integers in the dtype in which their framework sums them."""
    # NumPy widens a later part as it adds it, with no copy.
    if not _may_wrap(leaf) or (isinstance(leaf, np.ndarray) and not is_first):
        return leaf
    if tensors.is_tensor(leaf) or leaves.is_jax(leaf):
        return leaf[None].sum(0)
    return leaf.astype(f"{_kind(leaf)}8") if hasattr(leaf, "astype") else leaf


def _is_narrow_float(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return getattr(dtype, "itemsize", 4) < 4 and "float" in str(dtype)


def _as_float32(leaf: Any) -> Any:
    if not _is_narrow_float(leaf):
        return leaf
    return leaf.float() if tensors.is_tensor(leaf) else leaf.astype("f4")


def _rounded_like(leaf: Any, unrounded: Any) -> Any:
    if not _is_narrow_float(leaf):
        return leaf
    return unrounded.to(leaf.dtype) if tensors.is_tensor(leaf) else unrounded.astype(leaf.dtype)


def _require_part(result: Any) -> Any:
    if result is None:
        raise TypeError("fn returned None, which cannot be combined. Return the chunk's part.")
    return result


def _keys(result: Any) -> Any:
    if isinstance(result, Mapping):
        return set(result)
    return list(range(len(result if isinstance(result, tuple | list) else nests.leaves(result))))
