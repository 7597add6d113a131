"""What users put inside installed libraries, which otherwise count as stateless."""

import sys
from collections.abc import Iterator, Set
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from gapless._frameworks import code

# Users give these accessors and methods of their own.
_EXTENDED = (
    ("pandas", "DataFrame"), ("pandas", "Series"), ("xarray", "DataArray"), ("xarray", "Dataset"),
    ("torch", "Tensor"), ("torch.nn", "Module"),
)  # fmt: skip
_DATA = (int, float, list, dict, set, np.ndarray)


def members(names: Set[str]) -> Iterator[Any]:
    """Yield the user's code that the libraries' classes have under these names."""
    for module, kind in _EXTENDED:
        entries = getattr(getattr(sys.modules.get(module), kind, None), "__dict__", {})
        for member in map(entries.get, names & entries.keys()):
            held = getattr(member, "_accessor", None) or getattr(member, "fget", member)
            if isinstance(held, FunctionType | type) and not code.is_library(held.__module__):
                yield held


def variables(module: ModuleType, names: Set[Any]) -> dict[str, Any]:
    """Return the numbers, containers and arrays that a library has under these names."""
    entries = vars(module)
    public = (name for name in names & entries.keys() if not name.startswith("__"))
    return {name: entries[name] for name in public if issubclass(type(entries[name]), _DATA)}


def global_hooks() -> list[Any]:
    """Return what PyTorch calls around every module."""
    entries = getattr(sys.modules.get("torch.nn.modules.module"), "__dict__", {})
    tables = (entries.get(f"_global_forward_{kind}", {}) for kind in ("pre_hooks", "hooks"))
    return [hook for table in tables for hook in table.values()]
