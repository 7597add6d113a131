import re
import types

import numpy as np
import pytest
from support import assert_same, notes

import gapless as gl
from gapless._devices import kernel_cache as cache
from gapless._persistent import compiler, modules, source, values
from gapless._persistent.layout import lay_out

FOUR = gl.Spec(4, "f4")
STATE = {"gain": 0.5, "offsets": np.arange(4)}
SCALE = gl.Cuda(
    """
    __device__ void scale(const float* __restrict__ x, float* y, double gain, const long* offsets) {
      gapless::barrier();
      for (int i = gapless::rank(); i < 4; i += gapless::size()) y[i] = gain * x[i] + offsets[i];
    }""",
    "scale",
)


def scale(x, y, offsets, gain):
    gl.barrier()
    for i in gl.spread(len(y)):
        y[i] = gain * x[i] + offsets[i]


def device_function():
    cuda = pytest.importorskip("numba.cuda")

    @cuda.jit(device=True)
    def line(x, gain, offset):
        return gain * x + offset

    @cuda.jit(device=True)
    def step(x, y, gain, offsets):
        cuda.syncthreads()
        i = cuda.grid(1)
        if i < len(y):
            y[i] = line(x[i], gain, offsets[i])

    return step


KINDS = {"python": lambda: scale, "device function": device_function, "c++": lambda: SCALE}


def layout(blocks=1, spec=FOUR):
    return lay_out([spec], [spec], values.initial_state(STATE), 256, blocks, 16)


@pytest.fixture
def sm_90(monkeypatch):
    """Builds for an H100, with or without one."""
    pytest.importorskip("cuda.core")
    dispatcher = pytest.importorskip("numba.cuda.dispatcher")
    card = types.SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: card)
    return lambda step, given=None: compiler.build(step, given or layout(), (9, 0))


@pytest.mark.parametrize("blocks", [1, 8])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_step_compiles_and_links_into_the_kernel(sm_90, kind, blocks):
    cubin = sm_90(KINDS[kind](), layout(blocks))
    assert cubin.startswith(b"\x7fELF")
    assert source.KERNEL.encode() in cubin


@pytest.mark.parametrize("blocks", [1, 8])
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_without_variables_leaves_its_module_for_the_next(sm_90, kind, blocks):
    cubin, card, module = sm_90(KINDS[kind](), layout(blocks)), object(), object()
    assert modules.retire(card, cubin, module) is None
    assert [modules.take(card, cubin) for _ in range(2)] == [module, None]


COUNTERS = [
    "__device__ int n; __device__ void count(const int*, int* y) { *y = ++n; }",
    "__device__ void count(const int*, int* y) { static int n = 1; *y = n++; }",
    "namespace own { __device__ int n[2]; }"
    " __device__ void count(const int*, int* y) { *y = ++own::n[1]; }",
]


@pytest.mark.parametrize("text", COUNTERS)
def test_a_module_with_the_steps_variables_is_not_kept(sm_90, text):
    one, module = [gl.Spec(1, "i4")], object()
    cubin = sm_90(gl.Cuda(text, "count"), lay_out(one, one, {}, 1, 1, 1))
    assert modules.retire(object(), cubin, module) is module


@pytest.mark.gpu
@pytest.mark.parametrize("text", COUNTERS)
def test_a_steps_variables_start_afresh_in_each_kernel(text):
    one = gl.Spec(1, "i4")
    for _ in range(2):
        with gl.Persistent(gl.Cuda(text, "count"), inputs=one, outputs=one, threads=1) as kernel:
            assert [kernel([0])[0] for _ in range(2)] == [1, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_step_answers_and_sees_new_state(kind):
    x = np.arange(4, dtype="f4")
    with gl.Persistent(KINDS[kind](), inputs=FOUR, outputs=FOUR, state=STATE, device="cuda") as k:
        assert_same(k(x), 1.5 * x)
        k.set(gain=2, offsets=[0, 2, 4, 6])
        assert_same(k(x), 4 * x)


def test_a_large_message_is_ordered_by_acquire_and_release_and_no_load_assumes_constancy():
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    text = source.around_cuda(SCALE, layout(8, gl.Spec(10_000, "f4")))
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"k.cu", 0, [], [])
    assert nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=compute_90"]) == (0,)
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    assert b"ld.acquire.sys" in ptx
    assert b"st.release.sys" in ptx
    assert b"ld.global.nc" not in ptx


def test_an_error_in_cpp_shows_the_users_line(sm_90):
    step = gl.Cuda("__device__ void f(float*, float* y, double, long*) {\n  y[0] = oops;\n}", "f")
    with pytest.raises(gl.Error, match=r"(?s)f\.cu\(2\).*y\[0\] = oops"):
        sm_90(step)


@pytest.mark.parametrize(
    "parameters", ["int*, float*, double, long*", "float*, float*, double, double*"]
)
def test_a_pointer_of_the_wrong_type_does_not_compile(sm_90, parameters):
    with pytest.raises(gl.Error, match=r"incompatible|does not match"):
        sm_90(gl.Cuda(f"__device__ void f({parameters}) {{}}", "f"))


def test_a_step_may_include_cudas_headers(sm_90):
    text = "#include <cuda_fp16.h>\n__device__ void f(__half* x, __half* y, double, long*) {*y=*x;}"
    assert sm_90(gl.Cuda(text, "f"), layout(spec=gl.Spec(4, "f2"))).startswith(b"\x7fELF")


def misspelt(x, y, gain, offsets):
    y[0] = x.oops


def test_an_error_in_python_shows_the_users_line(sm_90):
    with pytest.raises(Exception, match=re.escape("y[0] = x.oops")):
        sm_90(misspelt)
    with pytest.raises(Exception, match=re.escape("y[0] = x.oops")):
        gl.Persistent(misspelt, inputs=FOUR, outputs=FOUR, state=STATE, device="cpu")


def test_a_step_that_returns_its_result_is_refused(make):
    with pytest.raises(TypeError, match="Write results into its output"):
        make(lambda x, y: x[0], inputs=FOUR, outputs=FOUR)(np.ones(4, "f4"))


def test_without_a_gpu_only_steps_that_need_one_are_refused():
    options = {"inputs": FOUR, "outputs": FOUR, "state": STATE, "device": "sim"}
    with pytest.raises(gl.DeviceError, match=r"CUDA C\+\+.*write the step in Python"):
        gl.Persistent(SCALE, **options)
    step = device_function()
    with pytest.raises(Exception, match=r"syncthreads|line") as caught:
        gl.Persistent(step, **options)
    assert "nothing of numba.cuda" in notes(caught.value)
    with gl.Persistent(pytest.importorskip("numba.cuda").jit(scale, device=True), **options) as k:
        assert k([2, 2, 2, 2]).tolist() == [1, 2, 3, 4]


def test_a_changed_closure_is_not_served_from_the_cache(sm_90):
    def constant(value):
        def step(x, y, gain, offsets):
            y[0] = value

        return step

    cubin = sm_90(constant(1.2345678))
    assert np.float32(1.2345678).tobytes() in cubin
    assert np.float32(8.7654321).tobytes() in sm_90(constant(8.7654321))


def test_the_cache_serves_only_what_is_intact_and_private(monkeypatch, tmp_path):
    monkeypatch.setenv("GAPLESS_CACHE", str(tmp_path))
    assert cache.cached([b"a", b"b"], lambda: b"first") == b"first"
    assert cache.cached([b"a", b"b"], lambda: b"unused") == b"first"
    (file,) = tmp_path.glob("*/*")
    file.write_bytes(file.read_bytes()[:-1])
    assert cache.cached([b"a", b"b"], lambda: b"rebuilt") == b"rebuilt"
    assert cache.cached([b"ab"], lambda: b"other") == b"other"
    file.parent.chmod(0o777)
    assert cache.cached([b"ab"], lambda: b"distrusted") == b"distrusted"


def test_the_cache_is_bounded_and_may_be_unwritable(monkeypatch, tmp_path):
    monkeypatch.setenv("GAPLESS_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_MOST_FILES", 3)
    for index in range(5):
        cache.cached([bytes([index])], lambda: b"code")
    files = list(tmp_path.glob("*/*"))
    assert len(files) == 3
    monkeypatch.setenv("GAPLESS_CACHE", str(files[0]))
    assert cache.cached([b"a"], lambda: b"built") == b"built"


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"step": 3}, TypeError, "step=3"),
        ({"step": lambda x, y: None}, TypeError, r"takes \(x, y\).*gain, offsets"),
        ({"step": lambda *arrays: None}, TypeError, "a parameter for each input"),
        ({"inputs": (4, "f4")}, TypeError, "inputs=.*gl.Spec"),
        ({"outputs": (FOUR,) * 33}, ValueError, "32 at most"),
        ({"inputs": gl.Spec(2**40, "f4")}, ValueError, "gl.stream"),
        ({"state": [1]}, TypeError, r"state=\[1\]"),
        ({"state": {**STATE, "gain": "high"}}, TypeError, "'gain' is 'high'"),
        ({"state": {**STATE, "gain": 2**70}}, TypeError, "'gain'"),
        ({"threads": 1025}, ValueError, "threads=1025"),
        ({"blocks": 0}, ValueError, "blocks=0"),
        ({"depth": 1.5}, TypeError, "depth=1.5"),
        ({"max_stay": 0}, ValueError, "max_stay=0"),
        ({"timeout": float("nan")}, ValueError, "timeout=nan"),
        ({"timeout": "5"}, TypeError, "timeout='5'"),
        ({"device": "tpu"}, ValueError, "device='tpu'"),
    ],
)
def test_wrong_arguments_are_refused_by_name(options, error, words):
    right = {"step": scale, "inputs": FOUR, "outputs": FOUR, "state": STATE, "device": "cpu"}
    with pytest.raises(error, match=words):
        gl.Persistent(**{**right, **options})


@pytest.mark.parametrize(
    "arguments", [(-1, "f4"), (1.5, "f4"), ("4", "f4"), (4, "U3"), (4, None), (4, "float33")]
)
def test_a_spec_refuses_what_a_gpu_cannot_hold(arguments):
    with pytest.raises((TypeError, ValueError), match=r"^(shape|dtype)="):
        gl.Spec(*arguments)


def test_specs_are_equal_however_they_were_spelled():
    assert {gl.Spec(np.int64(4), ">f4"), gl.Spec([4], np.float32)} == {FOUR}


def test_the_name_of_a_cpp_step_is_only_a_name():
    with pytest.raises(ValueError, match="not the name of a C"):
        gl.Cuda("", "f(); g")
