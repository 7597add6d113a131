"""Frames, and one module for each file format."""
