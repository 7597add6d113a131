"""The case that times Ctrl-C tells its own signals from the user's, and notices a lost one."""

import gc
import signal
import time

import pytest

import gapless as gl
from gapless._bench import interrupts
from gapless._bench.harness import Bench
from gapless._devices.choice import choose


def no_signal(due):
    pass


def interrupted():
    raise KeyboardInterrupt


def test_the_delay_counts_from_when_the_signal_was_due():
    assert interrupts._delay(interrupted, no_signal, time.perf_counter() - 1) >= 1


def test_the_users_own_ctrl_c_ends_the_benchmark():
    with pytest.raises(KeyboardInterrupt):
        interrupts._delay(interrupted, no_signal, time.perf_counter() + 3600)
    assert gc.isenabled()


def test_a_lost_signal_fails_the_case(monkeypatch):
    monkeypatch.setattr(interrupts, "_PATIENCE", 0.01)
    with pytest.raises(gl.Error, match="raised no KeyboardInterrupt"):
        interrupts._delay(lambda: None, no_signal, time.perf_counter())


def test_a_case_that_fails_sends_no_signal_afterwards(monkeypatch):
    sent = []
    monkeypatch.setattr(interrupts.os, "kill", lambda *arguments: sent.append(arguments))
    with pytest.raises(ZeroDivisionError), interrupts._keyboard() as press_at:
        interrupts._delay(lambda: 1 / 0, press_at, time.perf_counter() + 3600)
    assert sent == []


def test_it_works_in_the_background_where_sigint_is_ignored():
    bench = Bench(choose("cpu"), quick=True, repeats=1)
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        interrupts.CASES["stream"](bench)
        assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(bench.rows[0].figure.samples) == 4
