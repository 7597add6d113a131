"""NumPy's `.npy` files."""

import os
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from gapless._core.dtypes import Layout
from gapless._io.plain import FileArray


def read(path: Path) -> FileArray:
    file = path.open("rb")
    try:
        try:
            version = npy.read_magic(file)
            read_header = (
                npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            )
            shape, fortran, dtype = read_header(file)
        except ValueError as error:
            raise ValueError(
                f"{path} is not a .npy file, or its header is cut off ({error})."
            ) from None
        if dtype.hasobject:
            raise ValueError(f"{path} holds pickled objects, which are never loaded. Save numbers.")
        array = FileArray(path, file, file.tell(), shape, dtype, fortran)
        stored = os.fstat(file.fileno()).st_size - file.tell()
        if stored < array.nbytes:
            raise ValueError(
                f"{path} is truncated: it has {stored} of its array's {array.nbytes} bytes. Copy it again."
            )
    except BaseException:
        file.close()
        raise
    return array


def create(path: Path, layout: Layout) -> FileArray:
    file = path.open("x+b", buffering=0)
    header = {"descr": npy.dtype_to_descr(np.dtype(layout.dtype)), "fortran_order": False}
    npy.write_array_header_1_0(file, {**header, "shape": layout.shape})
    array = FileArray(path, file, file.tell(), *layout, fortran=False)
    file.truncate(file.tell() + layout.nbytes)
    return array
