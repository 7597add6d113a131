"""Past one GPU: Dask schedules runs of chunks, and each worker runs a line of its own."""
