"""Data files: capability records, GPUs, defects, routes, tiles and the benchmark suite."""
