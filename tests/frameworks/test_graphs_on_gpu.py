"""`graph=True` and `batch` with the real frameworks."""

import copy
import weakref

import numpy as np
import pytest
from support import assert_same, host, random_array

import gapless as gl
from gapless._graphs.graph import Graph

pytestmark = pytest.mark.gpu

ITEMS = [random_array((4, 64), "f4", seed) for seed in range(8)]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def replays(monkeypatch):
    made, replay = [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda *given: made.append(1) or replay(*given))
    return made


def run(fn, using, items=ITEMS, **options):
    return [host(y) for y in gl.stream(fn, items, using=using, device="cuda", **options)]


def assert_as_plain(make, using, replays, items=ITEMS, **options):
    expected = run(make(), using, items, **options)
    for got, wanted in zip(run(make(), using, items, graph=True, **options), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
    assert len(replays) >= len(items) // options.get("batch", 1) // 2


@pytest.mark.parametrize("using", ["cupy", "torch"])
@pytest.mark.parametrize("options", [{}, {"batch": 2}, {"download": False}])
@pytest.mark.parametrize("fn", [lambda x: (x * 2 + 1).sum(-1), lambda x: x, lambda x: x[..., ::2]])
def test_replays_give_the_plain_calls_results(using, fn, options, replays):
    pytest.importorskip(using)
    assert_as_plain(lambda: fn, using, replays, **options)


class Gain(pytest.importorskip("torch").nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 1.0

    def forward(self, x):
        return x * self.gain


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("change", ["script", "hook", "class", "transpose"])
def test_a_change_outside_pythons_sight_takes_effect(torch, change, request):
    net = torch.jit.script(Gain()) if change == "script" else torch.nn.Identity()
    matrix, got = torch.tensor([[1.0, 1.0], [2.0, 0.0]], device="cuda"), []
    for y in gl.stream(
        lambda x: net(x) * matrix[0, 1], np.ones((12, 1), "f4"), using="torch", graph=True, depth=1
    ):
        got.append(y.item())
        if len(got) != 5:
            continue
        if change == "script":
            net.gain = 2.0
        elif change == "hook":
            hook = torch.nn.modules.module.register_module_forward_hook(lambda _, __, y: y * 2)
            request.addfinalizer(hook.remove)
        elif change == "class":
            net.__class__ = type("Twice", (torch.nn.Identity,), {"forward": lambda _, x: x * 2})
        else:
            matrix.t_()
    assert got == [1] * 5 + [2] * 7


def test_cupys_transforms_and_kernels_are_recorded(cupy, replays):
    square = cupy.ElementwiseKernel("T x", "T y", "y = x * x", "square")
    fn = lambda x: abs(cupy.fft.rfft(square(x / 100, gl.empty_like(x))))  # noqa: E731
    with cupy.cuda.Stream(non_blocking=True):
        assert_as_plain(lambda: fn, "cupy", replays)


@pytest.mark.parametrize("using", ["cupy", "torch"])
def test_an_accumulator_takes_each_item_once(using, replays):
    xp = pytest.importorskip(using)

    def make():
        total = xp.zeros((4, 64), **({"device": "cuda"} if using == "torch" else {}))
        return total.__iadd__ if using == "torch" else lambda x: xp.add(total, x, out=total)

    assert_as_plain(make, using, replays)


@pytest.mark.parametrize("mode", ["inference_mode", "no_grad", "enable_grad", "autocast"])
def test_a_network_in_training_keeps_its_statistics_and_its_draws(torch, mode, replays):
    nn = torch.nn
    first = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout()).cuda()
    nets = []

    def make():
        torch.manual_seed(1)
        nets.append(net := copy.deepcopy(first))
        return lambda x: net(x).float()

    with torch.autocast("cuda") if mode == "autocast" else getattr(torch, mode)():
        assert_as_plain(make, "torch", replays)
    torch.testing.assert_close(nets[0].state_dict(), nets[1].state_dict())


@pytest.mark.parametrize("using", ["cupy", "torch"])
@pytest.mark.parametrize("fn", [lambda x: x * float(x.max()), lambda x: x[x > 50]])
def test_a_wait_for_the_gpu_is_refused_and_the_framework_goes_on(using, fn, replays):
    xp = pytest.importorskip(using)
    with pytest.raises(ValueError, match="cannot wait for the GPU"):
        run(fn, using, graph=True)
    if using == "torch":
        assert xp.rand(3, device="cuda").max() < 1
        xp.cuda.empty_cache()
    assert_as_plain(lambda: lambda x: x + 1, using, replays)


@pytest.mark.parametrize("using", ["cupy", "torch"])
def test_an_upload_inside_fn_is_replayed_rightly_or_refused(using):
    xp = pytest.importorskip(using)
    upload = xp.asarray if using == "cupy" else lambda a: xp.from_numpy(a).cuda()
    try:
        results = gl.stream(
            lambda x: x + upload(np.arange(64, dtype="f4")), ITEMS, graph=True, using=using, depth=1
        )
        for x, y in zip(ITEMS, results, strict=True):
            assert_same(host(y), x + np.arange(64, dtype="f4"))
            upload(np.zeros(64, "f4"))  # through the same pinned buffer, if that was let go
    except ValueError as error:
        assert "cannot record fn" in str(error)  # noqa: PT017


def test_a_result_that_stays_on_the_device_does_not_lose_its_gradient(torch):
    with pytest.raises(ValueError, match="requires grad"):
        run(torch.nn.Linear(64, 2).cuda(), "torch", graph=True, download=False)


def in_cupys_pools(cupy, monkeypatch):
    private = weakref.WeakSet()

    class Pool(cupy.cuda.MemoryPool):
        def __init__(self):
            super().__init__()
            private.add(self)

    monkeypatch.setattr(cupy.cuda, "MemoryPool", Pool)
    return lambda: sum(pool.total_bytes() for pool in (cupy.get_default_memory_pool(), *private))


@pytest.mark.parametrize("using", ["cupy", "torch"])
def test_changing_shapes_and_new_streams_use_up_no_memory(using, monkeypatch):
    xp = pytest.importorskip(using)
    # By the framework's own count, since other processes may share the card.
    held = xp.cuda.memory_reserved if using == "torch" else in_cupys_pools(xp, monkeypatch)

    def stream(shapes):
        items = (np.ones((1 << 20) + n // 2, "f4") for n in range(2 * shapes))
        gl.stream(lambda x: (x * 2 + 1).sum(), items, graph=True, using=using).run()
        return held()

    settled = stream(20)
    assert max(stream(shapes) for shapes in (100, 20, 20)) - settled < 200 << 20


@pytest.mark.parametrize("using", ["cupy", "torch", "numba", "jax"])
@pytest.mark.parametrize("download", [True, False])
def test_every_framework_takes_batches(using, download):
    pytest.importorskip(using)
    given = [random_array(3, "f4", seed) for seed in range(7)]
    results = gl.stream(lambda x: x, given, batch=3, download=download, using=using, device="cuda")
    for x, y in zip(given, results, strict=True):
        assert_same(y.copy_to_host() if hasattr(y, "copy_to_host") else host(y), x)
