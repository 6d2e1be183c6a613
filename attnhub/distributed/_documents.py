"""The offsets of packed documents. They stay on the host, so checking and dividing them never waits for a GPU."""

from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from attnhub.call.check_scalars import integer, shown
from attnhub.call.errors import UnsupportedError

Offsets: TypeAlias = tuple[int, ...]


def read_offsets(cu_seqlens: Any, shard: int, size: int) -> Offsets:
    if isinstance(cu_seqlens, Tensor) and not cu_seqlens.is_cpu:
        raise ValueError(
            f"cu_seqlens is on {cu_seqlens.device}, where every layer would wait to read it. Keep it on the CPU, or "
            "call its tolist() once a batch"
        )
    listed = cu_seqlens.tolist() if isinstance(cu_seqlens, Tensor | np.ndarray) else cu_seqlens
    if not isinstance(listed, list | tuple):
        raise TypeError(f"cu_seqlens must be a list or a 1-D tensor of offsets, but is {shown(cu_seqlens)}")
    offsets = tuple(integer("each entry of cu_seqlens", offset) for offset in listed)
    # varlen_attention allows tokens outside the offsets. Here that would let the offsets of one shard pass.
    if not offsets or offsets[0] != 0 or offsets[-1] != shard * size:
        raise ValueError(
            f"cu_seqlens must run from 0 to {shard * size}, the tokens of all {size} ranks, but "
            + (f"runs from {offsets[0]} to {offsets[-1]}" if offsets else "is empty")
            + ". Pass the offsets of the whole batch, with any padding as a last document"
        )
    for start, stop in pairwise(offsets):
        if stop < start:
            raise ValueError(f"cu_seqlens must never fall, but goes from {start} to {stop}")
    return offsets


def longest(offsets: Offsets) -> int:
    return max((stop - start for start, stop in pairwise(offsets)), default=0)


def on_device(offsets: Offsets, device: torch.device) -> Tensor:
    is_gpu = device.type == "cuda"
    if is_gpu and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError("a CUDA graph cannot capture a call with cu_seqlens: its replays would not read it")
    return torch.tensor(offsets, dtype=torch.int32, device="cpu", pin_memory=is_gpu).to(device, non_blocking=True)
