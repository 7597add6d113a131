import itertools
import json
import threading
import time
import types

import numpy as np
import pytest
from support import LARGE, PATIENCE, Sliceable, assert_same, random_array, run_python, run_quietly

import gapless as gl
from gapless._core import spans
from gapless._devices import choice
from gapless._diagnosis import observer, run_rules, saving
from gapless._diagnosis import trace as tracing
from gapless._diagnosis.readers import files
from gapless._native import Sim
from gapless._native.timeline import DeviceClock


def double(x):
    return x * 2


def taking(seconds):
    def callback(x):
        time.sleep(seconds)
        return x

    return callback


def codes(trace):
    return [finding.code for finding in trace.report().findings]


def spans_of(trace, lane):
    return {span.item: span for span in trace._read()[0].spans if span.lane == lane}


def test_tracing_leaves_results_alone_and_counts_every_byte(card):
    x = random_array((6, LARGE))
    with gl.trace() as t:
        y = gl.map(double, x, chunk=1, device=card)
    assert_same(y, x * 2)
    report = t.report()
    assert report.nbytes == {"upload": x.nbytes, "download": x.nbytes}
    assert report.counts == {"items": 6}
    assert tuple(report.stages) == spans.STAGES
    assert all(report.stages[stage] > 0 for stage in ("upload", "compute", "download"))


@pytest.mark.parametrize("paired", [False, True])
def test_small_items_have_a_span_in_each_stage(card, paired):
    arrays = [np.full(8, n, "f4") for n in range(70)]
    items = [(x, np.ones(2, "u1")) for x in arrays] if paired else arrays
    with gl.trace() as t:
        results = list(gl.stream(lambda x: (x[0] if paired else x) * 2, items, device=card))
    assert_same(np.stack(results), np.stack(arrays) * 2)
    assert t.report().nbytes == {"upload": 70 * (34 if paired else 32), "download": 70 * 32}
    for lane in ("upload", "issue", "compute", "download", "consumer"):
        assert sorted(spans_of(t, lane)) == list(range(70))


@pytest.mark.parametrize("length", [16, LARGE])
@pytest.mark.parametrize("pinned", [False, True])
def test_host_and_device_spans_of_an_item_follow_each_other_on_one_clock(card, length, pinned):
    x = gl.pinned_empty((5, length), device=card) if pinned else np.empty((5, length))
    x[:] = 1
    with gl.trace() as t:
        gl.map(double, x, chunk=1, before=lambda x: x, after=lambda x: x, device=card)
    lanes = [spans_of(t, lane) for lane in ("before", "upload", "compute", "download", "after")]
    for item, (first, then) in itertools.product(range(5), itertools.pairwise(lanes)):
        # The slack is for reading the two clocks at once, on a busy machine.
        assert first[item].start <= first[item].end <= then[item].start + 0.02


def test_device_spans_stay_on_the_clock_when_it_is_renewed(card):
    context = choice.choose(card).context
    device_clock = DeviceClock(context, 0.0)
    for _ in range(5):
        time.sleep(0.03)
        before = time.perf_counter()
        event = context.record(0, True)
        event.synchronize()
        assert before - 0.02 < device_clock.at(event) < time.perf_counter() + 0.02


@pytest.mark.parametrize("stage", ["before", "after"])
def test_a_slow_callback_is_the_bottleneck_and_the_fix_is_workers(device, stage):
    gl.stream(double, [np.ones(4)], device=device).run()
    with gl.trace() as t:
        gl.stream(double, [np.ones(4)] * 8, device=device, **{stage: taking(0.04)}).run()
    report = t.report()
    assert report.bottleneck == stage
    assert 0.32 <= report.stages[stage] <= report.wall
    assert codes(t) == ["slow-callback"]
    assert "workers=" in report.findings[0].fix


def test_the_source_and_the_consumer_are_stages_too():
    source = (taking(0.01)(np.ones(4)) for _ in range(4))
    with gl.trace() as t:
        for _ in gl.stream(double, source, device="cpu"):
            time.sleep(0.05)
    assert t.report().stages["read"] >= 0.04
    assert t.report().bottleneck == "consumer"


def test_a_pure_python_callback_is_found_and_one_that_sleeps_beside_it_is_not():
    def hog(x):
        until = time.thread_time() + 0.03
        while time.thread_time() < until:
            sum(range(100))
        return x

    with gl.trace() as t:
        gl.stream(double, [np.ones(4)] * 20, before=taking(0.02), after=hog, device="cpu").run()
    held = t._read()[0].gil
    assert held["after"] > 10 * held.get("before", 0)


def test_a_callback_that_computes_without_the_gil_is_not_blamed_for_it():
    x = np.ones(1 << 21)
    with gl.trace() as t:
        gl.stream(double, range(12), before=lambda _: np.sin(x)[:4], device="cpu").run()
    assert "gil-bound" not in codes(t)


def test_a_stream_that_is_left_early_keeps_its_consumers_last_span():
    with gl.trace() as t, gl.stream(double, [np.ones(4)] * 9, device="cpu") as results:
        next(results)
    assert t.report().stages["consumer"] > 0


def test_a_cut_across_storage_chunks_is_found_and_the_automatic_cut_is_not(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        x = file.create_dataset("x", data=np.ones((64, 8)), chunks=(16, 8))
        with gl.trace() as decoded_once:
            gl.map(double, x, chunk=5, device="cpu")
        with gl.trace() as across:
            gl.map(double, Sliceable(x), chunk=5, device="cpu")
        with gl.trace() as automatic:
            gl.map(double, Sliceable(x), device="cpu")
    assert "storage-chunks" not in codes(decoded_once)
    assert "storage-chunks" in codes(across)
    assert "storage-chunks" not in codes(automatic)


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True])
def test_an_fn_that_waits_for_the_gpu_is_found(waits):
    cp = pytest.importorskip("cupy")
    w = cp.ones((4096, 4096), "f4")

    def fn(x):
        y = (w @ w @ w)[0] + x
        if waits:
            float(y[0])
        return y

    items = [np.ones(4096, "f4")] * 20
    gl.stream(fn, items[:2], device="cuda").run()
    with gl.trace() as t:
        gl.stream(fn, items, device="cuda").run()
    assert ("fn-waits" in codes(t)) == waits
    assert t.report().bottleneck == "compute"
    assert t.report().stages["compute"] > 0.8 * t.report().wall


def test_batches_and_groups_are_counted_under_their_own_names():
    with gl.trace() as streamed:
        gl.stream(double, [np.ones(4)] * 3, batch=4, device="cpu").run()
    with gl.trace() as tiled:
        gl.map(double, np.ones((8, 8)), axis=(0, 1), chunk=4, batch=2, device="cpu")
    assert streamed.report().census == "3 items, 1 batch"
    assert tiled.report().census == "4 items, 1 group"
    # Advice on the chunk would be in lengths of groups.
    assert tiled._read()[0].cutting is None


def test_the_last_kernels_of_a_reduction_are_in_the_trace(card):
    with gl.trace() as t:
        gl.reduce(lambda x: x.sum(), np.ones(64), chunk=8, device=card)
    assert sorted(spans_of(t, "compute")) == list(range(8))


def test_an_endless_stream_keeps_its_last_spans_and_all_of_its_totals(monkeypatch):
    monkeypatch.setattr(tracing, "MOST_SPANS", 100)
    source = itertools.repeat(np.ones(4))
    with gl.trace() as t, gl.stream(double, source, device="sim", depth=4) as results:
        for _ in itertools.islice(results, 500):
            assert t._observers[0].timeline.unsettled < 200
        [log] = t._read()
    assert len(log.spans) <= 100
    assert log.forgotten > 2000
    assert log.nbytes["upload"] >= 500 * 32


def test_a_stream_s_kernels_are_in_the_trace_while_it_runs():
    with gl.trace() as t, gl.stream(double, [np.ones(4)] * 99, device="sim", depth=4) as results:
        for _ in itertools.islice(results, 60):
            pass
        assert set(spans_of(t, "compute")) >= set(range(20))


def test_a_stream_s_time_starts_with_its_first_item_and_not_when_it_is_opened():
    with gl.trace() as t:
        results = gl.stream(double, [np.ones(4)] * 3, device="cpu")
        asked = time.perf_counter()
        results.run()
    [log] = t._read()
    assert asked <= log.start < log.end


def test_recording_loads_nothing_that_only_a_report_needs():
    code = """
        import sys, numpy as np, gapless as gl
        with gl.trace():
            gl.map(abs, np.ones(4), chunk=1, device="sim")
        assert not {"rich", "gapless._diagnosis.report"} & sys.modules.keys()
    """
    run_quietly(code)


def test_endless_calls_keep_the_last_runs_and_say_so(monkeypatch):
    monkeypatch.setattr(tracing, "MOST_RUNS", 5)
    monkeypatch.setattr(tracing, "MOST_SPANS", 20)
    with gl.trace() as t:
        for _ in range(12):
            gl.map(double, np.ones(4), chunk=1, device="cpu")
    assert sum(len(log.spans) for log in t._read()) <= 20
    assert "the last 5 of 12 runs" in str(t.report())


def test_a_trace_ends_with_its_block_even_if_a_stream_goes_on(device):
    with gl.trace() as t:
        results = gl.stream(double, [np.ones(4)] * 50, device=device)
        next(results)
    before = t.report().to_dict()
    assert len(list(results)) == 49
    gl.map(double, np.ones(4), device=device)
    assert t.report().to_dict() == before
    assert spans.observe is None


def test_traces_nest_and_see_runs_on_other_threads():
    def run():
        gl.map(double, np.ones(4), device="cpu")

    with gl.trace() as outer:
        with gl.trace() as inner:
            run()
        thread = threading.Thread(target=run)
        thread.start()
        thread.join(PATIENCE)
    assert (inner.report().counts["items"], outer.report().counts["runs"]) == (1, 2)


def test_an_exception_comes_through_and_the_items_before_it_are_reported(device):
    def fn(x):
        if gl.current().index == 3:
            raise KeyError("fourth")
        return x

    with pytest.raises(KeyError, match="fourth"), gl.trace() as t:
        gl.map(fn, np.ones(8), chunk=1, device=device)
    assert t.report().counts == {"items": 4}


@pytest.mark.parametrize("nth", range(1, 90, 4))
def test_a_failing_driver_gives_its_error_or_the_right_result(nth):
    x = np.arange(6.0)
    gl.map(double, x, device="sim")
    with gl.trace() as t:
        Sim.fail(nth, 999, False)
        try:
            outcome = gl.map(double, x, chunk=1, device="sim").tolist()
        except gl.DeviceError as error:
            outcome = str(error)
    assert outcome == (x * 2).tolist() or "999" in outcome
    assert t.report().wall >= 0


def test_a_finished_trace_holds_no_thread_stream_or_event(card, no_leaks):
    with gl.trace() as t:
        gl.map(double, np.ones((4, LARGE)), chunk=1, before=double, device=card)
    assert t.report().counts == {"items": 4}


def test_a_trace_of_nothing_says_so_and_saves(tmp_path):
    with gl.trace() as t:
        pass
    t.save(tmp_path / "run.html")
    assert t.report().bottleneck is None
    assert "Nothing was traced" in (tmp_path / "run.html").read_text()
    with pytest.raises(RuntimeError, match="has been used"), t:
        pass


def test_a_report_is_plain_data_text_and_html():
    with gl.trace() as t:
        gl.stream(double, [np.ones(4)] * 4, before=taking(0.05), device="sim").run()
    report = t.report()
    plain = json.loads(json.dumps(report.to_dict()))
    for name in ("stages", "wall", "bottleneck"):
        assert plain[name] == getattr(report, name)
    assert plain["findings"][0]["code"] == report.findings[0].code
    for shown in (str(report), report._repr_html_()):
        assert all(word in shown for word in ("serial sum", "GB/s", "slow-callback", "Fix:"))


def test_each_stage_is_an_nvtx_range(monkeypatch):
    nvtx = pytest.importorskip("nvtx")
    started, ended = [], []

    def start_range(stage, **options):
        started.append((stage, options["payload"]))
        return nvtx.start_range(stage, **options)

    spy = types.SimpleNamespace(
        start_range=start_range, end_range=lambda mark: ended.append(nvtx.end_range(mark))
    )
    monkeypatch.setattr(observer, "_nvtx", lambda: spy)
    with gl.trace():
        gl.stream(double, [np.ones(4)] * 2, before=double, device="cpu").run()
    assert {("before", 0), ("compute", 1), ("consumer", 1)} <= set(started)
    assert len(ended) == len(started)


@pytest.mark.parametrize("listening", [False, True])
def test_nvtx_is_used_only_while_a_profiler_listens(monkeypatch, listening):
    nvtx = pytest.importorskip("nvtx")
    if listening:
        monkeypatch.setattr(nvtx, "Domain", type(nvtx.get_domain("gapless")))
    assert (observer._nvtx.__wrapped__() is nvtx) == listening


def test_an_nvtx_that_cannot_tell_who_listens_is_used(monkeypatch):
    nvtx = pytest.importorskip("nvtx")
    monkeypatch.delattr(nvtx, "Domain")
    assert observer._nvtx.__wrapped__() is nvtx


def test_saving_refuses_a_path_that_it_cannot_use(tmp_path):
    t = gl.trace()
    with pytest.raises(ValueError, match=r"run\.txt.*\.html"):
        t.save(tmp_path / "run.txt")
    with pytest.raises(FileNotFoundError, match="no such folder"):
        t.save(tmp_path / "missing" / "run.html")
    assert list(tmp_path.iterdir()) == []


def test_a_private_file_stays_so_when_a_trace_replaces_it(tmp_path):
    (path := tmp_path / "run.json").touch(0o600)
    gl.trace().save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_failure_to_save_names_the_users_path(tmp_path):
    (link := tmp_path / "link.json").symlink_to("gone/run.json")
    with pytest.raises(FileNotFoundError, match=r"gone/run\.json"):
        gl.trace().save(link)


def test_a_page_may_replace_only_a_page(tmp_path):
    for name in ("job.py", "run.html"):
        (tmp_path / name).write_text("earlier")
    saving.check_page(tmp_path / "run.html")
    saving.check_page(tmp_path / "new")
    with pytest.raises(ValueError, match=r"job\.py.*ends in \.html"):
        saving.check_page(tmp_path / "job.py")


def test_a_run_with_numpys_booleans_as_options_can_be_saved(tmp_path):
    with gl.trace() as t:
        gl.map(double, np.ones(4), graph=np.False_, device="cpu")
    t.save(tmp_path / "run.json")


def test_saving_takes_a_path_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    gl.trace().save("~/run.json")
    assert (tmp_path / "run.json").exists()


def test_a_program_that_traces_nothing_spares_an_earlier_trace(tmp_path):
    (path := tmp_path / "run.json").write_text("earlier")
    done = run_python("import gapless", GAPLESS_TRACE=str(path))
    assert (done.returncode, path.read_text()) == (0, "earlier")
    assert "nothing was traced" in done.stderr


def test_the_variable_traces_a_program_and_its_child_to_files_of_their_own(tmp_path):
    code = """
        import os, subprocess, sys, numpy as np, gapless as gl
        os.chdir("/")
        left_open = gl.stream(abs, [np.ones(2)] * 99, device="sim")
        next(left_open)
        child = "import gapless as gl, numpy as np; gl.reduce(np.sum, np.ones(3), device='cpu')"
        subprocess.run([sys.executable, "-c", child], check=True)
    """
    run_quietly(code, GAPLESS_TRACE=str(tmp_path / "run.json"))
    [child] = tmp_path.glob("*.run.json")
    assert "stream on sim" in (tmp_path / "run.json").read_text()
    assert "reduce on cpu" in child.read_text()


def test_a_bad_path_in_the_variable_stops_the_program_before_its_work():
    done = run_python("import gapless; print('work')", GAPLESS_TRACE="1")
    assert (done.returncode, done.stdout) == (1, "")
    assert "GAPLESS_TRACE" in done.stderr
    assert "Use .html" in done.stderr


@pytest.mark.parametrize("resume", [False, True])
def test_each_chunk_of_a_batch_counts_once(resume, tmp_path):
    options = {"chunk": 1, "batch": 4, "out": tmp_path / "y.npy", "resume": resume}
    with gl.trace() as trace:
        gl.map(np.negative, np.ones((40, 8)), device="cpu", **options)
    assert sum(run.batched for run in trace._read()) == 40


@pytest.mark.parametrize("source", ["feed", "stream"])
def test_a_callback_that_keeps_up_with_its_source_is_not_blamed(source, tmp_path):
    feed = gl.Feed()

    def produce():
        with feed:
            for _ in range(6):
                feed.put(taking(0.1)(np.ones(4)))

    producer = threading.Thread(target=produce)
    with gl.trace() as t:
        items = feed if source == "feed" else gl.stream(double, feed, device="cpu")
        results = gl.stream(double, items, before=taking(0.04), device="cpu")
        producer.start()
        results.run()
    producer.join(PATIENCE)
    t.save(tmp_path / "run.json")
    for whole in (t.report(), run_rules.report_on(*files.load(tmp_path / "run.json"))):
        report = (whole.parts or [whole])[-1]
        assert (report.findings, report.bottleneck) == ([], "read")


def test_a_total_over_items_is_not_told_to_use_a_faster_disk():
    with gl.trace() as t:
        gl.reduce(double, map(taking(0.05), np.ones((6, 4))), device="cpu")
    assert "speed up the source" in t.report().verdict
