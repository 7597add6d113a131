"""Whatever the options, a stream gives what the plain loop gives."""

import collections
import copy
import dataclasses
import os
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import LARGE, assert_same, host, notes, random_array

import gapless as gl

Pair = collections.namedtuple("Pair", "data label")


@dataclasses.dataclass(frozen=True)
class Sample:
    data: object
    label: object


# How to put an array and a label into a nest, and how to get them out.
NESTS = {
    "tuple": (lambda x, label: (x, label), tuple),
    "list": (lambda x, label: [[x], (label,)], lambda n: (n[0][0], n[1][0])),
    "named": (Pair, tuple),
    "dict": (lambda x, label: {"x": x, "in": {1: label}}, lambda n: (n["x"], n["in"][1])),
    "dataclass": (Sample, lambda n: (n.data, n.label)),
}
LAYOUTS = {
    "plain": lambda x: x,
    "fortran": lambda x: np.array(x, order="F"),
    "reversed": lambda x: x[::-1] if x.ndim else x,
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}
STAGES = ("read", "before", "compute", "after")

arrays = st.builds(
    lambda shape, dtype, layout, seed: LAYOUTS[layout](random_array(shape, dtype, seed)),
    st.sampled_from([(), (0,), (1,), (5, 3), (2, 0, 3), (LARGE,), (400, 330)]),
    st.sampled_from(["u1", "i2", "f4", "f8", "c8"]),
    st.sampled_from(list(LAYOUTS)),
    st.integers(0, 9),
)
events = st.dictionaries(
    st.tuples(st.sampled_from(STAGES), st.integers(0, 11)),
    st.sampled_from(["skip", "skip", "fail"]),
    max_size=3,
)


class Fault(Exception):
    pass


class Job:
    """Stages that each add to the array and to the label, and skip or fail where they are told."""

    def __init__(self, items, nest, events, manner):
        self.items, self.events, self.manner = items, events, manner
        self.pack, self.unpack = NESTS[nest]
        self.computed = []

    def source(self):
        for index, x in enumerate(self.items):
            mine = x.copy(order="K")
            yield gl.SKIP if self.skips("read", index) else self.pack(mine, str(index))
            mine[...] = 0

    def skips(self, stage, index):
        if self.events.get((stage, index)) == "fail":
            raise Fault(stage, index)
        return (stage, index) in self.events

    def stage(self, name):
        def work(item):
            x, label = self.unpack(item)
            index = int(label.split()[0])
            if name == "compute":
                self.computed.append(index)
            if self.skips(name, index):
                return gl.SKIP
            if self.manner == "in place":
                x += 1
            elif self.manner == "new" or name != "compute":
                x = (x + 1).reshape(x.shape) if x.ndim else x
            elif x.ndim:
                x = x[::2].T
            return self.pack(x, f"{label} {name}")

        return work

    def plain_loop(self, stages):
        for item in self.source():
            for stage in stages:
                item = item if item is gl.SKIP else self.stage(stage)(copy.deepcopy(item))
            if item is not gl.SKIP:
                yield item


def outcome(results):
    got = []
    try:
        got.extend(results)
    except Fault as fault:
        return got, fault
    return got, None


@given(
    items=st.lists(arrays, max_size=12),
    nest=st.sampled_from(list(NESTS)),
    events=events,
    manner=st.sampled_from(["new", "in place", "view"]),
    before=st.booleans(),
    last=st.sampled_from([None, "after", "stay"]),
    workers=st.sampled_from([1, 3, (2, 1)]),
    depth=st.sampled_from([None, 1, 2, 3, 5]),
    nested=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_a_stream_is_the_plain_loop(
    device, items, nest, events, manner, before, last, workers, depth, nested, seed
):
    job, plain = (Job(items, nest, events, manner) for _ in range(2))
    stages = ["before"] * before + ["compute"] + ["after"] * (last == "after")
    expected, expected_fault = outcome(plain.plain_loop(stages))
    with mock.patch.dict(os.environ, GAPLESS_SIM_SEED=str(seed)):
        stream = gl.stream(
            job.stage("compute"),
            job.source(),
            **{name: job.stage(name) for name in stages if name != "compute"},
            download=last != "stay",
            workers=workers,
            depth=depth,
            device=device,
        )
        outer = gl.stream(lambda item: item, stream, device=device) if nested else stream
        results, fault = outcome(outer)

    assert repr(fault) == repr(expected_fault)
    assert len(results) == len(expected)
    for result, reference in zip(results, expected, strict=True):
        (y, label), (x, expected_label) = job.unpack(result), job.unpack(reference)
        assert (type(result), label) == (type(reference), expected_label)
        assert_same(host(y), np.asarray(x, x.dtype.newbyteorder("=")))
    assert job.computed[: len(plain.computed)] == plain.computed
    if fault is None:
        assert job.computed == plain.computed
        assert stream.stats == type(stream.stats)(
            len(items), len(results), len(items) - len(results), 0
        )
    else:
        assert f"{fault.args[0]} stage" in notes(fault)
        assert f"item {fault.args[1]}" in notes(fault)


@given(
    count=st.integers(0, 60),
    skip=st.integers(2, 9),
    take=st.integers(0, 70),
    depth=st.sampled_from([None, 2, 4]),
    callbacks=st.sets(st.sampled_from(["before", "after"])),
)
def test_dropping_keeps_the_order_and_accounts_for_every_item(
    device, count, skip, take, depth, callbacks
):
    def source():
        for n in range(count):
            yield np.full(3, n) if n % skip else gl.SKIP
            os.sched_yield()

    options = dict.fromkeys(callbacks, np.copy)
    with gl.stream(
        lambda x: x * 2, source(), on_full="drop_oldest", depth=depth, device=device, **options
    ) as stream:
        got = [int(y[0]) // 2 for _, y in zip(range(take), stream, strict=False)]
    offered, stats = [n for n in range(count) if n % skip], stream.stats
    assert got == sorted(set(got) & set(offered))
    assert stats.delivered == len(got)
    assert stats.received == stats.delivered + stats.skipped + stats.dropped
    if take > count:
        assert (stats.received, stats.skipped) == (count, count - len(offered))
        assert got[-1:] == offered[-1:]
