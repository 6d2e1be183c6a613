"""The adapters and kernels, installed as attnhub.backends. Private."""
