"""The folder that `attnhub run` puts on PYTHONPATH. Every module here becomes importable by its bare name."""
