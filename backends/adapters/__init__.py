"""Third-party kernels, one a file."""
