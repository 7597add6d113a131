"""Dependences on the cut that show at one real cut only, and right calls that must not notice."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
import torch
from api.test_cut import memory_for, run
from api.test_cut_by_chance import by_fft, highest, holding_state, in_blocks, noise

import gapless as gl
from gapless._arrays import keeper
from gapless._arrays.cut.border_check import BorderCheck
from gapless._arrays.cut.borders import Borders
from gapless._frameworks.muting import unwarned
from gapless._frameworks.state import Snapshot
from gapless._native import Sim

pytestmark = pytest.mark.usefixtures("alone")

STEP, CHUNKS = 2048, 40
LENGTH = STEP * CHUNKS
CUTS = [1, 16, 17, 33, CHUNKS - 1]


def with_spike(row, shape=(LENGTH,)):
    x = noise(shape)
    x[(row, *[0] * (x.ndim - 1))] = 50
    return x


def despiked(x):
    """Replaces an outlier by the mean of its neighbours. It needs a halo of 1."""
    y = x * 1
    y[1:-1] -= (x[1:-1] > 9) * (x[1:-1] - (x[:-2] + x[2:]) / 2)
    return y


@pytest.mark.parametrize("using", [None, "torch"])
@pytest.mark.parametrize("shape", [(LENGTH,), (LENGTH, 40)])
@pytest.mark.parametrize("cut", CUTS)
def test_an_outlier_at_any_one_cut_is_found(device, using, shape, cut):
    for row in (cut * STEP - 1, cut * STEP):
        x = with_spike(row, shape)
        with pytest.raises(gl.CutError, match=f"around the cut at {cut * STEP}, .*Pass halo="):
            run(despiked, x, step=STEP, device=device, using=using)
        y = run(despiked, x, step=STEP, halo=1, device=device, using=using)
        np.testing.assert_allclose(y, despiked(x), 1e-4, 1e-5)


def test_an_outlier_elsewhere_leaves_the_result_right(device):
    x = with_spike(5 * STEP + 7)
    np.testing.assert_allclose(run(despiked, x, step=STEP, device=device), despiked(x), 1e-4)


def ringing(x):
    """An outlier shows eight rows later, and nowhere else."""
    y = x * 1
    y[8:] += x[:-8] > 9
    return y


@pytest.mark.parametrize(
    "options",
    [{}, {"halo": 2}, {"halo": (1, 5), "boundary": "edge"}, {"before": abs}, {"after": abs}],
    ids=str,
)
def test_so_is_one_that_shows_behind_the_cut_and_beyond_the_halo(device, options):
    step = step_of(noise(LENGTH), **options)
    x = with_spike(7 * step - 3)
    with pytest.raises(gl.CutError, match=f"around the cut at {7 * step}"):
        run(ringing, x, step=STEP, device=device, **options)


def step_of(x, **options):
    stops = []
    run(lambda x: stops.append(gl.current().stop) or x, x, step=STEP, device="cpu", **options)
    return stops[0]


def test_so_is_one_along_the_last_axis_of_several_inputs(device):
    x = with_spike(9 * STEP, (LENGTH, 3)).T.copy()
    with pytest.raises(gl.CutError, match=rf"result\['b'\].*axis -1.*around the cut at {9 * STEP}"):
        gl.map(
            lambda a, b: {"a": a + 1, "b": despiked(b.T).T}, x, x, axis=-1, device=device,
            memory=2 * memory_for(x.T, STEP),
        )  # fmt: skip


def test_so_is_one_in_front_of_a_last_chunk_of_a_few_rows(device):
    with pytest.raises(gl.CutError, match=f"around the cut at {LENGTH}"):
        run(despiked, with_spike(LENGTH, (LENGTH + 2,)), step=STEP, device=device)


@pytest.mark.parametrize("after", [None, abs])
def test_so_is_one_whose_fn_reaches_something_mutable(device, after):
    with pytest.raises(gl.CutError, match="around the cut"):
        run(holding_state(despiked), with_spike(9 * STEP), step=STEP, device=device, after=after)


def rises(x):
    return (x[1:] > 9) & (x[:-1] <= 9)


EVENTS = {
    "counted": (gl.reduce, lambda x: rises(x).sum(), {}),
    "beside a sum": (gl.reduce, lambda x: (x.sum(), rises(x).sum()), {}),
    "selected": (gl.map, lambda x: x[1:][rises(x)], {}),
    "any": (gl.reduce, lambda x: rises(x).any(), {"combine": np.logical_or}),
    "largest": (gl.reduce, lambda x: (rises(x) * x[1:]).max(), {"combine": np.maximum}),
}


@pytest.mark.parametrize("name", EVENTS)
def test_one_event_that_a_cut_loses_is_found(device, name):
    verb, fn, options = EVENTS[name]
    x = with_spike(9 * STEP)
    x[[300, 1500]] = 50 if verb is gl.map or "combine" not in options else 0
    with pytest.raises(gl.CutError, match=f"around the cut at {9 * STEP}"):
        run(fn, x, verb=verb, step=STEP, device=device, **options)


def largest_step(x):
    return abs(x[1:] - x[:-1]).max()


def test_a_maximum_is_refused_only_if_a_cut_hides_the_very_largest(device):
    x = noise(LENGTH)
    x[9 * STEP :] += 50
    options = {"verb": gl.reduce, "combine": np.maximum, "step": STEP, "device": device}
    with pytest.raises(gl.CutError, match=f"around the cut at {9 * STEP}"):
        run(largest_step, x, **options)
    x[30 * STEP + 100 :] += 80
    assert run(largest_step, x, **options) == largest_step(x)


class Sliceable:
    def __init__(self, array):
        self.shape, self.dtype, self._array = array.shape, array.dtype, array

    def __getitem__(self, index):
        return self._array[index]


def unwrapped(x):
    return x - 6 * np.cumsum(np.diff(x, prepend=x[:1]) > 3)


@pytest.mark.parametrize("wrap", [np.asarray, Sliceable])
@pytest.mark.parametrize("offset", [100, 700, 1100, 1700])
def test_one_jump_within_a_chunk_that_fn_carries_on_is_found(wrap, offset):
    x = noise(LENGTH)
    x[21 * STEP + offset :] += 6
    with pytest.raises(gl.CutError, match="The rows from"):
        gl.map(unwrapped, wrap(x), memory=memory_for(x, STEP), device="cpu")


@pytest.mark.parametrize(
    "fn",
    [lambda x: x + np.sin(50 * (x - x[0])) / 10, lambda x: np.minimum(x, x[0] + 0.5)],
    ids=["both ways", "one way"],
)
def test_a_slight_fault_on_a_pedestal_is_not_taken_for_rounding(fn):
    for seed in range(4):
        with pytest.raises(gl.CutError):
            run(fn, noise(16_000, seed) + 1000, step=2000, device="cpu")


class Writable(Sliceable):
    def __setitem__(self, index, values):
        self._array[index] = values


def test_in_place_in_a_class_of_ones_own_the_run_ends_first_and_the_error_says_so(device):
    own = Writable(x := with_spike(3 * STEP))
    chunked = gl.map(lambda x: despiked(x) + 1, x, chunk=STEP, device=device)
    with pytest.raises(gl.CutError, match=r"chunk=2048.*now holds what that chunk gives"):
        gl.map(lambda x: despiked(x) + 1, own, out=own, memory=memory_for(x, STEP), device=device)
    np.testing.assert_equal(x, chunked)


@pytest.mark.parametrize("cut", [*CUTS, CHUNKS])
@pytest.mark.parametrize("before", [None, abs])
@pytest.mark.usefixtures("_review")
def test_to_resume_again_and_again_does_not_get_past_it(tmp_path, cut, before):
    np.save(tmp_path / "x.npy", x := with_spike(cut * STEP, (LENGTH + 300,)))
    options = {"out": tmp_path / "y.npy", "resume": True, "memory": memory_for(x, STEP)}
    for _ in range(4):
        with pytest.raises(gl.CutError, match=f"around the cut at {cut * STEP}"):
            gl.map(despiked, tmp_path / "x.npy", device="cpu", before=before, **options)


def test_nor_does_a_run_that_ended_before_the_cut_was_judged(tmp_path):
    np.save(tmp_path / "x.npy", x := with_spike(18 * STEP))
    options = {"out": tmp_path / "y.npy", "resume": "unchecked", "memory": memory_for(x, STEP)}

    def failing(x):
        return x + 1 // (gl.current().start - 20 * STEP) * 0

    with pytest.raises(ZeroDivisionError):
        gl.map(failing, tmp_path / "x.npy", device="cpu", **options)
    with pytest.raises(gl.CutError, match=f"around the cut at {18 * STEP}"):
        gl.map(despiked, tmp_path / "x.npy", device="cpu", **options)


def test_nor_past_one_that_only_the_real_results_have_shown(tmp_path):
    np.save(tmp_path / "x.npy", x := with_spike(20 * STEP - 1000))
    options = {"out": tmp_path / "y.npy", "resume": True, "memory": memory_for(x, STEP)}
    for _ in range(2):
        with pytest.raises(gl.CutError):
            gl.map(lambda x: x / max(x.max(), 2), tmp_path / "x.npy", device="cpu", **options)


@pytest.fixture
def staged(monkeypatch):
    """The places at which a border was tried in a whole chunk."""
    places, in_a_chunk = [], Borders.in_a_chunk
    monkeypatch.setattr(Borders, "in_a_chunk", lambda *it: places.append(it[2]) or in_a_chunk(*it))
    return places


RIGHT = {
    "filter": (lambda x: highest(x, 7), {"halo": 3}),
    "consumed halo": (lambda x: x[2:] - x[:-2], {"halo": 1, "crop": False}),
    "halved": (lambda x: x[::2], {"scale": Fraction(1, 2)}),
    "doubled": (lambda x: highest(x).repeat(2), {"scale": 2, "halo": 1}),
    "selected": (lambda x: x[x > 0.7], {}),
    "in place": (lambda x: np.multiply(x, 2, out=x), {}),
    "transform": (by_fft, {"halo": 1}),
}


@pytest.mark.parametrize("where", ["cpu", "sim"])
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_call_passes_at_the_first_look(where, name, monkeypatch):
    (fn, options), x, looks = RIGHT[name], noise(LENGTH + 10), []
    examine = BorderCheck._examine
    monkeypatch.setattr(BorderCheck, "_examine", lambda *it: looks.append(it) or examine(*it))
    y = run(fn, x, step=STEP, device=where, **options)
    np.testing.assert_allclose(y, fn(x.copy()), atol=1e-5)
    assert not looks


@pytest.mark.parametrize("block", [512, 1024])
def test_blocks_that_are_longer_than_a_border_are_excused(block, staged):
    x = noise(LENGTH)
    y = run(lambda x: in_blocks(x, block), x, step=STEP, device="cpu")
    np.testing.assert_equal(y, in_blocks(x, block))
    total = run(
        lambda x: (x == in_blocks(x, block)).sum(), x, verb=gl.reduce, step=STEP, device="cpu"
    )
    assert total == (x == in_blocks(x, block)).sum()
    assert 0 < len(staged) <= 4


def by_shape(x, exact=(STEP, 512)):
    """As when a library picks its kernel by the shape. A border has 512 rows."""
    return x * 3 if len(x) in exact else (x.astype("f2") * 3).astype("f4")


def test_another_kernels_rounding_costs_no_whole_chunk(staged):
    x = noise(LENGTH)
    np.testing.assert_equal(run(by_shape, x, step=STEP, device="cpu"), x * 3)
    assert not staged


FLIPPED = {
    "mask": (gl.map, lambda x: by_shape(x) > 1.5),
    "count": (gl.reduce, lambda x: (by_shape(x, (STEP, 512, 1024)) > 1.5).sum()),
    "selection": (gl.map, lambda x: x[by_shape(x, (STEP, 512, 1024)) > 1.5]),
}


@pytest.mark.parametrize("name", FLIPPED)
def test_nor_is_it_refused_where_it_flips_an_element(name, staged):
    (verb, fn), x = FLIPPED[name], np.round(noise(3 * STEP), 2) + np.float32(0.003)
    x[STEP - 1] = 0.5001
    expected = {"mask": x > 0.5, "count": (x > 0.5).sum(), "selection": x[x > 0.5]}[name]
    np.testing.assert_equal(run(fn, x, verb=verb, step=STEP, device="cpu"), expected)
    assert staged


def test_state_that_begins_late_gets_no_extra_call(monkeypatch):
    monkeypatch.setattr(np, "calls", [], raising=False)
    seen = []

    def fn(x):
        np.calls.append(len(x) == STEP or not seen)
        seen.extend(x[x > 9])
        return x * 2

    x = with_spike(20 * STEP + 900)
    np.testing.assert_equal(run(fn, x, step=STEP, device="cpu"), x * 2)
    assert (seen, all(np.calls)) == ([50], True)


@pytest.mark.parametrize("gap", [0, 5])
@pytest.mark.parametrize("period", [1, 512])
def test_fn_notes_no_gap_that_the_plain_loop_would_not(gap, period):
    gaps, stamps = [], np.arange(LENGTH)
    stamps[9 * STEP :] += gap

    def noting(t):
        gaps.extend(t[1:][np.diff(t) > 1])
        return t + np.arange(len(t)) % period

    for after in (None, lambda t: t - len(gaps)):
        y = run(noting, stamps, step=STEP, after=after, device="cpu")
        np.testing.assert_equal(y, stamps + np.arange(LENGTH) % period)
        assert not gaps


@pytest.fixture
def idle_thread(alone, monkeypatch):
    """Its clock moves only with `np.wake`, which is out of the check's sight."""
    ticks = []
    monkeypatch.setattr(keeper, "_cpu_time", lambda _: len(ticks))
    monkeypatch.setattr(np, "wake", lambda: ticks.append(0), raising=False)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield


@pytest.mark.usefixtures("idle_thread")
@pytest.mark.parametrize("holder", [list, dict])
def test_nor_beside_a_thread_that_would_wake_just_then(holder):
    notes = holder()

    def in_a_list(t):
        if (np.diff(t) > 1).any():
            notes.append(np.wake())
        return t

    def in_a_dict(t):
        if (np.diff(t) > 1).any():
            notes["gap"] = np.wake()
        return t

    run(in_a_list if holder is list else in_a_dict, np.arange(LENGTH), step=STEP, device="cpu")
    assert not notes


@pytest.mark.usefixtures("idle_thread")
def test_an_fn_that_only_reads_its_state_is_checked_beside_one():
    options = {"gain": np.ones(1, "f4")}
    with pytest.raises(gl.CutError, match="around the cut"):
        run(
            lambda x: rises(x).sum() * len(options),
            with_spike(9 * STEP),
            verb=gl.reduce,
            step=STEP,
            device="cpu",
        )


@pytest.mark.parametrize("after", [None, abs])
def test_nor_does_it_draw_a_number_for_one(after):
    def filling(t):
        return t + (np.random.rand() if (np.diff(t) > 1).any() else 0.0)

    np.random.seed(0)
    run(filling, np.arange(LENGTH), step=STEP, after=after, device="cpu")
    assert np.random.rand() == np.random.RandomState(0).rand()


@pytest.mark.parametrize("table", [1 << 20, 5 << 20])
def test_borders_that_wait_stay_within_the_memory(table):
    x, weights = noise((4 * LENGTH,)), np.ones(table, "u1")
    Sim.set_memory(16 << 30)
    before = Sim.census()["used"]
    y = run(lambda x: x * weights[0], x, step=STEP, depth=50, device="sim")
    np.testing.assert_equal(y, x)
    assert Sim.census()["peak"] - before <= memory_for(x, STEP)


def test_an_fn_that_might_draw_but_does_not_is_checked():
    def fn(x):
        return despiked(x) + (float(torch.rand(())) if np.isnan(x).any() else 0)

    with pytest.raises(gl.CutError, match="around the cut"):
        run(fn, with_spike(9 * STEP), step=STEP, device="cpu")


def test_a_blank_side_is_no_fault_under_a_combine_of_ones_own():
    def least(x):
        return x[x > 0].min() if x.any() else np.int64(0)

    x = (noise(LENGTH) * 100).astype("i8") + 5
    x[9 * STEP - 300 : 9 * STEP] = 0
    options = {"verb": gl.reduce, "combine": lambda a, b: np.minimum(a, b), "device": "cpu"}
    assert run(least, x, step=STEP, **options) == 5


def test_an_fn_that_insists_on_its_warnings_gets_no_gap(recwarn):
    def warning(t):
        warnings.simplefilter("always", UserWarning)
        if (np.diff(t) > 1).any():
            warnings.warn("samples are missing", stacklevel=1)
        return t

    run(warning, np.arange(LENGTH), step=STEP, device="cpu")
    assert not recwarn


def test_only_the_calling_threads_warnings_are_dropped(recwarn):
    with unwarned(), ThreadPoolExecutor(1) as pool:
        warnings.warn("ours", stacklevel=1)
        pool.submit(warnings.warn, "theirs").result()
    assert [str(one.message) for one in recwarn] == ["theirs"]


def test_what_another_thread_adds_during_a_look_is_not_taken_back(monkeypatch):
    notes, real = [], Snapshot.again

    def again(snapshot):
        later = real(snapshot)
        monkeypatch.setattr(Snapshot, "again", real)
        pool.submit(notes.append, 0).result()
        return later

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        monkeypatch.setattr(keeper, "_cpu_time", lambda _: len(notes))
        watch = keeper.Keeper(Snapshot(lambda: notes))
        monkeypatch.setattr(Snapshot, "again", again)
        watch.look()
        with watch.undoing():
            pass
    assert notes == [0]


def test_a_dropout_beside_a_cut_is_no_fault_of_a_maximum_and_gives_no_warning(recwarn):
    x, filters = noise(LENGTH), list(warnings.filters)
    x[9 * STEP - 300 : 9 * STEP] = np.nan
    found = run(np.nanmax, x, verb=gl.reduce, combine=np.maximum, step=STEP, device="cpu")
    assert (found, list(recwarn), warnings.filters) == (np.nanmax(x), [], filters)


def test_a_fault_is_found_long_after_rounding_was():
    def smoothed(x):
        sums = np.pad(despiked(x), (3, 2)).cumsum()
        return (sums[5:] - sums[:-5]) / 5

    step = step_of(noise(LENGTH), halo=2)
    with pytest.raises(gl.CutError, match=f"around the cut at {30 * step}"):
        run(smoothed, with_spike(30 * step - 2), step=STEP, halo=2, device="cpu")
