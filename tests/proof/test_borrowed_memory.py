"""Once a call has raised, nothing touches the caller's arrays, which may be unmapped at once."""

import collections
import gc
import itertools
import traceback
import weakref

import numpy as np
import pytest
from proof.fault_injection import Interrupter, profiled

import gapless as gl
from gapless._devices.choice import choose
from gapless._devices.device import SMALL
from gapless._engine import stacking
from gapless._engine.item import Item
from gapless._native import Transfer

X = np.ones((1280, 1024), "f4")
OUT = np.empty_like(X)


def double(x, *_):
    return x * 2


CALLS = {
    "one chunk": lambda device: gl.map(double, X, out=OUT, device=device),
    "chunks": lambda device: gl.map(double, X, chunk=640, out=OUT, device=device),
    "whole": lambda device: gl.map(double, X[:4], gl.whole(X), chunk=2, device=device),
    "halo": lambda device: gl.map(double, X, chunk=640, halo=1, boundary="wrap", device=device),
    "stream": lambda device: list(gl.stream(double, [X], device=device)),
    "batch": lambda device: list(gl.stream(double, [X[:640], X[640:]], batch=2, device=device)),
}


@pytest.fixture(autouse=True)
def _other_tests_transfers_have_ended():
    gc.collect()
    while Transfer.sweep():
        pass


def under_way(error):
    """Count the unfinished transfers that were dropped, and the large ones that it holds."""
    count = Transfer.sweep()
    held = [
        v for frame, _ in traceback.walk_tb(error.__traceback__) for v in frame.f_locals.values()
    ]
    for _ in range(5):
        count += sum(type(v) is Transfer and v.nbytes > SMALL and not v.done() for v in held)
        held = gc.get_referents(
            *(v for v in held if type(v) in (list, tuple, collections.deque, Item))
        )
    return count


@pytest.mark.parametrize("where", ["cpu", "sim"])
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.slow)])
def test_ctrl_c_at_any_call_leaves_no_transfer_under_way(name, where, stride):
    CALLS[name](where)
    for nth in itertools.count(1, stride):
        try:
            with profiled(Interrupter(nth)):
                CALLS[name](where)
        except KeyboardInterrupt as interrupt:
            left = under_way(interrupt)
        else:
            break
        assert not left, nth
    assert nth > 50


def test_ctrl_c_amid_stacking_stops_the_copies(monkeypatch):
    stack, dropped = stacking.stack_arrays, []

    def interrupted(*arguments):
        stacked, transfers = stack(*arguments)
        dropped.append(weakref.ref(stacked))
        raise KeyboardInterrupt(len(transfers))

    # As if it were gapless's own, since a user's frames keep their locals.
    monkeypatch.setitem(interrupted.__globals__, "__name__", "gapless.stacking")
    monkeypatch.setattr(stacking, "stack_arrays", interrupted)
    with pytest.raises(KeyboardInterrupt, match="2") as caught:
        CALLS["batch"]("cpu")
    assert dropped[0]() is None
    assert not under_way(caught.value)


@pytest.mark.timeout(30)
def test_a_dropped_copy_has_stopped():
    device, source = choose("cpu"), np.ones(64 << 20, "u1")
    for _ in range(20):
        target = np.zeros_like(source)
        copy = device.start_copy(target, source)
        while not target[0]:
            pass
        del copy
        assert Transfer.sweep() == 0
