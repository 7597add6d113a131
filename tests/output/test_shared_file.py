"""Several hosts write one file. No test runs on NFS, so these ask what its client goes by."""

import errno
import fcntl
import os
import struct

import numpy as np
import pytest

from gapless._core.dtypes import Layout
from gapless._formats import recording_lock
from gapless._output.drafts import Draft


@pytest.fixture
def address(tmp_path):
    draft = Draft(tmp_path / "y.npy")
    draft.create(Layout((4,), np.dtype("f4")), (2,))
    yield draft.addresses[0]
    draft.close()


def test_a_writer_among_many_keeps_nfs_from_sending_whole_pages(address):
    writers = [address.attach(shared=True) for _ in range(2)]
    with address.path.open("rb") as file:
        everything = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        kind, *_ = struct.unpack("hhqqi4x", fcntl.fcntl(file, fcntl.F_OFD_GETLK, everything))
    assert kind == fcntl.F_RDLCK
    assert not recording_lock.is_held(address.path)
    assert not any(fcntl.fcntl(one.span.file, fcntl.F_GETFL) & os.O_DSYNC for one in writers)


def test_without_locks_its_writes_are_synchronous(address, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "fcntl", refuse)
        writer = address.attach(shared=True)
    assert fcntl.fcntl(writer.span.file, fcntl.F_GETFL) & os.O_DSYNC
