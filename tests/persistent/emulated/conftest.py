"""The code for a real card, run without one.

The simulator gives the context, the streams and the memory. `Bindings` stands in for cuda-bindings,
libcuda.cpp for the launch, and host threads run the kernel's own source. A process cannot unload
that libcuda, so ../test_card.py runs these tests in one of their own.
"""

import _ctypes
import ctypes
import itertools
import subprocess
import types

import pytest
from persistent import on_threads
from support import ROOT

from gapless._devices.choice import choose
from gapless._native import Driver, Sim
from gapless._persistent import card, compiler, kernel, lifetime, modules

INVALID_CONTEXT = 201
# What Numba would make of `sums`. It also fails on a negative number, and after a -2 it first waits
# for a 0 at the address that follows.
SUMS = """
  auto *x = (long*)(inbox + %d), *y = (long*)(outbox + %d), *total = (long*)(memory + %d);
  while (x[0] == -2 && *(volatile long*)x[1]) usleep(100);
  if (x[0] < 0) return 1;
  for (int i = gapless::rank(); i < 2; i += gapless::size()) y[i] = total[i] += x[i];
  return 0;
"""


class Bindings:
    """What card.py uses of cuda.bindings.driver."""

    def __init__(self, libcuda, folder):
        self.libcuda, self.modules, self.stalls = libcuda, {}, []
        self.lost = ctypes.c_int.in_dll(libcuda, "lost")
        self._paths = (folder / f"{number}.so" for number in itertools.count())
        self.attributes = {
            "COMPUTE_CAPABILITY_MAJOR": 9, "COMPUTE_CAPABILITY_MINOR": 0, "KERNEL_EXEC_TIMEOUT": 0,
            "MULTIPROCESSOR_COUNT": 2, "COOPERATIVE_LAUNCH": 1,
        }  # fmt: skip
        self.CUdevice_attribute = types.SimpleNamespace(
            **{f"CU_DEVICE_ATTRIBUTE_{name}": name for name in self.attributes}
        )
        self.left, self.status = 0, 0  # a fault, like libcuda's

    def cuDeviceGet(self, ordinal):
        return self._status(needs_context=False), ordinal

    def cuDeviceGetAttribute(self, name, ordinal):
        return self._status(needs_context=False), self.attributes[name]

    def cuMemHostGetDevicePointer(self, address, flags):
        return self._status(), address

    def cuModuleLoadData(self, image):
        if status := self._status():
            return status, None
        self._wait_for_the_device("cuModuleLoadData")
        # Each module has variables of its own, which a library has only under a name of its own.
        (path := next(self._paths)).write_bytes(image)
        library = ctypes.CDLL(path)
        path.unlink()
        self.modules[library._handle] = library
        return 0, library._handle

    def cuModuleGetFunction(self, module, name):
        grid = self.modules[module][f"{name.decode()}_grid"]
        return self._status(), ctypes.cast(grid, ctypes.c_void_p).value

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared):
        return self._status(), 2

    def cuModuleUnload(self, module):
        if Driver.sim().current() is None:
            return (INVALID_CONTEXT,)
        if self._wait_for_the_device("cuModuleUnload"):
            _ctypes.dlclose(self.modules.pop(module)._handle)
        return (0,)

    def _status(self, needs_context=True):
        if needs_context and Driver.sim().current() is None:
            return INVALID_CONTEXT
        self.left -= 1
        return self.lost.value or (self.status if self.left == 0 else 0)

    def _wait_for_the_device(self, call):
        if busy := self.libcuda.running():
            self.stalls.append(call)
        return not busy


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("modules")


@pytest.fixture(scope="session")
def libcuda(folder):
    flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-Isrc", "-Wl,-soname,libcuda.so.1"]
    code = "tests/persistent/emulated/libcuda.cpp"
    subprocess.run(["g++", *flags, code, "-o", folder / "libcuda.so"], cwd=ROOT, check=True)
    library = ctypes.CDLL(folder / "libcuda.so")
    assert ctypes.CDLL("libcuda.so.1")._handle == library._handle, "the real driver came first"
    return library


@pytest.fixture(scope="session")
def build(folder):
    images = {}

    def build(step, layout, capability):
        if (key := repr(layout)) not in images:
            fields = *layout.requests.fields, *layout.answers.fields, layout.state["total"]
            on_threads.build(SUMS % tuple(f.offset for f in fields), layout, folder / "image.so")
            images[key] = (folder / "image.so").read_bytes()
        return images[key]

    return build


@pytest.fixture(scope="session")
def _bindings(libcuda, folder):
    return Bindings(libcuda, folder)


@pytest.fixture(autouse=True)
def cuda(_bindings, build, monkeypatch):
    """Puts every kernel on the emulated card. None may stall the driver or stay behind."""
    monkeypatch.setattr(_bindings, "attributes", dict(_bindings.attributes))
    monkeypatch.setattr(compiler, "cuda_module", lambda name: _bindings)
    monkeypatch.setattr(compiler, "build", build)
    monkeypatch.setattr(
        kernel, "_backend", lambda name, *rest: card.CardBackend(choose(name), *rest)
    )
    monkeypatch.setattr(lifetime, "LONGEST_STAY", 20.0)
    monkeypatch.setattr(modules, "MOST_IDLE", 0)  # so each kernel loads and unloads one
    choose("sim")  # whose own streams stay
    yield _bindings
    stalls, _bindings.stalls = _bindings.stalls, []
    assert (stalls, lifetime._living, Sim.take_races()) == ([], [], "")
