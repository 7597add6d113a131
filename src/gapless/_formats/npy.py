"""NumPy's `.npy` files."""

import io
import tokenize
from pathlib import Path
from typing import IO

from numpy.lib import format as npy

from gapless._core.dtypes import Layout, Shape
from gapless._formats.locations import Location
from gapless._formats.plain import packed
from gapless._formats.raw import Packed
from gapless._formats.remote import plain_array
from gapless._formats.stored import StoredArray


class Npy(Packed):
    noun, suffixes, signatures = "a .npy file", (".npy",), (b"\x93NUMPY",)
    many_writers = True

    def open(self, location: Location) -> StoredArray:
        with location.path.open("rb") as file:
            offset, layout, strides = read_header(file, location.path)
            end = offset + layout.nbytes
            file.seek(min(end, size := location.path.stat().st_size))
            following = file.read(len(npy.MAGIC_PREFIX)) if end < size else b""
        if layout.dtype.hasobject:
            raise ValueError(
                f"{location} holds pickled objects, which are never loaded. Save numbers."
            )
        # guard: npy-with-further-arrays-is-refused
        if following == npy.MAGIC_PREFIX:
            order = "" if strides == packed(layout) else ", order='F'"
            raise ValueError(
                f"{location} holds several arrays, saved one after another. Call numpy.load on the "
                "open file once for each, and save them as one or apart. For the first alone, open "
                f"it with shape={layout.shape}, dtype={layout.dtype.str!r}, offset={offset}{order}."
            )
        return plain_array(location, offset, layout, strides)

    def header(self, layout: Layout) -> bytes:
        """NumPy pads it so that its size does not depend on the length of the first axis."""
        text = io.BytesIO()
        descr = npy.dtype_to_descr(layout.dtype) if layout.dtype.names else layout.dtype.str
        fields = {"descr": descr, "fortran_order": False, "shape": layout.shape}
        npy.write_array_header_1_0(text, fields)
        return text.getvalue()


def read_header(file: IO[bytes], path: Path) -> tuple[int, Layout, Shape]:
    """Return where the numbers start, what they are, and their strides."""
    try:
        first = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran, dtype = read(file)
        if min(shape, default=0) < 0:
            raise ValueError(f"it gives the shape {shape}")
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(
            f"{path} has a truncated or damaged .npy header ({error}). Copy it again."
        ) from None
    layout = Layout(shape, dtype)
    return file.tell(), layout, packed(layout, fortran)
