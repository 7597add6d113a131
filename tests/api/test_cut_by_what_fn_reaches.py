"""What `fn` only reads leaves its cut checked, and what it changes is never changed twice."""

import argparse
import collections
import configparser
import dataclasses
import datetime
import enum
import functools
import gc
import inspect
import operator
import sys
import types

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
import zarr
from api.test_cut import X, run
from scipy import fft
from torch.nn.utils import prune

import gapless as gl
from gapless._frameworks.state import Snapshot

LARGE = np.ones((10_000, 1024), "f4")  # more than is worth a copy


def stored(folder, mode):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("data", data=X).attrs["gain"] = 2
    return h5py.File(folder / "a.h5", mode)["data"]


def archive(folder):
    np.savez(folder / "a.npz", dark=X[0])
    return np.load(folder / "a.npz")


def opened(folder):
    stored(folder, "r").file.close()
    return gl.open(folder / "a.h5")


def settings():
    parser = configparser.ConfigParser()
    parser["a"] = {"gain": "2"}
    return parser


def pruned():
    return prune.l1_unstructured(torch.nn.Linear(16, 16), "weight", 0.5).requires_grad_(False)


class Job:
    def __init__(self):
        self.data, self.options = LARGE, {"gain": 2, "data": LARGE}


@dataclasses.dataclass
class Defaults:
    data: np.ndarray
    gain: int = 1


@dataclasses.dataclass(slots=True)
class Slots(Defaults):
    pass


Row = collections.namedtuple("Row", "data gain")

# How to make what `fn` captures, and `fn` of that.
READ = {
    "shape": (lambda _: LARGE, lambda it: lambda x: x / it.shape[1]),
    "len": (lambda _: LARGE, lambda it: lambda x: x / len(it)),
    "global": (lambda _: None, lambda _: lambda x: x.astype(LARGE.dtype) / len(LARGE)),
    "attribute": (lambda _: Job(), lambda it: lambda x: x / it.data.size * it.options["gain"]),
    "self": (lambda _: Job(), lambda it: types.MethodType(lambda job, x: x / len(job.data), it)),
    "entry": (lambda _: {"gain": 2, "log": sys.stdin}, lambda it: lambda x: x * it["gain"]),
    "get": (lambda _: {"gain": 2, "data": LARGE}, lambda it: lambda x: x * it.get("gain", 1)),
    "default": (lambda _: Defaults(LARGE), lambda it: lambda x: x * it.gain),
    "slot": (lambda _: Slots(LARGE), lambda it: lambda x: x * it.gain),
    "field": (lambda _: Row(LARGE, 2), lambda it: lambda x: x * it.gain),
    "missing": (
        lambda _: pd.DataFrame({"gain": 2, "note": [pd.NA, pd.NaT]}),
        lambda it: lambda x: x * len(it.T),
    ),
    "options": (lambda _: argparse.Namespace(gain=2, data=LARGE), lambda it: lambda x: x * it.gain),
    "HDF5 to read": (lambda to: stored(to, "r"), lambda it: lambda x: x - it[0]),
    "HDF5's shape": (lambda to: stored(to, "r+"), lambda it: lambda x: x / it.shape[0]),
    "HDF5's attrs": (lambda to: stored(to, "r+"), lambda it: lambda x: x / it.attrs["gain"]),
    "opened": (opened, lambda it: lambda x: x - it[0]),
    "archive": (archive, lambda it: lambda x: x - it["dark"]),
    "Zarr": (lambda _: zarr.array(X), lambda it: lambda x: x / it.shape[0]),
    "Dataset": (
        lambda _: xr.Dataset({"v": (("t", "c"), LARGE)}, attrs={"gain": 2}),
        lambda it: lambda x: x * it.attrs["gain"] / it.sizes["t"],
    ),
    "DataArray": (
        lambda _: xr.DataArray(X[0], {"c": np.arange(16)}, "c"),
        lambda it: lambda x: x - it.values,
    ),
    "Series": (lambda _: pd.Series({"gain": 2.0}), lambda it: lambda x: x * it["gain"]),
    "DataFrame": (
        lambda _: pd.DataFrame({"gain": X[0], "name": "a"}),
        lambda it: lambda x: x * it["gain"].to_numpy(),
    ),
    "date": (lambda _: datetime.date(2020, 1, 1), lambda it: lambda x: x * it.year),
    "settings": (lambda _: settings(), lambda it: lambda x: x * it.getint("a", "gain")),
    "signature": (lambda _: inspect.signature(len), lambda it: lambda x: x * len(it.parameters)),
    "record": (lambda _: np.ones(2, [("gain", "f4")])[0], lambda it: lambda x: x * it["gain"]),
    "cache": (
        lambda _: functools.lru_cache(1)(np.ones),
        lambda it: lambda x: x * it((len(x), 1)),
    ),
    "transform": (lambda _: fft.dct, lambda it: lambda x: it(x)),
    "collector": (lambda _: None, lambda _: lambda x: x * (gc.collect(0) >= 0)),
    "sparse": (
        lambda _: torch.eye(16).to_sparse(),
        lambda it: lambda x: (it @ torch.from_numpy(x).T).T.numpy(),
    ),
    "pruned": (lambda _: pruned(), lambda it: lambda x: it(torch.from_numpy(x)).numpy()),
    "TorchScript": (
        lambda _: torch.jit.trace(torch.nn.Sequential(torch.nn.Linear(16, 4)), torch.ones(16)),
        lambda it: lambda x: it(torch.from_numpy(x)).detach().numpy(),
    ),
    "function of NumPy's": (lambda _: np.copy, lambda it: it),
    "old idiom": (
        lambda _: torch.nn.Linear(16, 2**20),
        lambda it: lambda x: torch.abs((torch.from_numpy(x) * it.weight[0]).data).numpy(),
    ),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", READ)
def test_what_fn_only_reads_leaves_its_cut_checked(name, tmp_path):
    make, use = READ[name]
    fn = use(make(tmp_path))
    np.testing.assert_allclose(run(fn, device="cpu"), fn(X), rtol=1e-5, atol=1e-5)
    with pytest.raises(gl.CutError):
        run(lambda x: fn(x).cumsum(0), device="cpu")


@pytest.mark.parametrize("stage", ["fn", "before"])
def test_so_do_rows_of_its_own_input(stage):
    x = np.random.default_rng(0).random(LARGE.shape, "f4")
    stages = {"fn": np.abs, stage: lambda chunk: (chunk - x[0]).cumsum(0)}
    with pytest.raises(gl.CutError):
        gl.map(stages.pop("fn"), x, **stages, device="cpu")


@pytest.mark.parametrize("make", [Job, lambda: types.SimpleNamespace(options={"gain": 2})])
def test_and_an_object_on_which_after_counts(make):
    job = make()
    job.rows = 0

    def count(y):
        job.rows += len(y)
        return y

    with pytest.raises(gl.CutError):
        run(
            lambda x: x.cumsum(0) * job.options["gain"],
            np.tile(X, (9, 1)),
            after=count,
            device="sim",
        )


def test_an_entry_that_it_looks_up_may_be_changed_by_others():
    settings = {"gain": 1}
    state = Snapshot(lambda x: x * settings["gain"])
    assert state.is_unchanged()
    settings["gain"] += 1
    assert not state.is_unchanged()


def test_and_what_it_prints_as_an_error_comes_once(capsys):
    def fn(x):
        print(len(x), file=sys.stderr)
        sys.stderr.flush()
        return x * 2

    run(fn, device="cpu")
    assert capsys.readouterr().err.split() == ["600", "600", "600", "200"]
    with pytest.raises(gl.CutError):
        run(lambda x: fn(x).cumsum(0), device="cpu")


def test_and_numbers_from_a_seed_while_cupy_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", types.ModuleType("cupy"))
    assert Snapshot(lambda x: np.random.default_rng(0).normal(x)).unknown is None
    assert Snapshot(lambda xp: np.random.default_rng(0).normal(xp.random.rand())).unknown


def in_a_column():
    table = pd.DataFrame({"rows": [0]})

    def add(count):
        table["rows"] += count

    return add, lambda: table["rows"][0]


def in_a_cell():
    table = pd.DataFrame({"found": [[]]})
    return lambda count: table.at[0, "found"].append(count), lambda: sum(table.at[0, "found"])


def in_an_item(holder, key=0):
    def add(count):
        holder[key] += count

    return add, lambda: holder[key]


def in_an_attribute(holder):
    def add(count):
        holder.rows += count

    holder.rows = 0
    return add, lambda: holder.rows


def in_a_mask():
    used = np.ma.array(np.zeros(9999), mask=False)

    def add(count):
        used[used.mask.sum() :][:count] = np.ma.masked

    return add, lambda: used.mask.sum()


def behind(wrap):
    counts = []
    return wrap(lambda count: counts.append(count)), lambda: sum(counts)


def in_a_cached_value():
    counts = functools.cache(list)
    return lambda count: counts().append(count), lambda: sum(counts())


def in_an_enum():
    counts = []

    class Mode(enum.Enum):
        PLAIN = 1

        def add(self, count):
            counts.append(count)

    mode = Mode.PLAIN
    return lambda count: mode.add(count), lambda: sum(counts)


def in_a_weight():
    weight = torch.nn.Parameter(torch.zeros(9999))
    return lambda count: weight.data.add_(count), lambda: weight[0]


def in_a_view_of_a_weight():
    weight = torch.nn.Parameter(torch.zeros(9999))
    return lambda count: weight.data.view(-1).add_(count), lambda: weight[0]


def in_a_subclass():
    class Counted(np.ndarray):
        def add(self, count):
            self._rows += count

    array = np.zeros(1).view(Counted)
    array._rows = 0
    return lambda count: array.add(count), lambda: array._rows


def in_an_entry_beside_one_that_is_named():
    job, options_of = Job(), operator.attrgetter("options")
    job.options = {"gain": 1, "rows": 0}

    def add(job, count):
        options_of(job)["rows"] += count * job.options["gain"]

    return functools.partial(add, job), lambda: job.options["rows"]


def in_a_gradient():
    weight = torch.zeros(1, requires_grad=True)
    derived = weight + 1
    return lambda count: (derived * count).backward(retain_graph=True), lambda: weight.grad


def behind_a_view(view, name):
    def add(count):
        np.asarray(view.base if name == "base" else view._base)[-1] += count

    return add, lambda: getattr(view, name)[-1]


def in_a_locked_array():
    rows = np.zeros(1)
    rows.setflags(write=False)

    def add(count):
        rows.setflags(write=True)
        rows[0] += count
        rows.setflags(write=False)

    return add, lambda: rows[0]


def in_a_layers_buffer():
    layer = torch.nn.Linear(1, 1)
    layer.register_buffer("rows", torch.zeros(1))
    return lambda count: np.add.at(layer.rows.numpy(), 0, count), lambda: layer.rows[0]


def in_a_weights_hook():
    weight, counts = torch.nn.Parameter(torch.zeros(())), []
    weight.register_hook(counts.append)
    return lambda count: torch.autograd.grad(weight * count, weight), lambda: sum(counts)


def in_a_constructor():
    counts = []

    class Frame:
        def __init__(self, count):
            counts.append(count)

        def another(self, count):
            return type(self)(count)

    return Frame(0).another, lambda: sum(counts)


def in_a_plugin():
    counts = []

    class Step:
        pass

    class Counting(Step):
        def run(self, count):
            counts.append(count)

    return lambda count: Step.__subclasses__()[0]().run(count), lambda: Counting and sum(counts)


class Streaming(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = 0

    def forward(self, count: int):
        self.rows += count


def in_a_module(wrap):
    module = wrap(Streaming())
    return module, lambda: module.rows


imported = pytest.importorskip
CHANGED = {
    "column": in_a_column,
    "cell": in_a_cell,
    "Series": lambda: in_an_item(pd.Series([0])),
    "array of pandas": lambda: in_an_item(pd.arrays.NumpyExtensionArray(np.zeros(1))),
    "record": lambda: in_an_item(np.zeros(1, [("rows", "i8")])[0], "rows"),
    "typed list": lambda: in_an_item(imported("numba.typed").List([0])),
    "Ref": lambda: in_an_item(imported("jax").new_ref(np.zeros(1, "f4"))),
    "tensor's attribute": lambda: in_an_attribute(torch.zeros(1)),
    "number's attribute": lambda: in_an_attribute(type("Count", (int,), {})()),
    "mask": in_a_mask,
    "Partial": lambda: behind(imported("jax.tree_util").Partial),
    "ufunc": lambda: behind(lambda add: np.frompyfunc(add, 1, 1)),
    "cached value": in_a_cached_value,
    "enum": in_an_enum,
    "weight": in_a_weight,
    "view of a weight": in_a_view_of_a_weight,
    "entry": in_an_entry_beside_one_that_is_named,
    "subclass": in_a_subclass,
    "table's attribute": lambda: in_an_attribute(pd.DataFrame({"gain": [1]})),
    "gradient": in_a_gradient,
    "array behind a view": lambda: behind_a_view(np.zeros(4)[:2], "base"),
    "tensor behind a view": lambda: behind_a_view(torch.zeros(4)[:2], "_base"),
    "locked array": in_a_locked_array,
    "layer's buffer": in_a_layers_buffer,
    "weight's hook": in_a_weights_hook,
    "constructor": in_a_constructor,
    "plugin": in_a_plugin,
    "TorchScript": lambda: in_a_module(torch.jit.script),
    "compiled module": lambda: in_a_module(functools.partial(torch.compile, backend="eager")),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", CHANGED)
def test_state_in_a_librarys_object_counts_each_row_once(name):
    add, total = CHANGED[name]()
    run(lambda x: (add(len(x)), x * 2)[1], device="cpu")
    assert total() == len(X)


def test_a_row_that_only_an_extra_call_adds_to_a_table_is_taken_back():
    table = pd.DataFrame({"rows": [0]})
    table.attrs["unit"] = "rows"

    def fn(x):
        if len(x) not in (600, 200):
            table["rows"] += 1
        return x * 2

    run(fn, device="cpu")
    assert (table["rows"].tolist(), table.attrs) == ([0], {"unit": "rows"})


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.distributed.all_reduce(x),
        functools.partial(torch.distributed.all_reduce, async_op=False),
    ],
    ids=["by name", "captured"],
)
def test_other_processes_get_no_extra_call_to_take_part_in(fn):
    assert "torch.distributed" in Snapshot(fn).unknown
