"""Small chores round a third-party kernel take one Triton launch where Triton works, and several torch ops if not."""

import functools

import torch

from attnhub.plugin import Backend


@functools.cache
def triton_works(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    try:
        from ..triton.backend import TritonCuda
        from ..triton.tail import clear_tail

        backend: Backend = TritonCuda()
        backend.probe(device)
        clear_tail(torch.empty(1, 1, 8, device=device), torch.zeros(1, dtype=torch.int32, device=device), 0.0)
    except Exception:
        return False
    return True
