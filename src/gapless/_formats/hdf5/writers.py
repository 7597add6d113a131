"""Other programs that write an HDF5 file, where HDF5's locks are off or do not work."""

import fcntl
import signal
from pathlib import Path

from gapless._formats.hdf5.files import is_marked_open


def require_no_writer(path: Path) -> None:
    """A killed writer leaves its mark too, and its file may well be fine."""
    # guard: writer-without-a-lock-is-seen
    if is_marked_open(path) and not _is_surely_closed(path):
        raise ValueError(
            f"{path} is being written by another program, or its writer was killed. Close it "
            "there, or its changes would be lost. If the writer is gone, run h5clear -s on the "
            "file, or open it for writing and close it."
        )


def _is_surely_closed(path: Path) -> bool:
    """Linux lends a file to its owner only while no process has it open for writing."""
    with path.open("rb") as file:
        try:
            # A writer that comes just now is announced by a signal. SIGIO would kill the process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError:
            return False
    return True
