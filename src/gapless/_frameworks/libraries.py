"""What is known of the objects of installed libraries, whose insides Python may not show."""

import functools
import gc
import sys
import types
from collections.abc import Callable
from typing import Any

from gapless._frameworks import code

# Their objects hold caches of compiled code, and otherwise only the function that they wrap.
_COMPILERS = ("jax.", "jaxlib.", "torch._dynamo.", "numba.", "triton.", "cupy.", "cupy_backends.")
COMPILE_EACH_SHAPE = ("jax.", "jaxlib.", "torch._dynamo.")
# Their native objects keep nothing from one call to the next that a result could show.
_NATIVE = frozenset({
    "abc", "builtins", "cupyx", "datetime", "decimal", "functools", "numpy", "operator",
    "pydantic_core", "pywt", "re", "scipy", "sklearn", "thread", "torch", "types", "typing",
    "uarray",
})  # fmt: skip
# They lead to memory on the card that no array need show.
_RAW_MEMORY = ("MemoryPointer", "SurfaceObject", "Graph", "_CUDAGraph")
_MADE_AT_RUN_TIME = 1 << 9  # among a type's flags

_READ_ONLY: dict[tuple[str, str], Callable[[Any], bool]] = {
    ("gapless._formats.stored", "StoredArray"): lambda _: True,
    ("h5py", "HLObject"): lambda node: node.file.mode == "r",
    ("jax", "Array"): lambda _: True,
    ("numpy.lib.npyio", "NpzFile"): lambda _: True,
    ("pandas._libs.missing", "NAType"): lambda _: True,
    ("pandas._libs.tslibs.nattype", "NaTType"): lambda _: True,
    ("pandas", "Index"): lambda _: True,
    ("pandas", "Timedelta"): lambda _: True,
    ("pandas", "Timestamp"): lambda _: True,
    ("zarr", "Array"): lambda array: array.read_only,
    ("zarr", "Group"): lambda group: group.read_only,
}


def is_a(value: Any, module: str, name: str) -> bool:
    """Like `isinstance`, for a class that need not be imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_read_only(value: Any) -> bool:
    """Tell whether nothing can be changed through it. A file must have no place to read on from."""
    return any(is_a(value, *kind) and test(value) for kind, test in _READ_ONLY.items())


def is_compilers(value: Any) -> bool:
    is_partial = isinstance(value, functools.partial)
    return f"{type(value).__module__}.".startswith(_COMPILERS) and not is_partial


def hides_memory(kind: type) -> bool:
    """Tell whether a native or compiler's object can be written to, as JAX's `Ref` can."""
    # TorchScript gives every object all methods, and a module's attributes can be read.
    is_container = hasattr(kind, "__setitem__") and kind.__name__ != "ScriptModule"
    return is_container or any(base.__name__ in _RAW_MEMORY for base in kind.__mro__)


def compiled_from(value: Any) -> Any:
    """Return the function or the module that a compiler's object runs, if Python can see it."""
    is_module = is_a(value, "torch.nn", "Module")
    return getattr(value, "_orig_mod" if is_module else "__wrapped__", None)


def native_base(kind: type) -> type | None:
    """Return the nearest base whose objects hold more than their attributes."""
    for child, base in zip((kind, *kind.__mro__), kind.__mro__[:-1], strict=False):
        if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType):
            # All classes of pybind11 have one base, whatever their library.
            return child if base.__module__ == "pybind11_builtins" else base
    return None


def may_hide_state(native: type) -> bool:
    package = code.package_of(native.__module__)
    # An extension's class that names no module passes for one of Python's own.
    is_unnamed = package == "builtins" and bool(native.__flags__ & _MADE_AT_RUN_TIME)
    return is_unnamed or package not in _NATIVE or hides_memory(native)


def held_by(value: Any) -> list[Any]:
    """Return what a native object of Python's own refers to, apart from its attributes."""
    attributes = getattr(value, "__dict__", ())
    held = [one for one in gc.get_referents(value) if one is not attributes]
    if not is_a(value, "functools", "_lru_cache_wrapper"):
        return held
    # Not the cache itself, which must never be put back: native code keeps a list beside it.
    *_, cache = (one for one in held if type(one) is dict)
    return [*(one for one in held if one is not cache), *cache.values()]


def scratch_of(value: Any) -> list[str]:
    """Return the attributes that each call makes anew, so that what they were does not count."""
    if is_a(value, "torch.nn", "Module") and value._forward_pre_hooks:
        # As `weight_norm` and `prune` derive a weight from parameters that are named after it.
        names = (name.rpartition("_") for name, _ in value._parameters.items())
        return [stem for stem, _, ending in names if ending in ("v", "orig")]
    # As a decorator, a `contextmanager` makes a new generator from `func` for each call.
    # To enter it instead runs its own generator, and deletes `func`, which is a change.
    # guard: contextmanager-hides-no-cut
    return ["gen"] if type(value).__module__ == "contextlib" and "func" in vars(value) else []


def script_attributes(module: Any) -> dict[str, Any]:
    """Return those of a module of TorchScript, which are kept outside Python."""
    native = sys.modules["torch"]._C
    found = native._jit_debug_module_iterators(module._c)["named_attributes"]
    return {name: frozen(v) for name, v in found if not isinstance(v, native.ScriptModule)}


def frozen(value: Any) -> Any:
    """Each look gets containers of its own, and only tuples are compared by what they hold."""
    if isinstance(value, dict):
        return frozen(list(value.items()))
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value
