"""`sdpa-cpu`: PyTorch's fused CPU kernel."""

import torch
from torch import Tensor

from attnhub.plugin import Backend, Forward, Found, Gradients, Problem, Tensors

from ..chunked.backend import Chunked
from ..support.additive import additive_scores, empty_rows, finite_lse
from ..support.large_lse import large_lse_bound, large_rows

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class SdpaCpu(Backend):
    def probe(self, device: torch.device) -> Found:
        return Found(torch.__version__)

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        scores = additive_scores(problem, tensors)
        q, k, v = map(_heads_first, tensors[:3])
        out, lse = _FORWARD(q, k, v, 0.0, problem.right == 0, attn_mask=scores, scale=problem.scale)
        # The kernel can take a row of NaN scores for an empty one, to which it gives an output and an LSE of 0.
        if not lse.all() and not (q.isfinite().all() and k.isfinite().all()):
            return Chunked().forward(problem, tensors)
        if scores is not None and problem.needs_lse:
            lse = lse.masked_fill(empty_rows(problem, scores), -torch.inf)
        return Forward(out.transpose(1, 2), lse)

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        lse, bound = finite_lse(saved.lse, problem), large_lse_bound(problem)
        if bound and large_rows(lse, bound).any():
            return Chunked().backward(problem, tensors, saved, d_out, d_lse)
        # The kernel adds up its gradients in the dtype of its inputs, so 16 bits would lose most of a long sum.
        wide, scores = lse.dtype, additive_scores(problem, tensors)
        gradients = _BACKWARD(
            *(_heads_first(x.to(wide)) for x in (d_out, *tensors[:3], saved.out)), lse, 0.0, problem.right == 0,
            attn_mask=None if scores is None else scores.to(wide), scale=problem.scale,
        )  # fmt: skip
        return Gradients(*(gradient.transpose(1, 2).to(problem.dtype) for gradient in gradients))


def _heads_first(x: Tensor) -> Tensor:
    # The raw operator hands strides to BLAS unchecked: rows must be contiguous and must not overlap.
    if x.stride(-1) != 1 or x.stride(1) < x.shape[-1]:
        x = x.clone(memory_format=torch.contiguous_format)
    return x.transpose(1, 2)
