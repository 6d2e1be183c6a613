"""Searching for the portable kernels' tiles, and building kernels ahead. No call ever comes here."""
