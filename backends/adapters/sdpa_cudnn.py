"""`sdpa-cudnn`: cuDNN's fused attention, through PyTorch."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attnhub.plugin import Backend, Forward, Found, Gradients, Problem, Tensors

from ..support.additive import additive_scores, empty_rows, finite_lse
from ..support.layout import aligned, packed_tight

_FORWARD = torch.ops.aten._scaled_dot_product_cudnn_attention.default
_BACKWARD = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default


class SdpaCudnn(Backend):
    def probe(self, device: torch.device) -> Found:
        version = torch.backends.cudnn.version()
        if not version or version < 90501:
            raise RuntimeError(f"it needs cuDNN 9.5.1 or newer, but torch has {version}")
        return Found(f"{version // 10000}.{version // 100 % 100}.{version % 100}", list(_gaps(version)))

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
        operands, scores = _operands(tensors), additive_scores(problem, tensors)
        lse = finite_lse(saved.lse, problem)[..., None]
        if _avoids_recompiles(lse.device) and scores is None and all(map(_is_sequence_major, operands)):
            lse = lse.new_empty((problem.batch, problem.seq_q, problem.heads, 1)).transpose(1, 2).copy_(lse)
        gradients = _BACKWARD(
            packed_tight(d_out).transpose(1, 2), *operands, saved.out.transpose(1, 2), lse, seed, offset,
            _with_query_axis(scores, problem), None, None, problem.seq_q, problem.seq_k, problem.dropout_p,
            problem.right == 0, scale=problem.scale,
        )  # fmt: skip
        return Gradients(*(gradient.transpose(1, 2) for gradient in gradients))


def _gaps(version: int) -> Iterator[dict[str, Any]]:
    """Head dims above 128 came to each architecture in another release."""
    wide = {"min": 129}
    for architecture, release in ("sm_90", 10), ("sm_10?", 11):
        if version < 90000 + 100 * release:
            because = f"head dims above 128 need cuDNN 9.{release}"
            yield {"architectures": [architecture], "sizes": {"widest_dim": wide}, "because": because}
    if version < 92300:
        because = "head dims above 128, other than 192 with 128, need cuDNN 9.23"
        for sizes in (
            {"value_dim": wide},
            {"head_dim": wide, "value_dim": {"max": 127}},
            {"head_dim": wide | {"not_multiple_of": 192}},
        ):
            yield {"architectures": ["sm_10?"], "sizes": sizes, "because": because}


@functools.cache
def _avoids_recompiles(device: torch.device) -> bool:
    """Whether TORCH_CUDNN_SDPA_AVOID_RECOMPILE is in force, under which torch lays the LSE out as (B, S, H).

    torch reads the variable once, at its first cuDNN attention call, so only such a call shows what it read.
    """
    x = torch.zeros((1, 128, 2, 64), dtype=torch.bfloat16, device=device).transpose(1, 2)
    return not _FORWARD(x, x, x, None, True)[1].is_contiguous()


def _is_sequence_major(x: Tensor) -> bool:
    return x.transpose(1, 2).is_contiguous()


def _operands(tensors: Tensors) -> tuple[Tensor, Tensor, Tensor]:
    # The output takes q's layout, and torch's plan cache ignores the output's strides: so q has only one layout.
    q, k, v = packed_tight(tensors.q), aligned(tensors.k), aligned(tensors.v)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _with_query_axis(scores: Tensor | None, problem: Problem) -> Tensor | None:
    return None if scores is None else scores.expand(-1, -1, problem.seq_q, -1)
