"""JAX, on CuPy's memory. JAX computes on a stream of its own, which DLPack orders by events."""

from typing import Any

import cupy
import jax
import jax.dlpack
import numpy as np

from gapless._core.errors import DeviceError
from gapless._devices.gpu import Gpu
from gapless._frameworks.cupy import CupyAdapter
from gapless._frameworks.foreign import jax_copy


class JaxAdapter(CupyAdapter):
    xp = jax.numpy

    def __init__(self, device: Gpu) -> None:
        super().__init__(device)
        try:
            cards = {card.local_hardware_id: card for card in jax.local_devices(backend="gpu")}
            self._card = cards[device.ordinal]
        except (RuntimeError, KeyError) as error:
            raise DeviceError(
                f"JAX {jax.__version__} cannot use {device.name} ({error}). Install its CUDA "
                'plugin, as with pip install "jax[cuda13]", or pass another using.'
            ) from error

    def expose(self, block: Any) -> Any:
        narrowed = jax.dtypes.canonicalize_dtype(block.dtype)
        if narrowed != block.dtype:
            raise TypeError(
                f"JAX would turn an array of {block.dtype} into {narrowed} without a word. Convert "
                'it first, for one in before, or call jax.config.update("jax_enable_x64", True).'
            )
        if block.size == 0:
            return jax.numpy.zeros(block.shape, block.dtype, device=self._card)
        # JAX takes only compact, aligned memory, which a part of a block need not be.
        if type(block) is cupy.ndarray and (block.data.ptr % 16 or not block.flags.c_contiguous):
            block = self.snapshot(block)
        # JAX lets go of foreign memory once its kernels are queued, and CuPy would reuse it before
        # they have run. So `fn` gets a copy in JAX's own memory, which it may also keep or donate.
        # guard: jax-gets-copy-of-block
        array = jax_copy(jax)(jax.dlpack.from_dlpack(block))
        # This makes the current stream, and so the block's next life, wait for that copy.
        # guard: blocks-next-life-waits-for-jax
        cupy.from_dlpack(array)
        return array

    def adopt(self, leaf: Any) -> Any | None:
        if not isinstance(leaf, jax.Array) or not isinstance(leaf.dtype, np.dtype):
            return super().adopt(leaf)
        if leaf.size and leaf.devices() == {self._card}:
            return None  # it is borrowed, as under any other framework
        return cupy.asarray(np.asarray(leaf))
