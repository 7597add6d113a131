"""The real adapters, on the simulated card, over stand-ins for their frameworks."""

import functools
import importlib.util
import sys
from pathlib import Path

import pytest
from engine.stand_ins.cupy import Cupy
from engine.stand_ins.jax import Jax
from engine.stand_ins.numba import Numba
from engine.stand_ins.torch import Torch

import gapless as gl
from gapless._devices import choice
from gapless._devices.gpu import Gpu
from gapless._frameworks import choice as frameworks
from gapless._frameworks import tensors
from gapless._native import Driver, Transfer


def install(monkeypatch, name, stand_in, *aliases):
    for module in (name, *aliases):
        monkeypatch.setitem(sys.modules, module, stand_in)
    # The adapter comes from a module of its own, which sees the stand-in.
    spec = importlib.util.spec_from_file_location(
        f"gapless._frameworks.{name}", Path(frameworks.__file__).with_name(f"{name}.py")
    )
    adapter = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(adapter)
    monkeypatch.setitem(sys.modules, spec.name, adapter)
    frameworks._classes["cuda", name] = getattr(adapter, f"{name.title()}Adapter")
    return stand_in


@pytest.fixture
def card(monkeypatch):
    """CuPy."""
    gpu = Gpu("cuda", Driver.sim(), 0)
    monkeypatch.delitem(sys.modules, "numba.cuda", raising=False)
    monkeypatch.setitem(choice._devices, "sim:0", gpu)
    monkeypatch.setenv("GAPLESS_DEVICE", "sim:0")
    monkeypatch.setattr(frameworks, "_classes", {})
    yield install(monkeypatch, "cupy", Cupy(gpu.context))
    while Transfer.sweep():  # or they would end during a later test, amid its count of leaks
        pass
    gl.release()


@pytest.fixture
def torch(card, monkeypatch):
    monkeypatch.setattr(tensors, "torch_dtype", functools.cache(tensors.torch_dtype.__wrapped__))
    return install(monkeypatch, "torch", Torch(card.context))


@pytest.fixture
def jax(card, monkeypatch):
    return install(monkeypatch, "jax", Jax(card.context), "jax.dlpack")


@pytest.fixture
def numba(card, monkeypatch):
    aliases = ("numba.cuda", "numba.cuda.cudadrv.devicearray")
    return install(monkeypatch, "numba", Numba(card.context), *aliases)
