"""A worker's exception reaches the caller as it was raised."""

import pickle
import traceback

import numpy as np
import pytest
from support import notes

import gapless as gl

failures = pytest.importorskip("gapless._cluster.failures")


class Reworded(Exception):
    def __init__(self, row):
        super().__init__(f"row {row} is bad")
        self.row = row


class TwoArguments(Exception):
    def __init__(self, row, column):
        super().__init__(f"{row}, {column}")
        self.row = row


def sent(error, cause=None):
    def work():
        raise error from cause

    with pytest.raises(failures.Failure) as raised:
        failures.attempt(work, "tcp://worker")
    return pickle.loads(pickle.dumps(raised.value)).original()


@pytest.mark.parametrize(
    ("error", "field"),
    [
        (np.exceptions.AxisError(4, 1), "axis"),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"), "reason"),
        (FileNotFoundError(2, "No such file", "dark.npy"), "filename"),
        (SystemExit(3), "code"),
        (gl.OutOfMemory("no room"), "args"),
        (Reworded(7), "row"),
        (TwoArguments(7, 8), "row"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_an_exception_keeps_its_type_message_fields_and_history(error, field):
    cause = np.exceptions.AxisError(2, 2)
    arrived = sent(error, cause)
    assert (type(arrived), str(arrived)) == (type(error), str(error))
    assert getattr(arrived, field) == getattr(error, field)
    assert "on the worker tcp://worker" in notes(arrived)
    assert str(arrived.__cause__) == str(cause)
    assert traceback.extract_tb(arrived.__traceback__)[-1].name == "work"


def test_one_that_cannot_be_rebuilt_arrives_as_text():
    arrived = sent(np.exceptions.AxisError(axis=4, ndim=1))
    assert type(arrived) is gl.Error
    assert "AxisError: axis 4 is out of bounds" in str(arrived)


def test_numpys_axis_error_comes_back_from_a_real_worker(client):
    np.save("x.npy", np.ones((4, 3)))
    with pytest.raises(np.exceptions.AxisError, match="axis 5 is out of bounds"):
        gl.reduce(lambda x: x.sum(axis=5), "x.npy", cluster=client, device="cpu")


def test_out_of_memory_comes_back_from_a_task_of_the_users_own(client):
    def task():
        raise gl.OutOfMemory("no room")

    with pytest.raises(gl.OutOfMemory, match="no room"):
        client.submit(task).result()
