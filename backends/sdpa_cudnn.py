"""`sdpa-cudnn`: cuDNN's fused attention, through PyTorch."""

import torch
from torch import Tensor

from attnhub.plugin import Backend, Forward, Found, Gradients, Problem, Tensors

from .support.additive import additive_scores, empty_rows, finite_lse
from .support.layout import aligned, packed_tight

_FORWARD = torch.ops.aten._scaled_dot_product_cudnn_attention.default
_BACKWARD = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default


class SdpaCudnn(Backend):
    def probe(self, device: torch.device) -> Found:
        version = torch.backends.cudnn.version()
        if not version or version < 90501:
            raise RuntimeError(f"it needs cuDNN 9.5.1 or newer, but torch has {version}")
        return Found(f"{version // 10000}.{version // 100 % 100}.{version % 100}")

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        scores = additive_scores(problem, tensors)
        out, lse, _, _, _, _, seed, offset, _ = _FORWARD(
            *_operands(tensors), _with_query_axis(scores, problem), problem.needs_lse, problem.dropout_p,
            problem.right == 0, scale=problem.scale,
        )  # fmt: skip
        lse = lse.view(problem.batch, problem.heads, problem.seq_q) if problem.needs_lse else None
        if scores is not None:
            empty = empty_rows(problem, scores)
            out.masked_fill_(empty[..., None], 0)
            lse = None if lse is None else lse.masked_fill_(empty, -torch.inf)
        return Forward(out.transpose(1, 2), lse, (seed, offset) if problem.dropout_p else ())

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        seed, offset = saved.rng_state or (d_out.new_empty((), dtype=torch.int64),) * 2
        gradients = _BACKWARD(
            packed_tight(d_out).transpose(1, 2), *_operands(tensors), saved.out.transpose(1, 2),
            finite_lse(saved.lse, problem)[..., None], seed, offset,
            _with_query_axis(additive_scores(problem, tensors), problem), None, None, problem.seq_q, problem.seq_k,
            problem.dropout_p, problem.right == 0, scale=problem.scale,
        )  # fmt: skip
        return Gradients(*(gradient.transpose(1, 2) for gradient in gradients))


def _operands(tensors: Tensors) -> tuple[Tensor, Tensor, Tensor]:
    # The output takes q's layout, and torch's plan cache ignores the output's strides: so q has only one layout.
    q, k, v = packed_tight(tensors.q), aligned(tensors.k), aligned(tensors.v)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _with_query_axis(scores: Tensor | None, problem: Problem) -> Tensor | None:
    return None if scores is None else scores.expand(-1, -1, problem.seq_q, -1)
