"""Measured times, one table per GPU architecture, as `attnhub tune` writes them."""
