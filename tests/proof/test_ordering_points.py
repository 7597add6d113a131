"""The list that `make mutate` works through keeps up with the source."""

import re
import runpy

import pytest
from support import ROOT

POINTS = runpy.run_path(str(ROOT / "tools/ordering_points.py"))["POINTS"]
WAIT = re.compile(
    r"needs\.append|\.block\(|waiting\.(finish|settle|cancel)\(|self\._(hold|order)\("
)


@pytest.mark.parametrize("path", sorted({point.path for point in POINTS}))
def test_each_point_is_where_the_list_says(path):
    source = (ROOT / path).read_text()
    assert [p.name for p in POINTS if p.path == path and source.count(p.text) != 1] == []


@pytest.mark.parametrize("name", ["gpu_link", "link", "line", "stage", "intake"])
def test_each_wait_of_the_engine_is_on_the_list(name):
    path = f"src/gapless/_engine/{name}.py"
    source = (ROOT / path).read_text()
    listed = [(source.index(p.text), len(p.text)) for p in POINTS if p.path == path]
    # These two lines only carry out what the listed calls of their functions ask.
    carriers = ("self._context.record(first).block(then)", "self._order(self.stream, other)")
    listed += [(source.index(text), len(text)) for text in carriers if text in source]
    unlisted = [
        f"line {source.count(chr(10), 0, wait.start()) + 1}"
        for wait in WAIT.finditer(source)
        if not any(start <= wait.start() < start + length for start, length in listed)
    ]
    assert unlisted == []
