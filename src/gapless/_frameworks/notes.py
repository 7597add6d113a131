"""What a walk notes of the values that it finds: containers' entries, and arrays' contents."""

import collections
import itertools
from collections.abc import Iterable, Set
from typing import Any

import numpy as np

from gapless._core.sizes import MIB
from gapless._frameworks import code, holders, leaves, libraries, planted, tensors
from gapless._frameworks.holders import Contents

MOST_OBJECTS, TOO_MANY = 50_000, "too many objects"
VALUES = (type(None), int, float, complex, str, bytes, range, np.number, np.bool_)
_OWNERS = ("base", "_base", "obj")  # of a view: NumPy's and CuPy's, PyTorch's, and Python's


class Notes:
    """It copies at most `most_bytes` on the host, and large arrays on a GPU within `room` bytes."""

    def __init__(self, most_bytes: int, room: int) -> None:
        self.unknown: str | None = None
        """Why a call could change something that this does not show, if it could."""
        self._left, self._room_left = most_bytes, room
        self._mutable = False
        self._aside = False  # whether the walk has come to what the code does not use
        self._waiting: collections.deque[Any] = collections.deque()
        self._seen: dict[int, Any] = {}
        # By the holder's id. Each keeps its holder alive, so that no other takes that id.
        self._entries: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._contents: dict[int, tuple[Contents, Any]] = {}
        self._arrays: list[Any] = []  # that can be written, whether or not they were read
        self._weights: list[Any] = []  # whose writes are only counted
        self._layers: list[Any] = []  # of PyTorch's own
        self._risks: dict[str, frozenset[str]] = {}  # doubts, if the code names these attributes
        # What counts only if the code names an attribute, by that name.
        self._behind: dict[str, list[Any]] = collections.defaultdict(list)

    def _doubt(self, reason: str) -> None:
        if not self._aside:
            self.unknown = self.unknown or reason

    def _record(
        self, holder: Any, entries: Iterable[tuple[Any, Any]], key: Any = None
    ) -> dict[Any, Any]:
        """Return the entries, unless they are too many. With no `holder` none is ever put back."""
        noted = dict(itertools.islice(entries, MOST_OBJECTS))
        if len(noted) == MOST_OBJECTS:
            self._doubt(TOO_MANY)
            return {}
        self._entries.setdefault(id(holder if key is None else key), (holder, {}))[1].update(noted)
        return noted

    def _note(self, holder: Any, entries: Iterable[tuple[Any, Any]], key: Any = None) -> None:
        self._waiting += self._record(holder, entries, key).values()

    def _read(self, value: Any, contents: Contents) -> None:
        if contents.cost > self._left:
            return self._doubt("too much data to compare")
        self._left -= contents.cost
        self._contents[id(value)] = contents, contents.read()
        return None

    def _array(self, value: Any) -> bool:
        if tensors.is_tensor(value) and value.requires_grad and value.is_leaf:
            self._count_writes(value)
        elif libraries.is_a(value, "torch.nn", "Parameter"):
            self._count_writes(value)
            self._read_if_small(value)
        elif isinstance(value, np.ndarray) and value.dtype.hasobject:
            self._doubt("an array of objects")
        elif tensors.is_tensor(value) and "sparse" in str(value.layout):
            self._entries[id(value)], self._mutable = (None, {0: version_of(value)}), True
        else:
            return self._read_array(value) and self._array_attributes(value)
        return True

    def _read_array(self, value: Any) -> bool:
        if (contents := holders.array_contents(value)) is None:
            return False
        for name in _OWNERS:
            if (owner := getattr(value, name, None)) is not None:
                self._behind[name].append(owner)
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            self._risks["an array that may be unlocked"] = frozenset({"setflags", "writeable"})
            return True
        self._arrays.append(value)
        if leaves.on_gpu(value) and MIB < value.nbytes <= self._room_left:
            self._room_left -= value.nbytes
            contents = holders.contents_in_place(value)
        self._read(value, contents)
        return True

    def _array_attributes(self, array: Any, is_table: bool = False) -> bool:
        """Of a library's private ones, only a mask counts. A unit leads far, to no purpose."""
        if tensors.is_tensor(array) and array.grad_fn is not None:
            self._risks["a tensor that leads to weights"] = frozenset({"backward"})
        is_users = not code.is_library(type(array).__module__)
        self._waiting += [type(array)] * is_users
        attributes = getattr(array, "__dict__", None)
        if isinstance(attributes, dict) and not leaves.is_numba(array):
            names = (name for name in attributes if name == "_mask" or not name.startswith("_"))
            kept = attributes if is_users and not is_table else names
            self._note(attributes, [(name, attributes[name]) for name in kept])
        return True

    def _table(self, table: Any) -> bool:
        if (contents := holders.table_contents(table)) is None:
            return False
        self._read(table, contents)
        if id(table) in self._contents:
            columns = table.to_frame() if table.ndim == 1 else table
            cells = columns.loc[:, (columns.dtypes == "O").to_numpy()].to_numpy().flat
            self._waiting += [cell for cell in cells if type(cell) not in (str, float)]
        self._waiting.append(table.attrs or None)
        return self._array_attributes(table, is_table=True)

    def _read_weights(self, weights: list[Any], all_of_them: bool) -> None:
        for tensor in weights:
            contents = holders.array_contents(tensor) if tensors.is_plain(tensor) else None
            if contents and (all_of_them or contents.cost <= self._left):
                self._read(tensor, contents)

    def _named_weights(self, names: Set[str]) -> list[Any]:
        """Code that names a buffer may write to it uncounted, as through NumPy or `batch_norm`."""
        kinds = ("_buffers", "_parameters") if "data" in names else ("_buffers",)
        tables = (getattr(layer, kind) for layer in self._layers for kind in kinds)
        named = {id(table[name]) for table in tables for name in table if name in names}
        return [tensor for tensor in self._weights if id(tensor) in named]

    def _layer(self, layer: Any, module: str) -> None:
        """PyTorch's own layers write only by its own operations, so nothing need be downloaded."""
        weights = []
        # guard: global-hooks-are-followed
        self._waiting += planted.global_hooks()
        if module.startswith("torch.nn."):
            self._layers.append(layer)
            weights = [*layer._buffers.values(), *layer._parameters.values()]
        elif libraries.is_a(layer, "torch.jit", "RecursiveScriptModule"):
            # guard: scripts-attributes-are-state
            self._note(None, libraries.script_attributes(layer).items(), key=layer)
            weights = list(layer.parameters(recurse=False))
        for tensor in filter(tensors.is_tensor, weights):
            if not tensor.is_inference() and id(tensor) not in self._seen:
                self._seen[id(tensor)] = tensor
                self._count_writes(tensor)

    def _count_writes(self, tensor: Any) -> None:
        """Weights are many, and PyTorch counts the writes to them."""
        self._weights.append(tensor)
        self._waiting += (tensor._backward_hooks or {}).values()
        grad = tensor.grad if tensor.is_leaf else None
        marks = (version_of(tensor), tensor.data_ptr(), grad is None or version_of(grad), id(grad))
        self._entries[id(tensor)], self._mutable = (None, dict(enumerate(marks))), True

    def _read_if_small(self, parameter: Any) -> None:
        """A frozen parameter may serve as a counter, and be written through `data`, uncounted."""
        if parameter.nbytes <= 4096 and (contents := holders.array_contents(parameter)):
            self._read(parameter, contents)


def version_of(tensor: Any) -> int | None:
    return None if tensor.is_inference() else int(tensor._version)
