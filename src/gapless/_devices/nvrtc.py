"""Compiling CUDA C++ at run time. This needs no GPU."""

import threading
from typing import Any

from gapless._core.errors import Error, MissingExtra
from gapless._core.extras import install_command, require

_CUDA_12 = " (or gapless[cu12], with a driver for CUDA 12)"
_importing = threading.RLock()


class CompileError(Error, ValueError):
    """CUDA C++ does not compile, or a kernel does not link."""


def cuda_module(name: str, purpose: str) -> Any:
    # `cuda.core` swaps its `__spec__` as it loads, so another thread would get it unfinished.
    # guard: compiler-is-imported-by-one-thread
    with _importing:
        return require(f"cuda.{name}", "cu13", purpose, _CUDA_12)


def architecture(capability: tuple[int, int]) -> str:
    return "sm_{}{}".format(*capability)


def ingredients(text: str, arch: str, purpose: str) -> list[bytes]:
    """Return all that decides what a source without includes compiles to."""
    nvrtc = cuda_module("bindings.nvrtc", purpose)
    try:
        _, *version = nvrtc.nvrtcVersion()
    except RuntimeError as error:  # the bindings are there, and the library is not
        raise MissingExtra(
            f"{purpose} needs NVRTC, which could not be loaded ({error}). "
            f"Run: {install_command('cu13')}{_CUDA_12}"
        ) from error
    return [text.encode(), f"{arch} {version}".encode()]


def compile_source(
    text: str, name: str, arch: str, target: str, purpose: str, **options: Any
) -> bytes:
    core = cuda_module("core", purpose)
    settings = core.ProgramOptions(name=name, arch=arch, std="c++17", **options)
    program = core.Program(text, "c++", settings)
    try:
        return bytes(program.compile(target).code)
    except Exception as error:
        raise CompileError(str(error)) from None
