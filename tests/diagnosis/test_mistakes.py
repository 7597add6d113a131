"""The rules on recordings of real programs, each with one mistake, and of their twins."""

import gzip
from pathlib import Path

import pytest

from gapless._diagnosis.profile_rules import report_on
from gapless._diagnosis.readers import cupti, files

FIXTURES = Path(__file__).parent / "fixtures"
MISTAKES = {
    "matrix_product": "pageable-copy",
    "blocking_copy": "blocking-copy",
    "host_sync": "host-sync",
    "default_stream": "default-stream",
    "single_stream": "single-stream",
    "alloc_in_loop": "alloc-in-loop",
    "small_copies": "small-copies",
    "gpu_idle": "gpu-idle",
}


def recorded(name):
    with gzip.open(FIXTURES / "cupti" / f"{name}.jsonl.gz", "rt") as lines:
        return report_on(cupti.read(lines), name)


def loop(report):
    return (report.parts or [report])[-1]


def codes(report):
    return [finding.code for finding in report.findings]


@pytest.mark.parametrize(("name", "code"), MISTAKES.items())
def test_a_mistake_is_the_only_finding_and_its_twin_does_not_get_it(name, code):
    assert codes(recorded(name)) == [code]
    assert code not in codes(recorded(f"{name}.fixed"))


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_costs_about_what_its_twin_gains(name):
    faulty, twin = loop(recorded(name)), loop(recorded(f"{name}.fixed"))
    assert faulty.findings[0].cost == pytest.approx(faulty.wall - twin.wall, rel=0.2)


@pytest.mark.parametrize(
    ("name", "seconds"), [("matrix_product", 0.1057), ("matrix_product.cublas", 0.0442)]
)
def test_the_predicted_best_is_what_gl_map_took_on_the_same_machine(name, seconds):
    assert loop(recorded(name)).best == pytest.approx(seconds, rel=0.2)


def test_streams_that_are_ordered_by_events_have_no_finding():
    assert codes(recorded("events")) == []


def test_the_plain_loop_in_numba_shows_all_of_its_faults():
    assert codes(loop(recorded("numba"))) == ["pageable-copy", "alloc-in-loop", "default-stream"]


def test_the_plain_loop_in_pytorch_shows_its_copies_in_the_loop_and_its_weights_in_the_set_up():
    findings = [(finding.code, finding.setup) for finding in recorded("torch").findings]
    assert findings[:3] == [("pageable-copy", False), ("host-sync", False), ("pageable-copy", True)]


def test_a_pytorch_profiler_trace_gives_its_copies_calls_and_times():
    report = report_on(files.load(FIXTURES / "pytorch.json"), "")
    assert report.census == (
        "3 kernels, 1 stream, 3 pageable uploads, 3 pinned downloads, 3 stream syncs"
    )
    assert report.stages == pytest.approx({"upload": 0.01185, "compute": 0.0021, "download": 6e-6})
    assert codes(report)[:2] == ["pageable-copy", "host-sync"]


def test_an_nsight_export_of_the_product_in_cuda_cpp_shows_its_mistake():
    profile = files.load(FIXTURES / "matrix_product.sqlite.gz")
    report = report_on(profile, "")
    assert codes(report) == ["pageable-copy"]
    assert report.heading.endswith(
        "24 kernels, 4 streams, 48 pageable uploads, 24 pageable downloads, 1 device sync"
    )
    assert report.nbytes == {"upload": 48 << 24, "download": 24 << 24}
    assert report.wall == pytest.approx(0.2226, rel=0.01)  # as the program timed itself
    assert all(work.call and work.stream.blocking for work in profile.work)
    assert profile.cards == {0: "NVIDIA H200"}
