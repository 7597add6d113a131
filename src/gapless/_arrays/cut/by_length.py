"""Tries a compiled `fn` on one other length, which the comparisons spare it.

The usual shape cannot show that `fn` divides by the length, as the gradient of a mean does.
"""

import contextlib
from collections.abc import Sequence

import numpy as np

from gapless._arrays.cut.comparisons import GLANCE, Fault
from gapless._arrays.cut.trials import Sample, Trials, take, thinned
from gapless._arrays.cut.vectors import dot, norm
from gapless._arrays.cut.windows import Span, Window
from gapless._core.dtypes import Array
from gapless._frameworks import agreement, tensors

_LEAST_GAIN = 0.05  # other kernels in half precision stay well below this
_FEWEST_VALUES = 8


def fault_by_length(
    trials: Trials, sample: Sample, number: int, axes: Sequence[int]
) -> Fault | None:
    """`axes` has, for each leaf of the result, the axis along which it is joined."""
    span, whole = sample.span(number), sample.result.leaves
    if not (sample.chunk.trim(number).fits(whole, axes) and (window := _shorter(span))):
        return None
    rows = slice(window.kept.start, min(window.kept.stop, window.kept.start + GLANCE))
    with contextlib.suppress(Exception):  # `fn` may take only some lengths
        with tensors.uncompiled():
            short = trials.on(sample, number, window).leaves
        both = [
            [thinned(take(leaf, axis, rows), GLANCE) for leaf in pair]
            for axis, *pair in zip(axes, whole, short, strict=True)
        ]
        for leaf, (a, b) in enumerate(trials.download(both)):
            if a.shape == b.shape and is_rescaled(a, b):
                return leaf, agreement.describe(a, b, agreement.unequal(a, b))
    return None


def is_rescaled(first: Array, second: Array) -> bool:
    """Tell whether one is the other with a gain or an offset. Two roundings are unrelated."""
    a, b = (agreement.numbers(array).reshape(-1) * np.ones(1) for array in (first, second))
    finite = np.isfinite(a) & np.isfinite(b)
    a, b = a[finite], b[finite]
    if len(np.unique(a)) < _FEWEST_VALUES:
        return False
    is_large = norm(a - b) > _LEAST_GAIN * max(norm(a), norm(b))
    a, b = a - a.mean(), b - b.mean()
    return bool(is_large and abs(dot(a, b)) > 0.99 * norm(a) * norm(b))


def _shorter(span: Span) -> Window | None:
    """Return the first rows. If the last chunk is short enough, its shape is compiled anyway."""
    cut, extent = span.cut, span.extent
    last = cut.extent(cut.count - 1).length - extent.low - cut.high
    half = span.length // 2 // cut.unit * cut.unit
    length = last if span.length <= 64 * last <= 48 * span.length else half
    return span.window(0, length) if length else None
