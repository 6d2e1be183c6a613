"""Holding a backend to its capability record: the cases, an independent oracle, and the verdict. Private."""
