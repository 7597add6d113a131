"""default-stream: a kernel that names no stream waits for every stream, and they for it."""

import cupy as cp
from workload import FIXED, Workload, compute, download, upload

work = Workload()
for x, y, block, stream in work:
    upload(block, x, stream)
    compute(block, stream if FIXED else cp.cuda.Stream.null)
    download(y, block, stream)
work.finish()
