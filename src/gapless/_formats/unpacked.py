"""The `unpack` option: a stored array seen as the values that its numbers stand for."""

import dataclasses

import numpy as np

from gapless._core.dtypes import Array, native
from gapless._core.packing import Packing, among, packing_of
from gapless._core.spelling import in_python, option
from gapless._formats.boxes import Box
from gapless._formats.derived import Derived
from gapless._formats.masking import LIMITS, limits_unpacked_values
from gapless._formats.metadata import Metadata
from gapless._formats.stored import StoredArray


class Unpacked(Derived):
    """Slicing unpacks on the host. `map` sends `packed` to the device, and unpacks there."""

    def __init__(self, packed: StoredArray, packing: Packing) -> None:
        super().__init__(packed, packed.shape, packing.dtype)
        self.packed, self.packing = packed, packing
        self.chunks, self.identity = packed.chunks, packed.identity

    def read(self, box: Box) -> Array:
        stored = np.asarray(self.packed.read(box), native(self.packed.dtype))
        values: Array = self.packing.unpack(stored, np.empty(stored.shape, self.dtype))
        return values

    def describe(self) -> Metadata:
        stored = self.packed.metadata
        applied = among(stored.attrs)
        attrs = {key: value for key, value in stored.attrs.items() if key not in applied}
        packing = self.packing
        is_recast = packing.stored != native(self.packed.dtype)
        if is_recast or packing.scale is not None or packing.offset is not None:
            for key in attrs.keys() & LIMITS:
                if not limits_unpacked_values(attrs[key], packing.stored):
                    del attrs[key]
        return dataclasses.replace(stored, attrs=attrs)


def as_asked(array: StoredArray, unpack: bool | None) -> StoredArray:
    """None unpacks where the format says that the CF conventions hold."""
    if unpack is not None and not unpack:
        return array
    named = among(array.packing_attributes)
    try:
        packing = packing_of(array.packing_attributes, array.dtype)
    except ValueError as error:
        raise ValueError(
            f"{array.location} cannot be unpacked: {error}. Open it with "
            f"{option('unpack', False)} for the stored numbers."
        ) from None
    # guard: unclear-packing-is-refused
    if packing is not None and unpack is None and not array.follows_cf:
        raise ValueError(
            f"{array.location} has {' and '.join(named)}, but is not netCDF, so it is unclear "
            f"whether its numbers are packed. Open it with {option('unpack', True)} for the values "
            f"that xarray gives, or {option('unpack', False)} for the stored numbers."
            + in_python(" That is an option of gapless.open.")
        )
    array.rely_on_packing(array.packing_attributes)
    return array if packing is None else Unpacked(array, packing)
