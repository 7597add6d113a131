"""The source and the sinks of `map`, and the geometry of chunks, halos and tiles."""
