"""Hooks for other libraries. Their public names are exported from `attnhub`."""
