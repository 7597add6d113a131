"""CUDA C++ with pinned memory and three streams.

It is loaded as a library, so that it works on the very pages that gapless does and takes its turn
in each round. One call covers the whole array: no Python runs while it is timed.
"""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks.peers import Work, length
from gapless._bench.harness import Skipped
from gapless._core.dtypes import Array

SETTINGS = [{"mib": mib} for mib in (4, 8, 32)]


def compile_library(architecture: str = "native") -> ctypes.CDLL:
    if shutil.which("nvcc") is None:
        raise Skipped("needs nvcc")
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".cu"), f"{folder}/three_streams.so"
        flags = ["-O3", "-std=c++17", f"-arch={architecture}", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(["nvcc", *flags, source, "-o", built], check=True)
        library = ctypes.CDLL(built)
    library.start.restype = library.run.restype = ctypes.c_char_p
    library.run.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
    return library


@functools.cache
def _started() -> ctypes.CDLL:
    library = compile_library()
    _check(library.start())
    return library


def _check(error: bytes | None) -> None:
    if error is not None:
        raise RuntimeError(error.decode())


def prepare(x: Array, y: Array, mib: int) -> Work:
    library = _started()
    return lambda: _check(library.run(x.ctypes.data, y.ctypes.data, len(x), length(mib)))
