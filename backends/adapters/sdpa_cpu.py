"""`sdpa-cpu`: PyTorch's fused CPU kernel."""

from collections.abc import Iterable

import torch
from torch import Tensor

from attnhub.call.check_tensors import statistics_dtype
from attnhub.plugin import Backend, CacheTensors, Forward, Found, Gradients, Problem, Tensors

from ..chunked.backend import Chunked
from ..support import cache
from ..support.additive import additive_scores, empty_rows, finite_lse
from ..support.large_lse import large_lse_bound, large_rows
from .blocks import Block, cached_blocks, packed_blocks

_FORWARD = torch._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class SdpaCpu(Backend):
    def probe(self, device: torch.device) -> Found:
        return Found(torch.__version__)

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        q, k, v = tensors.q, _heads_first(tensors.k), _heads_first(tensors.v)
        if problem.call == "packed":
            blocks = packed_blocks(problem, tensors, problem.dtype)
            out, lse = _forward_by_block(problem, q, ((b, k[:, :, b.keys], v[:, :, b.keys]) for b in blocks))
            result, scores = _as_results(problem, q, out, lse), None
        else:
            scores = additive_scores(problem, tensors)
            out, lse = _FORWARD(_heads_first(q), k, v, 0.0, problem.right == 0, attn_mask=scores, scale=problem.scale)
            result = Forward(out.transpose(1, 2), lse)
        # The kernel can take a row of NaN scores for an empty one, to which it gives an output and an LSE of 0.
        if not lse.all() and not (q.isfinite().all() and k.isfinite().all()):
            return Chunked().forward(problem, tensors)
        if scores is not None and problem.needs_lse:
            return Forward(result.out, lse.masked_fill(empty_rows(problem, scores), -torch.inf))
        return result

    def cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        q = cache.append(problem, tensors)
        counts = cache.key_counts(tensors) if problem.appends else tensors.cache_lengths
        out, lse = _forward_by_block(problem, q, cached_blocks(problem, tensors, counts))
        if not lse.all():  # as in `forward`
            return Chunked().cache(problem, tensors._replace(q=q, cache_lengths=counts, k_new=None, v_new=None))
        return _as_results(problem, q, out, lse)

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        lse, bound = finite_lse(saved.lse, problem), large_lse_bound(problem)
        if bound and large_rows(lse, bound).any():
            return Chunked().backward(problem, tensors, saved, d_out, d_lse)
        # The kernel adds up its gradients in the dtype of its inputs, so 16 bits would lose most of a long sum.
        wide = [_heads_first(x.to(lse.dtype)) for x in (d_out, *tensors[:3], saved.out)]
        if problem.call == "packed":
            gradients = _backward_by_block(problem, wide, lse[None], packed_blocks(problem, tensors, lse.dtype))
        else:
            scores = additive_scores(problem, tensors)
            mask = None if scores is None else scores.to(lse.dtype)
            gradients = _BACKWARD(*wide, lse, 0.0, problem.right == 0, attn_mask=mask, scale=problem.scale)
        pairs = zip(gradients, tensors[:3], strict=True)
        return Gradients(*(gradient.transpose(1, 2).to(problem.dtype).view(x.shape) for gradient, x in pairs))


def _forward_by_block(
    problem: Problem, q: Tensor, blocks: Iterable[tuple[Block, Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """The output (tokens, Hk, group, Dv) and the LSE (tokens, Hk, group). Blocks come in the order of their rows."""
    heads = problem.kv_heads, problem.heads // problem.kv_heads
    q = q.contiguous().view(problem.tokens_q, *heads, problem.dim)
    parts, end = [], 0
    for (rows, _, is_causal, mask), k, v in blocks:
        if rows.start > end:
            parts.append(_without_keys(problem, q[end : rows.start]))
        end = rows.stop
        if end - rows.start == 1:  # the heads of a group stand in for rows, so that the kernel reads their keys once
            parts.append(_FORWARD(q[rows], k, v, scale=problem.scale))
        else:
            own = q[None, rows].flatten(2, 3).transpose(1, 2)
            out, lse = _FORWARD(own, k, v, 0.0, is_causal, attn_mask=mask, scale=problem.scale)
            parts.append((out.transpose(1, 2).view(-1, *heads, problem.dim_v), lse.mT.view(-1, *heads)))
    if end < problem.tokens_q:
        parts.append(_without_keys(problem, q[end:]))
    outs, lses = zip(*parts, strict=True)
    return torch.cat(outs), torch.cat(lses)


def _without_keys(problem: Problem, q: Tensor) -> tuple[Tensor, Tensor]:
    rows = q.shape[:-1]
    return q.new_zeros((*rows, problem.dim_v)), q.new_full(rows, -torch.inf, dtype=statistics_dtype(q.dtype))


def _as_results(problem: Problem, q: Tensor, out: Tensor, lse: Tensor) -> Forward:
    rows = q.shape[:-1]
    return Forward(out.reshape(*rows, problem.dim_v), lse.reshape(rows).mT if problem.needs_lse else None)


def _backward_by_block(problem: Problem, wide: list[Tensor], lse: Tensor, blocks: Iterable[Block]) -> list[Tensor]:
    d_out, q, k, v, out = wide
    dq, dk, dv = gradients = [torch.zeros_like(x) for x in (q, k, v)]
    for rows, keys, is_causal, mask in blocks:
        parts = _BACKWARD(
            d_out[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows], lse[:, :, rows], 0.0,
            is_causal, attn_mask=mask, scale=problem.scale,
        )  # fmt: skip
        for total, part in zip((dq[:, :, rows], dk[:, :, keys], dv[:, :, keys]), parts, strict=True):
            total.add_(part)
    return gradients


def _heads_first(x: Tensor) -> Tensor:
    """(B, H, S, D). Packed tokens become a batch of one."""
    # The raw operator hands strides to BLAS unchecked: rows must be contiguous and must not overlap.
    if x.stride(-1) != 1 or min(x.stride(-3), x.stride(-2)) < x.shape[-1]:
        x = x.clone(memory_format=torch.contiguous_format)
    return (x if x.ndim == 4 else x[None]).transpose(1, 2)
