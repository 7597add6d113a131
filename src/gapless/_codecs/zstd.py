"""zstd frames with a checksum. imagecodecs links the library, but its encoder writes none."""

import ctypes
import functools
import importlib
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

from gapless._core.dtypes import Array

_LEVEL, _CHECKSUM = 100, 201  # ZSTD_c_compressionLevel and ZSTD_c_checksumFlag
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, and then the arguments
    "createCCtx": (c_void_p,),
    "freeCCtx": (c_size_t, c_void_p),
    "CCtx_setParameter": (c_size_t, c_void_p, c_int, c_int),
    "compressBound": (c_size_t, c_size_t),
    "compress2": (c_size_t, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t),
    "getErrorName": (c_char_p, c_size_t),
}


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(importlib.import_module("imagecodecs._zstd").__file__)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"ZSTD_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def checked_frame(data: Any, level: int) -> Array:
    zstd, source = _library(), np.frombuffer(data, np.uint8)
    frame = np.empty(zstd.ZSTD_compressBound(source.size), np.uint8)
    if not (context := zstd.ZSTD_createCCtx()):
        raise MemoryError("zstd has no memory for its encoder.")
    try:
        zstd.ZSTD_CCtx_setParameter(context, _LEVEL, level)
        # guard: zstd-frame-has-a-checksum
        zstd.ZSTD_CCtx_setParameter(context, _CHECKSUM, 1)
        size = zstd.ZSTD_compress2(
            context, frame.ctypes.data, frame.size, source.ctypes.data, source.size
        )
    finally:
        zstd.ZSTD_freeCCtx(context)
    if size > frame.size:  # errors are the largest numbers
        raise RuntimeError(f"zstd could not encode a chunk: {zstd.ZSTD_getErrorName(size)!r}.")
    frame.resize(size, refcheck=False)
    return frame
