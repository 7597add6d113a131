"""The check of the cut with each framework's own kernels, generators and arrays."""

import numpy as np
import pytest

import gapless as gl

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*Grid size")]

STEP = 4096
X = np.random.default_rng(0).standard_normal((3 * STEP + 100, 256), "f4")
W = np.random.default_rng(1).standard_normal((256, 256), "f4") / 16


def run(fn, x=X, verb=gl.map, chunk="auto", **options):
    memory = 16 * STEP * x[:1].nbytes
    return verb(fn, x, chunk=chunk, memory=memory, device="cuda", **options)


def assert_unnoticed(make, x=X, **options):
    """The automatic chunk gives just what the same chunk gives unchecked."""
    step = STEP - 2 * options.get("halo", 0)
    checked, unchecked = (run(make(), x, chunk=chunk, **options) for chunk in ("auto", step))
    assert np.array_equal(checked, unchecked)


@pytest.mark.parametrize("using", ["cupy", "torch", "jax"])
@pytest.mark.parametrize("options", [{}, {"tail": "pad"}])
def test_each_framework_is_checked(using, options):
    pytest.importorskip(using)
    assert np.array_equal(run(lambda x: x * 2, using=using, **options), X * 2)
    for x in (X, X * (np.arange(len(X)) > 5000)[:, None]):
        with pytest.raises(gl.CutError):
            run(lambda x: x - x.mean(0), x, using=using, **options)
        with pytest.raises(gl.CutError):
            run(lambda x: x.max(), x, gl.reduce, using=using)


@pytest.mark.parametrize("dtype", ["u2", "u4", "u8", "?", "c8"])
def test_pytorch_checks_dtypes_on_which_it_has_few_operations(torch, dtype):
    def shifted(x):
        y = x.clone()
        y[1:] = x[:-1]
        return y

    x = ((X > 0) * (np.arange(len(X)) > 5000)[:, None]).astype(dtype)
    assert np.array_equal(run(lambda x: x, x, using="torch"), x)
    with pytest.raises(gl.CutError):
        run(shifted, x, using="torch")


def test_cupys_transforms_and_products_are_not_refused(cupy):
    w = cupy.asarray(W)

    def high_pass(x):
        size = len(x) + 2
        kernel = cupy.fft.rfft(cupy.array([-1, 2, -1], "f4"), size)[:, None]
        return cupy.fft.irfft(cupy.fft.rfft(x, size, 0) * kernel, size, 0)[1:-1]

    assert_unnoticed(lambda: lambda x: abs(cupy.fft.fft(x, axis=1)))
    assert_unnoticed(lambda: high_pass, X + 1000, halo=1)
    assert_unnoticed(lambda: lambda x: (x.astype("f2") @ w.astype("f2")).argmax(1))
    assert np.allclose(run(lambda x: x.T @ x, verb=gl.reduce), X.T @ X, atol=0.5)
    with pytest.raises(gl.CutError):
        run(high_pass)


def test_tf32_and_half_precision_are_not_refused(torch, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    torch.manual_seed(0)
    w, net = torch.tensor(W).cuda(), torch.nn.Conv1d(256, 64, 5, padding=2).cuda().half()

    def convolved(x):
        return net(x.half().T[None])[0].T

    with torch.no_grad():
        assert_unnoticed(lambda: lambda x: x @ w, using="torch")
        assert_unnoticed(lambda: lambda x: (x.bfloat16() @ w.bfloat16()).float(), using="torch")
        assert_unnoticed(lambda: convolved, halo=2, using="torch")
        assert_unnoticed(lambda: lambda x: convolved(x).argmax(1), halo=2, using="torch")
        with pytest.raises(gl.CutError):
            run(convolved, halo=1, using="torch")


def test_nor_are_thresholds_behind_them(torch, cupy, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    w = torch.tensor(W).cuda()
    drifting = np.tile(X[: 3 * STEP], (4, 1)) + np.linspace(0, 9, 12 * STEP, dtype="f4")[:, None]
    for product in (lambda x: x @ w, lambda x: (x.bfloat16() @ w.bfloat16()).float()):
        assert_unnoticed(lambda f=product: lambda x: f(x) > 0.3, drifting, using="torch")
        assert_unnoticed(lambda f=product: lambda x: x[f(x)[:, 0] > 0.3], drifting, using="torch")
        count = run(lambda x, f=product: (f(x) > 0.3).sum(), drifting, gl.reduce, using="torch")
        assert count == pytest.approx((drifting @ W > 0.3).sum(), rel=0.01)
    assert_unnoticed(lambda: lambda x: abs(cupy.fft.rfft(x, axis=1)) > 16, drifting)


def test_nor_are_totals_behind_them(torch, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    w = torch.tensor(W).cuda()
    drifting = np.tile(X[: 3 * STEP], (4, 1)) + np.linspace(-3, 3, 12 * STEP, dtype="f4")[:, None]
    for product in (lambda x: x @ w, lambda x: (x.bfloat16() @ w.bfloat16()).float()):
        total = run(lambda x, f=product: f(x).sin().sum(0), drifting, gl.reduce, using="torch")
        np.testing.assert_allclose(total, np.sin(drifting @ W).sum(0), atol=100)


@pytest.mark.parametrize("using", ["cupy", "torch", "jax"])
def test_a_total_about_the_mean_is_refused_in_each_framework(using):
    pytest.importorskip(using)
    x = np.tile(X[:STEP], (12, 1)) + (np.arange(12 * STEP) >= 6 * STEP)[:, None]
    with pytest.raises(gl.CutError, match="from far off"):
        run(lambda x: ((x - x.mean()) ** 2).sum(), x, gl.reduce, using=using)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("using", ["cupy", "torch"])
def test_far_rows_are_tried_in_each_framework(cupy, using, dtype):
    pytest.importorskip(using)
    fade = np.linspace(100, 30, 24 * STEP)[:, None]
    x = (np.tile(X[: 3 * STEP], (8, 1)) / 4 + fade).astype(dtype)
    for fn in (lambda x: x < x.max() / 2, lambda x: x < x[0] / 2, lambda x: x > x[-1] + 40):
        with pytest.raises(gl.CutError, match="from far off"):
            run(fn, x, using=using)
    assert np.array_equal(run(lambda x: cupy.unwrap(x / 4, axis=0), x), x / 4)


def test_seeded_generators_on_the_device_give_the_same_numbers(cupy, torch):
    def cupys_global():
        cupy.random.seed(0)
        return lambda x: x + cupy.random.random(x.shape)

    def cupys_own():
        rng = cupy.random.default_rng(0)
        return lambda x: x + rng.standard_normal(x.shape)

    def pytorchs_global():
        torch.manual_seed(0)
        return torch.nn.Dropout()

    def pytorchs_own():
        rng = torch.Generator("cuda").manual_seed(0)
        return lambda x: x + torch.rand(x.shape, generator=rng, device="cuda")

    assert_unnoticed(cupys_global)
    assert_unnoticed(cupys_own)
    assert_unnoticed(pytorchs_global, using="torch")
    assert_unnoticed(pytorchs_own, using="torch")


@pytest.mark.parametrize("using", ["cupy", "torch"])
@pytest.mark.parametrize("in_place", [False, True])
def test_an_accumulator_on_the_device_counts_each_chunk_once(using, in_place):
    xp = pytest.importorskip(using)
    count = xp.zeros(1, **({"device": "cuda"} if using == "torch" else {}))

    def fn(x):
        count[...] += (x > 0).sum()
        return x

    x = X * (np.arange(len(X)) > 5000)[:, None]
    run(fn, x, out=x if in_place else None, using=using)
    assert count.item() == (x > 0).sum()


@pytest.mark.parametrize("using", ["cupy", "torch"])
@pytest.mark.parametrize("captured", [False, True])
def test_a_large_constant_leaves_the_cut_checked(using, captured):
    xp = pytest.importorskip(using)
    frames = np.random.default_rng(0).random((70, 1536, 2048), "f4")
    flat = xp.asarray(frames[0] + 1, **({"device": "cuda"} if using == "torch" else {}))

    def check(fn):
        if captured:
            return gl.map(lambda x: fn(x, flat), frames, using=using, device="cuda")
        return gl.map(fn, frames, gl.whole(frames[0] + 1), using=using, device="cuda")

    assert np.array_equal(check(lambda x, flat: x * flat), frames * (frames[0] + 1))
    with pytest.raises(gl.CutError):
        check(lambda x, flat: (x - x.mean(0)) * flat)


@pytest.mark.parametrize("using", ["cupy", "torch"])
@pytest.mark.parametrize("start", [0, 5000])
def test_a_large_accumulator_gets_nothing_from_extra_calls(using, start):
    xp = pytest.importorskip(using)
    totals = xp.zeros((2048, 2048), **({"device": "cuda"} if using == "torch" else {})).T

    def fn(x):
        totals[7, 9] += (x > 0).sum()
        totals[9, 7] += len(x) not in (STEP, 100)
        return x

    x = X * (np.arange(len(X)) > start)[:, None].astype("f4")
    gl.map(fn, x, memory=16 * STEP * x[:1].nbytes, using=using, device="cuda")
    assert totals[7, 9].item() == totals.sum().item() == (x > 0).sum()


def test_a_module_in_training_mode_sees_each_chunk_once(torch):
    net = torch.nn.BatchNorm1d(256).cuda()
    run(net)
    assert net.num_batches_tracked == 4


def test_numbas_kernels_are_checked_and_may_work_in_place():
    cuda = pytest.importorskip("numba.cuda")

    @cuda.jit
    def double(x):
        for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
            x[i] *= 2

    @cuda.jit
    def shift(x, y):
        for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
            y[i] = x[max(0, i - 1)]

    @cuda.jit
    def count(x, total):
        for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
            cuda.atomic.add(total, 0, 1 if x[i] > 0 else 0)

    def shifted(x):
        shift[64, 256](x, y := gl.empty_like(x))
        return y

    x, total = X[:, 0].copy(), cuda.to_device(np.zeros(1, "i4"))
    assert np.array_equal(run(lambda x: double[64, 256](x) or x, x, using="numba"), x * 2)
    assert np.array_equal(run(shifted, x, halo=1, using="numba")[1:], x[:-1])
    with pytest.raises(gl.CutError):
        run(shifted, x, using="numba")
    run(lambda x: count[64, 256](x, total) or x, x, using="numba")
    assert total[0] == (x > 0).sum()


def test_a_jitted_function_meets_no_new_shape_and_may_donate_its_chunk():
    jax = pytest.importorskip("jax")
    fn = jax.jit(lambda x: jax.numpy.tanh(x @ W), donate_argnums=0)
    assert np.allclose(run(fn, using="jax"), np.tanh(X @ W), atol=0.02)
    assert fn._cache_size() == 2


def test_a_chunk_shrinks_when_cupy_has_no_room(cupy):
    def fn(x):
        cupy.empty(2**45 if len(x) > 1000 else 1, "u1")
        return x * 2

    assert np.array_equal(run(fn), X * 2)
    assert np.array_equal(gl.map(fn, X, device="cuda"), X * 2)


@pytest.mark.parametrize("scene", ["dead pixel", "blank background"])
def test_a_transforms_rounding_of_large_values_passes_and_a_lacking_halo_does_not(cupy, scene):
    from cupyx.scipy import signal

    x = np.random.default_rng(0).poisson(20, (400, 64, 64)).astype("f4")
    if scene == "dead pixel":
        x[:, 5, 7] = 2**32
    else:
        x[:, 40:] = 0
    options = {"memory": 16 * 64 * x[0].nbytes, "device": "cuda", "using": "cupy"}
    box = cupy.ones((3, 3, 3), "f4")
    y = gl.map(lambda x: signal.fftconvolve(x, box, "same"), x, halo=1, **options)
    whole = signal.fftconvolve(cupy.asarray(x), box, "same").get()
    np.testing.assert_allclose(y, whole, 0, 1e-5 * whole.max())
    with pytest.raises(gl.CutError):
        gl.map(lambda x: x + cupy.roll(x, 1, 0), x, **options)


@pytest.mark.parametrize("using", ["cupy", "torch", "jax"])
def test_finish_is_tried_on_real_parts_in_each_framework(using):
    x = np.maximum(X, 2)[:2048] * (np.arange(2048) > 700)[:, None].astype("f4")
    options = {"axis": (0, 1), "chunk": 128, "batch": 4, "memory": "4MiB", "using": using}
    found = gl.map(lambda tiles: tiles, x, finish=lambda y: y > 2, device="cuda", **options)
    assert np.array_equal(found, x > 2)
    with pytest.raises(gl.CutError, match="finish depends"):
        gl.map(lambda t: t, x, finish=lambda y: (y > 2).cumsum(0), device="cuda", **options)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_offset_hides_no_aligned_corners_and_refuses_no_convolution(torch, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    functional, kind = torch.nn.functional, getattr(torch, dtype)
    x = (20 + X + np.roll(X, 1, 0)).astype(dtype)
    weights = torch.rand((64, 64, 3, 3), device="cuda", dtype=kind) / 288

    def convolved(x):
        return functional.conv2d(x.expand(1, 64, -1, -1).contiguous(), weights, padding=1)[0, 0]

    def zoomed(align):
        options = {"scale_factor": (2, 1), "mode": "bilinear", "align_corners": align}
        return lambda x: functional.interpolate(x[None, None], **options)[0, 0]

    assert run(convolved, x, halo=1, using="torch").shape == x.shape
    assert len(run(zoomed(False), x, halo=2, scale=2, using="torch")) == 2 * len(x)
    if dtype == "float32":
        with pytest.raises(gl.CutError):
            run(zoomed(True), x, halo=2, scale=2, using="torch")


@pytest.mark.parametrize("using", ["cupy", "torch", "jax"])
def test_a_small_mean_and_a_position_are_refused_in_each_framework(using):
    counts = np.random.default_rng(0).poisson(1000, X.shape).astype("f4")
    total = run(lambda x: (x - 1000).sum(0), counts, gl.reduce, using=using)
    assert np.array_equal(total, (counts - 1000).sum(0))
    with pytest.raises(gl.CutError):
        run(lambda x: ((x > 1030) * 1.0).mean(0), counts, gl.reduce, using=using)
    higher = gl.whole(lambda a, b: a if a[0] >= b[0] else b)
    peak, _ = run(lambda x: (x.max(), x.max() * 2), X, gl.reduce, using=using, combine=higher)
    assert peak == X.max()
    with pytest.raises(gl.CutError):
        run(lambda x: (x.max(), x.argmax()), X, gl.reduce, using=using, combine=higher)


def test_memory_that_no_array_shows_is_written_once_for_each_chunk(cupy):
    add = cupy.RawKernel('extern "C" __global__ void add(int* n) { ++*n; }', "add")
    counts, stream = cupy.zeros(2, "i4"), cupy.cuda.Stream(non_blocking=True)
    pointer = counts.data
    add.compile()
    with stream:
        stream.begin_capture()
        add((1,), (1,), (counts[1:],))
        graph = stream.end_capture()
    calls = []
    run(lambda x: calls.append(x) or x, using="cupy")
    run(lambda x: add((1,), (1,), (pointer,)) or x, using="cupy")
    run(lambda x: graph.launch() or x, using="cupy")
    assert counts.tolist() == [len(calls)] * 2


def test_so_is_what_a_graph_of_pytorchs_writes(torch):
    count, graph, calls = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        count.add_(1)
    run(lambda x: calls.append(x) or x, using="torch")
    run(lambda x: graph.replay() or x, using="torch")
    assert count.item() == len(calls)


def test_a_list_of_jaxs_arrays_is_several_results_though_as_long_as_the_batch():
    pytest.importorskip("jax")
    options = {"chunk": 128, "batch": 2, "using": "jax", "device": "cuda"}
    found = gl.map(lambda x: [x + 1, x * 2], X[:512], **options)
    np.testing.assert_equal(list(found), [X[:512] + 1, X[:512] * 2])
