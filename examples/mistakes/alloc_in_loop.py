"""alloc-in-loop: cudaFree waits for the whole device."""

import cupy as cp
from workload import FIXED, Workload, compute, download, upload

work = Workload()
cp.cuda.set_allocator(None)  # no pool: each array is a cudaMalloc and a cudaFree
for x, y, block, stream in work:
    if not FIXED:
        block = cp.empty_like(block)
    upload(block, x, stream)
    compute(block, stream)
    download(y, block, stream)
work.finish()
