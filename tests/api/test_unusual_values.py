"""Items, results and exceptions that are legal in the plain loop, and easy to get wrong."""

import array
import collections
import ctypes
import dataclasses
import itertools
import threading
import types
from fractions import Fraction

import numpy as np
import pytest
from support import LARGE, PATIENCE, assert_same, notes, run_quietly

import gapless as gl
from gapless._devices.choice import choose
from gapless._engine.gpu_link import GpuLink
from gapless._frameworks.sim import SimAdapter, use_stream
from gapless._native import Stream


def same(value):
    return value


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


@pytest.mark.parametrize("stage", ["source", "before", "fn", "after"])
def test_an_exception_that_cannot_be_changed_comes_out_with_its_note(device, stage):
    def fail(_):
        raise FrozenError(7)

    source = map(fail if stage == "source" else same, [np.ones(2)])
    stages = {name: fail if name == stage else same for name in ("fn", "before", "after")}
    with pytest.raises(FrozenError) as caught:
        list(gl.stream(stages.pop("fn"), source, **stages, device=device))
    assert "item 0" in notes(caught.value)


@pytest.mark.parametrize(
    "buffer", [(ctypes.c_int * 4)(), array.array("i", [0] * 4), collections.deque([0])]
)
def test_a_source_may_refill_a_buffer_that_is_not_numpys(device, buffer):
    refilled = threading.Event()

    def source():
        for buffer[0] in range(4):
            yield buffer
        refilled.set()

    def before(item):
        assert refilled.wait(PATIENCE)
        return np.array(item)

    assert [y[0] for y in gl.stream(same, source(), before=before, device=device)] == [0, 1, 2, 3]


def test_fn_cannot_change_the_callers_array_that_does_not_travel(device):
    records = np.zeros(3, [("a", "f4")])
    gl.stream(lambda item: item["a"].fill(1), [records], device=device).run()
    assert not records["a"].any()


def test_a_dict_whose_entries_are_attributes_shows_fn_the_uploaded_arrays(device):
    class Bunch(dict):
        def __init__(self, **entries):
            super().__init__(**entries)
            self.__dict__ = self

    item = Bunch(x=np.ones(3))
    gl.stream(lambda item: item.x.fill(0), [item], device=device).run()
    assert item.x.all()


def test_a_tuple_with_a_constructor_of_its_own_keeps_its_type(device):
    class Pair(tuple):
        def __new__(cls, first, second):
            return super().__new__(cls, (first, second))

    (result,) = gl.stream(same, [Pair(np.ones(1), "name")], device=device)
    assert (type(result), result) == (Pair, (1, "name"))


def test_hdf5_groups_are_items_and_their_values_a_source(device, tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for i in range(40):
            file[f"{i:02}/x"] = [i]
        results = gl.stream(
            same, file.values(), before=lambda group: group["x"][...], device=device
        )
        assert [y[0] for y in results] == list(range(40))


def test_a_header_stays_on_the_host_through_before(device, tmp_path):
    np.arange(6, dtype="<u4").tofile(tmp_path / "x.raw")
    frames = gl.frames(tmp_path / "x.raw", 2, "<u4", header="<u4")
    kinds = gl.stream(
        lambda item: type(item[0]), frames, before=lambda item: (*item,), device=device
    )
    assert list(kinds) == [np.uint32] * 2


def test_an_error_in_closing_the_source_is_not_lost(device):
    def source():
        try:
            yield from itertools.count()
        finally:
            raise OSError("the flush failed")

    results = gl.stream(same, source(), device=device)
    next(results)
    with pytest.raises(OSError, match="flush"):
        results.close()


def test_a_stream_behind_another_drops_what_it_cannot_keep_up_with(device):
    results = gl.stream(
        same, gl.stream(same, range(1000), device=device), on_full="drop_oldest", device=device
    )
    seen = list(results)
    assert (seen[-1], seen) == (999, sorted(set(seen)))
    assert results.stats.dropped == 1000 - len(seen) > 0


def test_torchs_modes_reach_the_source_and_the_callbacks(device):
    torch = pytest.importorskip("torch")
    weight = torch.ones(3, requires_grad=True)
    with torch.inference_mode():
        buffer = torch.zeros(3)
        source = (buffer.fill_(i) for i in range(3))
        results = gl.stream(same, source, after=lambda y: (y * weight).numpy(), device=device)
        assert [y[0] for y in results] == [0, 1, 2]


def test_a_tensor_whose_values_are_not_its_memory_is_no_out():
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match="read-only"):
        gl.map(same, torch.ones(3) * 1j, out=torch.zeros(3, dtype=torch.complex64).conj())


@pytest.mark.parametrize("mover", ["fn", "after"])
def test_the_halo_is_cropped_whichever_callback_moves_the_axis(device, mover):
    x, stages = np.arange(48.0).reshape(8, 6), {"fn": same, "after": same, mover: lambda a: a.T}
    options = {
        "halo": 1,
        "boundary": "edge",
        "out_axis": 1,
        "after": stages["after"],
        "device": device,
    }
    assert_same(gl.map(stages["fn"], x, chunk=3, **options), x.T)
    with pytest.raises(ValueError, match="another chunk"):
        gl.map(stages["fn"], x, chunk=4, **options)


def test_a_sparse_matrix_passes_whole():
    eye = pytest.importorskip("scipy.sparse").eye(3, format="csr")
    assert_same(
        gl.map(lambda x, w: x @ w, np.ones((4, 3)), gl.whole(eye), device="cpu"), np.ones((4, 3))
    )


def test_reduce_pairs_the_values_of_an_inner_dict_by_key(device):
    def fn(_):
        pairs = [("low", 1), ("high", 100)]
        return 0, dict(pairs if gl.current().index else pairs[::-1])

    assert gl.reduce(fn, np.ones(2), chunk=1, device=device) == (0, {"low": 2, "high": 200})


def test_reduce_waits_for_a_side_stream_before_it_copies_and_around_combine(monkeypatch):
    log, copy = [], GpuLink._copy
    monkeypatch.setattr(SimAdapter, "side_stream", lambda *_: "side")
    monkeypatch.setattr(
        GpuLink, "_order", lambda _, first, then: log.append("fork" if then == "side" else "join")
    )
    monkeypatch.setattr(
        GpuLink, "_copy", lambda *arguments: (log.append("copy"), copy(*arguments))[1]
    )
    with use_stream(Stream(choose("sim").context)):
        gl.reduce(
            lambda x: (log.append("fn"), x)[1], np.ones(2), chunk=1, device="sim",
            combine=lambda a, b: (log.append("combine"), a + b)[1],
        )  # fmt: skip
    assert "fork fn join copy fork combine join" in " ".join(log)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (types.SimpleNamespace(gain=2), types.SimpleNamespace(gain=3)),
        (Fraction(2), Fraction(3)),
        ({"gain": 2, "bias": 0}, {"bias": 2, "gain": 0}),
    ],
)
def test_resume_refuses_a_whole_argument_of_any_kind_that_has_changed(tmp_path, first, second):
    def run(constant, stop_at=None):
        def fn(x, _):
            return x if gl.current().index != stop_at else 1 / 0

        out = tmp_path / "y.npy"
        return gl.map(
            fn,
            np.arange(8),
            gl.whole(constant),
            chunk=2,
            out=out,
            resume=True,
            depth=1,
            device="cpu",
        )

    with pytest.raises(ZeroDivisionError):
        run(first, stop_at=2)
    with pytest.raises(ValueError, match="whole"):
        run(second)
    assert run(first)[:].tolist() == list(range(8))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_a_zarr_groups_summary_of_its_members_is_kept_true(tmp_path, version):
    zarr, path = pytest.importorskip("zarr"), tmp_path / "x.zarr"
    zarr.open_group(path, mode="w", zarr_format=version).create_array("old", shape=(2,), dtype="i8")
    zarr.consolidate_metadata(path)
    for name in ("old", "new"):
        gl.map(same, np.arange(5), out=f"{path}::{name}", device="cpu")
    group = zarr.open_group(path, mode="r")
    members = {name: member[:].tolist() for name, member in group.members()}
    assert members == {"old": list(range(5)), "new": list(range(5))}


@pytest.mark.parametrize("kind", [list, iter])
def test_an_item_that_contains_itself_is_an_error_that_names_the_fix(device, kind):
    node = {"x": np.ones(2)}
    node["children"] = [{"parent": node}]
    results = gl.stream(same, kind([{"x": np.ones(2)}, node]), device=device)
    assert next(results)["x"].tolist() == [1, 1]
    with pytest.raises(ValueError, match=r"contains itself.*plain object"):
        next(results)
    linked = {"x": np.ones(2), "link": types.SimpleNamespace(to=node)}
    assert next(gl.stream(same, [linked], device=device))["link"].to is node


@pytest.mark.parametrize("chunk", [7, 200_000])
@pytest.mark.parametrize("narrow", ["bfloat16", "float8_e5m2"])
def test_a_float_that_numpy_lacks_goes_into_a_wider_out_by_value(device, narrow, chunk):
    torch = pytest.importorskip("torch")
    x = torch.linspace(-50, 50, 2 * chunk + 1).to(getattr(torch, narrow))
    twin = getattr(pytest.importorskip("ml_dtypes"), narrow)
    for out in (torch.zeros(len(x)), np.zeros(len(x), ">f8"), np.zeros(len(x), twin)):
        gl.map(same, x, out=out, chunk=chunk, device=device)
        assert np.array_equal(out, x.float())
    for unsafe in (np.zeros(len(x), "i8"), torch.zeros(len(x), dtype=torch.float8_e4m3fn)):
        with pytest.raises(TypeError, match=f"{narrow} cannot be cast"):
            gl.map(same, x, out=unsafe, chunk=chunk, device=device)


@pytest.mark.parametrize("options", [{}, {"batch": 2}, {"after": same}, {"depth": 1}])
@pytest.mark.parametrize("narrow", ["bfloat16", "float8_e4m3fn"])
def test_a_tensor_of_a_float_that_numpy_lacks_comes_out_by_value(device, narrow, options):
    torch, twins = pytest.importorskip("torch"), pytest.importorskip("ml_dtypes")

    def fn(x):
        return torch.tensor(x.tolist()).to(getattr(torch, narrow))

    items = np.linspace(-9, 9, 15, dtype="f4").reshape(5, 3)
    results = [*gl.stream(fn, list(items), device=device, **options)]
    joined = gl.map(fn, items, chunk=2, device=device), gl.map(fn, items, device=device)
    assert {y.dtype for y in (*results, *joined)} == {np.dtype(getattr(twins, narrow))}
    for y in (np.stack(results), *joined):
        assert_same(y.astype("f4"), fn(items).float().numpy())
    out = gl.map(fn, items, chunk=2, after=same, out=fn(items * 0), device=device)
    assert torch.equal(out.float(), fn(items).float())


def test_such_a_result_stays_a_tensor_without_ml_dtypes():
    pytest.importorskip("torch")
    program = """
        import sys, torch, numpy as np, gapless as gl
        sys.modules["ml_dtypes"] = None
        print(*gl.stream(lambda x: torch.from_numpy(x).bfloat16(), [np.ones(1)], device="cpu"))
    """
    assert run_quietly(program).strip() == "tensor([1.], dtype=torch.bfloat16)"


@pytest.mark.parametrize("options", [{}, {"batch": 2}, {"after": same}])
@pytest.mark.parametrize("size", [3, LARGE])
def test_a_result_keeps_its_byte_order(device, size, options):
    def fn(x):
        return (x.get() if device == "cuda" else x).astype(">u2")

    items = np.arange(3 * size).reshape(3, size)
    results = gl.stream(fn, list(items), device=device, **options)
    assert [y.tobytes() for y in results] == [x.astype(">u2").tobytes() for x in items]


def test_a_sliding_window_cannot_hold_a_result():
    memory = np.zeros(12)
    windows = np.lib.stride_tricks.sliding_window_view(memory, 3, writeable=True)
    with pytest.raises(ValueError, match="several elements in one place"):
        gl.map(np.negative, np.ones((10, 3)), out=windows, device="cpu")
    gl.map(np.negative, np.ones((4, 3)), out=windows[::-3], device="cpu")
    assert (memory == -1).all()
