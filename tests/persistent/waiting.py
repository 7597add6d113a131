import time

from support import PATIENCE


def wait_until(condition):
    """For news that wakes nobody, such as a kernel's leaving."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0)
