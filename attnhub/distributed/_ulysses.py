"""Ulysses attention: the ranks trade a part of the tokens for a part of the heads, attend, and trade back."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnhub.api.attention import attention
from attnhub.call.check_calls import check_keywords, describe
from attnhub.call.inputs import CheckedCall, Tensors
from attnhub.distributed._agreement import agreement, compare_values, terms_of
from attnhub.distributed._ranks import Group, Ranks, all_to_all, ranks_of
from attnhub.distributed._sharding import Order, check_shard, join, split
from attnhub.registry.targets import target_of
from attnhub.routing.backend_scope import choice_in_force
from attnhub.routing.router import Router


@torch.compiler.disable
def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: Group = None,
    *,
    order: Order,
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
        _, tensors, options = check_keywords(
            "dense", choice_in_force(backend), q=q, k=k, v=v, causal=causal, scale=scale, window=window,
            softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks, key_range=key_range,
            deterministic=deterministic,
        )  # fmt: skip
        terms |= terms_of(tensors, options) | {"order": order}
        check_shard("q", q.shape[1], order)
        check_shard("k", k.shape[1], order)
        outgoing = [_by_head_group(x, ranks.size) for x in _with_divisible_heads(tensors, ranks.size)]
        own = tensors._replace(
            sinks=_own_heads(tensors.sinks, ranks), alibi_slopes=_own_heads(tensors.alibi_slopes, ranks)
        )
        # A rank that no backend serves must say so now, while the others still listen.
        q, k, v = map(_shaped_as_joined, outgoing)
        problem = describe(CheckedCall("dense", own._replace(q=q, k=k, v=v), options))
        Router(problem, target_of(tensors.q.device), options["choice"], {}).route()
    outgoing[0] = compare_values(outgoing[0], tensors, ranks)
    q, k, v = (join(shards, order, 1) for shards in all_to_all(ranks, *outgoing))
    out = attention(
        q, k, v, causal=causal, scale=scale, window=window, softcap=softcap, alibi_slopes=own.alibi_slopes,
        sinks=own.sinks, key_range=(own.key_start, own.key_end), deterministic=deterministic, backend=backend,
    )  # fmt: skip
    (head_groups,) = all_to_all(ranks, split(out, ranks.size, order, 1))
    return head_groups.movedim(0, 2).flatten(2, 3).contiguous()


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
