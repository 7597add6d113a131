"""What a netCDF-4 variable holds where nothing has been written."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gapless._core.dtypes import DType
from gapless._formats.hdf5.files import library

_DEFAULTS = {  # NC_FILL_BYTE and its like, in netcdf.h
    "i1": -127, "i2": -32767, "i4": -2147483647, "i8": -9223372036854775806,
    "u1": 255, "u2": 65535, "u4": 4294967295, "u8": 18446744073709551614,
    "f4": 9.9692099683868690e36, "f8": 9.9692099683868690e36,
}  # fmt: skip


def fill_of(dataset: Any) -> Any:
    """Where HDF5 was given none, netCDF's library takes its own default, not HDF5's 0."""
    defined = dataset.id.get_create_plist().fill_value_defined()
    if defined == library().h5d.FILL_VALUE_USER_DEFINED:
        return dataset.fillvalue
    return _DEFAULTS.get(dataset.dtype.str[1:], dataset.fillvalue)


def filling(dtype: DType, attrs: Mapping[str, Any]) -> Any:
    """Return the creation properties of a variable that netCDF would fill."""
    given = np.asarray(attrs.get("_FillValue", ()))
    is_number = given.size == 1 and given.dtype.kind in "iuf"
    settings = library().h5p.create(library().h5p.DATASET_CREATE)
    settings.set_fill_value(np.array(given if is_number else _DEFAULTS[dtype.str[1:]], dtype))
    return settings
