import codecs
import gzip
import json
import os
import sqlite3
import textwrap
import tracemalloc

import pytest
from support import ROOT, run_python, run_quietly

from gapless._cli.main import main
from gapless._diagnosis.readers import files, nsight

FIXTURES = ROOT / "tests" / "diagnosis" / "fixtures"
MISTAKES = ROOT / "examples" / "mistakes"
COPY_CODES = {"pageable-copy", "blocking-copy", "small-copies"}


@pytest.fixture
def explain(capfd):
    def explain(*arguments):
        status = main(["explain", *map(str, arguments)])
        return status, *capfd.readouterr()

    return explain


@pytest.fixture
def report(explain):
    def report(path):
        status, out, error = explain(path, "--json")
        assert (status, error) == (0, "")
        return json.loads(out) | {"title": None}

    return report


def codes(report):
    return [finding["code"] for finding in report["findings"]]


def fixture(name):
    content = (FIXTURES / name).read_bytes()
    return gzip.decompress(content) if name.endswith(".gz") else content


def kernels(count=1, **changes):
    event = {"ph": "X", "cat": "kernel", "name": "k", "ts": 1, "dur": 1, "args": {"stream": 7}}
    return json.dumps([event | changes] * count).encode()


@pytest.mark.parametrize(
    ("name", "counts", "copy_codes"),
    [
        (
            "alexnet",
            {"kernels": 79, "pageable_uploads": 16, "stream_syncs": 16, "device_syncs": 5},
            {"pageable-copy"},
        ),
        ("event_sync", {"kernels": 4, "pageable_downloads": 1}, {"pageable-copy"}),
        (
            "multi_stream",
            {"kernels": 3, "streams": 3, "pageable_uploads": 0, "pinned_uploads": 0},
            set(),
        ),
    ],
)
def test_public_pytorch_traces_give_their_known_counts(report, data, name, counts, copy_codes):
    found = report(data / "traces" / f"{name}.json.gz")
    assert counts.items() <= found["counts"].items()
    assert COPY_CODES.intersection(codes(found)) == copy_codes


def test_a_trace_without_gpu_work_says_just_that(explain, data):
    _, out, _ = explain(data / "traces" / "cpu_only.json.gz")
    assert out.splitlines()[1:] == ["There is no GPU work in this profile: no kernel and no copy."]


def bare(text):
    return json.dumps(json.loads(text)["traceEvents"][::-1]).encode()


@pytest.mark.parametrize("name", ["trace-v1.json", "pytorch.json"])
@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: codecs.BOM_UTF8 + text,
        lambda text: text.decode().encode("utf-16"),
        lambda text: text.decode().encode("utf-32-be"),
        lambda text: b"\r\n" + text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: gzip.compress(codecs.BOM_UTF8 + text),
        bare,
    ],
    ids=["bom", "utf-16", "utf-32", "crlf", "cr", "gzip", "bare"],
)
def test_a_trace_reads_the_same_in_any_form_and_under_any_name(report, tmp_path, name, rewrite):
    (tmp_path / "trace.py").write_bytes(rewrite(fixture(name)))
    assert report(tmp_path / "trace.py") == report(FIXTURES / name)


@pytest.mark.parametrize(
    ("name", "kernel"), [("pytorch.json", b"sgemm"), ("matrix_product.sqlite.gz", b"product")]
)
def test_a_kernel_s_name_need_not_be_utf_8(report, tmp_path, name, kernel):
    assert kernel in fixture(name)
    (tmp_path / "odd").write_bytes(fixture(name).replace(kernel, b"\xff\x9f" + kernel[2:]))
    assert report(tmp_path / "odd") == report(FIXTURES / name)


def test_an_nsight_export_reads_the_same_packed_or_not(report, tmp_path):
    path = tmp_path / "odd ?#% name.json"
    path.write_bytes(fixture("matrix_product.sqlite.gz"))
    assert report(path) == report(FIXTURES / "matrix_product.sqlite.gz")
    assert list(tmp_path.iterdir()) == [path]


def database(statement):
    connection = sqlite3.connect(":memory:")
    connection.executescript(statement)
    return connection.serialize()


REFUSALS = {
    "empty": (lambda: b"", "empty"),
    "cut json": (lambda: fixture("trace-v1.json")[:3000], "cut off"),
    "cut gzip": (lambda: gzip.compress(fixture("pytorch.json"))[:-99], "cut off"),
    "cut sqlite": (lambda: fixture("matrix_product.sqlite.gz")[:20_000], "cut off"),
    "bad gzip": (lambda: b"\x1f\x8b" + bytes(99), "damaged"),
    "bad json": (lambda: b'{"traceEvents": [oops, 1]}', "not valid JSON"),
    "cut character": (lambda: '[{"name": "é'.encode()[:-1], "cut off"),
    "deep json": (lambda: b"[" * 100_000, "nested"),
    "other json": (lambda: b'{"name": "package"}', "not a trace"),
    "other events": (lambda: kernels(cat="v8"), "no events of gapless or of the PyTorch"),
    "no stream": (lambda: kernels(args={}), "lacks 'stream'"),
    "odd time": (
        lambda: fixture("trace-v1.json").replace(b'"dur":', b'"dur":NaN,"was":'),
        "length nan",
    ),
    "odd total": (lambda: fixture("trace-v1.json").replace(b'ed":0.0', b'ed":NaN'), "nan seconds"),
    "odd type": (lambda: kernels(ts=[]), "wrong type"),
    "other sqlite": (lambda: database("CREATE TABLE t (x)"), "not an export of Nsight"),
    "odd sqlite": (lambda: database("CREATE TABLE StringIds (x)"), "unknown version"),
    "nsys-rep": (lambda: b"NVIDIA Tegra Profiler Report 2025\n\0", "nsys export"),
    "binary": (lambda: b"\x89PNG\r\n\x1a\n\0\0", "not a Python program"),
    "table": (lambda: b"1,2,3\n4,5,6\n", "not a Python program"),
    "prose": (lambda: b"Dear reader, hello.\n", "line 1"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_cut_off_or_foreign_file_gets_one_line_with_its_name_and_the_cause(
    explain, tmp_path, case
):
    make, cause = REFUSALS[case]
    (tmp_path / "profile.json").write_bytes(make())
    status, out, error = explain(tmp_path / "profile.json")
    [line] = error.splitlines()
    assert (status, out) == (1, "")
    assert cause in line.partition("profile.json")[2]


def test_a_trace_cut_at_any_byte_is_called_cut_off(tmp_path):
    whole = kernels(2, ts=-1.5e-3, flag=True, name='é"\\')
    for length in range(1, len(whole)):
        (tmp_path / "cut").write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut off"):
            files.load(tmp_path / "cut")


def test_a_missing_file_and_a_folder_are_named(explain, tmp_path):
    assert "gone.json: no such file" in explain(tmp_path / "gone.json")[2]
    assert f"{tmp_path}: is a directory" in explain(tmp_path)[2]


def test_a_file_past_the_limit_is_refused_before_it_is_unpacked(explain, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_BYTES", 1 << 20)
    (tmp_path / "large.gz").write_bytes(gzip.compress(b"[" + b" " * (64 << 20), 1))
    tracemalloc.start()
    _, _, error = explain(tmp_path / "large.gz")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "large.gz: it holds more than the limit of 1 MiB" in error
    assert peak < 16 << 20


def test_an_export_with_too_many_events_is_refused(explain, monkeypatch):
    monkeypatch.setattr(nsight, "MOST_EVENTS", 10)
    assert "the limit is 10" in explain(FIXTURES / "matrix_product.sqlite.gz")[2]


def test_names_cannot_steer_the_terminal(explain, tmp_path):
    path = tmp_path / "[bold]\x1b[2J.json"
    path.write_bytes(kernels(name="\ud800\x1b[2J"))
    status, out, _ = explain("--html", tmp_path / "run.html", path)
    assert (status, out.partition(":")[0]) == (0, "[bold]?[2J.json")


def test_the_timeline_is_written_but_never_over_its_source(explain, tmp_path):
    (source := tmp_path / "run.json").write_bytes(kernels())
    assert explain(source, "--html", source)[0] == 1
    assert explain(source, "--html", tmp_path / "run.html")[0] == 0
    assert source.read_bytes() == kernels()
    assert "<canvas" in (tmp_path / "run.html").read_text()


def test_nor_over_a_program_whose_name_follows_the_flag(explain, tmp_path):
    (source := tmp_path / "run.json").write_bytes(kernels())
    (program := tmp_path / "job.py").write_text("pass")
    assert explain("--html", program, source)[0] == 1
    assert program.read_text() == "pass"


@pytest.fixture
def stand_in_cupti(tmp_path, monkeypatch):
    """A package in CUPTI's place, which has one kernel to tell of when it is flushed."""
    (tmp_path / "site" / "cupti").mkdir(parents=True)
    (tmp_path / "site" / "cupti" / "__init__.py").touch()
    source = """
        import enum, types
        ActivityKind = enum.IntEnum(
            "Kind", "DEVICE CONTEXT STREAM DRIVER RUNTIME CONCURRENT_KERNEL MEMCPY MEMSET")
        driver_api_trace_cbid = runtime_api_trace_cbid = enum.IntEnum("Call", "cuLaunchKernel")
        activity_enable = activity_disable = lambda kind: None
        activity_enable_driver_api = activity_enable_runtime_api = lambda call, on: None
        cuptiError = OSError
        records = [types.SimpleNamespace(
            kind=ActivityKind.CONCURRENT_KERNEL, start=1000, end=3000, correlation_id=1,
            device_id=0, context_id=1, stream_id=7, name="k")]
        def activity_register_callbacks(requested, completed):
            global activity_flush_all
            activity_flush_all = lambda flag: (completed(records), records.clear())
    """
    (tmp_path / "site" / "cupti" / "cupti.py").write_text(textwrap.dedent(source))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


def test_a_program_runs_as_python_would_run_it(explain, stand_in_cupti, tmp_path):
    (tmp_path / "sibling.py").write_text("word = 'found'")
    (tmp_path / "job").write_text(
        "import sys, sibling; print(__name__, sibling.word, sys.argv[1:])"
    )
    status, out, error = explain("--json", tmp_path / "job", "a b", "--size", "3")
    assert (status, error) == (0, "__main__ found ['a b', '--size', '3']\n")
    assert json.loads(out)["stages"]["compute"] == pytest.approx(2e-6)


def test_a_program_that_fails_keeps_its_traceback_and_is_still_reported(
    explain, stand_in_cupti, tmp_path
):
    (tmp_path / "job.py").write_text("int('x')")
    status, out, error = explain(tmp_path / "job.py")
    assert (status, out.splitlines()[0]) == (1, "job.py: 1 kernel, 1 stream")
    assert "ValueError: invalid literal" in error
    assert "runpy" not in error


def test_without_cupti_the_error_names_the_extra_and_nothing_runs(
    explain, stand_in_cupti, tmp_path
):
    (tmp_path / "site" / "cupti" / "cupti.py").write_text("raise ImportError")
    (tmp_path / "job.py").write_text("print('ran')")
    status, out, error = explain(tmp_path / "job.py")
    assert (status, out, len(error.splitlines())) == (1, "", 1)
    assert "gapless[explain]" in error
    assert "GAPLESS_TRACE=" in error


def test_where_cupti_cannot_start_the_error_points_to_gapless_trace(
    explain, stand_in_cupti, tmp_path
):
    with (tmp_path / "site" / "cupti" / "cupti.py").open("a") as module:
        module.write("activity_enable = lambda kind: 1 / 0")
    (tmp_path / "job.py").write_text("print('ran')")
    status, out, error = explain(tmp_path / "job.py")
    assert (status, out) == (1, "")
    assert "GAPLESS_TRACE=" in error


@pytest.mark.gpu
@pytest.mark.parametrize("fixed", [[], ["--fixed"]])
def test_a_program_s_mistake_is_found_under_cupti(fixed):
    pytest.importorskip("cupti")
    pytest.importorskip("cupy")
    command = "import sys, gapless._cli.main as cli; sys.exit(cli.main())"
    done = run_python(command, "explain", "--json", MISTAKES / "host_sync.py", *fixed)
    assert done.returncode == 0, done.stderr
    found = codes(json.loads(done.stdout))
    assert "host-sync" not in found if fixed else found[0] == "host-sync"


def test_a_report_prints_where_the_locale_lacks_its_symbols():
    command = "import sys; from gapless._cli.main import main; sys.exit(main())"
    printed = run_quietly(command, "explain", FIXTURES / "trace-v1.json", PYTHONIOENCODING="ascii")
    assert "the serial sum" in printed
