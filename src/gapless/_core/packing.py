"""Packed and masked values of the CF conventions. They unpack to xarray's values, bit for bit."""

import dataclasses
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from gapless._core.dtypes import DType, native

_ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


@dataclasses.dataclass(frozen=True)
class Packing:
    """Read as `stored`, convert to `dtype`, multiply, add, and make NaN of what was `missing`.

    Each operation is done in the dtype of its operand, and then rounded to `dtype`.
    """

    stored: DType
    dtype: DType
    missing: tuple[Any, ...]  # of `dtype`
    scale: Any | None
    offset: Any | None

    @property
    def nan(self) -> complex:
        return complex(np.nan, np.nan) if self.dtype.kind == "c" else np.nan

    def marks(self) -> tuple[DType, list[Any]]:
        """Return a dtype as which to view converted values, and what the missing ones are in it."""
        if self.dtype.kind != "f" or self.dtype.itemsize > 8:
            return self.dtype, list(self.missing)
        # As bits, since a GPU may take a subnormal number for zero.
        values = [*self.missing, *(-value for value in self.missing if value == 0)]
        bits = np.dtype(f"i{self.dtype.itemsize}")
        return bits, list(np.array(values, self.dtype).view(bits))

    def unpack(self, stored: Any, out: Any, zeros: Sequence[Any] = (), xp: ModuleType = np) -> Any:
        """Fill `out` from an array in native byte order, and then its parts `zeros` with 0.

        Both arrays are NumPy's, or both CuPy's.
        """
        xp.copyto(out, stored.view(self.stored), casting="unsafe")
        view, marks = self.marks()
        absent = None
        for mark in marks:
            found = out.view(view) == mark
            absent = found if absent is None else absent | found
        # What is missing may overflow here.
        with np.errstate(over="ignore", invalid="ignore"):
            for operation, operand in ((xp.multiply, self.scale), (xp.add, self.offset)):
                if operand is not None:
                    operation(out, operand, out=out, dtype=operand.dtype, casting="unsafe")
        if absent is not None:
            xp.copyto(out, self.dtype.type(self.nan), where=absent)
        for part in zeros:
            out[part] = 0
        return out


def among(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return those that bear on the values. netCDF has no booleans, so xarray marks integers."""
    found = {key: attributes[key] for key in _ATTRIBUTES if key in attributes}
    return found | ({"dtype": "bool"} if _word(attributes.get("dtype")) == "bool" else {})


def packing_of(attributes: Mapping[str, Any], dtype: DType) -> Packing | None:
    """Return None if the stored numbers are the values."""
    if dtype.kind not in "iufc":
        return None
    dtype = native(dtype)
    # guard: xarrays-booleans-are-booleans
    if dtype.kind in "iu" and "dtype" in among(attributes):
        return Packing(dtype, np.dtype(bool), (), None, None)
    stored = _with_sign(dtype, attributes.get("_Unsigned"))
    scale, offset = (_number(attributes, key) for key in ("scale_factor", "add_offset"))
    fills = _given(attributes, "_FillValue")
    if stored != dtype:
        fills = [np.array(fill).astype(dtype).view(stored)[()] for fill in fills]
    missing = [_as_stored(one, stored) for one in (*fills, *_given(attributes, "missing_value"))]
    has_nan_fill = dtype.kind in "fc" and {"_FillValue", "missing_value"} & set(attributes)
    if scale is None and offset is None:
        result = _floating(stored) if missing else stored
    elif dtype.kind == "c" or (has_nan_fill and not missing):
        result = stored
    else:
        result = _scaled(stored, scale, offset)
        result = np.dtype("f8") if missing and result.kind != "f" else result
    marks = tuple(dict.fromkeys(mark for one in missing for mark in _equal_in(result, one)))
    if result == stored == dtype and not marks and scale is None and offset is None:
        return None
    return Packing(stored, result, marks, _operand(scale, result), _operand(offset, result))


def unpack_alike(first: Mapping[str, Any], second: Mapping[str, Any], dtype: DType) -> bool:
    try:
        return packing_of(first, dtype) == packing_of(second, dtype)
    except ValueError:
        return False


def _word(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _with_sign(dtype: DType, unsigned: Any) -> DType:
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get((dtype.kind, _word(unsigned).lower()))
    return dtype if kind is None else np.dtype(f"{kind}{dtype.itemsize}")


def _number(attributes: Mapping[str, Any], key: str) -> Any:
    """Python's numbers stay Python's, since NumPy rounds those to an array's dtype first."""
    if (value := attributes.get(key)) is None:
        return None
    values = np.ravel(value)
    if values.size != 1 or values.dtype.kind not in "iuf":
        raise ValueError(f"its {key} is not one number")
    return values[0] if isinstance(value, np.ndarray | np.generic) else values[0].item()


def _given(attributes: Mapping[str, Any], key: str) -> list[Any]:
    values = np.ravel(attributes.get(key, ()))
    return [] if values.dtype.kind == "O" else list(values[values == values])


def _as_stored(value: Any, stored: DType) -> Any:
    """A double such as 1e20 marks the nearest single. Older releases of xarray miss it."""
    rounds = stored.kind == value.dtype.kind == "f" and abs(value) <= np.finfo(stored).max
    return value.astype(stored) if rounds else value


def _floating(dtype: DType) -> DType:
    return dtype if dtype.kind in "fc" else np.dtype("f4" if dtype.itemsize <= 2 else "f8")


def _scaled(stored: DType, scale: Any, offset: Any) -> DType:
    kind = np.asarray(scale).dtype
    if offset is None:
        return kind
    single = kind == np.asarray(offset).dtype == np.float32
    return np.dtype("f4" if single and stored not in (np.int32, np.uint32) else "f8")


def _equal_in(dtype: DType, value: Any) -> list[Any]:
    """Return the number of this dtype that equals `value`, if there is one."""
    if value.dtype.kind not in "biuf" + dtype.kind:
        return []
    with np.errstate(over="ignore"):
        nearest = value.astype(dtype)
    return [nearest] if nearest == value else []


def _operand(value: Any, dtype: DType) -> Any:
    return None if value is None else np.result_type(dtype, value).type(value)
