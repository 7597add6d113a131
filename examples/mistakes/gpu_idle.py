"""gpu-idle: the host prepares each chunk while the GPU has nothing to do."""

import cupy as cp
import cupyx
import numpy as np
from workload import FIXED, Workload, compute, download, upload

work = Workload()
prepared = iter(cupyx.empty_like_pinned(work.x))
cp.log1p(work.blocks[0], out=work.blocks[0])  # compiles it
for x, y, block, stream in work:
    if FIXED:
        upload(block, x, stream)
        with stream:
            cp.log1p(block, out=block)
    else:
        upload(block, np.log1p(x, out=next(prepared)), stream)
    compute(block, stream)
    download(y, block, stream)
work.finish(expected=np.log1p)
