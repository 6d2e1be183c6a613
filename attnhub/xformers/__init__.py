"""xformers' attention on any device: change `xformers` to `attnhub.xformers` in an import."""

from attnhub.xformers import ops

__version__ = "0.0.35"  # the release whose interface this is

__all__ = ["ops"]
