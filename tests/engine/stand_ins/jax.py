"""JAX has one stream of its own, and lets go of a kernel's arguments once that is queued."""

from types import SimpleNamespace

import numpy as np
from engine.stand_ins.base import Array, Framework


class Device:
    platform, local_hardware_id = "gpu", 0


class JaxArray(Array):
    @property
    def __cuda_array_interface__(self):
        """It takes no hold on the buffer, and is missing for the types that NumPy lacks."""
        if self.dtype.kind not in "biufc":
            raise AttributeError("__cuda_array_interface__")
        self._context.synchronize(self._stream)
        return {"data": (self.memory, True), "strides": None, "stream": None}

    def __array__(self, dtype=None, copy=None):
        return self.get() if self.size else np.empty(self.shape, self.dtype)

    def devices(self):
        return set(self.framework.local_devices())

    def donated(self):
        """Give the memory to a new array, as a function with `donate_argnums` does."""
        return self.over(vars(self).pop("memory"))


class Jax(Framework):
    def __init__(self, context):
        super().__init__(context, JaxArray)
        self.Array, self._stream, self._devices = self.kind, self.new_stream(), [Device()]
        self.numpy = SimpleNamespace(
            copy=JaxArray.copy, zeros=lambda shape, dtype, device: self.Array(shape, dtype)
        )
        self.dlpack = SimpleNamespace(from_dlpack=self.from_dlpack)
        self.x64 = True
        self.dtypes = SimpleNamespace(
            canonicalize_dtype=lambda dtype: dtype if self.x64 else np.dtype(f"{dtype.kind}4")
        )

    def jit(self, function):
        return function

    def current_stream(self, device=None):
        return self._stream

    def local_devices(self, backend="gpu"):
        return self._devices
