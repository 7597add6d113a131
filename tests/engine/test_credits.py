import pytest

from gapless._engine.credits import Credits
from gapless._engine.settings import Settings

MIB = 1 << 20


@pytest.mark.parametrize("nbytes", [1, 4 * MIB, 1000 * MIB])
def test_a_depth_that_was_asked_for_is_never_exceeded(nbytes):
    credits = Credits(Settings(5))
    credits.weigh(nbytes)
    for _ in range(1000):
        credits.retire()
    assert credits.limit == credits.reserve == 5


def test_the_automatic_depth_follows_the_items_size_within_memory():
    credits, limits = Credits(Settings(8, elastic=True, memory=2000 * MIB)), []
    for nbytes in (MIB, 8 * MIB, 200 * MIB, 500 * MIB, 5000 * MIB):
        credits.weigh(nbytes)
        limits.append(credits.limit)
    assert limits == [8, 16, 8, 3, 1]


def test_an_fn_that_keeps_waiting_for_the_gpu_is_not_launched_in_bursts():
    credits = Credits(Settings(8, elastic=True))
    credits.note_waiting_launch()  # as a first call does, which compiles
    assert credits.reserve < credits.launches
    credits.note_waiting_launch()
    credits.note_waiting_launch()
    assert credits.reserve >= credits.launches
