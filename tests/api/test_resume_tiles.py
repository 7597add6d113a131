"""A resumed run of groups tells a changed function from one that rounds otherwise in a batch."""

import re

import numpy as np
import pytest
from scipy import ndimage

import gapless as gl

RANDOM = np.random.default_rng(0)
SMOOTH = ndimage.gaussian_filter(RANDOM.random((2, 160, 96), "f4"), (0, 2, 2))
X = (SMOOTH - SMOOTH.min()) / np.ptp(SMOOTH)
RARE = RANDOM.random(X.shape) < 0.006
BLENDS = pytest.mark.parametrize("blend", [None, "gaussian"])
CHANGED = "is not the one that was saved"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(fn, x=X, **options):
    usual = {
        "axis": (-2, -1), "chunk": 16, "halo": 4, "boundary": "reflect", "batch": 4, "depth": 1,
        "memory": 500_000, "resume": True, "device": "cpu", "out": "y.npy",
    }  # fmt: skip
    return gl.map(fn, x, **usual | options)[...]


def interrupt(fn, x=X, at=45, **options):
    def fragile(tiles):
        if gl.current().index >= at:
            raise InterruptedError
        return fn(tiles)

    with pytest.raises(InterruptedError):
        run(fragile, x, **options)


def same(x):
    return x


def coarse(tiles):
    """Rounds as TF32 does, and otherwise for each size of batch."""
    return tiles * (1 + np.float32(2e-4) * np.sin(len(tiles) * tiles * 1e5))


def levels(scores):
    return (scores * 250).astype("u1")


@BLENDS
@pytest.mark.parametrize(
    ("value", "mended", "finish"),
    [
        (np.nan, np.nan_to_num, None),
        (1000, lambda x: np.minimum(x, 1), None),
        (1.02, lambda x: np.minimum(x, 1), levels),
    ],
    ids=["nan", "hot pixels", "levels"],
)
def test_a_change_of_few_values_is_refused(blend, value, mended, finish):
    x = np.where(RARE, np.float32(value), X)
    interrupt(same, x, blend=blend, finish=finish)
    with pytest.raises(ValueError, match=CHANGED):
        run(mended, x, blend=blend, finish=finish)


@BLENDS
@pytest.mark.parametrize("finish", [None, levels], ids=["scores", "levels"])
@pytest.mark.parametrize("batch", [4, 3])
def test_a_function_that_rounds_otherwise_in_other_batches_goes_on(blend, finish, batch):
    interrupt(coarse, blend=blend, finish=finish)
    with pytest.raises(ValueError, match=CHANGED):
        run(lambda x: coarse(x) * np.float32(1.01), blend=blend, finish=finish, batch=batch)
    y = run(coarse, blend=blend, finish=finish, batch=batch)
    np.testing.assert_allclose(y, (finish or same)(X), atol=1 if finish else 1e-3)


@pytest.mark.parametrize("stops", [[45], [25, 35], [25, 45]], ids=str)
@pytest.mark.parametrize("skips", [False, True])
def test_a_blend_that_is_seeded_for_each_batch_goes_on(device, stops, skips):
    def noisy(tiles):
        noise = np.random.default_rng([7, gl.current().index]).random(tiles.shape, "f4")
        return tiles + gl.current().xp.asarray(noise)

    def before(tile):
        return gl.SKIP if gl.current().start[0] < 48 else tile

    options = {"blend": "mean", "before": before if skips else None, "device": device}
    for stop in stops:
        interrupt(noisy, at=stop, **options)
    assert (run(noisy, **options) > X)[:, 48:].all()


@BLENDS
def test_a_batch_of_one_may_flip_labels_both_ways_but_not_one_way(blend):
    def fine(tiles):
        return tiles + (coarse(tiles) - tiles) / 5

    interrupt(fine, blend=blend, finish=levels, memory=10**6)
    options = {"blend": blend, "finish": levels, "memory": 10**6, "batch": 1}
    with pytest.raises(ValueError, match=CHANGED):
        run(lambda x: fine(x) + np.float32(2e-5), **options)
    np.testing.assert_allclose(run(fine, **options), levels(X), atol=1)


def test_a_function_of_its_whole_batch_is_refused_another_batch():
    def centred(tiles):
        return tiles - tiles.mean(0)

    interrupt(centred)
    with pytest.raises(ValueError, match=CHANGED):
        run(centred, batch=3)


@pytest.mark.parametrize(
    ("then", "now", "words"),
    [
        ({}, {"blend": "mean"}, "blend was None and is now 'mean'"),
        ({"blend": "mean"}, {}, "blend was 'mean' and is now None"),
        ({"batch": None}, {}, "it had no batch or finish, and this call has"),
        ({}, {"batch": None}, "it had batch or finish, and this call has not"),
    ],
)
def test_a_refusal_names_the_option_that_has_changed(then, now, words):
    interrupt(same, **then)
    with pytest.raises(ValueError, match=words):
        run(same, **now)


@BLENDS
def test_too_little_memory_for_the_saved_groups_is_refused_with_enough(blend):
    interrupt(same, blend=blend, memory=10**6, after=same)
    with pytest.raises(ValueError, match=r"Its work is kept\. Pass more memory") as refusal:
        run(same, blend=blend, memory=100_000, after=same)
    enough = int(re.search(r"at least memory=(\d+)", str(refusal.value))[1])
    np.testing.assert_allclose(run(same, blend=blend, memory=enough, after=same), X, atol=1e-6)
