"""Hashes of Python objects, by what they hold and not by where it lies in memory."""

import hashlib
import io
import pickle
import sys
from typing import Any

from gapless._frameworks import tensors

_UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError)


def digest(value: Any) -> str:
    """Return a hash that is the same in another process, wherever that can be had."""
    try:
        return _hash(value, frozenset())
    except (*_UNPICKLABLE, RuntimeError):
        # guard: object-without-a-steady-hash-is-still-compared
        return plain_digest(value)


def plain_digest(value: Any) -> str:
    """Return the hash of its pickle, which earlier journals hold, or else its type's name."""
    try:
        state = sorted(map(repr, value)) if isinstance(value, set | frozenset) else value
        return hashlib.sha256(pickle.dumps(state, protocol=5)).hexdigest()
    except _UNPICKLABLE:
        return type(value).__qualname__


def _hash(value: Any, sets: frozenset[int]) -> str:
    _SteadyPickler(pickled := io.BytesIO(), sets).dump(value)
    return hashlib.sha256(pickled.getbuffer()).hexdigest()


class _SteadyPickler(pickle.Pickler):
    """Its pickles are never loaded, so a value's content may stand for the value."""

    def __init__(self, file: io.BytesIO, sets: frozenset[int]) -> None:
        """`sets` are those within which the value was found."""
        super().__init__(file, protocol=5)
        self._sets, self._torch = sets, tensors.imported()
        self._tree = getattr(sys.modules.get("scipy.spatial"), "cKDTree", ())

    def persistent_id(self, value: Any) -> Any:
        content: Any
        if isinstance(value, set | frozenset):  # its order follows the process's hashes
            if id(value) in self._sets:
                raise pickle.PicklingError("a set holds itself")
            content = sorted(_hash(member, self._sets | {id(value)}) for member in value)
        elif isinstance(value, self._tree):  # its nodes hold pointers
            content = [getattr(value, name) for name in ("data", "indices", "leafsize", "boxsize")]
        elif self._is_dense_tensor(value):  # its storage is named by its address
            numbers = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
            numbers = numbers.clone(memory_format=self._torch.contiguous_format)
            octets = hashlib.sha256(numbers.view(self._torch.uint8).numpy()).digest()
            content = str(value.dtype), tuple(value.shape), octets
        else:
            return None
        return type(value).__qualname__, content, getattr(value, "__dict__", None)

    def _is_dense_tensor(self, value: Any) -> bool:
        """Other kinds are pickled as dense ones, or as they are."""
        torch = self._torch
        if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
            return False
        is_special = value.is_quantized or value.is_meta or value.is_nested
        return value.layout == torch.strided and not is_special
