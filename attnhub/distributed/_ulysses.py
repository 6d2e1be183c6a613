"""Ulysses attention: the ranks trade a part of the tokens for a part of the heads, attend, and trade back."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnhub.api.attention import attention, varlen_attention
from attnhub.call.check_calls import describe
from attnhub.call.inputs import CheckedCall, Tensors
from attnhub.distributed._agreement import agreement, compare_values
from attnhub.distributed._call import check_shards
from attnhub.distributed._ranks import Group, Ranks, all_to_all, ranks_of
from attnhub.distributed._sharding import Order, join, split
from attnhub.registry.targets import target_of
from attnhub.routing.router import Router


@torch.compiler.disable
def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: Group = None,
    *,
    order: Order,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    key_range: Sequence[Tensor | None] | None = None,
    deterministic: bool | None = None,
    backend: str | None = None,
) -> Tensor:
    """This rank's part of `attention` over the whole sequence, with each rank computing some of the heads.

    The arguments are those of `ring_attention`, and `alibi_slopes`. The number of ranks must divide H.
    """
    ranks = ranks_of(group)
    with agreement("ulysses_attention", ranks, q) as terms:
        (kind, tensors, options), documents = check_shards(
            terms, ranks, order, cu_seqlens, backend, q=q, k=k, v=v, causal=causal, scale=scale, window=window,
            softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks, key_range=key_range, deterministic=deterministic,
        )  # fmt: skip
        outgoing = [_by_head_group(x, ranks.size) for x in _with_divisible_heads(tensors, ranks.size)]
        own = tensors._replace(
            sinks=_own_heads(tensors.sinks, ranks), alibi_slopes=_own_heads(tensors.alibi_slopes, ranks)
        )
        # A rank that no backend serves must say so now, while the others still listen.
        q, k, v = (x[0] if documents else x for x in map(_shaped_as_joined, outgoing))
        problem = describe(CheckedCall(kind, own._replace(q=q, k=k, v=v), options))
        Router(problem, target_of(tensors.q.device), options["choice"], {}).route()
    outgoing[0] = compare_values(outgoing[0], tensors, ranks)
    q, k, v = (join(shards, order, 1) for shards in all_to_all(ranks, *outgoing))
    keywords: dict[str, Any] = {
        "causal": causal, "scale": scale, "window": window, "softcap": softcap, "alibi_slopes": own.alibi_slopes,
        "sinks": own.sinks, "deterministic": deterministic, "backend": backend,
    }  # fmt: skip
    if documents:
        offsets, bound = own.cu_seqlens_q, options["max_seqlen_q"]
        out = varlen_attention(q.squeeze(0), k.squeeze(0), v.squeeze(0), offsets, offsets, bound, bound, **keywords)
        out = out[None]
    else:
        out = attention(q, k, v, key_range=(own.key_start, own.key_end), **keywords)
    (head_groups,) = all_to_all(ranks, split(out, ranks.size, order, 1))
    out = head_groups.movedim(0, 2).flatten(2, 3).contiguous()
    return out.squeeze(0) if documents else out


def _with_divisible_heads(tensors: Tensors, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, with key/value heads repeated no more than it takes to give all ranks the same number."""
    q, k, v = tensors[:3]
    if q.shape[2] % size:
        raise ValueError(f"the {size} ranks must divide the {q.shape[2]} heads of q. ring_attention takes any number")
    repeats = size // math.gcd(k.shape[2], size)
    return (q, k, v) if repeats == 1 else (q, k.repeat_interleave(repeats, 2), v.repeat_interleave(repeats, 2))


def _by_head_group(x: Tensor, size: int) -> Tensor:
    return x.unflatten(2, (size, x.shape[2] // size)).movedim(2, 0)


def _own_heads(x: Tensor | None, ranks: Ranks) -> Tensor | None:
    return None if x is None else x.tensor_split(ranks.size, -1)[ranks.rank].contiguous()


def _shaped_as_joined(shards: Tensor) -> Tensor:
    size, batch, tokens, heads, dim = shards.shape
    return torch.empty((batch, size * tokens, heads, dim), dtype=shards.dtype, device="meta")
