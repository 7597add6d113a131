"""The things that hold state: how to read each, and how to put back what was read."""

import array
import collections
import functools
import sys
from collections.abc import Callable, Iterator
from types import CellType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

from gapless._frameworks import leaves, tensors
from gapless._frameworks.libraries import is_a

ABSENT: Any = object()

# Reading a device array means downloading it, which costs more than a copy on the host.
_DOWNLOAD_COST = 4
_GPU_SPEEDUP = 64  # of a copy and a comparison there


class Contents(NamedTuple):
    """Numbers inside an array or a generator. `read` gives a value that `==` can compare."""

    cost: int  # in bytes copied on the host
    read: Callable[[], Any]
    write: Callable[[Any], Any]


def global_generators() -> Iterator[Any]:
    """Yield the generators behind the libraries' own functions. CuPy's cannot be read."""
    if (random := sys.modules.get("random")) is not None:
        yield random.random.__self__
    if (draw := getattr(sys.modules.get("numpy.random"), "random", None)) is not None:
        yield draw.__self__
    if (torch := tensors.imported()) is not None:
        yield torch.default_generator
        yield from torch.cuda.default_generators


def generator_contents(value: Any) -> Contents | None:
    if is_a(value, "random", "Random") and not is_a(value, "random", "SystemRandom"):
        return Contents(0, value.getstate, value.setstate)
    if is_a(value, "numpy.random", "RandomState"):
        return Contents(0, lambda: _Arrays(value.get_state(False)), lambda s: value.set_state(s.of))
    if is_a(value, "numpy.random", "BitGenerator"):
        return Contents(0, lambda: _Arrays(value.state), lambda s: setattr(value, "state", s.of))
    if is_a(value, "torch", "Generator"):
        return Contents(0, lambda: _Arrays(value.get_state()), lambda s: value.set_state(s.of))
    return None


def array_contents(value: Any) -> Contents | None:
    """Describe an array of any framework that can be written, or a buffer."""
    if isinstance(value, bytearray | array.array | memoryview):
        # Not through a lasting view, which would keep it from growing.
        size = memoryview(value).nbytes
        return Contents(size, lambda: bytes(value), functools.partial(_refill, value))
    if isinstance(value, np.ndarray):
        return _contents(value, value.nbytes, np.asarray, np.copyto)
    if isinstance(value, np.void):  # a record, which may be a view of its table
        return _contents(value, value.nbytes, np.array, _set_record)
    if tensors.is_tensor(value):
        cost = value.nbytes * (1 if value.is_cpu else _DOWNLOAD_COST)
        return _contents(value, cost, lambda t: tensors.as_array(t.detach().cpu()), _set_tensor)
    if leaves.is_cupy(value):
        cost = value.nbytes * _DOWNLOAD_COST
        return _contents(value, cost, lambda a: a.get(), _set_cupy)
    if leaves.is_numba(value):
        cost = value.nbytes * _DOWNLOAD_COST
        return _contents(value, cost, lambda a: a.copy_to_host(), lambda a, b: a.copy_to_device(b))
    return None


def table_contents(value: Any) -> Contents | None:
    """Describe a table or a column of pandas, whose arrays lie in native objects."""
    if not (is_a(value, "pandas", "DataFrame") or is_a(value, "pandas", "Series")):
        return None

    def write(saved: _Table) -> None:
        own = dict(vars(value))
        value.__init__(saved.of.copy())
        vars(value).update({name: own[name] for name in ("_attrs", "_flags")})

    return Contents(8 * value.size, lambda: _Table(value.copy()), write)


def contents_in_place(value: Any) -> Contents:
    """Describe a CuPy array or a tensor whose copies stay on its own device."""
    cost = value.nbytes // _GPU_SPEEDUP
    if tensors.is_tensor(value):
        uint8 = sys.modules["torch"].uint8
        return Contents(
            cost,
            lambda: _Copy(value.detach().reshape(-1).clone(), uint8),
            lambda saved: _copy_into(value, saved.of.reshape(value.shape)),
        )
    return Contents(
        cost,
        lambda: _Copy(value.flatten(), np.uint8),
        lambda saved: value.__setitem__(..., saved.of.reshape(value.shape)),
    )


def slots_of(kind: type) -> list[str]:
    owners = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    members = (item for base in owners for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def put(holder: Any, key: Any, value: Any) -> None:
    """Set an entry of a dict, a cell, or an object's attribute. ABSENT removes it."""
    if isinstance(holder, dict):
        holder.pop(key, None) if value is ABSENT else holder.__setitem__(key, value)
        return
    kind = type if isinstance(holder, type) else CellType if type(holder) is CellType else object
    setter: Any = kind
    setter.__delattr__(holder, key) if value is ABSENT else setter.__setattr__(holder, key, value)


def refill(holder: list[Any] | set[Any] | collections.deque[Any], members: list[Any]) -> None:
    holder.clear()
    holder.update(members) if isinstance(holder, set) else holder.extend(members)


class _Arrays:
    """A generator's state, which holds arrays, in a form that `==` can compare."""

    def __init__(self, state: Any) -> None:
        self.of = state

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Arrays) and _plain(self.of) == _plain(other.of)


class _Table:
    def __init__(self, copy: Any) -> None:
        self.of = copy

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Table) and bool(self.of.equals(other.of))


class _Copy:
    """An array's values in one axis, which `==` compares by their bytes."""

    def __init__(self, values: Any, uint8: Any) -> None:
        self.of, self._bytes = values, values.view(uint8)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Copy) or self._bytes.shape != other._bytes.shape:
            return False
        return bool((self._bytes == other._bytes).all())


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return [_plain(entry) for entry in state.values()]
    return np.asarray(state).tobytes() if hasattr(state, "shape") else state


def _contents(
    value: Any, cost: int, get: Callable[[Any], Any], set_: Callable[[Any, Any], Any]
) -> Contents:
    def write(saved: bytes) -> None:
        now = get(value)
        set_(value, np.frombuffer(saved, now.dtype).reshape(now.shape).copy())

    return Contents(cost, lambda: get(value).tobytes(), write)


def _refill(buffer: Any, saved: bytes) -> None:
    if isinstance(buffer, memoryview):
        buffer.cast("B")[:] = saved
    else:
        buffer[:] = saved if isinstance(buffer, bytearray) else array.array(buffer.typecode, saved)


def _set_record(record: Any, values: Any) -> None:
    for name in record.dtype.names or ():
        record[name] = values[name]


def _set_tensor(tensor: Any, values: Any) -> None:
    _copy_into(tensor, tensors.as_tensor(values))


def _copy_into(tensor: Any, source: Any) -> None:
    with sys.modules["torch"].inference_mode(tensor.is_inference()):
        tensor.detach().copy_(source)


def _set_cupy(target: Any, values: Any) -> None:
    target[...] = sys.modules["cupy"].asarray(values)
