"""Small chores round a third-party kernel take one Triton launch where Triton works, and several torch ops if not."""

import functools

import torch


@functools.cache
def triton_works(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    try:
        from ..triton.backend import TritonCuda

        TritonCuda().probe(device)
    except Exception:
        return False
    return True
