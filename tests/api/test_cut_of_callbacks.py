"""`before` and `after` are held to the cut as `fn` is, and so is an `fn` that prints or logs."""

import argparse
import logging
import os
import pathlib
import threading

import numpy as np
import pytest
import torch
from scipy import ndimage

import gapless as gl

STEP = 600
X = np.random.default_rng(0).random((2000, 16), "f4")
DARK = X[0].copy()
log = logging.getLogger("cut")


def run(fn, x=X, *others, verb=gl.map, device="cpu", **options):
    return verb(fn, x, *others, memory=16 * STEP * x[:1].nbytes, device=device, **options)


def centred(x):
    return x - x.mean(0)


def doubled(x):
    return x * 2


def blur(x):
    return ndimage.uniform_filter1d(x, 9, axis=0)  # reaches 4


@pytest.mark.parametrize(
    "options",
    [
        {"before": centred},
        {"before": lambda x: centred(x - DARK)},
        {"before": blur, "halo": 2},
        {"before": centred, "verb": gl.reduce, "combine": np.maximum},
        {"after": np.cumsum},
        {"after": lambda y: y.cumsum(0) - DARK},
        {"after": blur, "halo": 8},
        {"after": centred, "tail": "pad"},
    ],
)
def test_a_callback_that_depends_on_the_cut_is_refused(device, options):
    fn = (lambda x: x.max(0)) if "verb" in options else doubled
    with pytest.raises(gl.CutError, match=r"before then fn|fn then after"):
        run(fn, device=device, **options)
    run(fn, device=device, chunk=STEP, **options)


@pytest.mark.usefixtures("_review")
def test_a_halo_must_cover_before_and_fn_together():
    with pytest.raises(gl.CutError):
        run(blur, before=blur, halo=5)
    assert np.allclose(run(blur, before=blur, halo=8), blur(blur(X)))


@pytest.mark.parametrize(
    ("before", "fn", "after", "options"),
    [
        (lambda x: x - DARK, doubled, np.sqrt, {}),
        (np.sqrt, doubled, lambda y: y.argmax(1), {"halo": 3}),
        (np.sqrt, doubled, lambda y: y[y[:, 0] > 1], {}),
        (np.sqrt, doubled, lambda y: y[::4], {}),
        (np.sqrt, doubled, np.transpose, {"out_axis": 1, "halo": 2}),
        (lambda x: (x, centred(x)), lambda x, _: x * 2, np.negative, {}),
        (torch.tensor, doubled, torch.neg, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_callbacks_that_give_the_whole_arrays_result_pass(device, before, fn, after, options):
    made = before(X)
    wanted = after(fn(*made) if isinstance(made, tuple) else fn(made))
    got = run(fn, before=before, after=after, device=device, **options)
    assert np.array_equal(got, wanted, equal_nan=True)


@pytest.mark.parametrize("blank", [0, 1850])
def test_in_place_a_before_is_refused_before_the_first_write(device, blank):
    x = X.copy()
    x[:blank] = 0
    given = x.copy()
    with pytest.raises(gl.CutError):
        run(lambda x: x.cumsum(0) + 1, x, out=x, before=lambda x: x * DARK, device=device)
    assert np.array_equal(x, given)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_callback_with_state_sees_each_chunk_once(in_place):
    seen, x = [], X.copy()
    y = run(
        doubled, x, before=lambda x: seen.append(len(x)) or centred(x), out=x if in_place else None
    )
    assert seen == [600, 600, 600, 200]
    assert np.array_equal(y[:STEP], 2 * centred(X[:STEP]))


def test_a_callback_that_asks_where_it_is_knows_the_cut():
    y = run(doubled, after=lambda y: y[:1] * 0 + gl.current().start)
    assert y[:, 0].tolist() == [0, 600, 1200, 1800]


def test_what_fn_prints_and_logs_appears_once_a_chunk_and_it_is_still_checked(capsys, caplog):
    def telling(fn):
        return lambda x: print(len(x)) or log.warning("%d", len(x)) or fn(x)

    run(telling(doubled))
    assert capsys.readouterr().out.split() == caplog.messages == ["600", "600", "600", "200"]
    with pytest.raises(gl.CutError):
        run(telling(centred))


class Model:
    """Only `__call__` runs."""

    def __init__(self, folder):
        self.folder, self.lock, self.done = folder, threading.Lock(), threading.Event()
        self.options = argparse.Namespace(gain=2)

    def save(self):
        np.save(self.folder / "gain", self.options.gain)
        self.done.set()

    def __call__(self, x):
        with self.lock:
            return centred(x) * self.options.gain * (os.cpu_count() > 0) * self.folder.exists()


def test_what_only_looks_or_is_never_called_does_not_stop_the_check(tmp_path):
    with pytest.raises(gl.CutError):
        run(Model(tmp_path))


class Diary:
    def __init__(self, path):
        self.path = path

    def in_turn(self, x):
        return self.pass_on(x)

    def pass_on(self, x):
        self.note()
        return centred(x)

    def by_name(self, x):
        getattr(self, "no" + "te")()
        return centred(x)

    def note(self):
        pathlib.Path(self.path, str(len(list(self.path.iterdir())))).touch()


@pytest.mark.parametrize("way", ["in_turn", "by_name"])
def test_a_method_that_writes_counts_however_it_is_reached(tmp_path, way):
    run(getattr(Diary(tmp_path), way))
    assert len(os.listdir(tmp_path)) == 4
