"""Under `batch`, all but `fn` sees one tile at a time. Also tables, skipped tiles and files."""

import os

import numpy as np
import pytest
from support import notes, random_array
from tile_loops import looped, scores, tiles_of

import gapless as gl

X = random_array((45, 38), "f4")
TILES = {"axis": (-2, -1), "chunk": 6, "halo": 2, "boundary": "reflect"}
LOOP = ((6, 6), [(2, 2)] * 2, "reflect")
GROUPINGS = [{}, {"batch": 4}, {"batch": 4, "memory": 15_000}, {"batch": 4, "blend": "mean"}]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def same(x):
    return x


def ragged(x):
    return np.array([] if gl.current().index == 1 else x)


def test_only_the_last_batch_is_short_and_whole_arguments_are_not_stacked(device):
    shapes = []

    def fn(x, w):
        shapes.append((x.shape, w.shape))
        return x @ w

    w = random_array((38, 2), "f4")
    y = gl.map(fn, X, gl.whole(w), chunk=4, batch=5, device=device)
    np.testing.assert_allclose(y, X @ w, rtol=2e-3)
    assert shapes == [((n, 4, 38), (38, 2)) for n in (5, 5, 2)]


@pytest.mark.parametrize("options", GROUPINGS[1:])
def test_before_and_after_see_what_they_see_without_batch(device, options):
    def seen_by_callbacks(**options):
        seen = {}

        def look(stage):
            def callback(x):
                at = gl.current()
                seen[stage, at.index] = (at.start, at.stop, at.core), x.copy()
                x += 1
                return x

            return callback

        y = gl.map(same, X, before=look("before"), after=look("after"), **TILES, **options)
        np.testing.assert_allclose(y, X + 2, atol=1e-5)
        return seen

    expected = seen_by_callbacks(tail="pad", device=device)
    actual = seen_by_callbacks(device=device, **options)
    assert actual.keys() == expected.keys()
    for key, (place, x) in actual.items():
        assert place == expected[key][0]
        np.testing.assert_allclose(x, expected[key][1], atol=1e-5, strict=True)


def test_fn_is_told_where_each_tile_of_its_batch_lies(device):
    places = []

    def fn(x):
        at = gl.current()
        places.append((at.index, at.start, at.stop, x[at.core].shape))
        return x

    gl.map(fn, X[:8, :8], batch=3, device=device, **TILES)
    assert places == [
        (0, [(0, 0), (0, 6), (6, 0)], [(6, 6), (6, 8), (8, 6)], (3, 6, 6)),
        (3, [(6, 6)], [(8, 8)], (1, 6, 6)),
    ]


@pytest.mark.parametrize("stage", ["before", "after"])
@pytest.mark.parametrize("options", GROUPINGS)
def test_an_error_of_a_callback_names_its_tile(device, stage, options):
    def fail(x):
        if gl.current().index == 9:
            raise KeyError("no")
        return x

    with pytest.raises(KeyError) as caught:
        gl.map(same, X, device=device, **{stage: fail}, **TILES, **options)
    assert f"{stage} stage, on item 9 (from (6, 12) to (12, 18))" in str(notes(caught.value))


def test_an_error_of_fn_names_the_tiles_of_its_batch(device):
    def fail(x):
        return 1 / 0 if gl.current().index == 8 else x

    with pytest.raises(ZeroDivisionError) as caught:
        gl.map(fail, X, batch=4, device=device, **TILES)
    assert "on items 8 to 11 (from (6, 6) to (12, 30))" in str(notes(caught.value))


@pytest.mark.parametrize(
    ("fn", "options", "error", "words"),
    [
        (lambda x: x[0], {}, ValueError, r"shape \(10, 10\) for a batch of 4"),
        (lambda x: x.sum(), {}, (TypeError, ValueError), "fn returned"),
        (lambda x: x[..., 1:], {}, ValueError, "halo cannot be cropped"),
        (lambda x: x[..., 1:], {"blend": "mean"}, ValueError, "does not cover its tile"),
        (lambda x: x > 0, {"blend": "mean"}, TypeError, "dtype bool.*finish"),
        (lambda x: None, {"blend": "mean"}, TypeError, "no numeric array"),
        (lambda x: x.astype("f8" if gl.current().index else "f4"), {}, ValueError, "one dtype"),
        (
            same,
            {"finish": lambda y: y[1:]},
            ValueError,
            r"finish returned a result of shape .* Keep those",
        ),
        (list, {}, ValueError, "a list with an entry for each of its 4 chunks.*Stack"),
        (same, {"after": ragged, "out_axis": 0}, ValueError, r"after returned .* shape \(0,\)"),
        (same, {"after": lambda y: y[1:]}, ValueError, r"after returned .* a tile of \(6, 6\)"),
        (lambda x: [x, x], {"out_axis": 0}, ValueError, "a list of 2 for a batch of 4"),
        (same, {"finish": 3}, TypeError, "finish"),
        (same, {"blend": "linear"}, ValueError, "gaussian"),
        (same, {"batch": 0}, ValueError, "batch=0"),
        (same, {"graph": "yes"}, ValueError, "graph"),
        (same, {"boundary": None}, ValueError, "needs a boundary.*batch"),
        (same, {"blend": "mean", "out_axis": 0}, ValueError, "Leave out blend"),
        (same, {"out_axis": 0, "out": "y.npy", "resume": True}, ValueError, "Leave out resume"),
        (same, {"before": lambda x: gl.SKIP}, ValueError, "skipped every tile"),
    ],
)
def test_a_mistake_is_explained(device, fn, options, error, words):
    with pytest.raises(error, match=words):
        gl.map(fn, X, device=device, **{**TILES, "batch": 4, **options})
    assert not os.listdir()


def test_a_trace_counts_the_users_tiles(device):
    with gl.trace() as trace:
        gl.map(same, X, batch=4, device=device, **TILES)
    assert "56 items" in str(trace.report())


def test_an_fn_may_return_nothing(device):
    assert gl.map(lambda x: None, X, batch=4, device=device, **TILES) is None


@pytest.mark.parametrize("options", [*GROUPINGS[1:], {"batch": 4, "after": same}])
def test_fn_and_finish_may_refill_what_they_return(device, options):
    buffers = {}

    def refill(x):
        buffer = buffers.setdefault(x.shape, gl.empty_like(x))
        buffer[...] = x
        return buffer

    y = gl.map(refill, X, finish=refill, device=device, **TILES, **options)
    np.testing.assert_allclose(y, X, atol=1e-6)


def test_finish_may_drop_an_axis_before_the_cut_ones(device):
    x = random_array((3, 20, 20), "f4")
    y = gl.map(same, x, axis=(1, 2), chunk=6, finish=lambda p: p.argmax(0), device=device)
    np.testing.assert_array_equal(y, x.argmax(0))


def test_finish_follows_results_of_any_length(device):
    y = gl.map(lambda x: x[x > 0.5], X.ravel(), chunk=99, finish=lambda y: -y, device=device)
    np.testing.assert_array_equal(y, -X[X > 0.5])


@pytest.mark.parametrize("out", [None, "table.h5"])
def test_a_single_out_axis_joins_tiles_into_a_table(device, out):
    y = gl.map(lambda x: x[x > 0.9], X, out_axis=0, out=out, device=device, **TILES)
    rows = [tile[tile > 0.9] for _, _, tile in tiles_of(X, *LOOP, pad=False)]
    np.testing.assert_array_equal(y[...], np.concatenate(rows))


@pytest.mark.parametrize("options", [*GROUPINGS[1:3], {"batch": 4, "after": same}])
def test_a_batch_gives_a_table_its_rows_as_a_list_with_an_entry_for_each_tile(device, options):
    def detect(batch):
        return [{"values": x[x > 0.9], "places": np.argwhere(x > 0.9)} for x in batch]

    y = gl.map(detect, X, out_axis=0, device=device, **TILES, **options)
    rows = detect([tile for _, _, tile in tiles_of(X, *LOOP, pad=True)])
    for key in ("values", "places"):
        np.testing.assert_array_equal(y[key], np.concatenate([row[key] for row in rows]))


@pytest.mark.parametrize("using", ["numpy", "torch"])
@pytest.mark.parametrize("options", GROUPINGS)
@pytest.mark.usefixtures("_finish_check")
def test_a_finish_that_looks_beyond_its_position_is_refused(device, options, using):
    pytest.importorskip(using)
    options = {**TILES, **options, "device": device}
    options |= {"using": using} if using == "torch" else {}
    x = X[None] * np.float32([1, 2, 3])[:, None, None]
    for finish in (lambda p: p / p.sum(1)[:, None], lambda p: p - p.mean()):
        with pytest.raises(gl.CutError, match="each position by itself"):
            gl.map(same, x, finish=finish, **options)
    y = gl.map(same, x + 9, finish=lambda p: p / p.sum(0), **options)
    np.testing.assert_allclose(y, (x + 9) / (x + 9).sum(0), rtol=1e-5)


def test_a_finish_with_state_sees_each_position_once():
    sizes = []
    gl.map(same, X, finish=lambda p: sizes.append(p.size) or p, batch=4, device="cpu", **TILES)
    assert sum(sizes) == X.size


@pytest.mark.parametrize("options", GROUPINGS[:3])
def test_a_table_may_stand_beside_an_image_and_leaves_out_skipped_tiles(device, options):
    image, table = gl.map(
        lambda x: (x, x[..., :3, :2]), X, out_axis=((0, 1), 1), tail="pad", device=device,
        before=lambda x: gl.SKIP if gl.current().start[1] == 6 else x, **TILES, **options,
    )  # fmt: skip
    kept = [tile[:3, :2] for at, _, tile in tiles_of(X, *LOOP, pad=True) if at[1] != 6]
    np.testing.assert_array_equal(table, np.concatenate(kept, 1))
    np.testing.assert_array_equal(image, X * (np.arange(38) // 6 != 1))


@pytest.mark.parametrize("options", GROUPINGS[:3])
def test_after_may_make_a_table_of_each_uncropped_tile(device, options):
    y = gl.map(
        same,
        X,
        after=lambda y: y[y > 0.9],
        out_axis=0,
        tail="pad",
        device=device,
        **TILES,
        **options,
    )
    rows = [tile[tile > 0.9] for _, _, tile in tiles_of(X, *LOOP, pad=True)]
    np.testing.assert_array_equal(y, np.concatenate(rows))


@pytest.mark.parametrize("after", [None, lambda y: y + 1], ids=["plain", "after"])
@pytest.mark.parametrize("options", [*GROUPINGS, {"blend": "gaussian", "memory": 15_000}])
@pytest.mark.parametrize("kept", [[], [(18, 12)], [(0, 0), (42, 36)]])
def test_what_no_tile_covers_is_zero_in_a_given_array(device, options, kept, after):
    out, computed = np.full_like(X, 7), []

    def fn(x):
        computed.append(x.size)
        return x

    def before(x):
        return x if gl.current().start in kept else gl.SKIP

    gl.map(
        fn, X, before=before, after=after, tail="pad", out=out, device=device, **TILES, **options
    )
    blend = options.get("blend")
    expected, covered = looped(same, X, *LOOP, blend=blend, skip=lambda at: at not in kept)
    np.testing.assert_allclose(out, (after or same)(expected) * covered, atol=1e-6)
    assert sum(computed) == 100 * len(kept) or "memory" in options


class Interrupted(Exception):
    pass


def segment(source, *, stop_at=None, gain=1, **options):
    network, computed = scores(2), []

    def fn(x):
        computed.append(len(x))
        if sum(computed) > (stop_at or np.inf):
            raise Interrupted
        return network(x * gain)

    options = {"batch": 4, "blend": "gaussian", "memory": 30_000, "depth": 1, **options}
    return gl.map(fn, source, resume=True, **TILES, **options)[...], sum(computed)


@pytest.mark.parametrize("out", [pytest.param("y.zarr", marks=pytest.mark.slow), "y.npy"])
def test_a_blend_of_a_compressed_file_is_resumed(device, out):
    x, h5py = random_array((120, 70), "f4"), pytest.importorskip("h5py")
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("data", data=x, chunks=(12, 12), compression="gzip")
    options = {"out": out, "device": device, "finish": lambda p: p.argmax(0).astype("u1")}
    _, everything = segment("x.h5", **options | {"out": "whole.npy"})
    with pytest.raises(Interrupted):
        segment("x.h5", stop_at=everything * 3 // 4, **options)
    with pytest.raises(ValueError, match="not the one that was saved"):
        segment("x.h5", gain=-1, **options)
    with pytest.raises(ValueError, match="blend was 'gaussian'"):
        segment("x.h5", blend="mean", **options)
    labels, computed = segment("x.h5", batch=1, memory=None, **options)
    np.testing.assert_array_equal(
        labels, looped(scores(2), x, *LOOP, blend="gaussian")[0].argmax(0)
    )
    assert computed < everything * 0.6


@pytest.mark.parametrize("options", [{"batch": None, "blend": None}, {}])
def test_skipped_tiles_are_resumed(options):
    def skip(starts):
        return not 12 <= starts[0] < 36

    options = options | {"out": "y.zarr", "device": "cpu", "tail": "pad", "out_axis": (-2, -1)}
    options["before"] = lambda x: gl.SKIP if skip(gl.current().start) else x
    with pytest.raises(Interrupted):
        segment(X, stop_at=25 if options.get("batch", 1) else 150, **options)
    expected, _ = looped(scores(2), X, *LOOP, blend=options.get("blend", "gaussian"), skip=skip)
    np.testing.assert_allclose(segment(X, **options)[0], expected, atol=1e-5)


def test_graph_gives_the_plain_calls_results(device):
    w = np.float32([2])
    for options in ({}, {"batch": 4, "blend": "gaussian"}):
        y = gl.map(
            lambda x, w: x * w + 1, X, gl.whole(w), graph=True, device=device, **TILES, **options
        )
        np.testing.assert_allclose(y, X * 2 + 1, rtol=1e-6)


@pytest.mark.parametrize("options", GROUPINGS[1:])
@pytest.mark.parametrize("shape", [(0, 9), (9, 0)])
def test_an_empty_input_gives_an_empty_result(device, options, shape):
    y = gl.map(same, np.ones(shape, "f4"), device=device, **TILES, **options)
    assert (y.shape, y.dtype) == (shape, "f4")


@pytest.mark.parametrize("decode", ["host", "auto"])
@pytest.mark.parametrize("chunks", [(None, None), (24, 24), (1, None)], ids=str)
@pytest.mark.parametrize(
    ("shape", "memory"),
    [((72, 100), 100_000), pytest.param((600, 512), 400_000, marks=pytest.mark.slow)],
)
def test_blocks_of_a_compressed_input_are_blended(device, shape, memory, chunks, decode):
    zarr, x = pytest.importorskip("zarr"), random_array(shape, "f4")
    chunks = tuple(chunk or length for chunk, length in zip(chunks, shape, strict=True))
    codec = zarr.codecs.BloscCodec(cname="lz4")
    zarr.create_array("x.zarr", data=x, chunks=chunks, compressors=codec)
    options = {**TILES, "chunk": 24, "batch": 8, "blend": "mean", "memory": memory}
    out = gl.output("y.zarr", chunks=(48, 48))
    y = gl.map(same, gl.open("x.zarr", decode=decode), out=out, device=device, **options)
    np.testing.assert_allclose(y[...], x, rtol=1e-6)


@pytest.mark.parametrize("options", [*GROUPINGS, {"batch": 4, "after": dict}])
def test_the_keys_of_a_result_may_come_in_any_order(device, options):
    def both(x):
        return {"x": x, "y": -x} if gl.current().index % 8 else {"y": -x, "x": x}

    made = gl.map(both, X, device=device, **TILES, **options)
    np.testing.assert_allclose([made["x"], made["y"]], [X, -X], rtol=1e-5)
