"""From the options of `map` and `reduce` to a plan. "auto" depends on nothing that varies."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple, Protocol, TypeVar

from gapless._arrays.geometry import BOUNDARIES, Cut, Plan
from gapless._arrays.options import LARGEST_CHUNK, SMALLEST_CHUNK
from gapless._core import checks
from gapless._core.checks import show
from gapless._core.dtypes import DType, Shape
from gapless._core.sizes import GIB, MIB, format_size, round_up
from gapless._core.spelling import option

T = TypeVar("T")

_WANTED_COUNT = 8
# A chunk's share of `memory`: seven in flight, each with a result, and room for `fn`'s own.
_SHARES = 16
_HALOS_PER_CHUNK = 8  # so that at most an eighth more is moved
# A decoder that wants a GiB at once is slow enough for few chunks, of which few are in flight.
_HUGE_SHARES, _HUGE_COUNT = 8, 5
# Storage chunks that would leave fewer chunks than this, and larger ones, are cut across.
_FEWEST_ALIGNED, _LARGE_ALIGNED = 4, 512 * MIB
FEWEST_ROWS = 4  # in an automatic chunk, if they fit


class Appetite(NamedTuple):
    """What the inputs' decoders want of a chunk."""

    nbytes: int
    scratch: int
    """On the device, as a multiple of the chunk."""


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def storage(self) -> Shape | None:
        """The shape of the chunks in which it is stored, if it has any."""


def make_plan(
    inputs: Sequence[Shaped],
    *,
    axis: Any,
    chunk: Any,
    multiple_of: Any,
    memory: int,
    halo: Any = 0,
    boundary: Any = None,
    tail: Any = "short",
    crop: Any = True,
    scale: Any = None,
    grains: Sequence[Sequence[int]] = (),
    appetite: Appetite | None = None,
) -> Plan:
    """`grains` are further storage chunks to respect, each with one length for each cut axis."""
    tiled = isinstance(axis, tuple | list)
    axes = [checks.integer("axis", one) for one in (axis if tiled else [axis])]
    if not axes:
        raise ValueError("axis=() cuts nothing. Pass an axis, or a tuple of axes for tiles.")

    def each(name: str, value: Any, read: Callable[[Any], T]) -> list[T]:
        if not (tiled and isinstance(value, tuple | list)):
            return [read(value)] * len(axes)
        if len(value) != len(axes):
            raise ValueError(
                f"{option(name, value)} has {len(value)} entries for the {len(axes)} axes of "
                f"{option('axis', axis)}. Pass one value for all, or one for each."
            )
        return [read(entry) for entry in value]

    cuts = []
    for one, length, (low, high), ratio, mode in zip(
        axes, _lengths(inputs, axes), each("halo", halo, _halo), each("scale", scale, _scale),
        each("boundary", boundary, _boundary), strict=True,
    ):  # fmt: skip
        low, high = round_up(low, ratio.denominator), round_up(high, ratio.denominator)
        cuts.append(Cut(one, length, 1, low, high, ratio, mode, tail == "pad"))
    if tail == "pad" and any((cut.low or cut.high) and not cut.bounded for cut in cuts):
        raise ValueError(
            f"{option('tail', 'pad')} with a halo needs a boundary, or the chunks at the ends "
            f"would be shorter, and so does {option('batch')}. "
            f"Pass {option('boundary', 'constant')} for zeros, or another mode."
        )
    units = each("multiple_of", multiple_of, lambda unit: checks.integer("multiple_of", unit, 1))
    steps = each("chunk", chunk, _chunk)
    cuts = [
        replace(cut, unit=math.lcm(unit, cut.scale.denominator), auto=not step)
        for cut, unit, step in zip(cuts, units, steps, strict=True)
    ]
    stored = [[array.storage[one] for one in axes] for array in inputs if array.storage]
    steps = _choose_steps(inputs, cuts, steps, stored, grains, memory, appetite)
    ndims = {len(array.shape) for array in inputs}
    cuts = [_with_step(cut, step) for cut, step in zip(cuts, steps, strict=True)]
    ndim = ndims.pop() if len(ndims) == 1 else None
    return Plan(tuple(cuts), tiled, crop, scale is not None, ndim)


def with_steps(plan: Plan, steps: Any) -> Plan:
    """Return the plan with these in place of its automatic steps, if they could be its own."""
    if not isinstance(steps, list) or len(steps) != len(plan.cuts):
        return plan
    cuts = []
    for cut, step in zip(plan.cuts, steps, strict=True):
        fits = type(step) is int and step > 0 and (step % cut.unit == 0 or step >= cut.length)
        cuts.append(replace(cut, step=step) if cut.auto and fits else cut)
    return replace(plan, cuts=tuple(cuts))


def halved(plan: Plan) -> Plan | None:
    """Return the plan with its longest automatic step halved, or None if none can be."""
    sides = {
        number: side
        for number, (cut, side) in enumerate(zip(plan.cuts, plan.sides, strict=True))
        if cut.auto and side > cut.unit
    }
    if not sides:
        return None
    number = max(sides, key=sides.__getitem__)
    cuts, unit = list(plan.cuts), plan.cuts[number].unit
    cuts[number] = replace(cuts[number], step=round_up(-(-sides[number] // 2), unit))
    return replace(plan, cuts=tuple(cuts))


def chunk_bytes(inputs: Sequence[Shaped], cuts: Sequence[Cut], steps: Sequence[int]) -> int:
    """Return the size of the largest chunk of all the inputs together, halo included."""
    positions = 1
    for cut, step in zip(cuts, steps, strict=True):
        length = (step if cut.padded else min(step, cut.length)) + cut.low + cut.high
        positions *= length if cut.bounded or cut.padded else min(length, cut.length)
    total = 0
    for array in inputs:
        cut_axes = {cut.axis % len(array.shape) for cut in cuts}
        rest = (length for axis, length in enumerate(array.shape) if axis not in cut_axes)
        total += positions * math.prod(rest) * array.dtype.itemsize
    return total


def usual_chunk(nbytes: int) -> int:
    """Return the bytes that "auto" aims at for an input of this size, where memory is ample."""
    return max(SMALLEST_CHUNK, min(LARGEST_CHUNK, nbytes // _WANTED_COUNT))


def require_room(inputs: Sequence[Shaped], plan: Plan, memory: int, given: Any) -> None:
    needed = chunk_bytes(inputs, plan.cuts, [cut.step for cut in plan.cuts])
    if needed > memory:
        raise ValueError(
            f"{option('memory', given)} is less than one chunk, which takes {format_size(needed)}. "
            "Pass more memory or a smaller chunk, or cut another axis."
        )


def _lengths(inputs: Sequence[Shaped], axes: list[int]) -> list[int]:
    for number, array in enumerate(inputs):
        ndim = len(array.shape)
        if ndim == 0:
            raise ValueError(
                f"Array {number} has no axis to cut. Pass it as {option('gapless.whole(array)')}."
            )
        for axis in axes:
            if not -ndim <= axis < ndim:
                raise ValueError(
                    f"{option('axis', axis)} is not an axis of array {number}, "
                    f"whose shape is {array.shape}. "
                    f"Pass an axis from {-ndim} to {ndim - 1}, "
                    f"or that array as {option('gapless.whole(array)')}."
                )
        if len({axis % ndim for axis in axes}) < len(axes):
            raise ValueError(f"{option('axis', tuple(axes))} names an axis twice. Name each once.")
    for axis in axes:
        lengths = [array.shape[axis] for array in inputs]
        if len(set(lengths)) > 1:
            raise ValueError(
                f"The arrays have lengths {lengths} along {option('axis', axis)}, "
                "so they cannot be cut alike. Pass an array that should not be cut as "
                f"{option('gapless.whole(array)')}."
            )
    return [inputs[0].shape[axis] for axis in axes]


def _halo(halo: Any) -> tuple[int, int]:
    fix = "a length of 0 or more, or a pair (low, high)"
    pair = halo if isinstance(halo, tuple | list) else (halo, halo)
    if len(pair) != 2:
        raise ValueError(f"{option('halo', halo)} is not a pair. Pass {fix}.")
    return checks.integer("halo", pair[0], 0, fix), checks.integer("halo", pair[1], 0, fix)


def _boundary(boundary: Any) -> str | None:
    checks.choice("boundary", boundary, BOUNDARIES)
    return None if boundary is None else str(boundary)


def _scale(scale: Any) -> Fraction:
    if scale is None:
        return Fraction(1)
    if isinstance(scale, bool) or not isinstance(scale, numbers.Rational):
        raise TypeError(
            f"scale={show.repr(scale)} is not exact. "
            "Pass an int or a Fraction, such as Fraction(1, 4)."
        )
    if scale <= 0:
        raise ValueError(
            f"{option('scale', scale)} is not positive. Pass the result's length over the input's."
        )
    return Fraction(int(scale.numerator), int(scale.denominator))


def _chunk(chunk: Any) -> int:
    """Return 0 for "auto"."""
    fix = '"auto", or a length of 1 or more'
    if not isinstance(chunk, str):
        return checks.integer("chunk", chunk, 1, fix)
    if chunk != "auto":
        raise ValueError(
            f"{option('chunk', chunk)} is not known. Pass {fix}; for bytes, use memory."
        )
    return 0


def _with_step(cut: Cut, step: int) -> Cut:
    unit = cut.scale.denominator
    if step % unit and step < cut.length:
        raise ValueError(
            f"{option('chunk', step)} gives no whole number of elements at "
            f"{option('scale', cut.scale)}. "
            f'Pass a multiple of {unit}, such as {round_up(step, unit)}, or "auto".'
        )
    return replace(cut, step=step)


def _choose_steps(
    inputs: Sequence[Shaped],
    cuts: list[Cut],
    given: list[int],
    stored: Sequence[Sequence[int]],
    written: Sequence[Sequence[int]],
    memory: int,
    appetite: Appetite | None,
) -> list[int]:
    free = [i for i, step in enumerate(given) if not step]
    if not free:
        return given
    units = [cut.unit for cut in cuts]
    whole = [round_up(max(1, cut.length), unit) for cut, unit in zip(cuts, units, strict=True)]

    def size(steps: list[int]) -> int:
        return chunk_bytes(inputs, cuts, [a or b for a, b in zip(given, steps, strict=True)])

    # Each storage chunk is decoded whole, so a cut across one reads it more than once. That is
    # worth a larger chunk, up to a point.
    room = memory // 4
    # Only inputs that a format decodes have readers for a cut across their storage chunks.
    to_read = min(room, max(_LARGE_ALIGNED, size(whole) // _FEWEST_ALIGNED)) if appetite else room
    for grain, limit in [(one, to_read) for one in stored] + [(one, room) for one in written]:
        aligned = [min(math.lcm(u, g), w) for u, g, w in zip(units, grain, whole, strict=True)]
        if size(aligned) <= max(limit, size(units)):
            # guard: auto-respects-storage-chunks
            units = aligned

    hunger, scratch = appetite or (0, 0)
    shares, count = (_HUGE_SHARES, _HUGE_COUNT) if hunger >= GIB else (_SHARES, _WANTED_COUNT)
    most, fed = memory // (shares + scratch), min(hunger, size(whole) // count)
    target = min(most, max(fed, usual_chunk(size(whole))))
    steps = _largest(size, units, whole, target)
    # A chunk that is mostly halo wastes the link. To a card, a halo brings whole storage chunks.
    layers = [max(sizes) if hunger else 1 for sizes in zip([1] * len(cuts), *stored, strict=True)]
    layers = [layer if unit % layer == 0 else 1 for layer, unit in zip(layers, units, strict=True)]
    halos = [round_up(c.low, n) + round_up(c.high, n) for c, n in zip(cuts, layers, strict=True)]
    wanted = [
        max(step, min(limit, round_up(_HALOS_PER_CHUNK * halo, unit)))
        for step, halo, unit, limit in zip(steps, halos, units, whole, strict=True)
    ]
    if wanted != steps:
        steps = _largest(size, units, wanted, most)
    if hunger >= GIB and len(steps) == 1:
        even = [_without_stub(steps[0], units[0], whole[0])]
        steps = even if size(even) <= most else steps
    for i in free:
        # One unit cannot be cut again to check the cut, and two rows show a filter no neighbours.
        for least in (2 * cuts[i].unit, FEWEST_ROWS):
            longer = [*steps[:i], round_up(least, units[i]), *steps[i + 1 :]]
            # guard: auto-takes-two-units
            if steps[i] < min(least, whole[i]) and size(longer) <= memory // 4:
                steps = longer
    return [a or b for a, b in zip(given, steps, strict=True)]


def _without_stub(step: int, unit: int, length: int) -> int:
    """Share out a short last chunk among a few others. A hungry decoder is slow on a short one."""
    count, rest = divmod(length, step)
    is_stub = _HUGE_COUNT <= count <= 2 * _HUGE_COUNT and 0 < 2 * rest < step
    return round_up(-(-length // count), unit) if is_stub else step


def _largest(
    size: Callable[[list[int]], int], units: list[int], limits: list[int], target: int
) -> list[int]:
    """Return the largest chunk of about equal sides, within `limits`, that fits `target` bytes."""

    def steps(side: int) -> list[int]:
        pairs = zip(units, limits, strict=True)
        return [limit if side >= limit else max(unit, side // unit * unit) for unit, limit in pairs]

    low, high = 1, max(limits)
    if (largest := size(limits)) <= target:
        return limits
    # Most often the size is in proportion to the side, and these two tries settle it.
    guesses = iter(range(guess := high * target // largest, guess + 2))
    while low < high:
        middle = min(high, max(low + 1, next(guesses, (low + high + 1) // 2)))
        low, high = (middle, high) if size(steps(middle)) <= target else (low, middle - 1)
    return steps(low)
