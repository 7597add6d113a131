"""Whether a call has changed anything that it can reach."""

import collections
import dataclasses
import functools
import importlib
import io
import logging
import queue
import random
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy import save
from scipy import ndimage

from gapless._frameworks import holders
from gapless._frameworks.state import Change, Snapshot

CALLS = 0
SETTINGS = types.ModuleType("settings")
SETTINGS.calls = 0


def counts_in_a_global():
    global CALLS
    CALLS += 1


def counts_in_a_module():
    SETTINGS.calls += 1


def counts_in_a_default(calls=[0]):  # noqa: B006
    calls[0] += 1


def counts_on_itself():
    counts_on_itself.calls += 1


counts_on_itself.calls = 0


class Counter:
    shared = 0

    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1

    @classmethod
    def count(cls):
        cls.shared += 1


@dataclasses.dataclass(slots=True)
class Slotted:
    calls: int = 0

    def count(self):
        self.calls += 1


def adding_to(array):
    return lambda: array.__iadd__(1)


def training():
    net = torch.nn.Linear(2, 2)
    return lambda: net(torch.ones(2)).sum().backward()


@pytest.fixture(autouse=True)
def _without_cupy(monkeypatch):
    """Once it is imported, any attribute called `random` may be its generator."""
    monkeypatch.delitem(sys.modules, "cupy", raising=False)


def change_by(fn, **options):
    before = Snapshot(fn, **options)
    fn()
    assert before.unknown is None
    return before.change_to(before.again())


RESTORABLE = [
    counts_in_a_global,
    counts_in_a_module,
    counts_in_a_default,
    counts_on_itself,
    lambda: [counts_in_a_global() for _ in "a"],
    torch.no_grad()(counts_in_a_global),
    Counter(),
    Counter.count,
    Slotted().count,
    functools.partial(collections.Counter(a=1).update, "a"),
    collections.deque([1, 2]).rotate,
    bytearray(b"ab").reverse,
    adding_to(np.zeros((4, 4))[::2]),
    adding_to(torch.zeros(2, dtype=torch.bfloat16)),
    np.random.default_rng(0).random,
    np.random.RandomState(0).normal,
    random.Random(0).random,
    lambda: random.random(),
    lambda: np.random.random(),
    lambda: torch.rand(1),
    functools.partial(torch.rand, 1, generator=torch.Generator()),
]
NORMALISING = functools.partial(torch.nn.BatchNorm1d(2), torch.eye(2))


@pytest.mark.parametrize("fn", [*RESTORABLE, NORMALISING, training()])
def test_state_is_seen_to_change_on_every_call(fn):
    assert min(change_by(fn), change_by(fn)) > Change.GROWN


@pytest.mark.parametrize("fn", RESTORABLE)
def test_a_change_can_be_undone(fn):
    before = Snapshot(fn)
    fn()
    before.restore(before.again())
    assert before.change_to(before.again()) is Change.NONE


KERNEL = np.ones(3)
NET = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Dropout()).eval()


@pytest.mark.parametrize(
    "fn",
    [
        lambda: ndimage.convolve1d(KERNEL, KERNEL),
        lambda: np.random.default_rng(0).random(),
        lambda: NET(torch.eye(2)),
        lambda: SETTINGS.calls + CALLS,
        functools.partial(np.vectorize(lambda a: a + 1), KERNEL),
        functools.partial(np.sum, KERNEL),
        functools.cache(lambda: KERNEL * 2),
    ],
)
def test_to_read_is_no_change(fn):
    fn()
    assert change_by(fn) is Change.NONE


def test_a_cache_grows_once():
    model, plans = None, {}

    def fn():
        nonlocal model
        model = model or Counter()
        plans.setdefault(8, np.ones(8))

    assert [change_by(fn), change_by(fn)] == [Change.GROWN, Change.NONE]


def test_the_libraries_generators_can_be_left_out():
    draw = np.random.random
    assert change_by(lambda: draw() + random.random(), shared=False) is Change.NONE
    assert change_by(np.random.default_rng(0).random, shared=False) is Change.DRAWN


def test_a_draw_may_be_cupys_once_that_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", types.ModuleType("cupy"))
    assert Snapshot(lambda xp: xp.random.rand()).unknown == "a generator of CuPy's"


def imports_inside():
    import os

    os.remove("a")


@pytest.mark.parametrize(
    "fn",
    [
        lambda: print(),
        lambda: sys.stderr.flush(),
        lambda: np.save("a", 1),
        lambda: save("a", 1),
        lambda: logging.info(""),
        imports_inside,
        logging.getLogger("a").info,
        Path("a").touch,
        io.StringIO().write,
        queue.Queue().put,
        queue.SimpleQueue().put,
        iter(range(9)).__next__,
        adding_to(np.zeros(5_000_000)),
        list(range(100_000)).pop,
    ],
)
def test_what_cannot_be_seen_is_unknown(fn):
    assert Snapshot(fn).unknown


def test_only_a_function_with_nothing_to_change_is_inert():
    assert Snapshot(lambda a: np.sqrt(a) * CALLS, shared=False).inert
    assert not any(Snapshot(fn, shared=False).inert for fn in RESTORABLE)


def test_a_function_that_is_compiled_for_each_shape_is_told():
    jax = pytest.importorskip("jax")
    compiled = jax.jit(lambda a: a * 2)
    state = Snapshot(lambda a: compiled(a))
    assert (state.compiled, state.unknown, Snapshot(NET).compiled) == (True, None, False)


def test_numbas_hidden_state_is_unknown():
    numba = pytest.importorskip("numba")

    @numba.experimental.jitclass([("calls", numba.int64)])
    class Native:
        def __init__(self):
            self.calls = 0

    assert Snapshot(Native()).unknown
    assert Snapshot(numba.njit(lambda: np.random.random())).unknown
    assert Snapshot(numba.njit(lambda a: np.sqrt(a))).unknown is None


def test_a_package_is_a_library_in_whichever_folder_it_was_installed(tmp_path, monkeypatch):
    (tmp_path / "installed-1.dist-info").mkdir()
    (tmp_path / "installed-1.dist-info/RECORD").write_text("installed.py,sha256=0,1\n")
    monkeypatch.syspath_prepend(tmp_path)
    seen = {}
    for name in ("installed", "beside_it"):
        (tmp_path / f"{name}.py").write_text("def double(x):\n    return x * eval('2')\n")
        importlib.invalidate_caches()
        seen[name] = Snapshot(importlib.import_module(name).double).unknown
        del sys.modules[name]
    assert seen == {"installed": None, "beside_it": "eval"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
def test_a_copy_on_the_tensors_own_device_shows_a_change_and_undoes_it(dtype):
    tensor = torch.tensor([[0, 1, float("nan")], [1, 0, 0]]).to(dtype).T
    contents, shown = holders.contents_in_place(tensor), repr(tensor)
    saved = contents.read()
    assert contents.read() == saved
    tensor[1, 1] = 1
    assert contents.read() != saved
    contents.write(saved)
    assert repr(tensor) == shown
