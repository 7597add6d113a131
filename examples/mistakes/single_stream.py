"""single-stream: every call is asynchronous, but one stream does one thing at a time."""

from workload import FIXED, Workload, compute, download, upload

work = Workload(streams=4 if FIXED else 1)
for x, y, block, stream in work:
    upload(block, x, stream)
    compute(block, stream)
    download(y, block, stream)
work.finish()
