import pytest

from gapless._persistent import host


@pytest.fixture(autouse=True)
def _interpreted(monkeypatch):
    """Host steps run as they do without Numba, so they cost no compiling."""
    monkeypatch.setattr(host, "installed", lambda package: False)
