"""Triton code that the portable kernels, the Hopper kernels and the guards share."""
