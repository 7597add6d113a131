"""What a function's code names, and whose code it is: the user's, or an installed library's."""

import dis
import functools
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

# The parts of the standard library that compute, and touch nothing outside their arguments.
_PURE = frozenset({
    "abc", "array", "bisect", "builtins", "cmath", "collections", "configparser", "contextlib",
    "copy", "dataclasses", "datetime", "decimal", "enum", "fractions", "functools", "heapq",
    "itertools", "json", "math", "numbers", "operator", "posixpath", "random", "re", "statistics",
    "string", "struct", "time", "types", "typing", "warnings", "weakref", "zlib",
})  # fmt: skip
# Libraries that have generators of their own, and leave Python's alone.
_NUMERIC = frozenset(
    {"cupy", "cupyx", "gapless", "jax", "jaxlib", "numba", "numpy", "scipy", "torch"}
)
# Libraries whose business is files, screens or networks.
_OUTWARD = frozenset({
    "PIL", "boto3", "distributed", "fsspec", "h5py", "httpx", "imageio", "loguru", "matplotlib",
    "mlflow", "mrcfile", "netCDF4", "redis", "requests", "rich", "tensorboardX", "tensorstore",
    "tifffile", "tqdm", "wandb", "zarr", "zmq",
})  # fmt: skip
# They keep no state in their modules that a result could show, but for global generators.
_KNOWN = _NUMERIC | _OUTWARD | {
    "cuda", "cupy_backends", "dask", "ml_dtypes", "pandas", "pytest", "triton", "xarray",
}  # fmt: skip
# Other processes take part in their calls, and would wait for an extra one or mistake it.
_COLLECTIVE = ("cupy_backends.cuda.libs.nccl.", "torch._C._distributed", "torch.distributed.")
# Builtins that act outside the program, or reach what the code does not name.
_OUTWARD_BUILTINS = frozenset(
    {"__import__", "breakpoint", "eval", "exec", "globals", "input", "open", "print"}
)
# How libraries that mostly compute name their functions and methods that write.
_WRITERS = frozenset({
    "dump", "imsave", "imshow", "imwrite", "memmap", "open_memmap", "print", "save", "save_file",
    "save_image", "save_npz", "savefig", "savemat", "savetxt", "savez", "savez_compressed",
    "to_csv", "to_hdf", "to_netcdf", "to_parquet", "to_pickle", "to_zarr", "tofile", "write",
    "write_bytes", "write_text", "writelines", "writeto",
})  # fmt: skip
# What only looks, in the parts of the standard library that can also act.
_LOOKING = {
    "argparse": {"Namespace"},
    "gc": {"collect"},
    "inspect": {"Parameter", "Signature", "_empty", "signature"},
    "os": {
        "cpu_count", "environ", "fspath", "getenv", "getpid", "path", "process_cpu_count",
        "sched_getaffinity",
    },
    "posix": {"cpu_count", "fspath", "getpid", "sched_getaffinity"},
    "pathlib": {"Path"},
    "sys": {"byteorder", "float_info", "maxsize", "platform", "version_info"},
    "threading": {"Lock", "RLock", "current_thread", "get_ident"},
}  # fmt: skip
# Without `copy`, which is far more often an array's.
PATH_WRITERS = frozenset({
    "chmod", "copy_into", "hardlink_to", "mkdir", "move", "move_into", "open", "rename", "replace",
    "rmdir", "symlink_to", "touch", "unlink",
})  # fmt: skip
_LOGGING = frozenset({
    "CRITICAL", "DEBUG", "ERROR", "INFO", "WARNING", "critical", "debug", "error", "exception",
    "getLogger", "info", "log", "warn", "warning",
})  # fmt: skip
# With these, code reaches attributes that it does not name.
_INDIRECT = frozenset({
    "__dict__", "__getattribute__", "attrgetter", "getattr", "getmembers", "methodcaller", "vars",
    "__setattr__", "setattr",
})  # fmt: skip
_ASSIGNMENTS = frozenset(
    f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("GLOBAL", "DEREF", "ATTR")
)


class Names(NamedTuple):
    """What a piece of code names, with the functions that are defined inside it."""

    globals: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]
    assigned: frozenset[str]
    """The globals, variables of closures and attributes that it rebinds."""

    def outward(self, but: Iterable[str] = ()) -> str | None:
        """Return a name by which the code acts outside the program, if it has one."""
        builtins = self.globals.difference(but) & _OUTWARD_BUILTINS
        return min(builtins | self.attributes & _WRITERS, default=None)

    @property
    def indirect(self) -> bool:
        """Whether it may use attributes that it does not name."""
        return not _INDIRECT.isdisjoint(self.globals | self.attributes)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    found: tuple[set[str], ...] = (set(), set(), set(), set())
    for instruction in dis.get_instructions(code):
        if instruction.opname in _ASSIGNMENTS:
            found[3].add(instruction.argval)
        if instruction.opname in ("STORE_SUBSCR", "STORE_SLICE"):
            found[1].add("__setitem__")
        if instruction.opcode in dis.hasname:
            operation = instruction.opname
            is_global = operation.endswith(("_GLOBAL", "_GLOBALS", "_NAME"))
            found[2 if operation == "IMPORT_NAME" else 0 if is_global else 1].add(
                instruction.argval
            )
    if "type" in found[0]:
        found[1].add("__class__")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for names, more in zip(found, names_in(inner), strict=True):
                names.update(more)
    return Names(*map(frozenset, found))


def imported(names: Names, scope: dict[str, Any]) -> list[ModuleType]:
    """Return the modules that the code's own imports may mean, if they are loaded."""
    parts = (scope.get("__package__") or "").split(".")
    # guard: relative-imports-are-followed
    bases = [".".join(parts[:count]) for count in range(len(parts) + 1)]
    meant = {f"{base}.{name}".strip(".") for base in bases for name in names.imports}
    return [module for name in meant if isinstance(module := sys.modules.get(name), ModuleType)]


def package_of(module: object) -> str:
    """Return the top of a module's name, without the underscore of a native half."""
    return module.partition(".")[0].lstrip("_") if isinstance(module, str) else ""


def is_library(module: object) -> bool:
    """Tell whether the module of this name is installed, as opposed to being the user's own."""
    if not isinstance(module, str) or module in ("__main__", "__mp_main__"):
        return False
    top = module.partition(".")[0]
    if top == "gapless" or top in sys.builtin_module_names:
        return True
    files = (
        getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in (module, top)
    )
    return any(_is_installed(str(file)) for file in files)


def may_keep_state(module: object) -> bool:
    """Tell whether it is installed, and none of the libraries whose ways are known."""
    package = package_of(module)
    is_known = package in _KNOWN or package in sys.stdlib_module_names
    return not is_known and is_library(module)


def acts_outward(module: object, name: object = None) -> bool:
    """Tell whether a library, or its function of this name, may act outside the program."""
    package = package_of(module)
    if package in _OUTWARD or name in _WRITERS or f"{module}.".startswith(_COLLECTIVE):
        return True
    if package == "builtins":
        return name in _OUTWARD_BUILTINS
    acts = package in sys.stdlib_module_names and package not in _PURE
    return acts and name not in _LOOKING.get(package, ())


def may_use_random(module: object) -> bool:
    """Tell whether a library may draw from the generator of Python's `random`."""
    package = package_of(module)
    return package in ("random", "statistics") or package not in {"", *_PURE, *_NUMERIC}


def only_logs(module: object, name: object) -> bool:
    return name in {"logging": _LOGGING, "sys": ("stderr", "stdout")}.get(str(module), ())


@functools.lru_cache(maxsize=4096)
def _is_installed(file: str) -> bool:
    if file.startswith(_library_folders()):
        return True
    # `pip install --target` and a cluster's modules put packages in folders of any name.
    return any(
        file.removeprefix(folder).partition(os.sep)[0] in _installed_in(folder)
        for folder in (os.path.join(os.path.abspath(path), "") for path in sys.path)
        if file.startswith(folder)
    )


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """Return the names in a folder that an installer has recorded as its own."""
    records = Path(folder).glob("*.dist-info/RECORD")
    lines = (line for record in records for line in record.read_text("utf-8").splitlines())
    return frozenset(line.partition(",")[0].partition("/")[0] for line in lines)


@functools.cache
def _library_folders() -> tuple[str, ...]:
    installed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    folders = {sysconfig.get_path("stdlib"), *site.getsitepackages(), *installed}
    return tuple(os.path.join(folder, "") for folder in folders)
