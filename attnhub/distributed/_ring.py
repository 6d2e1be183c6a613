"""Ring attention: the queries stay, and the shards of keys and values visit each rank in turn."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnhub.call.check_tensors import statistics_dtype
from attnhub.call.inputs import CheckedCall, Options, Tensors
from attnhub.call.problem import Problem
from attnhub.distributed._agreement import agreement, compare_values
from attnhub.distributed._blocks import Block, Geometry, ring_steps
from attnhub.distributed._call import check_shards
from attnhub.distributed._documents import Offsets, longest, on_device
from attnhub.distributed._ranks import Group, Handover, Ranks, ranks_of
from attnhub.distributed._sharding import Order
from attnhub.plugin import Forward
from attnhub.runtime.plan import Plan
from attnhub.runtime.plan_cache import plan_for_checked


@torch.compiler.disable
def ring_attention(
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
    sinks: Tensor | None = None,
    key_range: Sequence[Tensor | None] | None = None,
    deterministic: bool | None = None,
    backend: str | None = None,
) -> Tensor:
    """This rank's part of `attention` over the whole sequence, in memory linear in its shard. Differentiable.

    Every rank of the group calls it, and later runs its backward pass. The other keywords are those of `attention`,
    and speak of positions in the whole sequence.

    Args:
        q: This rank's shard, (B, Sq / ranks, H, D).
        k: (B, Sk / ranks, Hk, D), where Hk divides H.
        v: (B, Sk / ranks, Hk, Dv).
        group: A process group, a 1-D DeviceMesh, or None for all ranks.
        order: How the sequence was split, as for `shard_sequence`. "zigzag" balances causal attention, and
            "striped" does so for packed documents too.
        cu_seqlens: For packed documents, their offsets in the whole batch, from 0 to the tokens of all ranks: a list
            or a CPU tensor. q, k, v and the output then have no B axis, as in `varlen_attention`.

    Returns:
        The output for this rank's queries, (B, Sq / ranks, H, Dv).

    Raises:
        ValueError, TypeError, UnsupportedError: On every rank, if any rank's call does, or if their calls differ.
    """
    ranks = ranks_of(group)
    with agreement("ring_attention", ranks, q) as terms:
        (_, tensors, options), documents = check_shards(
            terms, ranks, order, cu_seqlens, backend, q=q, k=k, v=v, causal=causal, scale=scale, window=window,
            softcap=softcap, sinks=sinks, key_range=key_range, deterministic=deterministic, return_lse="detached",
        )  # fmt: skip
        steps = _plan(tensors, options, order, documents, ranks)
    q = compare_values(tensors.q, tensors, ranks)
    out = _Ring.apply(ranks, steps, q, tensors.k, tensors.v, tensors.sinks, tensors.key_start, tensors.key_end)
    return out.squeeze(0) if documents else out


class _Call(NamedTuple):
    block: Block
    offsets: Sequence[Tensor]  # the block's, on the device
    plan: Plan
    problem: Problem


def _plan(
    tensors: Tensors, options: Options, order: Order, documents: Offsets | None, ranks: Ranks
) -> list[list[_Call]]:
    """The calls of each step. Raises if no backend serves one, so that this happens before anything is sent."""
    q, k, v = (x.detach() for x in tensors[:3])
    bounds = tensors.key_start, tensors.key_end
    hides_keys = any(bound is not None for bound in bounds)
    window = options["left"], options["right"]
    geometry = Geometry(order, ranks.size, q.shape[1], k.shape[1], *window, hides_keys, documents)

    def call_of(block: Block) -> _Call:
        own = options | {"left": block.left, "right": block.right, "sinks_grad": False, "partial_keys": True}
        own["max_seqlen_q"], own["max_seqlen_k"] = map(longest, block.offsets) if block.offsets else (None, None)
        # Equal offsets become one tensor, which admits more backends.
        copies = {side: on_device(side, q.device) for side in set(block.offsets or ())}
        offsets = [copies[side] for side in block.offsets or ()]
        operands = _operands(block._replace(first_key=0, stride=1), offsets, q, k, v, bounds)
        return _Call(block, offsets, *plan_for_checked(CheckedCall("packed" if offsets else "dense", operands, own)))

    return [[call_of(block) for block in blocks] for blocks in ring_steps(geometry, ranks.rank)]


def _operands(
    block: Block, offsets: Sequence[Tensor], q: Tensor, k: Tensor, v: Tensor, bounds: Sequence[Tensor | None]
) -> Tensors:
    q, k, v = q[block.batch, block.queries], k[block.batch, block.keys], v[block.batch, block.keys]
    if offsets:
        return Tensors(q, k, v, cu_seqlens_q=offsets[0], cu_seqlens_k=offsets[1])
    if block.first_key or block.stride > 1:  # count the block's keys before each bound
        bounds = [x if x is None else -((block.first_key - x.clamp(min=0)) // block.stride) for x in bounds]
    return Tensors(q, k, v, key_start=bounds[0], key_end=bounds[1])


def _visiting(k: Tensor, v: Tensor, ranks: Ranks) -> Iterator[list[Tensor]]:
    """The keys and values of each step. The next step's are in transit while the caller works on these."""
    held = [k, v]
    for _ in range(ranks.size - 1):
        handover = Handover(held, ranks)
        yield held
        held = handover.wait()
    yield held


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ranks: Ranks, steps: list[list[_Call]], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None,
        *bounds: Tensor | None,
    ) -> Tensor:  # fmt: skip
        batch, tokens, heads, _ = q.shape
        out = q.new_zeros((batch, tokens, heads, v.shape[-1]), dtype=statistics_dtype(q.dtype))
        lse = out.new_full((batch, heads, tokens), -torch.inf)
        if sinks is not None:
            lse.copy_(sinks[:, None])
        ctx.ranks, ctx.steps = ranks, [[] for _ in steps]
        for calls, served, (keys, values) in zip(steps, ctx.steps, _visiting(k, v, ranks), strict=True):
            for block, offsets, plan, problem in calls:
                part, part_lse, _, plan = plan.forward(problem, _operands(block, offsets, q, keys, values, bounds))
                rows = block.queries
                _merge_into(out[block.batch, rows], lse[block.batch, :, rows], Forward(part, part_lse))
                served.append(_Call(block, offsets, plan, problem))
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse, sinks, *bounds)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        """Given the whole row's output and LSE, a kernel's ordinary backward pass yields one block's exact share."""
        if torch.is_grad_enabled():
            raise NotImplementedError("ring_attention has no second derivative, so it refuses create_graph=True")
        q, k, v, out, lse, sinks, *bounds = ctx.saved_tensors
        dq, *sums = (x.new_zeros(x.shape, dtype=lse.dtype) for x in (q, k, v))
        handover = None
        for served, (keys, values) in zip(ctx.steps, _visiting(k, v, ctx.ranks), strict=True):
            shares = []
            for block, offsets, plan, problem in served:
                batch, rows = block.batch, block.queries
                saved = Forward(out[batch, rows].contiguous(), lse[batch, :, rows].contiguous())
                operands = _operands(block, offsets, q, keys, values, bounds)
                gradients = plan.backward(problem, operands, saved, d_out[batch, rows], None)
                dq[batch, rows].add_(gradients.q)
                shares.append((block.keys, gradients.k, gradients.v))
            # A shard's gradients follow it one step behind, so they too travel during the work above.
            dk, dv = sums if handover is None else handover.wait()
            for columns, dk_share, dv_share in shares:
                dk[:, columns].add_(dk_share)
                dv[:, columns].add_(dv_share)
            handover, sums = Handover((dk, dv), ctx.ranks, first_tag=2), []
        assert handover is not None
        d_sinks = _sinks_gradient(sinks, out, lse, d_out) if ctx.needs_input_grad[5] else None
        return None, None, *(x.to(q.dtype) for x in (dq, *handover.wait())), d_sinks, None, None


def _merge_into(out: Tensor, lse: Tensor, part: Forward) -> None:
    """`attnhub.merge`, in place."""
    assert part.lse is not None
    lse.copy_(torch.logaddexp(lse, part.lse))
    share = (part.lse - lse).exp_().masked_fill_(lse == -torch.inf, 0)
    out.lerp_(part.out.to(out.dtype), share.mT[..., None])


def _sinks_gradient(sinks: Tensor, out: Tensor, lse: Tensor, d_out: Tensor) -> Tensor:
    weights = (sinks[:, None] - lse).exp_().masked_fill_(lse == -torch.inf, 0)
    return -(weights * (out.to(lse.dtype) * d_out).sum(-1).mT).sum((0, 2))
