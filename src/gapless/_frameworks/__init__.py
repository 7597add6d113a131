"""One adapter for each array framework, imported on first use."""
