"""Turning what a caller passed into a checked call, or into one clear error."""
