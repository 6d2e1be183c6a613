"""Holding a backend to its capability file: the cases, an independent oracle, and the verdict. Private."""
