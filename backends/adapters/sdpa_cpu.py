"""`sdpa-cpu`: PyTorch's fused CPU kernel."""

from collections.abc import Iterable

import torch
from torch import Tensor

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
        q, k, v = map(_heads_first, tensors[:3])
        if problem.call == "packed":
            blocks = packed_blocks(problem, tensors, problem.dtype)
            out, lse = _forward_by_block(problem, q, ((b, k[:, :, b.keys], v[:, :, b.keys]) for b in blocks))
            scores = None
        else:
            scores = additive_scores(problem, tensors)
            out, lse = _FORWARD(q, k, v, 0.0, problem.right == 0, attn_mask=scores, scale=problem.scale)
            out = out.transpose(1, 2)
        # The kernel can take a row of NaN scores for an empty one, to which it gives an output and an LSE of 0.
        if not lse.all() and not (q.isfinite().all() and k.isfinite().all()):
            return Chunked().forward(problem, tensors)
        if scores is not None and problem.needs_lse:
            lse = lse.masked_fill(empty_rows(problem, scores), -torch.inf)
        return Forward(out, lse)

    def cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        q, counts = cache.append(problem, tensors), cache.key_counts(tensors)
        blocks = cached_blocks(problem, tensors, counts)
        out, lse = _forward_by_block(problem, _heads_first(q.flatten(0, -3)), blocks)
        if not lse.all():  # as in `forward`
            return Chunked().cache(problem, tensors._replace(q=q, cache_lengths=counts, k_new=None, v_new=None))
        if problem.packed_queries:
            return Forward(out, lse)
        return Forward(out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1))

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
    """The output (tokens, H, Dv) and the LSE (H, tokens)."""
    out = q.new_zeros((problem.tokens_q, problem.heads, problem.dim_v))
    lse = q.new_full((problem.heads, problem.tokens_q), -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    # For a single query, the heads of a group stand in for rows, so that the kernel reads their keys once.
    q_groups, out_groups, lse_groups = (
        x.unflatten(1, (problem.kv_heads, -1)) for x in (q[0].transpose(0, 1), out, lse.T)
    )
    heads_first = out.transpose(0, 1)
    for (rows, _, is_causal, mask), k, v in blocks:
        if rows.stop - rows.start == 1:
            out_groups[rows], lse_groups[rows] = _FORWARD(q_groups[rows], k, v, scale=problem.scale)
        else:
            results = _FORWARD(q[:, :, rows], k, v, 0.0, is_causal, attn_mask=mask, scale=problem.scale)
            heads_first[:, rows], lse[:, rows] = results
    return out, lse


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
