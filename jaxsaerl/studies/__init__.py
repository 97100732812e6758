"""Grids of runs, from a file or by name."""
