"""blocking-copy: cudaMemcpy holds the host until the result is back."""

from workload import FIXED, Workload, compute, download, upload

work = Workload()
for x, y, block, stream in work:
    upload(block, x, stream)
    compute(block, stream)
    if FIXED:
        download(y, block, stream)
    else:
        block.data.copy_to_host(y.ctypes.data, y.nbytes)
work.finish()
