"""`sdpa-cpu`: PyTorch's fused CPU kernel."""

import torch
from torch import Tensor

from attnhub.plugin import Backend, Forward, Found, Gradients, Problem, Tensors

from .chunked.backend import Chunked, is_coarse
from .support.additive import additive_scores, empty_rows, finite_lse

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
        if tensors.bias is not None and saved.lse is not None and is_coarse(saved.lse).any():
            return Chunked().backward(problem, tensors, saved, d_out, d_lse)
        gradients = _BACKWARD(
            *map(_heads_first, (d_out, *tensors[:3], saved.out)), finite_lse(saved.lse, problem), 0.0,
            problem.right == 0, attn_mask=additive_scores(problem, tensors), scale=problem.scale,
        )  # fmt: skip
        return Gradients(*(gradient.transpose(1, 2) for gradient in gradients))


def _heads_first(x: Tensor) -> Tensor:
    # The raw operator hands strides to BLAS unchecked: rows must be contiguous and must not overlap.
    if x.stride(-1) != 1 or x.stride(1) < x.shape[-1]:
        x = x.clone(memory_format=torch.contiguous_format)
    return x.transpose(1, 2)
