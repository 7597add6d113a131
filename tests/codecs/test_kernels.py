"""The kernels compile without a GPU, and a missing compiler or library is a reason, not a fault."""

import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from gapless._codecs import host, kernels, libraries, nvcomp
from gapless._codecs.coding import Bitshuffle, Coding, Zstd
from gapless._devices import nvrtc
from gapless._devices.choice import choose


@pytest.mark.slow
def test_the_kernels_are_compiled_by_nvrtc(monkeypatch):
    pytest.importorskip("cuda.core")
    monkeypatch.setenv("GAPLESS_CACHE", "")
    cubin = kernels.build((9, 0))
    assert cubin.startswith(b"\x7fELF")
    assert b"gapless_decode_blocks" in cubin


def test_a_second_reader_gets_the_compiler_only_once_it_has_loaded(monkeypatch):
    module, halfway, go_on = types.ModuleType("core"), threading.Event(), threading.Event()

    def load(*_):
        if not halfway.is_set():
            halfway.set()
            go_on.wait(10)
            module.Program = object
        return module

    monkeypatch.setattr(nvrtc, "require", load)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(nvrtc.cuda_module, "core", "Decoding")
        halfway.wait(10)
        second = pool.submit(lambda: nvrtc.cuda_module("core", "Decoding").Program)
        wait([second], 0.1)  # long enough to fail, if it does not wait
        go_on.set()
    assert second.result() is object


def test_without_the_compiler_the_reason_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    monkeypatch.setattr(kernels, "_load", kernels._load.__wrapped__)
    card = types.SimpleNamespace(kind="cuda", context=choose("sim").context, ordinal=0)
    assert "gapless[cu13]" in kernels.lacking(card)


def test_without_imagecodecs_only_lz4_is_taken(monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecodecs._zstd", None)
    monkeypatch.setattr(libraries, "_load", libraries._load.__wrapped__)
    assert "pip install imagecodecs" in host.obstacle(Coding((8,), np.dtype("u2"), (Zstd(),)))
    assert host.obstacle(Coding((8,), np.dtype("u2"), (Bitshuffle(2),))) is None


def test_nvcomp_takes_streams_at_any_address():
    pytest.importorskip("nvidia.libnvcomp")
    assert nvcomp.alignment() == 1
