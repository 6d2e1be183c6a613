"""What a user would run without attnhub: PyTorch's default SDPA, compiled FlexAttention, flash-attn or vLLM."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnhub.bench.direct import MODULES, direct
from attnhub.bench.flex import flex, flex_on_fa4
from attnhub.bench.peers import Attend, Settings, refuse
from attnhub.bench.vllm_kernels import flashmla, vllm_fa3
from attnhub.call.errors import UnsupportedError
from attnhub.call.problem import Problem
from attnhub.integrations.redirection import pytorch_sdpa
from attnhub.registry.workloads import Call


def default_sdpa(problem: Problem, call: Call) -> Attend:
    refuse(problem, "packed", "softcap", "sinks", "paged", "deterministic", "key_range", "mask_mod", "score_mod", "FP8")
    q, k, v, keywords = call
    if problem.call == "cache":
        lengths = torch.as_tensor(keywords["cache_lengths"]).unique().tolist()
        if len(lengths) > 1:
            raise UnsupportedError("it has no per-sequence lengths")
        k, v = k[:, : lengths[0]], v[:, : lengths[0]]
    is_causal = (problem.left, problem.right) == (None, 0) and problem.equal_lengths
    fixed = None
    if (
        problem.alibi
        or problem.bias_shape
        or problem.mask_shape
        or not (is_causal or problem.left is problem.right is None)
    ):
        fixed, is_causal = _dense_scores(problem, keywords, q, k.shape[1]), False
    bias, sdpa = keywords.get("bias"), pytorch_sdpa()

    def attend() -> Tensor:
        scores = fixed if bias is None else bias if fixed is None else bias + fixed
        return sdpa(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scores, problem.dropout_p, is_causal,
            scale=problem.scale, enable_gqa=problem.heads != problem.kv_heads,
        ).transpose(1, 2)  # fmt: skip

    return attend


def _dense_scores(problem: Problem, keywords: dict[str, Any], q: Tensor, keys: int) -> Tensor | None:
    if not (problem.alibi or problem.mask_shape) and problem.left is problem.right is None:
        return None
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - problem.seq_q, keys, device=q.device)[:, None]
    scores = q.new_zeros(1, 1, *ahead.shape)
    if problem.alibi:
        scores = (-keywords["alibi_slopes"].view(-1, problem.heads, 1, 1) * ahead.abs()).to(q.dtype)
    if problem.left is not None:
        scores = scores.masked_fill(ahead < -problem.left, -torch.inf)
    if problem.right is not None:
        scores = scores.masked_fill(ahead > problem.right, -torch.inf)
    return scores.masked_fill(~keywords["mask"], -torch.inf) if problem.mask_shape else scores


BASELINES: dict[str, Callable[[Problem, Call], Attend | Settings]] = {
    "torch-sdpa": default_sdpa,
    "torch-flex": flex,
    "torch-flex-fa4": flex_on_fa4,
    **{f"direct-{name}": partial(direct, name) for name in MODULES},
    "vllm-fa3": vllm_fa3,
    "flashmla": flashmla,
}
