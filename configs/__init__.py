"""Data files: capability files, GPUs, defects, routes, tiles and the benchmark suite."""
