"""PyTorch: a ring of pinned tensors, three streams, and `copy_` on all of its threads."""

import torch

from benchmarks.peers import Work, length, parts
from gapless._core.dtypes import Array
from gapless._devices.machine import cores

SETTINGS = [{"mib": mib} for mib in (4, 16, 64)]

_SLOTS = 3


class _Slot:
    def __init__(self, mib: int) -> None:
        self.host = torch.empty(length(mib), dtype=torch.float32, pin_memory=True)
        self.card = torch.empty(length(mib), dtype=torch.float32, device="cuda")
        self.downloaded = torch.cuda.Event()


def prepare(x: Array, y: Array, mib: int) -> Work:
    torch.set_num_threads(cores())
    source, target = torch.from_numpy(x), torch.from_numpy(y)
    up, compute, down = (torch.cuda.Stream() for _ in range(3))
    ring = [_Slot(mib) for _ in range(_SLOTS)]
    chunks = parts(len(x), mib)

    def launch(slot: _Slot, part: slice) -> None:
        slot.host.copy_(source[part])
        with torch.cuda.stream(up):
            slot.card.copy_(slot.host, non_blocking=True)
        compute.wait_stream(up)
        with torch.cuda.stream(compute):
            slot.card.mul_(2)
        down.wait_stream(compute)
        with torch.cuda.stream(down):
            slot.host.copy_(slot.card, non_blocking=True)
        slot.downloaded.record(down)

    def work() -> None:
        for index in range(len(chunks) + _SLOTS):
            slot = ring[index % _SLOTS]
            if index >= _SLOTS:
                slot.downloaded.synchronize()
                target[chunks[index - _SLOTS]].copy_(slot.host)
            if index < len(chunks):
                launch(slot, chunks[index])

    return work
