"""Portable Triton kernels: one source for NVIDIA and AMD, with tiles per target."""
