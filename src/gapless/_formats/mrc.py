"""MRC maps and stacks. mrcfile reads and writes the header, and the mover the numbers."""

import functools
import importlib
import json
import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gapless._codecs import threads
from gapless._core.dtypes import Array, DType, Layout, Shape
from gapless._core.extras import require
from gapless._formats import length_units
from gapless._formats.format import Address, FileFormat
from gapless._formats.labels import shortest
from gapless._formats.locations import Location, head
from gapless._formats.metadata import Metadata
from gapless._formats.plain import FileArray
from gapless._formats.remote import plain_array
from gapless._formats.request import json_attributes
from gapless._formats.stored import StoredArray

_IMOD_STAMP = 1146047817
_MODES = {"i1": 0, "i2": 1, "f4": 2, "c8": 4, "u2": 6, "f2": 12}
_WIDER = {"b1": "i1", "u1": "u2"}  # programs disagree about the sign of a byte
_STACKS = (".mrcs", ".st", ".ali")  # of images that make no volume
_LABELS, _LABEL_LENGTH = 9, 80  # mrcfile takes the first of ten
_CORNERS = {"alpha": frozenset("yz"), "beta": frozenset("xz"), "gamma": frozenset("xy")}
_ANGSTROM = 1e-10
_BLOCK = 1 << 18  # elements, which stay in a core's cache


def _library() -> Any:
    return require("mrcfile", "mrc", "An MRC file")


class Mrc(FileFormat):
    noun, suffixes = "an MRC file", (".mrc", ".map", ".mrcs", ".rec", ".st", ".ali")
    many_writers, may_be_empty, keeps_angles = True, False, True
    options = ("axes", "spacing", "attrs")

    def recognises(self, path: Path) -> bool:
        mark = head(path, 213)[208:]
        return mark[:4] in (b"MAP ", b"MAP\0") and mark[4:] in (b"\x44", b"\x11")

    def accepts(self, path: Path) -> bool:
        """Older programs leave no signature. Then the header must account for every byte."""
        if head(path, 211)[208:] == b"MAP":
            return True
        try:
            _, offset, layout = _read_header(path)
        except ValueError:
            return False
        return layout.nbytes > 0 and offset + layout.nbytes == path.stat().st_size

    def open(self, location: Location) -> StoredArray:
        try:
            header, offset, layout = _read_header(location.path)
        except ValueError as error:
            raise ValueError(
                f"{location} has an MRC header that is truncated, damaged or of a mode that NumPy "
                f"lacks ({error}). Copy it again, or convert it."
            ) from None
        _require_no_more(location, offset, layout)
        array = plain_array(location, offset, _as_named(layout, location.path))
        array.describe = functools.partial(_describe, header, array.ndim)
        return array

    def prepare(self) -> None:
        _library()
        self._labels()
        if self.request.axes is not None and not _are_own(self.request.axes):
            raise ValueError(
                f"axes={self.request.axes} are not those of MRC. Pass 'yx', 'zyx' in any order, "
                "or 'tzyx'."
            )
        for name, spacing in (self.request.spacing or {}).items():
            if name == "t" or _angstroms(*spacing) is None:
                raise ValueError(
                    f"MRC has no spacing along {name!r} in {spacing[1]!r}. "
                    "Pass a unit of length for z, y and x, such as 'angstrom'."
                )

    def stored_dtype(self, dtype: DType) -> DType:
        code = _WIDER.get(dtype.str[1:], dtype.str[1:])
        if code not in _MODES:
            self.refuse_dtype(dtype, "float32, int16 or complex64")
        return np.dtype(code)

    def create(self, path: Path, layout: Layout, grain: Shape, target: Location) -> Address:
        shape = layout.shape
        if not 2 <= len(shape) <= 4:
            raise ValueError(
                f"A result of shape {shape} cannot be MRC, which has an image, a volume or a "
                "stack of either. Reshape it in fn, or end out in .h5 or .zarr."
            )
        metadata = self.request.metadata(shape)
        with _library().new_mmap(path, shape, _MODES[layout.dtype.str[1:]]) as file:
            if len(shape) == 3 and target.path.suffix.lower() in _STACKS:
                file.set_image_stack()
            _place(file, metadata)
            for label in self._labels():
                file.add_label(label)
            file.reset_header_stats()
            return Address(self, path, file.header.nbytes, layout)

    def address_of(self, path: Path) -> Address:
        found = super().address_of(path)
        return found._replace(layout=_as_named(found.layout, self.target.path))

    def finish(self, array: FileArray) -> None:
        """Viewers take their contrast from the header. mrcfile's sums need the memory of a copy."""
        if array.dtype.kind == "c":
            return
        statistics = _statistics(array)
        if all(map(math.isfinite, statistics)):
            with _library().mmap(array.location.path, "r+") as file:
                header = file.header
                header.dmin, header.dmax, header.dmean, header.rms = statistics

    def _labels(self) -> list[str]:
        attrs = json_attributes(self.request.attrs)
        labels = [f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in attrs.items()]
        fit = all(
            len(one) <= _LABEL_LENGTH and one.isascii() and one.isprintable() for one in labels
        )
        if not fit or len(labels) > _LABELS:
            raise ValueError(
                f"attrs do not fit in {self.target}: MRC has room for {_LABELS} lines of "
                f"'key=value', of {_LABEL_LENGTH} ASCII characters each. Pass fewer or shorter."
            )
        return labels


def _read_header(path: Path) -> tuple[Any, int, Layout]:
    utils = _library().utils
    interpreter = importlib.import_module("mrcfile.mrcinterpreter").MrcInterpreter
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        opened = interpreter(file, permissive=True, header_only=True)
    # It would write the header back if it were dropped while the file is open.
    header = opened.header
    if utils.spacegroup_is_volume_stack(header.ispg) and (header.mz <= 0 or header.nz % header.mz):
        raise ValueError(f"{header.nz} sections are no stack of volumes of {header.mz}")
    shape = utils.data_shape_from_header(header)
    if min(shape) < 0:
        raise ValueError(f"it gives the shape {shape}")
    layout = Layout(shape, _with_sign(utils.data_dtype_from_header(header), header))
    return header, header.nbytes + int(header.nsymbt), layout


def _as_named(layout: Layout, path: Path) -> Layout:
    """A stack of one image has an image's header, so only its suffix tells them apart."""
    # guard: stack-of-one-image-is-a-stack
    is_stack = len(layout.shape) == 2 and path.suffix.lower() in _STACKS
    return Layout((1, *layout.shape), layout.dtype) if is_stack else layout


def _require_no_more(location: Location, offset: int, layout: Layout) -> None:
    """A writer that is killed may not have counted its last sections. Less is only padding."""
    section = math.prod(layout.shape[-2:]) * layout.dtype.itemsize
    held = (location.path.stat().st_size - offset) // section if section else 0
    stated = math.prod(layout.shape[:-2])
    # guard: mrc-with-more-sections-is-refused
    if held > stated:
        raise ValueError(
            f"{location} has room for {held} sections, but its header states {stated}. Mend the "
            f"header, or open it with dtype={layout.dtype.str!r}, offset={offset} and "
            f"shape={(held, *layout.shape[-2:])} for all, or shape={layout.shape} for those stated."
        )


def _with_sign(dtype: DType, header: Any) -> DType:
    """IMOD's bytes have no sign, unless a flag of its own says so."""
    stamp, flags = np.frombuffer(header.tobytes(), header.mode.dtype, 2, 152)
    unsigned = header.mode == 0 and stamp == _IMOD_STAMP and not flags & 1
    return np.dtype("u1") if unsigned else dtype


def _describe(header: Any, ndim: int) -> Metadata:
    order = [int(header.maps), int(header.mapr), int(header.mapc)]
    names = ["xyz"[n - 1] for n in order] if sorted(order) == [1, 2, 3] else list("zyx")
    starts = dict(zip(names, (header.nzstart, header.nystart, header.nxstart), strict=True))
    spacing, origin, angles = {}, {}, _angles(header)
    stated = [shortest(header.origin[name][()]) for name in "xyz"]
    stated = [one if math.isfinite(one) else 0.0 for one in stated]
    shifts = dict(zip("xyz", np.linalg.solve(_directions(angles), stated).tolist(), strict=True))
    for name in names[-ndim:]:
        length, samples = header.cella[name][()], int(header[f"m{name}"])
        if length > 0 and samples > 0:
            step = float(f"{float(length) / samples:.7g}")
            spacing[name] = (step, "angstrom")
            is_stated = any(stated) if angles else shifts[name]
            origin[name] = shifts[name] if is_stated else int(starts[name]) * step
    labels = [text.decode(errors="replace").strip() for text in header.label[: header.nlabl]]
    attrs = {"labels": labels, **dict(text.split("=", 1) for text in labels if _is_pair(text))}
    if angles:
        attrs["cell_angles"] = [angles.get(pair, 90.0) for pair in _CORNERS.values()]
    axes = ("t", *names)[-ndim:]
    return Metadata(axes, spacing, attrs, origin=origin, angles=angles).along(axes)


def _angles(header: Any) -> dict[frozenset[str], float]:
    """Many programs leave zeros there, or other angles that make no cell."""
    stated = {pair: shortest(header.cellb[name][()]) for name, pair in _CORNERS.items()}
    total, largest = sum(stated.values()), max(stated.values())
    is_cell = 2 * largest < total < 360
    return {pair: angle for pair, angle in stated.items() if is_cell and angle != 90}


def _directions(angles: Mapping[frozenset[str], float]) -> Array:
    """Return the cell's edges as columns of length 1, in the Cartesian axes of its origin.

    The first lies along x, and the second in the plane of x and y.
    """
    cosines = np.eye(3)
    for pair, angle in angles.items():
        one, other = map("xyz".index, pair)
        cosines[one, other] = cosines[other, one] = math.cos(math.radians(angle))
    return np.linalg.cholesky(cosines).T


def _is_pair(label: str) -> bool:
    key, equals, _ = label.partition("=")
    return bool(equals) and key.isidentifier()


def _are_own(axes: tuple[str, ...]) -> bool:
    volume = sorted(axes[-3:]) == ["x", "y", "z"] and axes[:-3] in ((), ("t",))
    return volume or axes == ("y", "x")


def _place(file: Any, metadata: Metadata) -> None:
    """Axes that MRC does not know take the names of their places."""
    header, names = file.header, (metadata.axes or ())[-3:]
    own = dict(zip(reversed(names), "xyz", strict=False))
    if sorted(names) == ["x", "y", "z"] and not file.is_image_stack():
        own = {name: name for name in names}
        header.maps, header.mapr, header.mapc = ("xyz".index(name) + 1 for name in names)
        for name, length in zip(names, file.data.shape[-3:], strict=True):
            header[f"m{name}"] = length
    origin = dict.fromkeys("xyz", 0.0)
    lengths = dict(zip(reversed(names), reversed(file.data.shape), strict=False))
    for name, axis in own.items():
        step, unit = metadata.spacing.get(name, (0.0, None))
        header.cella[axis] = abs(_angstroms(step, unit) or 0) * header[f"m{axis}"]
        # MRC has no negative spacing, so an axis that runs down is mirrored within its own extent.
        lowest = metadata.origin.get(name, 0.0) + min(step, 0) * (lengths[name] - 1)
        origin[axis] = _angstroms(lowest, unit) or 0
    skewed = metadata.along(names).angles
    angles = {frozenset(own[name] for name in pair): angle for pair, angle in skewed.items()}
    header.cellb = tuple(angles.get(pair, 90) for pair in _CORNERS.values())
    header.origin = tuple(_directions(angles) @ list(origin.values()))


def _angstroms(distance: float, unit: str | None) -> float | None:
    found = length_units.find(unit or "angstrom", length_units.LENGTHS)
    return distance * (found.size / _ANGSTROM) if found else None


def _statistics(array: FileArray) -> tuple[float, float, float, float]:
    """Return the least, the greatest, the mean and the standard deviation."""
    starts, span, width = range(0, array.size, _BLOCK), array.span, array.dtype.itemsize
    found = np.empty((len(starts), 5))

    def measure(start: int) -> None:
        data = os.pread(span.file.fileno(), _BLOCK * width, span.offset + start * width)
        block = np.frombuffer(data, array.dtype).astype(float)
        with np.errstate(all="ignore"):
            found[start // _BLOCK] = block.min(), block.max(), block.mean(), block.var(), len(block)

    threads.each(measure, starts)
    least, greatest, means, variances, counts = found.T
    with np.errstate(all="ignore"):
        mean = np.average(means, weights=counts)
        variance = np.average(variances + (means - mean) ** 2, weights=counts)
    return float(least.min()), float(greatest.max()), float(mean), float(np.sqrt(variance))
