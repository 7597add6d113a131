"""What the benchmark cases stand on: their checks, their timing and their figures."""

import json
import os

import numpy as np
import pytest
from support import random_array

import gapless as gl
from gapless._bench import arrays, corners, files, harness
from gapless._bench.harness import Bench, Figure, Measure, Skipped, WrongResult
from gapless._bench.processes import in_a_new_process, run_python
from gapless._devices.choice import choose


@pytest.fixture
def bench():
    return Bench(choose("cpu"), quick=True, repeats=2)


@pytest.mark.parametrize("cores", [1, 3, 16])
@pytest.mark.parametrize("shape", [(1,), (8,), (29,), (3, 11)])
def test_one_wrong_element_is_noticed_wherever_it_is(monkeypatch, cores, shape):
    monkeypatch.setattr(harness, "_BLOCK", 4)
    monkeypatch.setattr(harness.machine, "cores", lambda: cores)
    x = random_array(shape, "f4")
    assert harness.is_double(x * 2, x)
    for index in np.ndindex(shape):
        y = x * 2
        y[index] = np.nextafter(y[index], np.inf)
        assert not harness.is_double(y, x), index


@pytest.mark.parametrize("shape", [(5,), (7,), (2, 3)])
def test_a_result_of_another_shape_is_wrong(shape):
    assert not harness.is_double(np.full(shape, 2), np.ones(6, int))


def test_ways_take_turns_in_either_order_and_each_run_is_checked(bench):
    checked = []
    figures = bench.in_turns([lambda: "a", lambda: "b"], lambda way: not checked.append(way))
    assert "".join(checked) == "abbaab"
    assert [len(figure.samples) for figure in figures] == [2, 2]
    with pytest.raises(WrongResult):
        bench.in_turns([lambda: True, lambda: False], bool)


def test_every_run_is_prepared_and_checked_but_the_warm_up_is_not_counted(bench):
    steps = []
    figure = bench.time(
        lambda: steps.append("work"),
        lambda _: steps.append("check") is None,
        prepare=lambda: steps.append("prepare"),
    )
    assert steps == ["prepare", "work", "check"] * 3
    assert (len(figure.samples), figure.unit) == (2, "s")


def test_a_run_cannot_pass_on_the_result_of_the_one_before(bench):
    x, y, lengths = np.ones(8, "f4"), np.empty(8, "f4"), iter([8, 7, 8])
    with pytest.raises(WrongResult):
        arrays.rate_into(bench, lambda: y[: next(lengths)].fill(2), x, y)


def test_a_single_call_is_checked_too(bench):
    assert corners._timed(bench, lambda x: x * 2, np.ones(4)) > 0
    with pytest.raises(WrongResult):
        corners._timed(bench, lambda x: x, np.ones(4))


def test_a_figure_changes_its_unit():
    seconds = Figure([0.5, 1, 4], "s")
    assert seconds.rate(2 * 10**9) == Figure([4, 2, 0.5], "GB/s")
    assert seconds.per(500).to("ms") == Figure([1, 2, 8], "ms")


def test_the_spread_of_many_samples_leaves_out_their_tails():
    assert Figure([1, 2, 9], "s").spread == 4
    assert Figure([1, *[2] * 20, 9], "s").spread == 0


@pytest.mark.parametrize(("value", "verdicts"), [(1, (False, True)), (3, (True, False))])
def test_a_measure_is_held_to_its_bound(value, verdicts):
    assert (Measure("", value, at_least=2).met, Measure("", value, at_most=2).met) == verdicts
    assert Measure("", value).met is None


@pytest.mark.parametrize(("start", "stop"), [(0, 3), (3, 7), (4, 17), (15, 20)])
def test_the_array_that_is_larger_than_the_card_is_a_small_one_repeated(start, stop):
    x = np.arange(5.0)
    assert np.array_equal(arrays._Repeated(x, 4)[start:stop], np.tile(x, 4)[start:stop])


def test_a_case_is_skipped_for_a_package_or_a_file_that_is_missing(bench, tmp_path):
    with pytest.raises(Skipped, match="needs no_such_package"):
        bench.package("no_such_package")
    for bench.data in (None, tmp_path):
        with pytest.raises(Skipped, match=r"needs tooth\.h5 in --data"):
            bench.file("tooth.h5")


def test_a_case_is_skipped_before_it_fills_the_disk():
    with pytest.raises(Skipped, match=r"free in \$TMPDIR"), files.scratch_folder(1 << 60):
        pass


def test_a_function_runs_in_a_new_process_and_takes_its_arguments():
    assert in_a_new_process(os.getpid) != os.getpid()
    assert in_a_new_process(json.dumps, [1, "a"]) == '[1, "a"]'


def test_a_process_that_fails_gives_its_message():
    with pytest.raises(gl.Error, match=r"status 1:\nno card"):
        run_python("-c", "raise SystemExit('no card')")
