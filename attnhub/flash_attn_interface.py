"""FlashAttention-3's interface on any device. docs/migrating.md lists where it differs.

`pack_gqa`, `sm_margin` and `scheduler_metadata` are hints on speed, and have no effect. Neither has `num_splits`,
except that 1 makes a cache call on a GPU batch-invariant.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnhub.api.attention import attention, varlen_attention
from attnhub.call import check_tensors as check
from attnhub.call.errors import UnsupportedError
from attnhub.flash_attn import _arguments, _cache
from attnhub.integrations.errors import raising_runtime_errors

__all__ = ["flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


@raising_runtime_errors
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False,
    qv: Tensor | None = None, q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: Sequence[int] = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`attnhub.attention` for q (B, Sq, H, D) and k and v (B, Sk, Hk, D).

    With `return_attn_probs` it gives the output and the LSE (B, H, Sq).
    """
    _refuse(attention_chunk, qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    keywords = _arguments.scoring(softmax_scale, causal, window_size, softcap, None)
    with _arguments.keeping_half_precision(q, k, v):
        return attention(q, k, v, **keywords | _arguments.training(0.0, deterministic, return_attn_probs))


@raising_runtime_errors
def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False, q_descale: Tensor | None = None,
    k_descale: Tensor | None = None, v_descale: Tensor | None = None, window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, deterministic: bool = False, num_heads_q: int | None = None,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` for qkv (B, S, 3, H, D) or, with `num_heads_q`, (B, S, H + 2 * Hk, D)."""
    q, k, v = _arguments.split_qkv(qkv, num_heads_q)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


@raising_runtime_errors
def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None, softmax_scale: float | None = None,
    causal: bool = False, qv: Tensor | None = None, q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: Sequence[int] = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`attnhub.varlen_attention` for q (query tokens, H, D) and k and v (key tokens, Hk, D).

    With `return_attn_probs` it gives the output and the LSE (H, query tokens).
    """
    _refuse(
        attention_chunk, seqused_q=seqused_q, seqused_k=seqused_k, qv=qv, q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale,
    )  # fmt: skip
    keywords = _arguments.scoring(softmax_scale, causal, window_size, softcap, None)
    keywords |= _arguments.training(0.0, deterministic, return_attn_probs)
    longest_q = _arguments.length_bound("max_seqlen_q", max_seqlen_q, _arguments.tokens("q", q))
    longest_k = _arguments.length_bound("max_seqlen_k", max_seqlen_k, _arguments.tokens("k", k))
    with _arguments.keeping_half_precision(q, k, v):
        return varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, longest_q, longest_k, **keywords)


@raising_runtime_errors
def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: int | None = None, rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None, num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """`attnhub.kvcache_attention` for q (B, Sq, H, D), or (tokens, H, D) with `cu_seqlens_q`.

    With `return_softmax_lse` it gives the output, the LSE, and two empty tensors for split-KV's partial results.
    """
    _refuse(
        attention_chunk, qv=qv, rotary_seqlens=rotary_seqlens, q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale,
    )  # fmt: skip
    keywords = _arguments.scoring(softmax_scale, causal, window_size, softcap, None)
    _check_packing(cu_seqlens_q, cu_seqlens_k_new, k, rotary_cos is not None and not keywords["causal"])
    if cu_seqlens_q is None:
        batch = check.operand("q", q, check.LAYOUTS["bshd"], None).shape[0]
    else:
        tokens = _arguments.tokens("q", q)
        batch = check.tensor("cu_seqlens_q", cu_seqlens_q, q.device).numel() - 1
        longest = None if max_seqlen_q is None else _arguments.length_bound("max_seqlen_q", max_seqlen_q, tokens)
        keywords |= {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": longest}
    k_cache, v_cache, table = _cache.locate_sequences(
        batch, q.device, k_cache, v_cache, cache_batch_idx, page_table, "page_table"
    )
    if rotary_cos is not None and not keywords["causal"]:
        keywords["window"] = _opened(keywords["window"], q.shape[1], _cache.slots_per_sequence(k_cache, table))
    result = _cache.attend(
        q, k_cache, v_cache, cache_lengths=_cache.lengths(cache_seqlens, k, batch, k_cache, table),
        cache_starts=cache_leftpad, page_table=table, k_new=k, v_new=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin,
        rotary_interleaved=_arguments.flag("rotary_interleaved", rotary_interleaved),
        return_lse=_arguments.flag("return_softmax_lse", return_softmax_lse),
        batch_invariant=_cache.is_invariant(num_splits, q), **keywords,
    )  # fmt: skip
    return result if isinstance(result, Tensor) else (*result, result[1].new_empty(0), result[1].new_empty(0))


def _refuse(attention_chunk: int, **tensors: Tensor | None) -> None:
    given = [name for name, x in tensors.items() if x is not None]
    if _arguments.integer("attention_chunk", attention_chunk) > 0:
        given.append("attention_chunk")
    if given:
        raise UnsupportedError(f"attnhub's stand-in for FlashAttention-3 cannot honour {' or '.join(given)}")


def _check_packing(queries: Tensor | None, new_keys: Tensor | None, k: Tensor | None, turns_unmasked: bool) -> None:
    if k is None or (queries is None and new_keys is None):
        return
    if queries is None or new_keys is None or not (queries is new_keys or torch.equal(queries, new_keys)):
        raise UnsupportedError("attnhub packs new keys as it packs queries: cu_seqlens_k_new must equal cu_seqlens_q")
    if turns_unmasked:
        raise UnsupportedError("with cu_seqlens_q, attnhub applies rotary_cos and rotary_sin only if causal=True")


def _opened(window: Any, queries: int, slots: int) -> Any:
    """A side that hides nothing is no window to FlashAttention-3, which decides how it counts rotary positions."""
    if not (isinstance(window, tuple) and len(window) == 2):
        return window
    return tuple(-1 if side >= reach - 1 else side for side, reach in zip(window, (slots, queries), strict=True))
