"""A `finish` that looks beyond a position is refused, also where most positions are background."""

import dataclasses
import functools

import numpy as np
import pytest
from scipy import ndimage

import gapless as gl

pytestmark = pytest.mark.usefixtures("alone")

NOISE = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((900, 700), "f4"), 3)
CELLS = NOISE / NOISE.std()
LATE = np.where(np.arange(len(CELLS))[:, None] < 400, 0, CELLS)
WEIGHTS = np.random.default_rng(1).standard_normal((5, 2)).astype("f4")
OPTIONS = [
    {"batch": 4},
    {"halo": 8, "boundary": "reflect", "blend": "gaussian"},
    {"after": np.copy},
]


def tiled(fn, x, finish, **options):
    return gl.map(fn, x, axis=(-2, -1), chunk=128, finish=finish, **{"memory": "4MiB"} | options)


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options)))
@pytest.mark.parametrize("x", [CELLS, LATE], ids=["cells", "late"])
@pytest.mark.parametrize(
    "finish",
    [
        lambda y: ndimage.label(y > 1.5)[0],
        lambda y: ndimage.binary_dilation(y > 1.5, iterations=3),
        lambda y: ndimage.distance_transform_edt(y > 1.5),
        lambda y: y > y.max() * 0.6,
    ],
    ids=["label", "dilation", "distance", "threshold"],
)
def test_work_on_a_sparse_mask_is_refused(finish, x, options):
    with pytest.raises(gl.CutError, match="finish depends on the part"):
        tiled(lambda tile: tile, x, finish, device="cpu", **options)


@pytest.mark.parametrize("options", OPTIONS[::2], ids=lambda options: next(iter(options)))
@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y.argmax(0).astype("u1"),
        lambda y: np.tensordot(WEIGHTS, y, 1).argmax(0),
        lambda y: np.maximum(y, 2, out=y)[0],
        lambda y: {"mask": y[0] > 2, "size": np.hypot(*y)},
    ],
)
def test_a_finish_of_single_positions_gives_the_whole_arrays_result(finish, options):
    x = np.stack([LATE, -LATE])
    options = {"after": lambda y: y} if "after" in options else options
    found = tiled(lambda tile: tile, x, finish, device="sim", **options)
    np.testing.assert_equal(found, finish(x.copy()))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options)))
def test_a_statistic_that_all_parts_nearly_share_is_refused(options, seed):
    x = np.random.default_rng(seed).random(CELLS.shape, "f4")
    with pytest.raises(gl.CutError, match="finish depends on the part"):
        tiled(np.abs, x, lambda y: y > y.mean(), device="cpu", **options)


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options)))
def test_a_filter_is_refused_on_a_pedestal(options):
    with pytest.raises(gl.CutError, match="finish depends on the part"):
        tiled(
            np.abs, 2000 + CELLS, lambda y: ndimage.gaussian_filter(y, 2), device="cpu", **options
        )


def test_a_pedestal_may_round_otherwise_in_a_smaller_part():
    def product(y):
        return y if min(y.shape) > 100 else y.astype("f2").astype("f4")

    x = 2000 + CELLS[:512, :512]
    assert (tiled(np.abs, x, product, batch=4, device="cpu") == x).all()


def test_a_flat_background_may_round_otherwise_in_a_smaller_part():
    def quantised(y):
        return (y * (1 - 1e-6 * (len(y) == 200))).astype("u1")

    x = np.full((600, 300), 100, "f4")
    assert (tiled(np.abs, x, quantised, batch=4, memory=None, device="cpu") == 100).all()


def test_in_place_a_late_refusal_lets_the_run_end():
    x, options = LATE.copy(), {"chunk": 32, "memory": "2MiB", "device": "cpu"}
    with pytest.raises(gl.CutError, match="went on to its end"):
        gl.map(np.abs, x, out=x, finish=lambda y: y - y.min(0), **options)
    assert x.min() == 0


def test_a_finish_that_counts_gets_each_position_once():
    seen = []
    tiled(np.abs, CELLS, lambda y: seen.append(y.size) or y, batch=4, memory=None, device="cpu")
    assert sum(seen) == CELLS.size


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options)))
def test_a_finish_that_swaps_the_cut_axes_needs_out_axis(device, options):
    x = CELLS[:512, :512]
    with pytest.raises(ValueError, match=r"finish swaps the cut axes.*out_axis"):
        tiled(np.abs, x, np.transpose, device=device, **options)


def peaks(tile):
    return np.column_stack([tile[tile > 2.5], np.argwhere(tile > 2.5)])


@pytest.mark.parametrize("x", [CELLS, LATE], ids=["cells", "late"])
@pytest.mark.parametrize(
    "finish",
    [
        lambda rows: rows[np.argsort(-rows[:, 0])],
        lambda rows: rows[:20],
        lambda rows: np.column_stack([np.ones_like(rows[:, 0]).cumsum(), rows]),
        lambda rows: np.unique(rows[:, 1]),
    ],
    ids=["sort", "first", "number", "unique"],
)
def test_a_finish_that_looks_beyond_a_row_of_a_table_is_refused(device, finish, x):
    with pytest.raises(gl.CutError, match="finish depends on the part"):
        tiled(peaks, x, finish, out_axis=0, device=device)


@pytest.mark.parametrize("using", ["numpy", "torch"])
@pytest.mark.parametrize(
    "finish",
    [
        lambda rows: rows[rows[:, 0] > 2.8],
        lambda rows: {"score": rows[:, 0], "place": rows[:, 1:] * 2},
        lambda rows: rows.__imul__(2),
        lambda rows: rows.reshape(-1),
    ],
    ids=["filter", "split", "in place", "flat"],
)
def test_a_finish_of_single_rows_gives_the_whole_tables_result(finish, using):
    pytest.importorskip(using)
    table = tiled(peaks, LATE, None, out_axis=0, device="cpu")
    made = tiled(
        lambda x: peaks(np.asarray(x)), LATE, finish, out_axis=0, using=using, device="cpu"
    )
    made = (
        {k: np.asarray(v) for k, v in made.items()} if isinstance(made, dict) else np.asarray(made)
    )
    np.testing.assert_equal(made, finish(table))


DISC = ndimage.generate_binary_structure(2, 2)


@dataclasses.dataclass
class Labeller:
    level: float

    def __call__(self, y):
        return ndimage.label(y > self.level)[0]


def with_a_cache():
    cache = {}
    return lambda y: ndimage.binary_dilation(y > 1.5, cache.setdefault("disc", DISC), 3)


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options)))
@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda y: ndimage.binary_dilation(y > 1.5, DISC, 3),
        lambda: functools.partial(ndimage.median_filter, footprint=DISC),
        lambda: Labeller(1.5),
        with_a_cache,
    ],
    ids=["array", "partial", "object", "cache"],
)
def test_a_finish_that_only_reads_what_it_holds_is_checked(make, options):
    with pytest.raises(gl.CutError, match="finish depends on the part"):
        tiled(np.abs, CELLS, make(), device="cpu", **options)


def test_a_layer_that_works_along_a_cut_axis_is_refused(device):
    torch = pytest.importorskip("torch")
    x, options = np.stack([CELLS, -CELLS]), {"batch": 4, "using": "torch", "device": device}
    with pytest.raises(gl.CutError, match="finish depends on the part"):
        tiled(torch.clone, x, torch.nn.Softmax(1), **options)
    found = tiled(torch.clone, x, torch.nn.Softmax(0), **options)
    np.testing.assert_allclose(found, torch.from_numpy(x).softmax(0), rtol=1e-5)


def test_what_a_finish_notes_of_an_extra_call_is_undone():
    small, count = [], np.zeros(1, int)

    def finish(y):
        if min(y.shape) < 100:
            small.append(y.shape)
            count[0] += 1
        return y

    x = CELLS[:512, :512]
    assert (tiled(np.abs, x, finish, batch=4, device="cpu") == abs(x)).all()
    assert (small, count[0]) == ([], 0)


def test_a_finish_that_shares_a_list_with_a_callback_gets_no_extra_call():
    small = []

    def note(y):
        small.extend([y.shape] * (min(y.shape) < 100))
        return y

    tiled(np.abs, CELLS[:512, :512], note, before=note, batch=4, device="cpu")
    assert small == []


def test_a_seeded_finish_draws_only_for_the_result():
    def finish(y):
        return y + np.random.random(y.shape)

    np.random.seed(0)
    found = tiled(np.zeros_like, CELLS, finish, batch=4, device="cpu")
    drawn = np.random.RandomState(0).random(CELLS.size)
    np.testing.assert_array_equal(np.sort(found, None), np.sort(drawn))
