"""State that lies in an installed package, or that the user has put into a library."""

import builtins
import importlib
import sys
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from api.test_cut import X, run
from numpy.random import normal

import gapless as gl

LAB = """
import functools
import numpy as np

rows, counts, rng, GAINS = 0, [], np.random.default_rng(0), {"high": 2}


def in_a_global(x):
    global rows
    rows += len(x)
    return x * 2


def in_a_list(x):
    counts.append(len(x))
    return x * 2


def through_a_helper(x):
    return in_a_global(x)


@functools.wraps(np.negative)
def through_a_sibling(x):
    from . import tally

    return tally.add(x)


def in_a_default(x, seen=[]):
    seen.append(len(x))
    return x * 2


class Step:
    rows = 0

    def __call__(self, x):
        Step.rows += len(x)
        return x * 2


def noisy(x):
    return x + rng.normal(size=x.shape)


def logged(x, path):
    with open(path, "a") as file:
        print(len(x), file=file)
    return x * 2


def centred(x):
    print("centring")
    return GAINS["high"] * (x - x.mean(0))
"""
TALLY = """
rows = 0


def add(x):
    global rows
    rows += len(x)
    return x * 2
"""


@pytest.fixture(params=["installed", "own"])
def lab(request, tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/__init__.py").write_text(LAB)
    (tmp_path / "lab/tally.py").write_text(TALLY)
    if request.param == "installed":
        (tmp_path / "lab-1.dist-info").mkdir()
        (tmp_path / "lab-1.dist-info/RECORD").write_text("lab/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("lab.tally")
    yield sys.modules["lab"]
    del sys.modules["lab"], sys.modules["lab.tally"]


KEPT = {
    "global": (lambda lab: lab.in_a_global, lambda lab: lab.rows),
    "by its module": (lambda lab: lambda x: lab.in_a_global(x), lambda lab: lab.rows),
    "list": (lambda lab: lab.in_a_list, lambda lab: sum(lab.counts)),
    "helper": (lambda lab: lab.through_a_helper, lambda lab: lab.rows),
    "sibling": (lambda lab: lab.through_a_sibling, lambda lab: lab.tally.rows),
    "default": (lambda lab: lab.in_a_default, lambda lab: sum(lab.in_a_default.__defaults__[0])),
    "class": (lambda lab: lab.Step(), lambda lab: lab.Step.rows),
}


@pytest.mark.parametrize("use", ["fn", "in place", "before"])
@pytest.mark.parametrize("name", KEPT)
def test_a_packages_state_counts_each_row_once(lab, name, use):
    (make, total), x = KEPT[name], X.copy()
    if use == "before":
        y = run(lambda x: x, x, before=make(lab), device="cpu")
    else:
        y = run(make(lab), x, out=x if use == "in place" else None, device="cpu")
    assert total(lab) == len(X)
    assert np.array_equal(y, X * 2)


def test_a_packages_generator_gives_the_loops_numbers(lab):
    expected = X + np.random.default_rng(0).normal(size=X.shape)
    assert np.array_equal(run(lab.noisy, device="cpu"), expected)


def test_a_package_writes_a_line_for_each_chunk(lab, tmp_path):
    path = str(tmp_path / "log")
    run(lambda x: lab.logged(x, path), device="cpu")
    assert np.loadtxt(path).sum() == len(X)


def test_a_package_that_only_reads_and_prints_is_checked(lab, capsys):
    with pytest.raises(gl.CutError):
        run(lab.centred, device="cpu")
    assert capsys.readouterr().out.count("centring") <= 2


def test_a_variable_in_a_library_counts_each_row_once(monkeypatch):
    monkeypatch.setattr(np, "rows_seen", 0, raising=False)
    monkeypatch.setattr(builtins, "lengths_seen", [], raising=False)

    def fn(x):
        np.rows_seen += len(x)
        return x * 2

    run(fn, device="cpu")
    run(lambda x: (lengths_seen.append(len(x)), x * 2)[1], device="cpu")  # noqa: F821
    assert np.rows_seen == sum(builtins.lengths_seen) == len(X)


def test_so_does_an_accessor(monkeypatch):
    counts = []
    monkeypatch.setattr(pd.DataFrame, "_accessors", set())
    monkeypatch.setattr(pd.DataFrame, "tally", None, raising=False)
    del pd.DataFrame.tally

    @pd.api.extensions.register_dataframe_accessor("tally")
    class Tally:
        def __init__(self, table):
            self._table = table

        def doubled(self):
            counts.append(len(self._table))
            return self._table.to_numpy() * 2

    run(lambda x: pd.DataFrame(x).tally.doubled(), device="cpu")
    assert sum(counts) == len(X)


def test_and_a_hook_on_all_modules():
    counts, layer = [], torch.nn.Identity()
    register = torch.nn.modules.module.register_module_forward_hook
    with register(lambda _, __, y: counts.append(len(y))):
        run(lambda x: layer(x) * 2, device="cpu")
    assert sum(counts) == len(X)


@pytest.mark.parametrize("make", [np.random.SeedSequence, np.random.default_rng])
def test_each_chunk_gets_the_next_child_of_a_seed(make):
    def noise_from(parent):
        return lambda x: x + np.random.default_rng(parent.spawn(1)[0]).normal(size=x.shape)

    expected = gl.map(noise_from(make(0)), X, chunk=600, device="cpu")
    assert np.array_equal(run(noise_from(make(0)), device="cpu"), expected)


def test_numbas_generator_gives_the_loops_numbers():
    numba = pytest.importorskip("numba")
    seed = numba.njit(lambda: np.random.seed(0))
    noisy = numba.njit(lambda x: x + np.array([normal(0.0, 1.0) for _ in x]).reshape(-1, 1))
    seed()
    expected = noisy(X)
    seed()
    assert np.array_equal(run(noisy, device="cpu"), expected)


def test_a_lock_that_fn_hands_on_is_taken_once_for_each_chunk():
    busy = threading.Lock()

    def fn(x):
        assert busy.acquire(timeout=10)
        return x * 2

    y = run(fn, after=lambda y: (busy.release(), y)[1], device="cpu")
    assert np.array_equal(y, X * 2)
    assert not busy.locked()
