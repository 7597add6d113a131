"""Time y = 2x over 8 GiB of float32 with gapless and with its peers. It needs 36 GiB of memory."""

import argparse
import json
import math
import sys
import time
from pathlib import Path

import gapless as gl
from benchmarks import standings
from benchmarks.contest import SLOW, Entry
from gapless._bench.arrays import pageable
from gapless._bench.harness import Bench, Figure, randomize
from gapless._bench.link import ceilings
from gapless._devices import machine
from gapless._devices.choice import choose


def main() -> int:
    arguments = _arguments()
    deadline = time.monotonic() + arguments.seconds
    try:
        bench = Bench(choose("cuda"))
    except gl.Error as error:
        sys.exit(f"The peers need a GPU. {error}")
    about = {"version": gl.__version__, "card": bench.device.description, "cores": machine.cores()}
    print("gapless {version} on {card}; {cores} cores".format(**about))
    print(f"y = 2x in float32, into an existing array. Below {SLOW:g} GB/s, a quarter of the data.")
    entries = _tuned(bench, arguments.without)
    duplex: list[float] = []
    ceiling = Figure(duplex, "GB/s")
    for done in range(arguments.rounds):
        start = time.monotonic()
        # The ceiling drifts like everything else, so it too is measured in each round.
        duplex += ceilings(Bench(bench.device, repeats=1)).duplex.samples
        for entry in reversed(entries) if done % 2 else entries:
            entry.take_turn()
        results = {**about, "rounds": done + 1, **standings.record(entries, ceiling)}
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
        took = time.monotonic() - start
        rates = " ".join(f"{entry.rates[-1]:.1f}" for entry in entries if entry.figure)
        print(f"round {done + 1} in {took:.1f} s: {rates}", file=sys.stderr)
        if time.monotonic() + took > deadline:
            break
    print(f"\n{standings.table(entries, ceiling)}\nThe samples are in {arguments.json}.")
    return int(any(entry.status == "failed" for entry in entries))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns for each peer (default: 5)")
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="start no round that would end later"
    )
    parser.add_argument(
        "--json", type=Path, default=Path("peers.json"), metavar="FILE", help="default: peers.json"
    )
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        choices=sorted({package for peer in standings.EVERYONE for package in peer.needs}),
        help="skip the peers that need this package",
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds {arguments.rounds} measures nothing. Pass 1 or more.")
    if arguments.json.is_dir() or not arguments.json.parent.is_dir():
        parser.error(f"--json {arguments.json} cannot be written. Name a file in a folder.")
    return arguments


def _tuned(bench: Bench, without: list[str]) -> list[Entry]:
    ordinary = pageable(bench)
    x, y = (gl.pinned_empty(len(ordinary[0]), "f4", device=bench.device.name) for _ in "xy")
    randomize(x)
    entries = [Entry(peer) for peer in standings.EVERYONE]
    for entry in entries:
        start = time.monotonic()
        entry.tune(*((x, y) if entry.peer.pinned else ordinary), without)
        outcome = entry.reason or " ".join(f"{rate:.1f}" for _, rate in entry.trials)
        took = time.monotonic() - start
        print(f"tried {entry.peer.name} in {took:.1f} s: {outcome}", file=sys.stderr)
    return entries


if __name__ == "__main__":
    sys.exit(main())
