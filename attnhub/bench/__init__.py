"""Timing backends side by side. Private: `attnhub.benchmark` and `attnhub bench` are the ways in."""
