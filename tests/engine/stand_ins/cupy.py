import contextlib
from types import SimpleNamespace

from engine.stand_ins.base import Array, Framework


class CupyArray(Array):
    device = contextlib.nullcontext()
    flags = property(lambda self: self.memory.flags)
    data = property(lambda self: SimpleNamespace(ptr=self.address, device_id=0))

    @property
    def __cuda_array_interface__(self):
        # The memory itself stands for its address. 1 is the legacy stream.
        strides = None if self.flags.c_contiguous else self.memory.strides
        return {"data": self.memory, "strides": strides, "stream": self._stream or 1}


class Cupy(Framework):
    def __init__(self, context):
        super().__init__(context, CupyArray)
        self.ndarray = self.empty = self.kind
        self.cuda = SimpleNamespace(
            runtime=SimpleNamespace(getDevice=lambda: 0), get_current_stream=self.current_stream
        )

    def asarray(self, foreign):
        if hasattr(foreign, "__cuda_array_interface__"):
            return self.ndarray.over(foreign.__cuda_array_interface__["data"])
        return self.array(foreign)

    def from_dlpack(self, foreign):
        return self.ndarray.over(foreign.__dlpack__(self.current_stream().ptr))
