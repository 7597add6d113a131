"""A stand-in for CuPy on the simulated card, so that the paths which only a GPU takes run here.

Unlike NumPy on `sim`, whose kernels the host plays at once, its kernels are queued. They are all
copies, so the simulator's clocks see every access, and a missing wait is a race on any schedule.
"""

import contextlib
import importlib.util
import math
import sys
import threading
import types
from types import SimpleNamespace

import numpy as np
import pytest

import gapless as gl
from gapless._devices import choice
from gapless._devices.gpu import Gpu
from gapless._native import Driver, SimMemory, Stream, Transfer


class Card:
    """What a test needs of the stand-in. `ndarray`, `asarray` and `cuda` are CuPy's own names."""

    def __init__(self):
        self.gpu = Gpu("cuda", Driver.sim(), 0)
        self.context, self._current = self.gpu.context, threading.local()
        self.legacy = self._stream(None)
        self.ndarray = type("ndarray", (Array,), {"card": self})
        self.cuda = SimpleNamespace(
            runtime=SimpleNamespace(getDevice=lambda: 0),
            get_current_stream=lambda ordinal=0: getattr(self._current, "stream", self.legacy),
        )

    def new_stream(self):
        return self._stream(Stream(self.context))

    @contextlib.contextmanager
    def on(self, stream):
        previous, self._current.stream = self.cuda.get_current_stream(), stream
        try:
            yield
        finally:
            self._current.stream = previous

    def asarray(self, foreign):
        return foreign.__cuda_array_interface__

    def array(self, values):
        array = self.ndarray(values.shape, values.dtype)
        assert self.context.send(values.copy(), array.data.ptr, self.cuda.get_current_stream().ptr)
        return array

    def _stream(self, owner):
        ptr = owner.handle if owner else 0
        return SimpleNamespace(
            ptr=ptr, owner=owner, synchronize=lambda: self.context.synchronize(ptr)
        )


class Array:
    card: Card
    flags, device = SimpleNamespace(c_contiguous=True), contextlib.nullcontext()

    def __init__(self, shape, dtype):
        self.shape, self.dtype, self.size = shape, np.dtype(dtype), math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize
        self._memory = SimMemory(self.card.context, self.nbytes, self._stream)
        self.data = SimpleNamespace(ptr=np.frombuffer(self._memory, "u1").ctypes.data, device_id=0)

    @property
    def _stream(self):
        return self.card.cuda.get_current_stream().ptr

    def assign(self, other):
        self.card.context.copy(self.data.ptr, other.data.ptr, self.nbytes, self._stream)
        return self

    def copy(self, order="C"):
        return type(self)(self.shape, self.dtype).assign(self)

    def get(self):
        values = np.empty(self.shape, self.dtype)
        self.card.context.receive(values, self.data.ptr, self._stream)
        return values


@pytest.fixture
def card(monkeypatch):
    card, module = Card(), types.ModuleType("cupy")
    vars(module).update(ndarray=card.ndarray, asarray=card.asarray, cuda=card.cuda)
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.delitem(sys.modules, "numba.cuda", raising=False)
    monkeypatch.setitem(choice._devices, "sim:0", card.gpu)
    monkeypatch.setenv("GAPLESS_DEVICE", "sim:0")
    # The real adapter, from a module of its own that sees the stand-in.
    spec = importlib.util.find_spec("gapless._frameworks.cupy")
    adapter = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(adapter)
    classes = {("cuda", "cupy"): adapter.CupyAdapter}
    monkeypatch.setattr("gapless._frameworks.choice._classes", classes)
    yield card
    while Transfer.sweep():  # or they would end during a later test, amid its count of leaks
        pass
    gl.release()
