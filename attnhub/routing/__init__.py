"""Choosing a backend for each pass of a call. Private."""
