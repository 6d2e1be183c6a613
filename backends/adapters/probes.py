"""Tiny calls that tell a working install from one that only imports."""

from typing import Any

import torch

from attnhub.call.arguments import DEFAULT_OPTIONS
from attnhub.call.check_calls import describe
from attnhub.call.check_values import is_capturing
from attnhub.call.errors import summarize
from attnhub.call.inputs import CheckedCall
from attnhub.plugin import Backend, CacheTensors, Forward, Tensors

from ..chunked.backend import Chunked

_PLAIN = DEFAULT_OPTIONS | {"returns_lse": True, "max_seqlen_q": 16, "max_seqlen_k": 16}
# Of the largest true value. Far above rounding, so that a miss means a fault; `attnhub verify` is strict.
_TOLERANCE = {torch.bfloat16: 2**-4, torch.float16: 2**-6, torch.float32: 2**-8}
_KEYS = 150  # more than one tile, and no multiple of any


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


def require_right_results(backend: Backend, device: torch.device, backward: bool, dim: int = 64) -> None:
    """For a build that is not the one that the adapter was written against."""
    if fault := fault_of(backend, device, torch.bfloat16, backward, causal=True, lse=True, dim=dim):
        raise RuntimeError(fault)


def fault_of(
    backend: Backend, device: torch.device, dtype: torch.dtype, backward: bool = False, queries: int = _KEYS,
    causal: bool = False, masked: bool = False, lse: bool = False, dim: int = 64,
) -> str | None:  # fmt: skip
    """How a small call with grouped heads differs from the fallback's on the CPU, if it does. Waits for the GPU."""
    if is_capturing(device):
        raise RuntimeError("it was first needed during a graph capture, where its results cannot be checked")
    generator = torch.Generator().manual_seed(0)
    q, d_out, k, v = (
        torch.randn((2, *shape, dim), generator=generator, dtype=torch.float32, device="cpu").to(dtype)
        for shape in ((queries, 4), (queries, 4), (_KEYS, 2), (_KEYS, 2))
    )
    # Some rows see their first key only after whole tiles of hidden ones, and the last sees none.
    mask = torch.ones((1, 1, queries, _KEYS), dtype=torch.bool, device="cpu").triu(1) if masked else None
    options = DEFAULT_OPTIONS | {"returns_lse": backward or lse, "right": 0 if causal else None, "scale": 0.2}

    def results(backend: Backend, device: torch.device | str, dtype: torch.dtype) -> dict[str, Any]:
        tensors = Tensors(*(x.to(device, dtype) for x in (q, k, v)))
        tensors = tensors if mask is None else tensors._replace(mask=mask.to(device))
        problem = describe(CheckedCall("dense", tensors, options))
        out, own_lse, _ = backend.forward(problem, tensors)
        found = {"output": out} | ({"LSE": own_lse} if problem.needs_lse and own_lse is not None else {})
        if backward and own_lse is not None:
            saved = Forward(out.contiguous(), own_lse.contiguous())
            dq, dk, dv, _, _ = backend.backward(problem, tensors, saved, d_out.to(device, dtype), None)
            found |= {"gradient of q": dq, "gradient of k": dk, "gradient of v": dv}
        return found

    try:
        found = {name: x.cpu().float() for name, x in results(backend, device, dtype).items()}
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError) as error:  # MPS refuses a dtype with the latter
        return f"a trial call raised {summarize(error)}"
    for name, truth in results(Chunked(), "cpu", torch.float32).items():
        allowed = _TOLERANCE[dtype] * float(truth.nan_to_num(neginf=0).abs().max())
        if name not in found or not torch.allclose(found[name], truth, rtol=0, atol=allowed):
            return f"a trial call gave a wrong {name}"
    return None
