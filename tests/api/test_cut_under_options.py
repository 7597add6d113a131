"""Rare and far dependences on the cut, under each option that changes how `fn` is run."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch
from api.test_cut import memory_for, run
from api.test_cut_at_borders import CHUNKS, LENGTH, STEP, despiked, with_spike
from api.test_cut_by_chance import holding_state, in_blocks, noise
from api.test_cut_by_far_rows import COURSES, RIGHT_ON_THIS_DATA, bleached, dim
from api.test_cut_by_statistics import shaped

import gapless as gl
from gapless._native import Sim

pytestmark = pytest.mark.usefixtures("alone")


def same(x):
    return x


def by_tile(fn):
    return lambda batch: np.stack([fn(tile) for tile in batch])


def logged():
    lengths = []
    return lambda y: lengths.append(len(y)) or y


def in_place(fn, x, **options):
    y = x.copy()
    try:
        return run(fn, y, out=y, **options)
    except gl.CutError:
        np.testing.assert_equal(y, x)
        raise


def batched(fn, x, step, **options):
    return gl.map(by_tile(fn), x, batch=4, memory=4 * memory_for(x, step), **options)


WAYS = {
    "padded": lambda fn, x, **o: run(fn, x, tail="pad", boundary="edge", **o),
    "behind before": lambda fn, x, **o: run(fn, x, before=same, **o),
    "as before": lambda fn, x, **o: run(same, x, before=fn, **o),
    "as before, with a log": lambda fn, x, **o: run(same, x, before=fn, after=logged(), **o),
    "as after": lambda fn, x, **o: run(same, x, after=fn, **o),
    "with finish": lambda fn, x, **o: run(fn, x, finish=same, **o),
    "with finish and a log": lambda fn, x, **o: run(fn, x, finish=same, after=logged(), **o),
    "batched": lambda fn, x, **o: batched(fn, x, boundary="edge", **o),
    "blended": lambda fn, x, **o: run(fn, x, blend="mean", **o),
    "in place": in_place,
    "in place, as before": lambda fn, x, **o: in_place(same, x, before=fn, **o),
}


def step_of(way, x, step):
    """Return the length that "auto" picks in this way."""
    lengths = []
    WAYS[way](lambda x: lengths.append(len(x)) or x, x, step=step, device="cpu")
    return max(lengths)


@pytest.mark.parametrize("wrap", [same, holding_state])
@pytest.mark.parametrize("way", WAYS)
def test_an_outlier_at_any_one_cut_is_found(way, wrap, device):
    length = CHUNKS * step_of(way, noise(2 * STEP), STEP) + 5
    step = step_of(way, noise(length), STEP)
    last = length // step * step
    for row in (3 * step - 1, 17 * step, last - 1, last):
        with pytest.raises(gl.CutError):
            WAYS[way](wrap(despiked), with_spike(row, (length,)), step=STEP, device=device)
    x = with_spike(17 * step + 9, (length,))
    np.testing.assert_equal(WAYS[way](wrap(despiked), x, step=STEP, device=device), despiked(x))


@pytest.mark.parametrize("way", sorted(set(WAYS) - {"as after", "blended"}))
def test_a_halo_mends_it(way):
    x = with_spike(3 * step_of(way, noise(2 * STEP), STEP), (4 * STEP,))
    np.testing.assert_equal(WAYS[way](despiked, x, step=STEP, halo=1, device="cpu"), despiked(x))


@pytest.mark.parametrize("fn", [dim, bleached])
@pytest.mark.parametrize("way", WAYS)
def test_a_dependence_on_rows_many_chunks_away_is_refused(way, fn, device):
    x, step = shaped("table", COURSES["fade"])
    with pytest.raises(gl.CutError, match="from far off"):
        WAYS[way](lambda x: fn(x).astype("f4"), x, step=step, device=device)


@pytest.mark.parametrize("name", ["no jump", "in blocks", "no wrap", "no wrap from the end"])
@pytest.mark.parametrize("way", WAYS)
def test_the_gaps_between_far_rows_are_not_held_against_fn(way, name):
    fn, x = RIGHT_ON_THIS_DATA[name][0], shaped("table", COURSES["fade"])[0][: 16 * 512]
    y = WAYS[way](lambda x: fn(x).astype("f4"), x, step=512, device="cpu")
    np.testing.assert_equal(y, fn(x))


@pytest.mark.parametrize("way", WAYS)
def test_nor_are_blocks_that_divide_the_chunk(way):
    fn, x = lambda x: in_blocks(x, 16), noise(LENGTH // 4)
    np.testing.assert_allclose(WAYS[way](fn, x, step=STEP, device="cpu"), fn(x), 1e-5, 1e-5)


def test_with_a_halo_a_blended_tile_does_not_end_at_its_cut():
    x = with_spike(3 * STEP)
    y = run(despiked, x, step=STEP, blend="mean", halo=8, device="cpu")
    np.testing.assert_allclose(y, despiked(x), 1e-6)


@pytest.mark.parametrize("options", [{"before": same}, {"tail": "pad"}], ids=["before", "padded"])
def test_so_where_the_result_has_another_scale(options):
    options = {"step": STEP, "device": "cpu", "scale": Fraction(1, 2), **options}
    x = with_spike(5 * STEP)
    with pytest.raises(gl.CutError, match="around the cut"):
        run(lambda x: despiked(x)[::2], x, **options)
    y = run(lambda x: despiked(x)[::2], x, halo=2, boundary="edge", **options)
    np.testing.assert_equal(y, despiked(x)[::2])


def test_so_for_a_count_and_a_maximum_behind_before(device):
    x = with_spike(5 * STEP)
    x[5 * STEP - 1] = -50
    options = {"verb": gl.reduce, "step": STEP, "before": same, "device": device}
    with pytest.raises(gl.CutError, match="around the cut"):
        run(lambda x: np.diff(x).max(), x, combine=np.maximum, **options)
    with pytest.raises(gl.CutError, match="around the cut"):
        run(lambda x: (x > 9).sum(), x, **options | {"before": despiked})
    x[100] = 500
    assert run(lambda x: np.diff(x).max(), x, combine=np.maximum, **options) == np.diff(x).max()


@pytest.mark.parametrize("way", ["behind before", "as before", "with finish", "in place"])
def test_state_that_begins_late_gets_no_extra_call(way, monkeypatch):
    monkeypatch.setattr(np, "outliers", [], raising=False)  # out of the check's sight
    x, seen = with_spike((CHUNKS - 3) * STEP), []

    def fn(x):
        np.outliers.extend(x[x > 5])
        seen.extend(x[x > 5])
        return x

    WAYS[way](fn, x, step=STEP, device="cpu")
    assert seen == [50]
    assert way == "in place" or np.outliers == [50]


def test_in_place_rows_are_not_read_again_once_they_may_be_results():
    table = {}

    def fn(x):
        table["ready"] = min(2, table.get("ready", 0) + 1)
        return despiked(x) + 20

    table["ready"] = 0
    x = noise(LENGTH)
    np.testing.assert_equal(in_place(fn, x, step=STEP, device="cpu"), x + 20)


def test_a_padded_call_keeps_its_one_shape(device, monkeypatch):
    monkeypatch.setattr(np, "shapes", set(), raising=False)
    x = shaped("table", COURSES["fade"])[0][:-100]
    options = {"step": 8000, "tail": "pad", "boundary": "edge", "device": device}
    run(lambda x: np.shapes.add(x.shape) or np.unwrap(x / 2, axis=0), x, **options)
    assert np.shapes == {(8000, 8)}


def test_and_to_its_memory():
    x = noise(4 * LENGTH)
    before = Sim.census()["used"]
    Sim.set_memory(16 << 30)
    run(lambda x: x * 2, x, step=STEP, depth=50, tail="pad", device="sim")
    assert Sim.census()["peak"] - before <= memory_for(x, STEP)


def on_host(fn):
    return lambda x: np.asarray(fn(x))


def test_a_compiled_function_is_checked_in_its_usual_shape():
    jax = pytest.importorskip("jax")
    held = jax.jit(lambda x: x.at[1:].set(jax.numpy.where(x[1:] > 9, x[:-1], x[1:])))
    smooth = on_host(held)
    with pytest.raises(gl.CutError, match=f"around the cut at {17 * STEP},"):
        run(smooth, with_spike(17 * STEP), step=STEP, device="cpu")
    x = with_spike(17 * STEP + 1)
    np.testing.assert_equal(run(smooth, x, step=STEP, device="cpu")[17 * STEP + 1], x[17 * STEP])
    assert held._cache_size() == 2  # one shorter chunk shows whether it divides by the length
    x, step = shaped("table", COURSES["fade"])
    with pytest.raises(gl.CutError, match="from far off"):
        run(on_host(jax.jit(dim)), x, step=step, device="cpu")


BY_LENGTH = {
    "gradient of a mean": lambda jax: jax.grad(lambda x: (x**2).mean()),
    "root": lambda jax: lambda x: x / len(x) ** 0.5,
    "offset": lambda jax: lambda x: x + len(x),
}


@pytest.mark.parametrize("rows", [1800, 1801, 2000, 2399])
@pytest.mark.parametrize("halo", [0, 3])
@pytest.mark.parametrize("name", BY_LENGTH)
def test_a_compiled_function_of_the_length_is_refused(name, halo, rows):
    jax = pytest.importorskip("jax")
    x = np.random.default_rng(0).random((rows, 16), "f4")
    with pytest.raises(gl.CutError):
        run(on_host(jax.jit(BY_LENGTH[name](jax))), x, halo=halo, step=600, device="cpu")


def test_a_gain_that_comes_by_chance_is_not_by_length(monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.setattr(np, "chances", itertools.chain([2], itertools.repeat(1)), raising=False)
    fn, x = jax.jit(lambda x: x * 2), np.random.default_rng(0).random((1800, 16), "f4")

    def augmented(x):
        return np.asarray(fn(x)) * (1 if len(x) == 600 else next(np.chances))

    np.testing.assert_equal(run(augmented, x, step=600, device="cpu"), x * 2)
    assert next(np.chances) == 1


def test_the_last_chunks_shape_serves_for_that():
    jax = pytest.importorskip("jax")
    fn, x = jax.jit(lambda x: x * 2), np.random.default_rng(0).random((2000, 16), "f4")
    np.testing.assert_equal(run(on_host(fn), x, step=600, device="cpu"), x * 2)
    assert fn._cache_size() == 2


def test_pytorch_compiles_nothing_more_for_it():
    graphs, x = [], np.random.default_rng(0).random((1800, 16), "f4")

    def compiled(fn):
        fn = torch.compile(fn, backend=lambda graph, _: graphs.append(graph) or graph)
        return lambda x: fn(torch.from_numpy(x)).numpy()

    with pytest.raises(gl.CutError):
        run(compiled(lambda x: x / len(x)), x, step=600, device="cpu")
    np.testing.assert_equal(run(compiled(lambda x: x * 2), x, step=600, device="cpu"), x * 2)
    assert len(graphs) == 2


def test_a_compiled_count_is_checked_too():
    jax = pytest.importorskip("jax")
    jumps = jax.jit(lambda x: (x[1:] - x[:-1] > 9).sum())
    with pytest.raises(gl.CutError, match=f"around the cut at {17 * STEP},"):
        run(on_host(jumps), with_spike(17 * STEP), verb=gl.reduce, step=STEP, device="cpu")


def tiled(fn, x, **options):
    return gl.map(fn, x, axis=tuple(range(x.ndim)), memory=16 * 4 * 2**18, **options)


def sides(x):
    shapes = []
    tiled(lambda x: shapes.append(x.shape) or x, x, device="cpu")
    return shapes[0]


@pytest.mark.parametrize("shape", [(2100, 2100), (200, 200, 200)], ids=["image", "volume"])
def test_an_outlier_at_a_cut_along_any_axis_of_tiles_is_found(shape, device):
    steps = sides(x := noise(shape))
    for axis, step in enumerate(steps):

        def fn(x, axis=axis):
            return despiked(x.swapaxes(0, axis)).swapaxes(0, axis)

        for place, row in [(5, step), (-1, 2 * step - 1), (100, shape[axis] // step * step)]:
            y = x.copy()
            y.swapaxes(0, axis)[(row, *[place] * (x.ndim - 1))] = 50
            with pytest.raises(gl.CutError, match=f"axis {axis} is cut. The rows around the cut"):
                tiled(fn, y, device=device)
        np.testing.assert_equal(tiled(fn, y, halo=1, device=device), fn(y))


@pytest.mark.parametrize("axis", [0, 1])
def test_so_is_a_fade_along_either(axis, device):
    x = (np.linspace(100, 30, 8192)[:, None] + noise((8192, 1100))).astype("f4").swapaxes(0, axis)
    with pytest.raises(gl.CutError, match=f"axis {axis} .*from far off"):
        tiled(dim, x, device=device)
    np.testing.assert_equal(tiled(lambda x: np.unwrap(x / 8, axis=axis), x, device=device), x / 8)


def test_to_resume_does_not_get_past_a_cut_between_rows_of_tiles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step = sides(x := noise((2100, 2100)))[0]
    x[2 * step, 2000] = 50
    np.save("x.npy", x)
    options = {"out": "y.npy", "resume": "unchecked", "memory": 2**24, "device": "cpu"}

    def failing(x):
        if gl.current().start == (2 * step, step):
            raise ZeroDivisionError
        return x

    with pytest.raises(ZeroDivisionError):
        gl.map(failing, "x.npy", axis=(0, 1), **options)
    with pytest.raises(gl.CutError, match=f"around the cut at {2 * step},"):
        gl.map(despiked, "x.npy", axis=(0, 1), **options)
