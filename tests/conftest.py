import functools
import gc
import os
import shutil
import signal
import subprocess
import threading
import types
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import ROOT

import gapless as gl
from gapless._devices import choice
from gapless._native import Sim

# A shell ignores SIGINT in what it starts in the background, and the tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Otherwise importing netCDF4 points h5py at filters that were built for another copy of HDF5.
os.environ.setdefault("HDF5_PLUGIN_PATH", str(ROOT / "build" / "no-plugins"))
# Otherwise the first process to use JAX takes three quarters of the card from the others.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@functools.cache
def has_gpu():
    return choice.cuda() is not None


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")


def pytest_configure(config):
    settings.register_profile(
        "gapless",
        deadline=None,
        max_examples=int(os.environ.get("GAPLESS_EXAMPLES", "100")),
        suppress_health_check=list(HealthCheck),
        database=None,
        derandomize=config.getoption("--hypothesis-seed", None) is None,
        print_blob=True,
    )
    settings.load_profile("gapless")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--require-gpu") and not has_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(params=["cpu", "sim", CUDA])
def device(request):
    return request.param


@pytest.fixture(params=["sim", CUDA])
def card(request):
    """A device behind the driver table."""
    return request.param


@pytest.fixture(params=["reviewed", "not reviewed"])
def _review(request, monkeypatch):
    """Many calls cannot have their rows read again, so the other checks must do without that."""
    if request.param == "not reviewed":
        monkeypatch.setattr("gapless._arrays.supervision.Supervisor._review", lambda *_: None)


@pytest.fixture(params=["real parts too", "first positions alone"])
def _finish_check(request, monkeypatch):
    """A real part may be too small to tell, so the trial of `finish` must do without it."""
    if request.param == "first positions alone":
        name = "gapless._arrays.tiles.finish_check.FinishCheck.observe"
        monkeypatch.setattr(name, lambda _, call, *__: call())


@pytest.fixture
def here_on_cpu(tmp_path, monkeypatch):
    """For tests of files, whose calls then need neither a folder nor a device."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GAPLESS_DEVICE", "cpu")


@pytest.fixture
def alone(monkeypatch):
    """Hides the threads that earlier tests have left behind from the check of the cut."""
    earlier = set(threading.enumerate())
    visible = types.SimpleNamespace(
        current_thread=threading.current_thread,
        enumerate=lambda: [thread for thread in threading.enumerate() if thread not in earlier],
    )
    monkeypatch.setattr("gapless._arrays.keeper.threading", visible)


@pytest.fixture
def data():
    """The folder of real files."""
    folder = os.environ.get("GAPLESS_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("GAPLESS_DATA names no folder of real files")
    return Path(folder)


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Runs g++ from the checkout's root, and returns the path of what it made."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")

    cache = ["ccache"] if shutil.which("ccache") else []

    def run(*arguments):
        command = [*cache, "g++", "-std=c++17", "-pthread", "-Inative", "-Isrc", *arguments]
        subprocess.run(command, cwd=ROOT, check=True)

    def build(name, *arguments):
        made = tmp_path_factory.mktemp("built") / name
        flags = [flag for flag in map(str, arguments) if flag.startswith("-")]
        sources = [source for source in map(str, arguments) if source not in flags]
        objects = [made.with_name(f"{number}.o") for number in range(len(sources))]
        # One by one, which is all that ccache can keep.
        for source, compiled in zip(sources, objects, strict=True):
            run(*flags, "-c", source, "-o", compiled)
        run(*objects, *flags, "-o", made)
        return made

    return build


@pytest.fixture(scope="session")
def sim_as_libcuda(build):
    sources = ["native/driver/driver.cpp", *ROOT.glob("native/sim/*.cpp")]
    # As one unit, which reads the standard headers once.
    included = [f"-include{source}" for source in sources]
    return build("libcuda.so.1", "-shared", "-fPIC", *included, "tests/devices/libcuda.cpp")


@pytest.fixture(autouse=True, scope="module")
def _collections_look_at_what_is_new():
    """With the frameworks imported, a full one takes 0.25 s, and the tests make thousands."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _sim_sees_no_race():
    choice.choose("sim")  # it notes the card's size once, so no test may have shrunk that yet
    yield
    Sim.fail(0, 0, False)
    Sim.set_memory(16 << 30)
    seed = os.environ.get("GAPLESS_SIM_SEED", "0")
    assert Sim.take_races() == "", f"replay with GAPLESS_SIM_SEED={seed}"


@pytest.fixture
def no_leaks():
    """Fails the test if it leaves a thread, a descriptor or a simulated resource behind."""

    def count():
        gc.collect()
        gl.release()
        census = Sim.census()
        return {
            "threads": sorted(
                t.name for t in threading.enumerate() if t.name.startswith("gapless")
            ),
            "descriptors": len(os.listdir("/proc/self/fd")),
            **{name: census[name] for name in ("streams", "events", "registrations", "used")},
        }

    for name in ("sim:0", "sim:1", *(["cuda"] if has_gpu() else [])):
        gl.map(lambda x: x, gl.pinned_empty(1 << 17, device=name), device=name)
    before = count()
    yield
    assert count() == before
