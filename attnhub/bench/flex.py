"""Compiled FlexAttention with a prepared BlockMask, on its Triton kernels and on FlashAttention-4."""

import importlib
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from attnhub.bench.peers import Attend, refuse
from attnhub.call.errors import UnsupportedError
from attnhub.call.problem import Problem
from attnhub.functions.tracing import trace_mask
from attnhub.registry.workloads import Call

_BLOCK = 128
_ROWS_AT_ONCE = 8 * _BLOCK
_RECOMPILES = 256


def flex_on_fa4(problem: Problem, call: Call) -> Attend:
    importlib.import_module("flash_attn.cute")  # its absence would otherwise show only after seconds of tracing
    # A block's keys must be those of FlashAttention-4's tile.
    return flex(problem, call, {"BACKEND": "FLASH"}, _BLOCK if problem.dim <= 128 else 64)


def flex(problem: Problem, call: Call, options: Any = None, block_keys: int = _BLOCK) -> Attend:
    from torch.nn.attention import flex_attention as module

    refuse(problem, "dropout", "paged", "key_range", "mask", "FP8")
    q, k, v, keywords = call
    if not q.is_cuda:
        raise UnsupportedError("it is timed only on a GPU")
    if problem.call == "packed" and (not problem.equal_lengths or problem.alibi or problem.score_mod):
        raise UnsupportedError("it is timed on packed batches only for self-attention without ALiBi or score_mod")
    compiled: Callable[..., Any] = torch.compile(module.flex_attention, dynamic=False, fullgraph=True)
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
        """Only the tests that the call needs, since the kernel pays for each."""
        tests = [] if lengths is None else [j < lengths[b]]
        if left is not None:
            tests.append(ahead(b, i, j) >= -left)
        if right is not None:
            tests.append(ahead(b, i, j) <= right)
        if mask_mod is not None:
            tests.append(mask_mod(b, h, i, j))
        if document is not None:
            tests.append(document[i] == document[j])
        return reduce(operator.and_, tests)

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
    ignores_b, ignores_h = (True, True) if mask_mod is None else trace_mask(mask_mod, q.device)[1]
    shape = 1 if ignores_b and lengths is None else batch, 1 if ignores_h else problem.heads, seq_q, seq_k
    blocks = None if is_full else block_mask_in_parts(is_visible, shape, block_keys, q.device)

    @torch.set_grad_enabled(problem.grad)  # or a forward pass alone would write the LSE
    def attend() -> Tensor:
        out, extras = compiled(
            *((x if x.ndim == 4 else x[None]).transpose(1, 2) for x in (q, k, v)), modify, blocks, problem.scale,
            enable_gqa=problem.heads != problem.kv_heads, kernel_options=options,
            return_aux=module.AuxRequest(lse=sinks is not None),
        )  # fmt: skip
        if sinks is not None:
            out = out * torch.sigmoid(extras.lse - sinks[:, None])[..., None].to(out.dtype)
        return out.transpose(1, 2) if q.ndim == 4 else out.squeeze(0).transpose(0, 1)

    # Each workload compiles the same function again. Resetting the compiler would discard the other Flex's code.
    with torch.compiler.config.patch(recompile_limit=_RECOMPILES):  # type: ignore[attr-defined]
        attend()
    return attend


def block_mask_in_parts(
    keeps: Callable[..., Any], shape: tuple[int, int, int, int], block_keys: int, device: torch.device
) -> Any:
    """What `create_block_mask` gives. In one call it would need a compiler, or tens of bytes for each score."""
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    (batch, heads, seq_q, seq_k), size = shape, (_BLOCK, block_keys)

    def from_row(first: int) -> Any:
        rows = min(_ROWS_AT_ONCE, seq_q - first)
        return create_block_mask(lambda b, h, i, j: keeps(b, h, i + first, j), batch, heads, rows, seq_k, device, size)

    parts = [from_row(first) for first in range(0, seq_q, _ROWS_AT_ONCE)]
    lists: dict[str, Any] = {
        name: torch.cat([getattr(part, name) for part in parts], 2)
        for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
    }
    return BlockMask.from_kv_blocks(**lists, BLOCK_SIZE=size, mask_mod=keeps, seq_lengths=(seq_q, seq_k))
