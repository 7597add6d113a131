"""`resume` knows a whole object by what it holds, in whichever process it was made."""

import argparse
import hashlib
import json
import pickle

import numpy as np
import pytest
from support import run_quietly

import gapless as gl

PROGRAM = """
    import argparse, functools, os, sys
    import numpy as np, scipy.spatial, torch
    import gapless as gl

    class Predictor:
        def __init__(self, net):
            self.net = net

    def objects(n):
        torch.manual_seed(n)
        points = np.arange(600.0).reshape(200, 3) + n
        return {
            "holder": Predictor(torch.nn.Linear(3, 3).to(torch.bfloat16)),
            "set": argparse.Namespace(bad={*"abcdefg", frozenset("hijk"), n}),
            "partial": functools.partial(torch.mul, torch.arange(9.0)[n::3]),
            "sparse": Predictor((torch.eye(3) + n).to_sparse()),
            "forward": torch.nn.Linear(3, 3).forward,
            "ckdtree": scipy.spatial.cKDTree(points),
            "kdtree": Predictor(scipy.spatial.KDTree(points)),
        }

    def fn(x, _):
        if sys.argv[2] == "stop" and gl.current().index == 3:
            raise KeyError
        return x * 2

    for n in (0,) if sys.argv[2] == "stop" else (1, 0):
        for name, value in objects(n).items():
            options = dict(out=f"{sys.argv[1]}/{name}.npy", chunk=5, resume=True, device="cpu")
            try:
                gl.map(fn, np.arange(40.0), gl.whole(value), **options)
                print(name, "resumed")
            except KeyError:
                pass
            except ValueError as error:
                print(name, "refused" if "an input has changed" in str(error) else error)
"""


def test_objects_are_resumed_in_a_new_process_unless_they_have_changed(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    pytest.importorskip("scipy")
    for seed, step in enumerate(["stop", "go on"]):
        monkeypatch.setenv("PYTHONHASHSEED", str(seed))
        printed = run_quietly(PROGRAM, tmp_path, step)
    names = ["holder", "set", "partial", "sparse", "forward", "ckdtree", "kdtree"]
    assert printed.splitlines() == [f"{n} {end}" for end in ("refused", "resumed") for n in names]


def run(out, value, stop_at=None):
    def fn(x, _):
        if gl.current().index == stop_at:
            raise KeyError
        return x * 2

    return gl.map(fn, np.arange(40.0), gl.whole(value), out=out, chunk=5, resume=True, device="cpu")


@pytest.mark.parametrize(
    ("make", "pickled"),
    [
        (lambda n: argparse.Namespace(bad={1, n}, name="a"), lambda value: value),
        (lambda n: {"a", n}, lambda value: sorted(map(repr, value))),
    ],
)
def test_a_journal_with_the_hash_of_a_plain_pickle_is_resumed(tmp_path, make, pickled):
    with pytest.raises(KeyError):
        run(out := tmp_path / "y.npy", make(2), stop_at=3)
    journal = tmp_path / "y.npy.gapless-partial" / "journal.json"
    record = json.loads(journal.read_bytes())
    record["call"]["whole"] = [hashlib.sha256(pickle.dumps(pickled(make(2)), 5)).hexdigest()]
    journal.write_text(json.dumps(record))
    with pytest.raises(ValueError, match="an input has changed"):
        run(out, make(3))
    with pytest.raises(KeyError):
        run(out, make(2), stop_at=5)
    assert np.array_equal(run(out, make(2)), np.arange(40.0) * 2)


class Node:
    def __init__(self, weight):
        self.weight, self.neighbours = weight, {self}


def test_a_change_is_seen_in_an_object_that_is_in_its_own_set(tmp_path):
    with pytest.raises(KeyError):
        run(tmp_path / "y.npy", Node(1), stop_at=3)
    with pytest.raises(ValueError, match="an input has changed"):
        run(tmp_path / "y.npy", Node(2))
    assert np.array_equal(run(tmp_path / "y.npy", Node(1)), np.arange(40.0) * 2)
