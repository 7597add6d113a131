"""`numba.cuda`. Its kernels go to the legacy stream, and its streams do not own their handles."""

import contextlib
from types import SimpleNamespace

import numpy as np
from engine.stand_ins.base import Array, Framework


class DeviceNDArray(Array):
    gpu_data = SimpleNamespace(context=SimpleNamespace(device=SimpleNamespace(id=0)))
    copy_to_device = Array.assign

    @property
    def __cuda_array_interface__(self):
        return {"data": self.memory, "strides": None, "stream": None}


class Numba(Framework):
    gpus = (contextlib.nullcontext(),)

    def __init__(self, context):
        super().__init__(context, DeviceNDArray)
        self.DeviceNDArray, self.cuda = self.kind, self
        self.awaited = []
        """The streams for which a launch would have waited on the host."""

    def default_stream(self):
        return self.legacy

    def external_stream(self, ptr):
        return SimpleNamespace(ptr=ptr)

    def device_array_like(self, array):
        return self.DeviceNDArray(array.shape, array.dtype)

    def from_cuda_array_interface(self, description, owner=None, sync=True):
        if description["stream"] is not None:
            self.awaited.append(description["stream"])
        # An address keeps nothing alive: only the owner does.
        bare = SimpleNamespace(__array_interface__=description["data"].__array_interface__)
        array = self.DeviceNDArray.over(np.asarray(bare))
        array.owner = owner
        return array
