"""The fallback: attention in plain PyTorch, block by block."""
