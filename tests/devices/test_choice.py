import numpy as np
import pytest
from support import run_quietly

import gapless as gl
from gapless._devices import choice, machine
from gapless._native import Driver
from gapless._native.mailbox import Current


def device_of(**options):
    names = []
    gl.map(lambda x: names.append(gl.current().device), np.ones(1), **options)
    return names[0]


@pytest.fixture
def stub(sim_as_libcuda):
    """The environment of a process in which libcuda.so.1 is the simulator."""
    return {"LD_LIBRARY_PATH": str(sim_as_libcuda.parent), "GAPLESS_DEVICE": ""}


def test_a_card_is_chosen_by_number_or_is_the_current_one():
    assert [device_of(device=name) for name in ("cpu", "sim", "sim:1")] == ["cpu", "sim:0", "sim:1"]
    with Current(choice.choose("sim:1").context):
        assert [device_of(device=name) for name in ("sim", "sim:0")] == ["sim:1", "sim:0"]
        assert Driver.sim().current() == 1


def test_a_stream_keeps_its_card_when_the_caller_changes_to_another():
    results = gl.stream(lambda x: (x * 2, gl.current().device), [np.ones(10**5)] * 20, device="sim")
    first = next(results)
    with Current(choice.choose("sim:1").context):
        assert {(y.sum(), name) for y, name in [first, *results]} == {(2e5, "sim:0")}


def test_auto_follows_the_environment_and_an_argument_overrides_it(monkeypatch):
    monkeypatch.setenv("GAPLESS_DEVICE", "sim:1")
    assert (device_of(), device_of(device="cpu")) == ("sim:1", "cpu")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("GAPLESS_DEVICE", "gpu", "GAPLESS_DEVICE='gpu' is not a device"),
        ("GAPLESS_DEVICE", "sim:2", '"sim:0", "sim:1"'),
        ("GAPLESS_SIM_SEED", "-1", "whole number"),
    ],
)
def test_a_wrong_variable_is_named(monkeypatch, name, value, message):
    monkeypatch.setenv("GAPLESS_DEVICE", "sim")
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        device_of()


def test_importing_starts_no_thread_and_loads_no_driver_or_framework():
    assert (
        run_quietly("""
        import os, sys, numpy
        threads = len(os.listdir("/proc/self/task"))
        theirs = list(sys.modules)
        import gapless
        heavy = {"cupy", "torch", "numba", "jax", "rich", "cuda", "h5py", "zarr", "dask"}
        heavy |= {"logging", "hashlib", "json"} - set(theirs)
        print(len(os.listdir("/proc/self/task")) - threads, sorted(heavy & set(sys.modules)),
              "libcuda" in open("/proc/self/maps").read())
    """)
        == "0 [] False"
    )


def test_a_map_of_one_chunk_imports_nothing_that_cuts_or_opens_arrays():
    assert (
        run_quietly("""
        import sys, numpy, gapless
        gapless.map(numpy.negative, numpy.ones(2 << 20), device="cpu")
        print(sorted({"gapless._arrays.call", "gapless._formats"} & sys.modules.keys()))
    """)
        == "[]"
    )


def test_the_loader_fills_the_table_from_libcuda(stub):
    assert run_quietly(
        """
        import sys, numpy as np, gapless as gl
        from gapless._devices import choice, waiting
        from gapless._native import Route
        gpu, x, y = choice.choose(), np.arange(1 << 20), np.empty(1 << 20, int)
        block = gpu.context.allocate(x.nbytes)
        for route, host in ((Route.UP, x), (Route.DOWN, y)):
            waiting.finish(gpu.move(route, host, block, 0, None))
        print(gpu.name, choice.choose("cuda:1").name, np.array_equal(x, y))
        sys.modules["cupy"] = None
        try:
            gl.map(lambda x: x, x)
        except gl.Error as error:
            print("gapless[cupy13]" in str(error), 'using="torch"' in str(error))
    """,
        **stub,
    ).split() == ["cuda:0", "cuda:1", "True", "True", "True"]


@pytest.mark.parametrize(
    ("status", "outcome"), [(100, "cpu"), (803, "nvidia-smi"), (999, "GAPLESS_DEVICE=cpu")]
)
def test_no_gpu_means_the_cpu_but_an_unusable_one_is_an_error(stub, status, outcome):
    assert outcome in run_quietly(
        """
        import gapless as gl
        from gapless._devices import choice
        try:
            print(choice.choose().name)
        except gl.DeviceError as error:
            print(error)
    """,
        **stub,
        STUB_INIT=str(status),
    )


def test_a_forked_child_is_told_why_it_cannot_use_cuda(stub):
    assert '"spawn"' in run_quietly(
        """
        import os, warnings, gapless as gl
        from gapless._devices import choice
        warnings.simplefilter("ignore")
        choice.choose()
        if os.fork() == 0:
            try:
                choice.choose()
            except gl.DeviceError as error:
                print(error)
        else:
            os.wait()
    """,
        **stub,
    )


def test_a_card_without_its_library_is_an_error_not_a_fallback(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(choice, "_cards_present", lambda: True)
    with pytest.raises(gl.DeviceError, match="There is an NVIDIA GPU, but the library is gone"):
        choice._absent("the library is gone")


def test_asking_for_cuda_without_a_gpu_says_why(monkeypatch):
    monkeypatch.setattr(choice, "_cuda", "the NVIDIA driver sees no GPU")
    monkeypatch.delenv("GAPLESS_DEVICE", raising=False)
    assert device_of() == "cpu"
    with pytest.raises(gl.DeviceError, match=r'sees no GPU.*device="cpu"'):
        device_of(device="cuda")


def test_the_mover_keeps_to_the_cores_of_the_cards_node(monkeypatch, tmp_path):
    (tmp_path / "0000:3b:00.0").mkdir()
    (tmp_path / "0000:3b:00.0/local_cpulist").write_text("0-2,8\n")
    monkeypatch.setattr(machine, "_PCI", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(1, 12)))
    assert machine.cores_near("0000:3B:00.0") == [1, 2, 8]
    assert machine.cores_near("0000:3C:00.0") == []


def test_one_core_is_enough():
    assert (
        run_quietly("""
        import os
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        import numpy as np, gapless as gl
        x = np.arange(1 << 21)
        same = lambda x: x
        y = gl.map(lambda x: x * 2, x, before=same, after=same, workers=3, device="sim")
        print(np.array_equal(y, x * 2), gl._devices.choice.choose("sim").threads)
    """)
        == "True 1"
    )
