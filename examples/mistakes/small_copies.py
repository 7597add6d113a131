"""small-copies: a chunk goes up a row at a time, and each call costs more than its bytes."""

from workload import FIXED, Workload, compute, download, upload

ROWS = 128

work = Workload(chunks=8, length=1 << 19)
for x, y, block, stream in work:
    if FIXED:
        upload(block, x, stream)
    else:
        size, address = x.nbytes // ROWS, x.ctypes.data
        for offset in range(0, x.nbytes, size):
            (block.data + offset).copy_from_host_async(address + offset, size, stream)
    compute(block, stream)
    download(y, block, stream)
work.finish()
