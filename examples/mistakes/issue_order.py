"""issue-order: with one hardware queue, ready work waits behind another stream's."""

import os
import sys

# Old cards have one queue. This makes a new one behave like them.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
os.environ["CUDA_DEVICE_MAX_COPY_CONNECTIONS"] = "1"

from workload import Workload, compute, download, upload

work = Workload(streams=24)
if "--fixed" in sys.argv:
    chunks = list(work)
    for x, _, block, stream in chunks:
        upload(block, x, stream)
    for _, _, block, stream in chunks:
        compute(block, stream)
    for _, y, block, stream in chunks:
        download(y, block, stream)
else:
    for x, y, block, stream in work:
        upload(block, x, stream)
        compute(block, stream)
        download(y, block, stream)
work.finish()
