"""The camera of the stream cases, and the check of its frames."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gapless._bench import stream_camera
from gapless._bench.stream_camera import Camera, Scene, receive

SHAPE = (27, 48)


@pytest.fixture
def camera():
    """On a thread, where the cases have a process."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(stream_camera._serve, listener, Scene(SHAPE))
        yield Camera(listener.getsockname()[1], SHAPE)
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("period", [0, 1e-3])
def test_the_camera_sends_as_many_numbered_frames_as_were_ordered(camera, period):
    frame = np.empty(SHAPE, "u2")
    with camera.connect(3, period) as connection:
        for number in range(3):
            receive(connection, frame)
            assert (frame[0, 0], frame[-1, -1]) == (number, number)
            assert np.array_equal(frame.flat[1:-1], camera.scene.pixels.flat[1:-1])
        with pytest.raises(ConnectionError, match="stopped early"):
            receive(connection, frame)


@pytest.mark.parametrize("wholly", [False, True])
def test_a_frame_that_is_stale_torn_or_not_computed_is_wrong(wholly):
    scene = Scene(SHAPE)
    old, new = (scene.frame(number) + 1 for number in (4, 5))
    torn = np.vstack([new[:9], old[9:]])
    raw = np.vstack([new[:9], new[9:18] - 1, new[18:]])
    verdicts = [scene.shows(image, 5, 1, wholly) for image in (new, old, torn, raw)]
    assert verdicts == [True, False, False, False]
