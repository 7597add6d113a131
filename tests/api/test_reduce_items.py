import asyncio

import numpy as np
import pytest
from support import LARGE, assert_same, notes, random_array

import gapless as gl


@pytest.mark.parametrize("length", [5, LARGE])
@pytest.mark.parametrize("kind", ["list", "generator", "frames", "stream", "feed"])
def test_the_total_is_that_of_the_plain_loop(device, kind, length, tmp_path):
    x, feed = random_array((6, length), "i8"), gl.Feed()
    x.tofile(tmp_path / "x.raw")
    with feed:
        list(map(feed.put, x))
    items = {
        "list": lambda: list(x),
        "generator": lambda: (row for row in x),
        "frames": lambda: gl.frames(tmp_path / "x.raw", length, "i8"),
        "stream": lambda: gl.stream(abs, x, download=False, device=device),
        "feed": lambda: feed,
    }[kind]()
    assert_same(gl.reduce(lambda x: x * 2, items, device=device), x.sum(0) * 2)


def test_callbacks_skips_and_several_ways_to_combine(capsys):
    x = random_array((6, 4))
    total = gl.reduce(
        lambda x: {"low": x, "high": x}, range(6), combine={"low": np.minimum, "high": np.maximum},
        before=lambda n: gl.SKIP if n == 2 else x[n], after=lambda t: t["high"] - t["low"],
        progress=True, memory="1MB", device="sim",
    )  # fmt: skip
    assert_same(total, np.ptp(np.delete(x, 2, 0), axis=0))
    assert "5/6" in capsys.readouterr().err


def test_an_error_names_its_item_and_closes_the_source(no_leaks):
    items = (np.ones(3 + (n == 2)) for n in range(99))
    with pytest.raises(ValueError, match="cannot be paired") as raised:
        gl.reduce(abs, items, device="sim")
    assert "on item 2" in notes(raised.value)
    assert list(items) == []


def test_an_async_iterable_is_refused_and_both_ways_on_work():
    x = random_array((5, 3), "i8")

    async def items():
        for row in x:
            yield row

    async def main():
        with gl.Feed(capacity=2) as feed:
            total = asyncio.create_task(asyncio.to_thread(gl.reduce, abs, feed, device="sim"))
            async for row in items():
                await feed.aput(row)
        return await total, sum([y async for y in gl.stream(abs, items(), device="sim")])

    with pytest.raises(TypeError, match=r"async iterable.*async for.*to_thread"):
        gl.reduce(abs, items())
    assert_same(np.array(asyncio.run(main())), np.array([abs(x).sum(0)] * 2))


def test_no_items_give_no_total():
    with pytest.raises(ValueError, match="gave no item"):
        gl.reduce(abs, iter([]))


@pytest.mark.parametrize("option", ["axis", "chunk", "multiple_of", "cluster"])
def test_options_that_cut_an_array_are_refused(option):
    with pytest.raises(ValueError, match=f"{option}=2 is for an array"):
        gl.reduce(abs, iter([np.ones(3)]), **{option: 2})
