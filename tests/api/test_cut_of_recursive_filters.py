"""A filter that amplifies its own rounding differs at any cut, however wide the halo."""

import functools

import numpy as np
import pytest
from api.test_cut import run
from scipy import signal

import gapless as gl

ROWS, STEP, AMPLE = 60_000, 20_000, 3000
NOISE = np.random.default_rng(0).normal(size=(ROWS, 2))
B, A = signal.butter(4, [5, 20], "band", fs=1000)
run = functools.partial(run, step=STEP + 2 * AMPLE, device="cpu")


def forward(x):
    return signal.lfilter(B, A, x, axis=0)


def both_ways(x):
    return signal.filtfilt(B, A, x, axis=0)


@pytest.mark.parametrize("fn", [forward, both_ways])
@pytest.mark.parametrize("x", [NOISE, (NOISE * 5 + 300).astype("f4")], ids=["noise", "pedestal"])
def test_an_ample_halo_is_accepted(fn, x):
    expected = fn(x)
    error = np.abs(run(fn, x, halo=AMPLE) - expected).max()
    assert 0 < error < 1e-3 * expected[AMPLE:].std()


@pytest.mark.parametrize("fn", [forward, both_ways])
@pytest.mark.parametrize("halo", [0, 300, 800])
def test_a_halo_that_loses_more_than_the_filter_does_is_refused(fn, halo):
    with pytest.raises(gl.CutError):
        run(fn, NOISE, halo=halo)


def test_a_large_effect_of_the_first_rows_is_no_rounding():
    with pytest.raises(gl.CutError):
        run(lambda x: both_ways(x) - x[0], NOISE, halo=AMPLE)


def test_the_filter_hides_no_fault_along_another_axis():
    x = np.random.default_rng(1).normal(size=(24_000, 64))

    def referenced(x):
        return both_ways(x - x.mean(axis=1, keepdims=True))

    with pytest.raises(gl.CutError):
        gl.map(referenced, x, axis=(0, 1), halo=(AMPLE, 0), memory=x.nbytes * 2, device="cpu")
