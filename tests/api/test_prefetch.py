import contextlib
import itertools
import threading

import numpy as np
import pytest
from support import LARGE, PATIENCE, assert_same, host, random_array

import gapless as gl
from gapless._devices.choice import choose
from gapless._frameworks.sim import use_stream
from gapless._native import Stream

BATCHES = [random_array(size, seed=n) for n, size in enumerate([4, LARGE, 0, 3 * LARGE] * 3)]


@pytest.mark.parametrize("depth", [1, 2, None])
@pytest.mark.parametrize("before", [None, np.copy])
def test_each_epoch_gives_every_batch(device, depth, before):
    loader = gl.prefetch(BATCHES, depth=depth, before=before, workers=2, device=device)
    for _ in range(2):
        for batch, expected in zip(list(loader), BATCHES, strict=True):
            assert_same(host(batch), expected)
            batch += 1  # must reach neither the source nor another batch


def test_len_is_the_sources():
    assert len(gl.prefetch(BATCHES)) == 12
    endless = gl.prefetch(itertools.count())
    assert endless
    with pytest.raises(TypeError, match="has no len"):
        len(endless)


def test_each_iter_is_a_stream_of_its_own(device):
    loader = gl.prefetch(BATCHES, device=device)
    with iter(loader) as first, iter(loader) as second:
        assert isinstance(first, gl.Stream)
        next(first)
        assert_same(host(next(second)), BATCHES[0])
        assert_same(host(next(first)), BATCHES[1])


def test_the_next_batch_is_loaded_during_the_step(device):
    stepping, loaded = threading.Event(), threading.Event()

    def source():
        yield BATCHES[1]
        assert stepping.wait(PATIENCE)
        yield BATCHES[3]
        loaded.set()

    for _ in gl.prefetch(source(), device=device):
        stepping.set()
        assert loaded.wait(PATIENCE)


def test_the_caller_may_change_stream_between_batches(card):
    if card == "sim":
        streams = [use_stream(Stream(choose("sim").context)) for _ in BATCHES]
    else:
        streams = [pytest.importorskip("cupy").cuda.Stream(non_blocking=True) for _ in BATCHES]
    streams[::3] = [contextlib.nullcontext()] * 4
    with iter(gl.prefetch(iter(BATCHES), device=card)) as batches:
        for stream, expected in zip(streams, BATCHES, strict=True):
            with stream:
                assert_same(host(next(batches)), expected)


def test_prefetch_is_a_source_for_a_stream(device):
    results = gl.stream(lambda x: x * 2, gl.prefetch(BATCHES, device=device), device=device)
    for y, x in zip(results, BATCHES, strict=True):
        assert_same(y, x * 2)


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataloader_gives_the_batches_that_it_gives_alone(device, workers):
    torch = pytest.importorskip("torch")
    samples = [{"x": torch.full((20_000,), float(n)), "name": f"#{n}"} for n in range(40)]
    loader = torch.utils.data.DataLoader(samples, 8, shuffle=True, num_workers=workers)

    def epochs(loader):
        torch.manual_seed(0)
        return [batch for _ in range(2) for batch in loader]

    for batch, expected in zip(
        epochs(gl.prefetch(loader, device=device)), epochs(loader), strict=True
    ):
        assert batch["name"] == expected["name"]
        assert batch["x"].is_cuda == (device == "cuda")
        assert torch.equal(batch["x"].cpu(), expected["x"])


@pytest.mark.parametrize("options", [{"source": 3}, {"depth": 0}, {"on_full": "drop"}])
def test_a_wrong_argument_is_refused_before_the_first_epoch(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        gl.prefetch(**{"source": BATCHES, **options})
