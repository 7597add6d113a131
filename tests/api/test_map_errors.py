"""Wrong arguments are refused before any work, and exceptions come out as themselves."""

import re
import threading
from fractions import Fraction

import numpy as np
import pytest
from support import LARGE, PATIENCE, assert_same, notes, random_array, run_quietly

import gapless as gl
from gapless._native import Sim

X = np.arange(24.0).reshape(8, 3)


def read_only(array):
    array.flags.writeable = False
    return array


class Nullable:
    """Like a pandas column, whose dtype NumPy cannot interpret."""

    shape, dtype, __getitem__ = (8,), "Int64", None


@pytest.mark.parametrize(
    ("arrays", "options", "error", "message"),
    [
        ([], {}, TypeError, "no array to cut"),
        ([gl.whole(X)], {}, TypeError, "no array to cut"),
        ([[1, 2]], {}, TypeError, "numpy.asarray"),
        ([np.array(["a"])], {}, TypeError, "string array"),
        ([np.array([None])], {}, TypeError, "object array"),
        ([Nullable()], {}, TypeError, "array 0 has dtype Int64.*to_numpy"),
        ([np.ma.array([1.0])], {}, TypeError, "masked array"),
        ([X, gl.whole(np.ma.array([1.0]))], {}, TypeError, "masked array"),
        ([np.zeros(2, "M8[s]")], {}, TypeError, "astype"),
        ([np.float32(1)], {}, ValueError, "gapless.whole"),
        ([X, X[1:]], {}, ValueError, r"lengths \[8, 7\].*whole"),
        ([X], {"axis": 2}, ValueError, "axis=2.*from -2 to 1"),
        ([X], {"axis": "0"}, TypeError, "axis='0'"),
        ([X], {"chunk": 0}, ValueError, "chunk=0.*1 or more"),
        ([X], {"chunk": 2.0}, TypeError, "chunk=2.0"),
        ([X], {"chunk": True}, TypeError, "chunk=True"),
        ([X], {"chunk": "1MB"}, ValueError, "use memory"),
        ([X], {"multiple_of": 0}, ValueError, "multiple_of=0"),
        ([X], {"halo": -1}, ValueError, "halo=-1"),
        ([X], {"halo": (1, 2, 3)}, ValueError, r"\(low, high\)"),
        ([X], {"boundary": "mirror"}, ValueError, "'reflect'"),
        ([X], {"tail": "drop"}, ValueError, "'short', 'pad'"),
        ([X], {"tail": "pad", "halo": 1}, ValueError, "needs a boundary"),
        ([X], {"crop": "no"}, ValueError, "crop='no'"),
        ([X], {"scale": 0.5}, TypeError, "Fraction"),
        ([X], {"scale": 0}, ValueError, "scale=0"),
        ([X], {"scale": Fraction(1, 2), "chunk": 3}, ValueError, "multiple of 2"),
        ([X], {"memory": "lots"}, ValueError, "2GB"),
        ([X], {"memory": 10}, ValueError, "less than one chunk"),
        ([X], {"progress": "yes"}, ValueError, "progress='yes'"),
        ([X], {"before": 3}, TypeError, "before=3"),
        ([X], {"workers": 0}, ValueError, "workers=0"),
        ([X], {"workers": (1, 2, 3)}, ValueError, "pair"),
        ([X], {"workers": 10**6}, ValueError, "at most"),
        ([X], {"depth": 0}, ValueError, "depth=0"),
        ([X], {"using": "tensorflow"}, ValueError, "'cupy', 'torch'"),
        ([X], {"using": "cupy"}, ValueError, "takes 'numpy' or 'torch'"),
        ([X], {"device": "tpu"}, ValueError, "device='tpu'"),
        ([X], {"device": 0}, TypeError, "cuda:1"),
        ([X], {"out": read_only(X.copy())}, ValueError, "read-only"),
        ([X], {"out": 5}, TypeError, "out is 5"),
        ([X], {"out": np.empty((9, 3)), "halo": 1}, ValueError, "length of 8"),
        ([X], {"out": (Y := X.copy(), Y[::-1])}, ValueError, "overlap"),
        ([X], {"out_axis": 1.0}, TypeError, "out_axis=1.0"),
        ([X], {"out": X[::-1]}, ValueError, "overlaps array 0"),
        ([X[:-1]], {"out": X[1:]}, ValueError, "overlaps array 0"),
        ([X.copy(), gl.whole(X)], {"out": X}, ValueError, "overlaps array 1"),
        ([X], {"out": X, "scale": 2}, ValueError, "scale other than 1"),
        ([X], {"out": X, "axis": (0, 1), "halo": 1}, ValueError, "halos"),
        ([X], {"out": X, "out_axis": 1}, ValueError, "out_axis"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_work(arrays, options, error, message):
    with pytest.raises(error, match=message):
        gl.map(pytest.fail, *arrays, **{"device": "sim", **options})


def test_fn_must_be_callable():
    with pytest.raises(TypeError, match="Pass a function"):
        gl.map(X, X)


def varying(*results):
    return lambda x: results[gl.current().index](x)


@pytest.mark.parametrize(
    ("fn", "options", "error", "message"),
    [
        (lambda x: gl.SKIP, {}, ValueError, "only a stream"),
        (lambda x: x, {"before": lambda x: gl.SKIP}, ValueError, "before returned gapless.SKIP"),
        (lambda x: x, {"after": lambda x: gl.SKIP}, ValueError, "after returned gapless.SKIP"),
        (lambda x: x, {"before": lambda x: x[1:]}, ValueError, "keep the length"),
        (lambda x: x, {"before": lambda x: None}, TypeError, "before returned None"),
        (lambda x: x.sum(), {}, ValueError, "gapless.reduce"),
        (lambda x: 3, {}, TypeError, "no numeric array"),
        (lambda x: (x, (x, x)), {}, TypeError, "no numeric array"),
        (lambda x: x[2:], {"halo": 1}, ValueError, "crop=False"),
        (lambda x: x[1:], {"tail": "pad"}, ValueError, "padding cannot be cropped"),
        (lambda x: x, {"scale": 2}, ValueError, "true scale"),
        (lambda x: x[:, 0], {"out_axis": 1}, ValueError, "out_axis"),
        (lambda x: (x, x), {"out_axis": (0, 0, 0)}, ValueError, "one for each"),
        (varying(lambda x: x, lambda x: x[:, 1:]), {}, ValueError, "cannot be joined"),
        (varying(lambda x: x, lambda x: None), {}, ValueError, "returned None"),
        (varying(lambda x: None, lambda x: (x, x)), {}, ValueError, "a tuple of 2"),
        (
            lambda x: None,
            {"out": np.empty((8, 3))},
            ValueError,
            "returned None, but out is one array",
        ),
        (lambda x: x, {"out": np.empty((8, 2))}, ValueError, r"join to \(8, 3\)"),
        (lambda x: x, {"out": np.empty((7, 3))}, ValueError, "at least 8"),
        (lambda x: x, {"out": np.empty((9, 3))}, ValueError, "join to 8"),
        (lambda x: x, {"out": np.empty((8, 3), "f4")}, TypeError, "cannot be cast"),
    ],
)
def test_a_result_that_cannot_be_joined_is_an_error_that_names_the_fix(
    device, fn, options, error, message
):
    with pytest.raises(error, match=message):
        gl.map(fn, X, chunk=4, **options, device=device)


def test_in_place_a_result_of_another_length_is_refused_before_it_is_written(device):
    x = X.copy()
    with pytest.raises(ValueError, match="scale"):
        gl.map(lambda c: -c[1:], x, out=x, chunk=4, device=device)
    assert_same(x, X)


class Failing:
    """An array whose reads and writes go through a stage that may raise."""

    def __init__(self, array, stage):
        self.array, self.stage, self.shape, self.dtype = array, stage, array.shape, array.dtype

    def __getitem__(self, index):
        return self.stage(self.array[index])

    def __setitem__(self, index, values):
        self.array[index] = self.stage(values)


@pytest.mark.parametrize("chunk", [10, LARGE])
@pytest.mark.parametrize("depth", [None, 1, 2])
@pytest.mark.parametrize("stage", ["read", "before", "compute", "after", "write"])
@pytest.mark.usefixtures("no_leaks")
def test_an_exception_comes_out_as_itself_after_the_chunks_before_it(device, stage, depth, chunk):
    x, out, fault = random_array(20 * chunk), np.zeros(20 * chunk), KeyError("mine")

    def run(failing):
        def at(name):
            def work(part):
                if name == failing and gl.current().index == 9:
                    raise fault
                return part

            return work

        gl.map(
            at("compute"), Failing(x, at("read")), before=at("before"), after=at("after"),
            out=Failing(out, at("write")), chunk=chunk, depth=depth, device=device,
        )  # fmt: skip

    with pytest.raises(KeyError) as caught:
        run(stage)
    assert caught.value is fault
    assert f"{stage} stage" in notes(fault)
    assert "item 9" in notes(fault)
    assert_same(out[: 9 * chunk], x[: 9 * chunk])
    assert not out[9 * chunk :].any()

    run(None)
    assert_same(out, x)


def test_of_two_exceptions_the_earlier_chunks_comes_out(device):
    later_failed = threading.Event()

    def before(x):
        if gl.current().index == 1:
            later_failed.set()
            raise KeyError("later")
        return x

    def after(y):
        assert later_failed.wait(PATIENCE)
        raise KeyError("earlier")

    with pytest.raises(KeyError, match="earlier"):
        gl.map(lambda x: x, X, chunk=1, before=before, after=after, device=device)


@pytest.mark.parametrize("stage", ["before", "fn", "after"])
def test_stop_iteration_does_not_cut_the_result_short(device, stage):
    stages = {"fn": lambda x: x, stage: lambda x: next(iter(()))}
    with pytest.raises(RuntimeError, match="StopIteration") as caught:
        gl.map(stages.pop("fn"), X, **stages, device=device)
    assert isinstance(caught.value.__cause__, StopIteration)


def test_when_fn_runs_out_of_memory_the_note_names_a_chunk_to_try():
    with pytest.raises(MemoryError) as caught:
        gl.map(lambda x: gl.empty(1 << 40, "u1"), np.ones(100), chunk=40, device="sim")
    assert "Try chunk=20" in notes(caught.value)


@pytest.mark.usefixtures("no_leaks")
def test_when_gapless_runs_out_of_memory_the_next_call_works():
    x = random_array(10 * LARGE)
    Sim.set_memory(x.nbytes // 2)
    with pytest.raises(gl.OutOfMemory, match="smaller chunk"):
        gl.map(lambda c: c, x, chunk=len(x), device="sim")
    assert_same(gl.map(lambda c: c, x, chunk=LARGE, depth=1, device="sim"), x)


def test_a_frameworks_refusal_of_a_chunk_is_gaplesss_own_error(monkeypatch):
    def refuse(*_):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr("gapless._frameworks.sim.SimAdapter.empty", refuse)
    with pytest.raises(gl.OutOfMemory, match=r"sim:0 has no room .*CUDA error.* smaller chunk"):
        gl.map(lambda c: c, np.ones(8), chunk=4, device="sim")


@pytest.mark.parametrize("chunk", ["'auto'", "4"])
def test_an_error_of_fn_that_comes_of_a_lost_context_says_so(chunk):
    # In a process of its own: memory that a lost card may still write is leaked on purpose.
    program = f"""
        import numpy as np, gapless as gl
        from gapless._native import Sim

        def fn(x):
            Sim.fail(1, 700, True)
            raise RuntimeError("an illegal memory access was encountered")

        try:
            gl.map(fn, np.ones(8), chunk={chunk}, device="sim")
        except gl.DeviceError as error:
            print(error, repr(error.__cause__))
    """
    assert re.search("context is lost.*RuntimeError", run_quietly(program), re.DOTALL)


def test_the_errors_have_the_bases_that_callers_catch():
    assert all(
        issubclass(kind, gl.Error)
        for kind in (gl.DeviceError, gl.FrameError, gl.OutOfMemory, gl.Timeout)
    )
    assert issubclass(gl.OutOfMemory, MemoryError)
    assert issubclass(gl.Timeout, TimeoutError)
