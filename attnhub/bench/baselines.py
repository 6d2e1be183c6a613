"""What a user would run without attnhub: PyTorch's default SDPA, compiled FlexAttention, or flash-attn itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnhub.bench.direct import MODULES, direct, vllm_fa3
from attnhub.call.errors import UnsupportedError
from attnhub.call.problem import Problem
from attnhub.functions.tracing import trace_mask
from attnhub.integrations.redirection import pytorch_sdpa
from attnhub.registry.workloads import Call

Attend = Callable[[], Tensor]


def default_sdpa(problem: Problem, call: Call) -> Attend:
    _refuse(problem, "packed", "softcap", "sinks", "paged", "deterministic", "key_range", "mask_mod", "score_mod")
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


def flex(problem: Problem, call: Call) -> Attend:
    from torch.nn.attention import flex_attention as module

    _refuse(problem, "dropout", "paged", "key_range", "mask")
    q, k, v, keywords = call
    if not q.is_cuda:
        raise UnsupportedError("it is timed only on a GPU")
    if problem.call == "packed" and (not problem.equal_lengths or problem.alibi or problem.score_mod):
        raise UnsupportedError("it is timed on packed batches only for self-attention without ALiBi or score_mod")
    torch.compiler.reset()  # past a few recompiles it would quietly run unfused
    compiled: Callable[..., Any] = torch.compile(module.flex_attention, dynamic=False)
    batch, seq_q, seq_k = (1, len(q), len(k)) if q.ndim == 3 else (len(q), q.shape[1], k.shape[1])
    lengths = (
        keywords["cache_lengths"] + torch.zeros(batch, dtype=torch.int32, device=q.device)
        if problem.call == "cache"
        else None
    )
    document = None
    if problem.call == "packed":
        document = torch.searchsorted(keywords["cu_seqlens_q"], torch.arange(seq_q, device=q.device), right=True)
    left, right, softcap, shift = problem.left, problem.right, problem.softcap, seq_k - seq_q
    slopes = keywords["alibi_slopes"].expand(batch, -1) if problem.alibi else None
    bias, sinks = keywords.get("bias"), keywords.get("sinks")
    mask_mod, score_mod = keywords.get("mask"), keywords.get("score_mod")

    def ahead(b: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return j - i - (shift if lengths is None else lengths[b] - seq_q)

    def is_visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        visible = j < (seq_k if lengths is None else lengths[b])
        if left is not None:
            visible = visible & (ahead(b, i, j) >= -left)
        if right is not None:
            visible = visible & (ahead(b, i, j) <= right)
        if mask_mod is not None:
            visible = visible & mask_mod(b, h, i, j)
        return visible if document is None else visible & (document[i] == document[j])

    def modify(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if softcap:
            score = softcap * torch.tanh(score / softcap)
        if slopes is not None:
            score = score - slopes[b, h] * ahead(b, i, j).abs()
        if bias is not None:
            score = (
                score + bias[tuple(at if size > 1 else 0 for at, size in zip((b, h, i, j), bias.shape, strict=True))]
            )
        return score if score_mod is None else score_mod(score, b, h, i, j)

    is_full = left is right is document is mask_mod is None and (lengths is None or bool((lengths == seq_k).all()))
    ignores_b, ignores_h = (lengths is None, True) if mask_mod is None else trace_mask(mask_mod, q.device)[1]
    shape = None if ignores_b else batch, None if ignores_h else problem.heads, seq_q, seq_k
    blocks = None if is_full else module.create_block_mask(is_visible, *shape, q.device)

    def attend() -> Tensor:
        out, extras = compiled(
            *(x.view(batch, -1, *x.shape[-2:]).transpose(1, 2) for x in (q, k, v)), modify, blocks, problem.scale,
            enable_gqa=problem.heads != problem.kv_heads, return_aux=module.AuxRequest(lse=sinks is not None),
        )  # fmt: skip
        if sinks is not None:
            out = out * torch.sigmoid(extras.lse - sinks[:, None])[..., None].to(out.dtype)
        return out.transpose(1, 2) if q.ndim == 4 else out[0].transpose(0, 1)

    return attend


def _refuse(problem: Problem, *lacks: str) -> None:
    used = {
        "packed": problem.call == "packed" or problem.packed_queries, "softcap": problem.softcap,
        "sinks": problem.sinks, "paged": problem.page_size, "deterministic": problem.deterministic,
        "dropout": problem.dropout_p, "key_range": problem.key_range, "mask": problem.mask_shape,
        "append": problem.appends, "cache_starts": problem.cache_starts, "mask_mod": problem.block_mask,
        "score_mod": problem.score_mod, "FP8": problem.cache_dtype, "tree_mask": problem.tree_mask,
        "batch_invariant": problem.batch_invariant,
    }  # fmt: skip
    if found := [
        name for name in (*lacks, "append", "cache_starts", "FP8", "tree_mask", "batch_invariant") if used[name]
    ]:
        raise UnsupportedError(f"not timed with {found[0]}")


BASELINES: dict[str, Callable[[Problem, Call], Attend]] = {
    "torch-sdpa": default_sdpa,
    "torch-flex": flex,
    **{f"direct-{name}": partial(direct, name) for name in MODULES},
    "vllm-fa3": vllm_fa3,
}
