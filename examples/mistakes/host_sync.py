"""host-sync: the host waits for each chunk before it issues the next."""

from workload import FIXED, Workload, compute, download, upload

work = Workload()
for x, y, block, stream in work:
    upload(block, x, stream)
    compute(block, stream)
    download(y, block, stream)
    if not FIXED:
        stream.synchronize()
work.finish()
