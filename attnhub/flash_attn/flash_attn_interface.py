"""flash-attn 2's seven functions, as calls of attnhub's three. docs/migrating.md lists where they differ."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnhub.api.attention import attention, varlen_attention
from attnhub.call import check_tensors as check
from attnhub.call.errors import UnsupportedError
from attnhub.flash_attn import _arguments, _cache
from attnhub.integrations.errors import raising_runtime_errors


@raising_runtime_errors
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`attnhub.attention` for q (B, Sq, H, D) and k and v (B, Sk, Hk, D).

    With `return_attn_probs` it gives the output, the LSE (B, H, Sq) and an empty tensor, with dropout too.
    """
    keywords = _arguments.scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    keywords |= _arguments.training(dropout_p, deterministic, return_attn_probs)
    with _arguments.keeping_half_precision(q, k, v):
        return _results(attention(q, k, v, **keywords))


@raising_runtime_errors
def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` for kv (B, Sk, 2, Hk, D)."""
    k, v = _arguments.unstack("kv", kv, "batch", "seq")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


@raising_runtime_errors
def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` for qkv (B, S, 3, H, D)."""
    q, k, v = _arguments.unstack("qkv", qkv, "batch", "seq")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


@raising_runtime_errors
def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Any:  # fmt: skip
    """`attnhub.varlen_attention` for q (query tokens, H, D) and k and v (key tokens, Hk, D).

    With `block_table`, k and v are a paged cache (pages, page size, Hk, D), and there is no backward pass.
    With `return_attn_probs` it gives the output, the LSE (H, query tokens) and an empty tensor.
    """
    scoring = _arguments.scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    training = _arguments.training(dropout_p, deterministic, return_attn_probs)
    longest_q = _arguments.length_bound("max_seqlen_q", max_seqlen_q, _arguments.tokens("q", q))
    if block_table is None:
        longest_k = _arguments.length_bound("max_seqlen_k", max_seqlen_k, _arguments.tokens("k", k))
        lengths = cu_seqlens_q, cu_seqlens_k, longest_q, longest_k
        with _arguments.keeping_half_precision(q, k, v):
            return _results(varlen_attention(q, k, v, *lengths, **scoring | training))
    if training["dropout_p"]:
        raise UnsupportedError(f"dropout_p={dropout_p} cannot be combined with block_table, which is for inference")
    key_counts = check.indices("cu_seqlens_k", cu_seqlens_k, None, q.device).diff()
    longest = _arguments.length_bound("max_seqlen_k", max_seqlen_k, None)
    return _results(
        _cache.attend(
            q, k, v, cache_lengths=key_counts, page_table=block_table, cu_seqlens_q=cu_seqlens_q,
            max_seqlen_q=longest_q, max_seqlen_k=longest, return_lse=training["return_lse"], **scoring,
        )
    )  # fmt: skip


@raising_runtime_errors
def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func` for kv (key tokens, 2, Hk, D)."""
    k, v = _arguments.unstack("kv", kv, "tokens")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal, window_size,
        softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


@raising_runtime_errors
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: Sequence[int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func` for qkv (tokens, 3, H, D)."""
    q, k, v = _arguments.unstack("qkv", qkv, "tokens")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


@raising_runtime_errors
def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None, cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None, cache_leftpad: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0, rotary_interleaved: bool = True, alibi_slopes: Tensor | None = None, num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """`attnhub.kvcache_attention` for q (B, Sq, H, D), with flash-attn's defaults and rotary positions.

    Sequence b uses row `cache_batch_idx[b]` of the caches, or the pages in `block_table[b]`, or else row b. Without
    `cache_seqlens` every slot counts. On a GPU, `num_splits=1` asks for batch invariance.
    """
    returns_lse = _arguments.flag("return_softmax_lse", return_softmax_lse)
    batch = check.operand("q", q, check.LAYOUTS["bshd"], None).shape[0]
    k_cache, v_cache, table = _cache.locate_sequences(
        batch, q.device, k_cache, v_cache, cache_batch_idx, block_table, "block_table"
    )
    cache_seqlens = _cache.lengths(cache_seqlens, k, batch, k_cache, table)
    result = _cache.attend(
        q, k_cache, v_cache, cache_lengths=cache_seqlens, cache_starts=cache_leftpad, page_table=table, k_new=k,
        v_new=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin,
        rotary_interleaved=_arguments.flag("rotary_interleaved", rotary_interleaved), return_lse=returns_lse,
        batch_invariant=_cache.is_invariant(num_splits, q),
        **_arguments.scoring(softmax_scale, causal, window_size, softcap, alibi_slopes),
    )  # fmt: skip
    return _results(result)[:2] if returns_lse else result


def _results(result: Tensor | tuple[Tensor, Tensor]) -> Any:
    if isinstance(result, Tensor):
        return result
    out, lse = result
    return out, lse.masked_fill(lse == -torch.inf, torch.inf), out.new_empty(0)


def _refuse_raw_pass(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("attnhub.flash_attn has only flash-attn's public functions, not its raw passes")


# diffusers gives flash-attn up unless it can import these. It calls them only for context parallelism.
_wrapped_flash_attn_forward = _wrapped_flash_attn_backward = _refuse_raw_pass
