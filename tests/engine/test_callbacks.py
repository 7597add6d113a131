"""A callback whose body would never run is refused."""

import asyncio
import collections.abc
import functools

import numpy as np
import pytest

import gapless as gl

STAGES = pytest.mark.parametrize("stage", ["fn", "before", "after"])


async def send(x):
    return x


async def parts(x):
    yield x


class Sender:
    async def __call__(self, x):
        return x


class Request(collections.abc.Coroutine):
    """As aiohttp's `session.post` returns one."""

    __await__ = send = throw = None

    def close(self):
        pass


def stream(x, fn=lambda x: x, **options):
    return gl.stream(fn, [x], **options).run()


def chunked(verb, x, fn=lambda x: x, **options):
    return verb(fn, x, chunk=2, **options)


VERBS = pytest.mark.parametrize(
    "verb", [stream, *(functools.partial(chunked, verb) for verb in (gl.map, gl.reduce))]
)


@STAGES
@VERBS
@pytest.mark.parametrize(
    "callback", [send, parts, functools.partial(send), Sender(), functools.partial(Sender())]
)
def test_an_async_callback_is_refused_by_name(verb, stage, callback):
    with pytest.raises(TypeError, match=f"{stage}=.* is async.*run_coroutine_threadsafe"):
        verb(np.ones(4), **{stage: callback})


@STAGES
@pytest.mark.parametrize(("name", "start"), [("send", send), ("Request", lambda x: Request())])
def test_a_callback_that_returns_a_coroutine_is_an_error(device, stage, name, start):
    with pytest.raises(TypeError, match=f"{name} is async"):
        stream(np.ones(4), device=device, **{stage: lambda x: start(x)})


def halves(x):
    yield from np.split(x, 2)


@pytest.mark.parametrize(
    "options",
    [{"fn": halves}, {"after": halves}, {"after": lambda x: halves(x), "batch": 2}],
    ids=["fn", "after", "batch"],
)
def test_a_generator_that_run_would_drop_is_an_error(device, options):
    with pytest.raises(TypeError, match=r"halves is a generator.*without yield"):
        stream(np.ones(4), device=device, **options)


def test_an_async_generator_that_run_would_drop_is_an_error():
    with pytest.raises(TypeError, match="parts is async"):
        stream(np.ones(4), after=lambda x: parts(x))


def test_a_generator_that_is_consumed_is_a_result_like_any_other():
    x, got = np.arange(4), []
    (result,) = gl.stream(lambda x: x, [x], after=halves, device="cpu")
    stream(x, halves, after=got.extend, device="cpu")
    assert np.array_equal(list(result), [[0, 1], [2, 3]])
    assert np.array_equal(got, [[0, 1], [2, 3]])


@STAGES
@pytest.mark.parametrize(
    "hold", [list, set, lambda each: {"sent": tuple(each)}], ids=["list", "set", "nest"]
)
@pytest.mark.parametrize("start", [send, halves, parts])
def test_what_run_would_drop_unstarted_inside_a_container_is_an_error(stage, hold, start):
    made = start(None)
    with pytest.raises(TypeError, match=f"{start.__name__} is a"):
        stream(np.ones(4), device="cpu", **{stage: lambda _: hold([made])})
    if start is send:
        made.close()


def test_coroutines_in_a_result_may_be_awaited_and_then_dropped():
    async def gather():
        results = gl.stream(lambda n: [send(n), send(-n)], range(3), device="cpu")
        return [(each, await asyncio.gather(*each)) async for each in results]

    done = asyncio.run(gather())
    assert [sent for _, sent in done] == [[0, 0], [1, -1], [2, -2]]
    assert gl.stream(lambda item: item, done, device="cpu").run().delivered == 3
