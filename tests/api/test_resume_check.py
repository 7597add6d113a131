"""A run goes on only if it still computes what was saved, and saved work is not lost by a slip."""

import errno
import itertools
import json
import random
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from sample_files import SUFFIXES, load
from support import assert_same, random_array

import gapless as gl
from gapless._core.dtypes import Layout
from gapless._output.drafts import Draft
from gapless._output.journal import Journal

X = random_array((40, 6), "f4")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(fn, x=X, **options):
    usual = {"chunk": 4, "resume": True, "device": "cpu", "out": "y.npy"}
    return gl.map(fn, x, **{**usual, **options})


def interrupt(fn, x=X, at=6, **options):
    def fragile(chunk):
        if gl.current().index == at:
            raise InterruptedError
        return fn(chunk)

    with pytest.raises(InterruptedError):
        run(fragile, x, **options)


def noting(fn, seen):
    return lambda x: seen.append(gl.current().index) or fn(x)


def saved_work():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def double(x):
    return x + x


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (lambda x: x * 2.001, {}),
        (lambda x: double(x).astype("f8"), {}),
        (lambda x: double(x).astype("f2"), {}),
        (lambda x: double(x)[:, :3], {}),
        (lambda x: x * 2 + (gl.current().index == 5), {}),
        (double, {"before": np.negative}),
        (double, {"after": np.negative}),
    ],
    ids=["factor", "wider", "narrower", "shape", "last chunk", "before", "after"],
)
def test_other_results_are_refused_and_the_work_is_kept(device, fn, options):
    interrupt(double, device=device)
    before = saved_work()
    with pytest.raises(ValueError, match=r"chunk [05] is not the one that was saved.*unchecked"):
        run(fn, device=device, **options)
    assert saved_work() == before
    assert_same(run(double, device=device)[:], X * 2)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_tiles_are_compared_where_halo_scale_and_out_axis_put_them(suffix):
    def thin(tile):
        return X.mean() < tile[::2].T

    cut = {"axis": (0, 1), "halo": (2, 1), "scale": (Fraction(1, 2), 1), "out_axis": (-1, 0)}
    interrupt(thin, out=f"y{suffix}", **cut)
    with pytest.raises(ValueError, match="is not the one that was saved"):
        run(lambda tile: ~thin(tile), out=f"y{suffix}", **cut)
    assert np.array_equal(run(thin, out=f"y{suffix}", **cut)[:], thin(X))


def test_blank_chunks_prove_nothing_while_there_are_others():
    x = np.zeros_like(X)
    x[8:16] = X[8:16]
    interrupt(double, x)
    with pytest.raises(ValueError, match="chunk 2 is not"):
        run(np.negative, x)
    run(noting(double, seen := []), x)
    assert seen == [2, 3, 6, 7, 8, 9]


def test_uniform_chunks_are_compared_if_there_are_no_others():
    interrupt(double, np.ones(40))
    with pytest.raises(ValueError, match="chunk 0 is not"):
        run(np.negative, np.ones(40))


def test_rounding_and_nan_are_no_change():
    x = X.copy()
    x[::3] = np.nan
    interrupt(double, x)
    y = run(lambda x: np.nextafter(x + x, np.float32(np.inf)), x)
    np.testing.assert_array_equal(y[:24], x[:24] * 2)


def test_a_random_function_goes_on_but_excuses_no_other_change():
    def noisy(x, factor=2):
        return x + rng.random(x.shape, "f4"), x * factor

    rng, out = np.random.default_rng(0), ("a.npy", "b.npy")
    interrupt(noisy, out=out)
    with pytest.raises(ValueError, match=r"result\[1\] of chunk 0"):
        run(lambda x: noisy(x, 3), out=out)
    with pytest.raises(ValueError, match="dtype float16 against float32"):
        run(lambda x: (noisy(x)[0].astype("f2"), x * 2), out=out)
    assert_same(run(noisy, out=out)[1][:], X * 2)


def with_column(array, value):
    array = array.copy()
    array[:, 0] = value
    return array


WIDE = np.random.default_rng(0).random((40, 64))
DEAD = with_column((WIDE * 20).astype("u4"), 2**32 - 1)
NO_DATA = np.where(WIDE < 0.7, -3.4e38, WIDE * 1000).astype("f4")
CHANGES = {
    "dead pixel": (DEAD, lambda x, k: x.astype("f4") - k),
    "no data": (NO_DATA, lambda x, k: np.where(x < 0, x, x / k)),
    "no data, uneven": (NO_DATA, lambda x, k: np.where(x < 0, x, x + np.sin(x.clip(0) * k))),
    "masked": (NO_DATA, lambda x, k: np.sin(np.maximum(x, 0) * k)),
    "times": (1.7e9 + WIDE, lambda x, k: x + 3600 * k),
    "leap second": (1.7e9 + WIDE * 3e7, lambda x, k: x + k),
    "jitter": (1.7e9 + WIDE, lambda x, k: x + np.sin(x * k)),
    "refined constant": (WIDE, lambda x, k: x * (3.14159, np.pi)[k - 1]),
    "small gain": (WIDE.astype("f4") * 1000, lambda x, k: x * (1e-7 + k * 1e-10)),
    "from half": (WIDE.astype("f2"), lambda x, k: x.astype("f4") * (1 + k / 1000)),
}


@pytest.mark.parametrize(("x", "fn"), CHANGES.values(), ids=CHANGES)
def test_large_values_hide_no_change(x, fn):
    interrupt(lambda x: fn(x, 1), x)
    with pytest.raises(ValueError, match="is not the one that was saved"):
        run(lambda x: fn(x, 2), x)
    assert_same(run(lambda x: fn(x, 1), x)[:], fn(x, 1))


def test_a_large_value_hides_no_change_of_a_blend():
    x, options = np.tile(DEAD, (4, 1)), {"blend": "mean", "halo": 1, "memory": 30_000, "depth": 1}
    interrupt(lambda x: x.astype("f4") - 1, x, at=30, **options)
    with pytest.raises(ValueError, match="is not the one that was saved"):
        run(lambda x: x.astype("f4") - 100, x, **options)
    y = run(lambda x: x.astype("f4") - 1, x, **options)
    np.testing.assert_allclose(y[:], x - 1.0, rtol=1e-6)


def by_matrix(x):
    return x @ np.fft.fft(np.eye(x.shape[1])).astype("c8")


def centred(x):
    return x - x.mean(1, keepdims=True)


def standard(x):
    return (x - x.mean()) / x.std()


def there_and_back(x):
    return (by_matrix(x) @ np.fft.ifft(np.eye(x.shape[1])).astype("c8")).real


WAVE = np.sin(np.arange(64) * np.pi / 8 + WIDE[:, :1]).astype("f4")
MATRIX = np.random.default_rng(1).normal(size=(64, 64)).astype("f4")
ROUNDINGS = {
    "spectrum": (WIDE.astype("f4") + 100, lambda x: np.fft.fft(x).astype("c8"), by_matrix),
    "one frequency": (WAVE, lambda x: np.fft.fft(x).astype("c8"), by_matrix),
    "mean": (WIDE.astype("f4") + 1000, centred, lambda x: centred(x.astype("f8")).astype("f4")),
    "standard": (
        WIDE.astype("f4") / 20 + 1,
        standard,
        lambda x: standard(x.astype("f8")).astype("f4"),
    ),
    "exact zeros": (
        (WIDE > 0.97).astype("f4"),
        lambda x: there_and_back(x) * 1e4,
        lambda x: x * 1e4,
    ),
    "product": (WIDE, lambda x: x @ MATRIX, lambda x: x[:, ::-1].copy() @ MATRIX[::-1].copy()),
    "single inside": (
        WIDE,
        lambda x: (x.astype("f4") @ MATRIX) * np.float64(0.1),
        lambda x: (x @ MATRIX).astype("f4") * np.float64(0.1),
    ),
}


@pytest.mark.parametrize(("x", "fn", "other"), ROUNDINGS.values(), ids=ROUNDINGS)
def test_another_way_to_round_goes_on(x, fn, other):
    interrupt(fn, x)
    run(noting(other, seen := []), x)
    assert seen == [0, 5, 6, 7, 8, 9]


def running_sum():
    carry = 0

    def fn(x):
        nonlocal carry
        y = np.cumsum(x, 0) + carry
        carry = y[-1].copy()
        return y

    return fn


def noisy_sum():
    rng, fn = np.random.default_rng(), running_sum()
    return lambda x: fn(x) + rng.random(x.shape, "f4")


def numbered():
    numbers = itertools.count()
    return lambda x: x + next(numbers)


def seeded():
    rng = np.random.default_rng(1)
    return lambda x: x + rng.standard_normal(x.shape, "f4")


def stop_at_the_end(x):
    if gl.current().start >= 32:
        raise InterruptedError
    return x


def interrupt_stage(stage, callback):
    """Return the options of a call that has `callback` as this stage."""
    options = {"fn": np.positive, "depth": 1}
    if stage == "finish":
        options |= {"batch": 1, "memory": 4000}
    other = "after" if stage == "before" else "before"
    with pytest.raises(InterruptedError):
        run(**options | {stage: callback, other: stop_at_the_end})
    return options


STAGES = pytest.mark.parametrize("stage", ["fn", "before", "after", "finish"])


@STAGES
@pytest.mark.parametrize("make", [running_sum, noisy_sum, numbered])
@pytest.mark.parametrize("restarted", [True, False], ids=["restarted", "continued"])
def test_state_that_shows_is_refused_and_the_work_is_kept(stage, make, restarted):
    options = interrupt_stage(stage, callback := make())
    before = saved_work()
    with pytest.raises(ValueError, match=r"carries from call to call.*stand alone.*overwrite"):
        run(**options | {stage: make() if restarted else callback})
    assert saved_work() == before


@STAGES
def test_a_generator_that_starts_over_is_refused(stage):
    options = interrupt_stage(stage, callback := seeded())
    with pytest.raises(ValueError, match=r"has started over.*default_rng\(\[seed"):
        run(**options | {stage: seeded()})
    noise = run(**options | {stage: callback})[:] - X
    assert len(np.unique(noise.round(3), axis=0)) == len(X)


def test_a_global_seed_that_is_set_again_is_refused(device):
    def noisy(x):
        return x + random.random()

    random.seed(0)
    interrupt(noisy, device=device)
    random.seed(0)
    with pytest.raises(ValueError, match="has started over"):
        run(noisy, device=device)


@pytest.mark.parametrize(
    "draw",
    [
        np.random.default_rng().random,
        lambda shape: np.random.default_rng().random(shape),
        lambda shape: np.random.default_rng([1, gl.current().index]).random(shape),
    ],
    ids=["captured", "unseen", "for each chunk"],
)
def test_a_random_function_goes_on_whatever_it_logs(draw):
    log, calls = [], itertools.count()

    def noisy(x):
        log.append(gl.current().index)
        return x + draw(x.shape)

    interrupt(noisy)
    run(noisy)
    assert log[-4:] == [6, 7, 8, 9]
    interrupt(noisy, out="z.npy")
    run(lambda x: (next(calls), noisy(x))[1], out="z.npy")


@pytest.mark.parametrize("seed", range(12))
def test_a_function_with_two_outcomes_goes_on(seed):
    rng = np.random.default_rng(seed)

    def flip(x):
        return x if rng.random() < 0.5 else -x

    interrupt(flip)
    assert_same(abs(run(flip)[:]), abs(X))


@pytest.mark.parametrize("make", [running_sum, seeded])
def test_a_run_that_starts_afresh_has_the_state_that_it_was_given(make):
    interrupt(make())
    assert_same(run(make(), overwrite=True)[:], gl.map(make(), X, chunk=4, device="cpu"))


def test_state_that_cannot_be_put_back_starts_afresh_only_without_resume():
    interrupt(numbered())
    with pytest.raises(ValueError, match="overwrite=True without resume"):
        run(numbered(), overwrite=True)
    y = run(numbered(), overwrite=True, resume=False)
    assert_same(y[:], X + np.arange(40, dtype="f4")[:, None] // 4)


def test_a_function_whose_later_results_are_narrower_goes_on():
    x = np.arange(-4.0, 36)
    interrupt(np.emath.sqrt, x)
    assert_same(run(np.emath.sqrt, x)[:], np.emath.sqrt(x))


def test_an_output_that_was_published_already_is_compared_too(monkeypatch):
    def fail_second(path, target, replace=Path.replace):
        if target.name == "b.npy":
            raise OSError(errno.EIO, "Input/output error")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_second)
        with pytest.raises(OSError, match="call again with resume=True"):
            run(lambda x: (x, -x), out=("a.npy", "b.npy"))
    with pytest.raises(ValueError, match=r"result\[0\] of chunk 0"):
        run(lambda x: (x + x, -x), out=("a.npy", "b.npy"))


def test_unchecked_computes_no_chunk_again():
    interrupt(double)
    y = run(noting(np.negative, seen := []), resume="unchecked")
    assert seen == [6, 7, 8, 9]
    assert_same(y[:], np.concatenate([X[:24] * 2, -X[24:]]))


@pytest.mark.parametrize(
    "options", [{"resume": False}, {"out": ("a.npy", "y.npy")}], ids=["no resume", "other outputs"]
)
def test_saved_work_is_discarded_only_with_overwrite(options):
    def fn(x):
        return (x, -x) if "out" in options else -x

    interrupt(double)
    before = saved_work()
    with pytest.raises(ValueError, match="overwrite=True to start afresh"):
        run(fn, **options)
    assert saved_work() == before
    run(fn, overwrite=True, **options)
    assert_same(np.load("y.npy"), -X)
    assert not list(Path().glob("*.gapless-partial"))


@pytest.mark.parametrize("suffix", [".npy", SUFFIXES[-1]])
@pytest.mark.parametrize(
    ("fn", "options", "computed"),
    [
        (double, {}, [0, 5, 6, 7, 8, 9]),
        (np.negative, {}, [*range(10)]),
        (double, {"chunk": 20}, [0, 1]),
    ],
    ids=["same", "other function", "other cut"],
)
def test_with_resume_overwrite_discards_only_what_cannot_be_used(suffix, fn, options, computed):
    out = Path(f"y{suffix}")
    interrupt(double, out=out)
    run(noting(fn, seen := []), out=out, overwrite=True, **options)
    assert seen == computed
    assert_same(load(out, X), fn(X))


@pytest.mark.parametrize("options", [{"resume": "checked"}, {"overwrite": "yes"}])
def test_an_unknown_value_is_refused(options):
    with pytest.raises(ValueError, match="is not known"):
        run(pytest.fail, **options)


@pytest.mark.parametrize("earlier", [None, [[0, 2]]])
def test_a_journal_takes_back_only_what_its_own_run_recorded(earlier):
    def record(run, trusted):
        draft = Draft("y.npy")
        journal = Journal([draft], {}, count=9)
        found = journal.load()
        draft.adopt(*found) if found else draft.create(Layout((9,), X.dtype), (1,))
        journal.record(run)
        journal.save()
        trusted or journal.roll_back()
        journal.close()
        draft.close()
        return json.loads(draft.journal.read_text())["done"] if draft.folder.exists() else None

    if earlier:
        record(range(2), trusted=True)
    assert record(range(2, 5), trusted=False) == earlier


@pytest.mark.parametrize("noise", ["normal", "standard_cauchy"])
def test_a_random_function_that_has_changed_beyond_chance_is_refused(noise):
    draw, x = getattr(np.random.default_rng(0), noise), X + 100
    interrupt(lambda x: x + draw(size=x.shape), x)
    with pytest.raises(ValueError, match="differs far more than from one call to the next"):
        run(lambda x: 50 * x + draw(size=x.shape), x)
    run(lambda x: x + draw(size=x.shape), x)


@pytest.mark.parametrize("at", [1, 6])
def test_a_rare_draw_in_a_saved_chunk_is_no_change(at):
    rng = np.random.default_rng(0)
    interrupt(lambda x: x + rng.random(x.shape) + 1000 * (gl.current().index == 0), at=at)
    assert run(lambda x: x + rng.random(x.shape))[0, 0] > 900
