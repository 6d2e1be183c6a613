"""Tiny calls that tell a working install from one that only imports."""

from typing import Any

import torch

from attnhub.call.arguments import DEFAULT_OPTIONS
from attnhub.call.check_calls import describe
from attnhub.call.inputs import CheckedCall
from attnhub.plugin import Backend, CacheTensors, Tensors

_PLAIN = DEFAULT_OPTIONS | {"returns_lse": True, "max_seqlen_q": 16, "max_seqlen_k": 16}


def try_call(
    backend: Backend, device: torch.device, backward: bool = False, dtype: torch.dtype = torch.float16, dim: int = 64,
    dim_v: int | None = None, packed: bool = False, **options: Any,
) -> None:  # fmt: skip
    shape = (16, 2) if packed else (1, 16, 2)
    q, v = (torch.zeros((*shape, width), dtype=dtype, device=device) for width in (dim, dim_v or dim))
    offsets = torch.arange(0, 17, 16, dtype=torch.int32, device=device) if packed else None
    tensors = Tensors(q, q, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    problem = describe(CheckedCall("packed" if packed else "dense", tensors, _PLAIN | options))
    saved = backend.forward(problem, tensors)
    if backward:
        backend.backward(problem, tensors, saved, saved.out, None)


def try_both_passes(backend: Backend, device: torch.device) -> None:
    try_call(backend, device, backward=True)


def try_cache_call(backend: Backend, device: torch.device, dtype: torch.dtype, dim: int, paged: bool) -> None:
    cache = torch.zeros((1, 16, 2, dim), dtype=dtype, device=device)
    lengths = torch.ones(1, dtype=torch.int32, device=device)
    tensors = CacheTensors(cache[:, :1], cache, cache, lengths, page_table=lengths[None] - 1 if paged else None)
    backend.cache(describe(CheckedCall("cache", tensors, _PLAIN)), tensors)
