"""Who is in the contest, and what their figures say."""

import dataclasses
from typing import Any

from benchmarks.contest import Entry, Peer
from gapless._bench.harness import Figure, Measure

GAPLESS = Peer("gapless", "benchmarks.peers.with_gapless")
GAPLESS_PINNED = dataclasses.replace(GAPLESS, name="gapless, pinned", pinned=True)
TORCH = Peer("PyTorch, pinned staging", "benchmarks.peers.torch_staging", ("torch",))
CPP = Peer("CUDA C++, pinned, three streams", "benchmarks.peers.three_streams", pinned=True)
PYTHON_PEERS = (
    Peer("CuPy loop", "benchmarks.peers.cupy_loop", ("cupy",)),
    Peer("CuPy streams, threaded staging", "benchmarks.peers.cupy_streams", ("cupy",)),
    TORCH,
    Peer("Dask with CuPy", "benchmarks.peers.dask_blocks", ("dask", "cupy")),
    Peer("SPDL with CuPy", "benchmarks.peers.spdl_pipeline", ("spdl", "cupy")),
    Peer("Holoscan with CuPy", "benchmarks.peers.holoscan_graph", ("holoscan", "cupy")),
)
EVERYONE = (GAPLESS, *PYTHON_PEERS, GAPLESS_PINNED, CPP)

_LEVEL = 0.97  # the share of the C++ speed that counts as level with it


def targets(entries: list[Entry], ceiling: Figure) -> list[Measure]:
    """Return the ratios whose two sides were both measured."""
    rates = _rates(entries)
    best = max(
        (peer for peer in PYTHON_PEERS if peer in rates), key=rates.__getitem__, default=TORCH
    )
    wanted = [
        (GAPLESS, "of the duplex ceiling", ceiling.median, 0.88),
        (GAPLESS, f"times {TORCH.name}", rates.get(TORCH), 3.0),
        (GAPLESS, f"times the best Python peer ({best.name})", rates.get(best), 1.8),
        (GAPLESS_PINNED, "of the duplex ceiling, pinned", ceiling.median, 0.97),
        (GAPLESS_PINNED, f"times {CPP.name}", rates.get(CPP), _LEVEL),
    ]
    return [
        Measure(name, rates[ours] / theirs, at_least)
        for ours, name, theirs, at_least in wanted
        if ours in rates and theirs is not None
    ]


def leads(entries: list[Entry]) -> dict[Peer, float]:
    """Return gapless's speed over each peer's, on the same kind of memory."""
    rates = _rates(entries)
    return {
        peer: rates[ours] / rate
        for peer, rate in rates.items()
        if (ours := GAPLESS_PINNED if peer.pinned else GAPLESS) in rates and peer != ours
    }


def table(entries: list[Entry], ceiling: Figure) -> str:
    lead = leads(entries)
    lines = [f"{'':32}{'GB/s':>6}{'':6}{'GiB':>5}{'gapless is':>12}  setting"]
    lines.append(f"{'duplex ceiling, each way':<32}{_shown(ceiling)}")
    lines += [_row(entry, lead.get(entry.peer)) for entry in entries]
    lines.append("")
    for measure in targets(entries, ceiling):
        verdict = "met" if measure.met else "MISSED"
        lines.append(f"{measure.value:.3f} {measure.name} (≥ {measure.at_least:g}: {verdict})")
    wins = [f"{peer.name} wins, by {1 / lead[peer] - 1:.1%}." for peer in lead if lead[peer] < 1]
    lines += wins or ["No peer that ran is faster." if lead else "Nothing could be compared."]
    return "\n".join(lines)


def record(entries: list[Entry], ceiling: Figure) -> dict[str, Any]:
    lead = leads(entries)
    return {
        "unit": "GB/s of input",
        "ceiling": {"median": ceiling.median, "samples": list(ceiling.samples)},
        "peers": [_peer_record(entry, lead.get(entry.peer)) for entry in entries],
        "targets": [{**dataclasses.asdict(m), "met": m.met} for m in targets(entries, ceiling)],
        "faster_than_gapless": [peer.name for peer in lead if lead[peer] < 1],
    }


def _rates(entries: list[Entry]) -> dict[Peer, float]:
    return {entry.peer: entry.figure.median for entry in entries if entry.figure is not None}


def _shown(figure: Figure) -> str:
    return f"{figure.median:6.1f} ±{figure.spread / 2:<4.0%}"


def _row(entry: Entry, lead: float | None) -> str:
    if entry.figure is None:
        outcome = "not timed" if entry.status == "ok" else f"{entry.status}: {entry.reason}"
        return f"{entry.peer.name:<32}{outcome}"
    setting = ", ".join(f"{name}={value}" for name, value in entry.setting.items())
    times = "" if lead is None else f"{lead:.2f}×"
    figures = f"{_shown(entry.figure)}{entry.nbytes / 2**30:>5.3g}{times:>12}"
    return f"{entry.peer.name:<32}{figures}  {setting}".rstrip()


def _peer_record(entry: Entry, lead: float | None) -> dict[str, Any]:
    return {
        "name": entry.peer.name,
        "memory": "pinned" if entry.peer.pinned else "pageable",
        "status": entry.status,
        "reason": entry.reason,
        "versions": entry.versions,
        "median": entry.figure and entry.figure.median,
        "samples": entry.rates,
        "bytes": entry.nbytes,
        "gapless_over_this": lead,
        "setting": entry.setting,
        "trials": [{**setting, "rate": rate} for setting, rate in entry.trials],
    }
