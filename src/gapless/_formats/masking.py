"""The attributes that mark values as missing. Readers heed them only in the array's own dtype."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gapless._core.dtypes import Array, DType, native

LIMITS = ("valid_min", "valid_max", "valid_range")
_MARKS = ("_FillValue", "missing_value")


def in_dtype(attrs: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """Return a result's attributes with these in its dtype. Raise if one does not fit."""
    found, dtype = dict(attrs), native(dtype)
    is_packed = "scale_factor" in attrs or "add_offset" in attrs
    for key in (*_MARKS, *LIMITS):
        if key not in attrs or dtype.kind not in "iuf":
            continue
        given = np.asarray(attrs[key])
        if given.dtype.kind not in "iuf":
            continue
        if key in LIMITS and is_packed and limits_unpacked_values(given, dtype):
            continue
        cast = _cast(given, dtype)
        if cast is None and dtype.kind == "i" and str(attrs.get("_Unsigned")).lower() == "true":
            cast = _cast(given, np.dtype(f"u{dtype.itemsize}"))
        if cast is None:
            raise ValueError(
                f"attrs[{key!r}] is {attrs[key]!r}, which a result of dtype {dtype} cannot hold, "
                "so readers would ignore it. Pass a value of that dtype, leave it out, or convert "
                "the result in fn."
            )
        found[key] = cast.view(dtype)[()]
    return found


def limits_unpacked_values(limit: Any, stored: DType) -> bool:
    """By the CF conventions a limit is packed too, but some files give floats for integers."""
    return np.asarray(limit).dtype.kind == "f" and stored.kind != "f"


def _cast(given: Array, dtype: DType) -> Array | None:
    """A float is rounded as the result's own values were. An integer must be exact."""
    with np.errstate(all="ignore"):
        cast = given.astype(dtype)
    if dtype.kind != "f":
        return cast if cast.tolist() == given.tolist() else None
    is_lost = (np.isinf(cast) != np.isinf(given)) | ((cast == 0) != (given == 0))
    return None if is_lost.any() else cast
