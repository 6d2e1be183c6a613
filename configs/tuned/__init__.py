"""Tiles that `attnhub tune` found, a file for each GPU model."""
