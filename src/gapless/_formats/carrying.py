"""Which of an input's axes a result has, and so which names, spacing and coordinates it keeps."""

from dataclasses import dataclass, replace

from gapless._core.dtypes import Shape
from gapless._formats.metadata import Metadata


@dataclass(frozen=True, eq=False)
class Carried:
    """An input as `scale` leaves it. It has names, and `fn` moves its `axes` to `out_axes`."""

    metadata: Metadata
    shape: Shape
    axes: Shape
    out_axes: Shape

    def describe(self, shape: Shape, names: tuple[str, ...] | None) -> Metadata:
        """`names` are the result's, if the user gave them."""
        names = names or self._names(shape)
        if names is None:
            return Metadata()
        lengths = dict(zip(self.metadata.axes or (), self.shape, strict=True))
        # Where `fn` has changed a length, it may have cropped or resampled.
        # guard: resized-axis-loses-its-spacing
        same = [name for name, n in zip(names, shape, strict=True) if lengths.get(name) == n]
        angles = self.metadata.along(names).angles
        return replace(self.metadata.along(same), axes=names, angles=angles)

    def at_right_angles(self) -> "Carried":
        """Without its angles, the spacing of a skewed grid would describe another grid."""
        return replace(self, metadata=self.metadata.unplaced(set().union(*self.metadata.angles)))

    def _names(self, shape: Shape) -> tuple[str, ...] | None:
        names, ndim = self.metadata.axes or (), len(shape)
        if ndim != len(names):
            return None
        source = {to % ndim: axis % ndim for to, axis in zip(self.out_axes, self.axes, strict=True)}
        places = [place for place in range(ndim) if place not in source]
        others = [axis for axis in range(ndim) if axis not in source.values()]
        had, has = [self.shape[axis] for axis in others], [shape[place] for place in places]
        if had != has and sorted(had) == sorted(has):
            if len(set(had)) < len(had):
                return None
            others = [others[had.index(length)] for length in has]
        elif had != has and places != others:
            return None  # as when sinograms become slices
        elif _have_shifted(had, has):
            return None  # as when channels in front become colours at the end
        source.update(zip(places, others, strict=True))
        return tuple(names[source[place]] for place in range(ndim))


def _have_shifted(had: list[int], has: list[int]) -> bool:
    """Tell whether an axis has taken the length that another has lost."""
    changed = [(old, new) for old, new in zip(had, has, strict=True) if old != new]
    # An image of 64 by 128 that is halved has not moved its axes.
    is_zoom = all(old * changed[0][1] == new * changed[0][0] for old, new in changed)
    return not is_zoom and not {old for old, _ in changed}.isdisjoint(new for _, new in changed)
