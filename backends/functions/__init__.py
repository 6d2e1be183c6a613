"""Mask and score functions, for the portable kernels and the Hopper ones."""
