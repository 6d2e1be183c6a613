"""Small chores around a third-party kernel take one Triton launch where Triton works, and several torch ops if not."""

import functools

import torch


@functools.cache
def triton_works(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    try:
        from .toolchain import require_triton

        require_triton(device)
    except Exception:
        return False
    return True
