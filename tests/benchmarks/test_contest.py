"""The rules of `python -m benchmarks`, with peers that need no GPU."""

import json
import shutil
import sys
import types

import numpy as np
import pytest

from benchmarks import contest, standings
from benchmarks.contest import Entry, Peer
from benchmarks.peers import three_streams
from gapless._bench.harness import Figure

CEILING = Figure([40.0], "GB/s")


@pytest.fixture
def arrays():
    return np.arange(1024, dtype="f4"), np.empty(1024, "f4")


@pytest.fixture
def entry_of(monkeypatch):
    def make(work, needs=()):
        module = types.SimpleNamespace(SETTINGS=[{}], prepare=lambda x, y: lambda: work(x, y))
        monkeypatch.setitem(sys.modules, "a_peer", module)
        return Entry(Peer("a peer", "a_peer", needs))

    return make


def double(x, y):
    np.multiply(x, 2, out=y)


def measured(rates):
    return [Entry(peer, rates=[rate], nbytes=8 << 30) for peer, rate in rates.items()]


@pytest.mark.parametrize(("slow", "nbytes"), [(0, 4096), (np.inf, 1024)])
def test_only_a_slow_peer_runs_on_a_quarter(entry_of, arrays, monkeypatch, slow, nbytes):
    monkeypatch.setattr(contest, "SLOW", slow)
    entry = entry_of(double)
    entry.tune(*arrays)
    entry.take_turn()
    assert (entry.status, entry.nbytes, len(entry.rates)) == ("ok", nbytes, 1)


def test_a_peer_cannot_pass_on_the_last_rounds_result(entry_of, arrays):
    lazy = []
    entry = entry_of(lambda x, y: double(x[:-1], y[:-1]) if lazy else double(x, y))
    entry.tune(*arrays)
    entry.take_turn()
    lazy.append(True)
    entry.take_turn()
    assert (entry.status, entry.figure) == ("failed", None)
    assert "failed: WrongResult" in standings.table([entry], CEILING)


def test_a_peer_that_is_not_installed_is_named_as_skipped(entry_of, arrays):
    entry = entry_of(double, needs=("no_such_package",))
    entry.tune(*arrays)
    entry.take_turn()
    assert "skipped: needs no_such_package" in standings.table([entry], CEILING)


def test_ratios_compare_like_memory_and_a_winning_peer_is_named():
    streams = standings.PYTHON_PEERS[1]
    pageable = {standings.GAPLESS: 30, standings.TORCH: 10, streams: 20}
    entries = measured({**pageable, standings.GAPLESS_PINNED: 32, standings.CPP: 40})
    record = json.loads(json.dumps(standings.record(entries, CEILING)))
    assert [(target["value"], target["met"]) for target in record["targets"]] == [
        (0.75, False),
        (3.0, True),
        (1.5, False),
        (0.8, False),
        (0.8, False),
    ]
    assert record["faster_than_gapless"] == [standings.CPP.name]
    assert f"{standings.CPP.name} wins, by 25.0%" in standings.table(entries, CEILING)


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_the_cpp_peer_compiles_and_refuses_a_chunk_past_its_buffers():
    library = three_streams.compile_library("sm_90")
    assert b"128 MiB" in library.run(None, None, 0, 1 << 30)
