"""One suite for the simulator and for CUDA: the driver's rules, and the mover on top of them."""

import contextlib
import mmap

import numpy as np
import pytest
from support import assert_same, random_array

import gapless as gl
from gapless._devices import waiting
from gapless._devices.choice import choose
from gapless._devices.views import FileSpan, view_of
from gapless._native import Route, Stream, Transfer

UP, DOWN = Route.UP, Route.DOWN
ROOM = 32 << 20


@pytest.fixture
def gpu(card):
    return choose(card)


@pytest.fixture
def block(gpu):
    address = gpu.context.allocate(ROOM)
    yield address
    gpu.context.free(address)


def move(gpu, route, host, address):
    waiting.finish(gpu.move(route, host, address, 0, None))


def pages(nbytes):
    return np.frombuffer(mmap.mmap(-1, nbytes), "u1")


@contextlib.contextmanager
def registered(gpu, array):
    gpu.context.register(array.ctypes.data, array.nbytes)
    try:
        yield
    finally:
        gpu.context.unregister(array.ctypes.data)


VIEWS = {
    "contiguous": lambda a: a,
    "short rows": lambda a: a[:, :, 3:40],
    "long rows": lambda a: a[:, 5:200],
    "stepped": lambda a: a[::2, :, ::3],
    "reversed": lambda a: a[::-1, ::-1, ::-1],
    "transposed": lambda a: a.T,
    "one element": lambda a: a[1:2, 2:3, 3:4],
    "nothing": lambda a: a[:0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", ["u1", ">u2", "f4", ">f8", ">c8", "c16"])
def test_the_device_holds_the_bytes_in_c_order_and_native_order(gpu, block, view, dtype):
    source = view(random_array((7, 301, 257), dtype))
    packed = np.empty(source.shape, source.dtype.newbyteorder("="))
    surrounding = np.zeros((7, 301, 257), dtype)
    expected = surrounding.copy()
    view(expected)[...] = source

    move(gpu, UP, source, block)
    move(gpu, DOWN, packed, block)
    move(gpu, DOWN, view(surrounding), block)

    assert np.array_equal(packed, source)
    assert_same(surrounding, expected)


@pytest.mark.parametrize("source_view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtypes", [("f4", "f4"), (">f4", "f4"), ("f4", ">f4")])
@pytest.mark.parametrize("order", "CF")
def test_a_copy_between_host_arrays_equals_numpys(device, source_view, dtypes, order):
    source = source_view(random_array((7, 301, 257), dtypes[0]))
    target = np.zeros(source.shape, dtypes[1], order)
    choose(device).copy(target, source)
    assert np.array_equal(target, source)


def test_a_file_travels_without_being_mapped(gpu, block, tmp_path):
    values = random_array((300, 4000), ">f4")
    (tmp_path / "in").write_bytes(b"header!" + values.tobytes())
    with (tmp_path / "in").open("rb") as source, (tmp_path / "out").open("w+b") as target:
        span = FileSpan(source, 7, values.shape, values.strides, values.dtype)
        move(gpu, UP, span[slice(10, 290), slice(5, 3005)], block)
        move(gpu, DOWN, FileSpan(target, 0, (280, 3000), (12000, 4), np.dtype("f4")), block)
        with pytest.raises(OSError, match="file ends"):
            move(gpu, UP, FileSpan(source, 8, values.shape, values.strides, values.dtype), block)
    assert np.array_equal(np.fromfile(tmp_path / "out", "f4"), values[10:290, 5:3005].ravel())


def test_a_gate_orders_a_download_after_another_streams_copy(gpu, block):
    stream = Stream(gpu.context)
    source = gl.pinned_empty(ROOM, "u1", device=gpu.name)
    for value, empty in enumerate([np.empty, lambda *a: gl.pinned_empty(*a, device=gpu.name)] * 2):
        source[...], target = value, empty(ROOM, "u1")
        upload = Transfer.direct(gpu.context, UP, source, block, stream.handle, None, False)
        waiting.finish(gpu.move(DOWN, target, block, stream.handle, None), upload)
        assert (target == value).all()


@pytest.mark.parametrize("pinned", [False, True])
def test_a_download_from_an_original_lets_later_work_change_it(gpu, block, pinned):
    stream, size = Stream(gpu.context), ROOM // 2
    old, new, target = (gl.pinned_empty(size, "u1", device=gpu.name) for _ in range(3))
    old[...], new[...], target = 1, 2, target if pinned else np.empty(size, "u1")
    waiting.finish(
        Transfer.direct(gpu.context, UP, old, block, stream.handle, None, False),
        gpu.move(DOWN, target, block + size, stream.handle, None, original=block),
        Transfer.direct(gpu.context, UP, new, block, stream.handle, None, False),
    )
    assert (target == 1).all()


def test_memory_counts_as_pinned_only_inside_one_registration(gpu):
    array = pages(3 << 20)
    first, second = array[: 1 << 20], array[1 << 20 : 2 << 20]
    with registered(gpu, first), registered(gpu, second):
        pinned = [
            gpu.context.is_pinned(view_of(part))
            for part in (
                first,
                second[5:-5],
                array[: 2 << 20],
                array[1 << 20 :],
                array[2 << 20 :],
                first[::2],
            )
        ]
    assert pinned == [True, True, False, False, False, False]


def test_registering_twice_is_error_712(gpu):
    array = pages(1 << 20)
    with registered(gpu, array), pytest.raises(gl.DeviceError, match="error 712"):
        gpu.context.register(array.ctypes.data + 4096, 4096)


def test_a_direct_copy_of_a_partly_registered_range_fails(gpu, block):
    array = pages(2 << 20)
    with registered(gpu, array[: 1 << 20]), pytest.raises(gl.DeviceError, match=r"error 1\)"):
        Transfer.direct(gpu.context, UP, array, block, 0, None, False)


@pytest.mark.parametrize("part", [slice(None), slice(0, 3 << 19), slice(1 << 20, 2 << 20)])
def test_map_takes_an_array_that_the_user_has_registered(gpu, part):
    x = pages(4 << 20)
    x[...] = random_array(x.shape, "u1")
    expected = x + 1
    with registered(gpu, x[part]):
        gl.map(lambda c: c + 1, x, out=x, chunk=1 << 20, device=gpu.name)
    assert_same(x, expected)


def test_more_than_the_card_holds_is_out_of_memory(gpu):
    with pytest.raises(gl.OutOfMemory):
        gpu.context.allocate(2 * gpu.memory)


def test_only_timed_events_have_a_time_between_them(gpu):
    first, second, untimed = (gpu.context.record(0, timed) for timed in (True, True, False))
    untimed.synchronize()
    assert first.done()
    assert second.seconds_since(first) >= 0
    with pytest.raises(gl.DeviceError):
        untimed.seconds_since(first)


def test_a_cancelled_transfer_leaves_its_memory_alone(gpu, block):
    move(gpu, UP, np.ones(ROOM, "u1"), block)
    target = np.zeros(ROOM, "u1")
    waiting.cancel([gpu.move(DOWN, target, block, 0, None)])
    target[...] = 7
    move(gpu, DOWN, np.empty(ROOM, "u1"), block)  # every piece of the first has had its turn by now
    assert (target == 7).all()


def test_a_call_leaves_the_threads_current_context_as_it_was(gpu):
    before = gpu.driver.current()
    gpu.context.record(0).synchronize()
    assert gpu.driver.current() == before
