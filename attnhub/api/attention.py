"""The three attention calls. docs/api.md has the full meaning of each argument."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from torch import Tensor

from attnhub.call.check_calls import heads_last, key_bounds
from attnhub.functions.block_mask import BlockMask
from attnhub.functions.tracing import trace_score
from attnhub.runtime.eager import attend


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Sequence[int | None] | None = None,
    dropout_p: float = 0,  # a float default would make a dynamic compile trace twice, to find that it is fixed
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | BlockMask | None = None,
    score_mod: Callable[..., Any] | None = None,
    key_range: Sequence[Tensor | None] | None = None,
    finite_padding: bool = False,
    deterministic: bool | None = None,
    batch_invariant: bool = False,
    allow_int8: bool = False,
    return_lse: bool | Literal["detached"] = False,
    layout: Literal["bshd", "bhsd"] = "bshd",
    backend: str | None = None,
) -> Any:
    """Attention over a batch of sequences, on the fastest backend that computes exactly this call.

    Query i stands at key position p = i + Sk - Sq. A row that sees no key gives 0.

    Args:
        q: (B, Sq, H, D), with any strides.
        k: (B, Sk, Hk, D), where Hk divides H.
        v: (B, Sk, Hk, Dv).
        causal: Keep keys j <= p.
        scale: Multiplies q.k. The default is D ** -0.5.
        window: (left, right) keeps p - left <= j <= p + right. None or -1 leaves a side open.
        dropout_p: The share of attention weights to drop, drawn from torch's generator.
        softcap: Turns each scaled score s into softcap * tanh(s / softcap).
        alibi_slopes: (H,) or (B, H). Subtracts slope * abs(p - j) from each score.
        sinks: (H,) logits that join each row's softmax and carry no value.
        bias: Added to the scores. 4-D, each axis that of (B, H, Sq, Sk) or 1.
        mask: Boolean, shaped as bias, where True keeps. Or what `block_mask` returns, whose empty blocks are skipped.
        score_mod: A function of (score, b, h, i, j), as in FlexAttention. It comes after the bias, before the masks.
        key_range: (start, end), each (B,) or None. Keeps start <= j < end; positions do not move.
        finite_padding: Promises that hidden keys and values are finite, and hidden bias finite or -inf. Saves a copy.
        deterministic: Give bit-identical results on every run. None follows torch's global setting.
        batch_invariant: Give a token the same bits in any batch, and in any of the three calls.
        allow_int8: Permits a backend that rounds to 8 bits, for inference, where that is faster. It is off by percents.
        return_lse: Also return the log-sum-exp of each row, with a gradient unless "detached".
        layout: "bhsd" takes and returns (B, H, S, D).
        backend: Restricts the choice, as in "fa3", "triton,auto" or "-sdpa-cudnn".

    Returns:
        The output (B, Sq, H, Dv) or, with `return_lse`, the output and the LSE (B, H, Sq).

    Raises:
        ValueError, TypeError: The call is malformed.
        UnsupportedError: None of the allowed backends can serve it.
    """
    if layout != "bshd":
        q, k, v = heads_last(layout, q, k, v)
    start, end = (None, None) if key_range is None else key_bounds(key_range)
    blocks, function = None, None if score_mod is None else trace_score(score_mod, q)
    if mask is not None and type(mask) is BlockMask:
        mask, blocks = None, mask
    tensors = q, k, v, bias, sinks, alibi_slopes, mask, start, end, None, None, None, blocks, function
    scalars = (
        causal, window, return_lse, scale, softcap, dropout_p, deterministic, finite_padding, batch_invariant,
        allow_int8,
    )  # fmt: skip
    results = attend("dense", tensors, scalars, (None, None, layout), backend)
    out = results[0] if layout == "bshd" else results[0].transpose(1, 2)
    return (out, results[1]) if return_lse else out


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Sequence[int | None] | None = None,
    dropout_p: float = 0,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    finite_padding: bool = False,
    deterministic: bool | None = None,
    batch_invariant: bool = False,
    return_lse: bool | Literal["detached"] = False,
    backend: str | None = None,
) -> Any:
    """Attention over sequences packed end to end. The keywords are those of `attention`, applied per sequence.

    Args:
        q: (query tokens, H, D).
        k: (key tokens, Hk, D).
        v: (key tokens, Hk, Dv).
        cu_seqlens_q: (B + 1,) offsets that never fall. Tokens before the first one or past the last one give 0.
        cu_seqlens_k: The same for the keys. For self-attention pass the same tensor twice: more backends qualify.
        max_seqlen_q: An upper bound on the lengths, as an int on the host.
        max_seqlen_k: The same for the keys.
        finite_padding: Promises that no token holds NaN or infinity, which saves some backends a copy.

    Returns:
        The output (query tokens, H, Dv) or, with `return_lse`, the output and the LSE (H, query tokens).
    """
    function = None if score_mod is None else trace_score(score_mod, q)
    tensors = q, k, v, None, sinks, alibi_slopes, None, None, None, cu_seqlens_q, cu_seqlens_k, None, None, function
    scalars = causal, window, return_lse, scale, softcap, dropout_p, deterministic, finite_padding, batch_invariant
    results = attend("packed", tensors, scalars, (max_seqlen_q, max_seqlen_k, "bshd"), backend)
    return tuple(results[:2]) if return_lse else results[0]


def kvcache_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    cache_lengths: Tensor | int,
    cache_starts: Tensor | None = None,
    page_table: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    finite_cache: bool = False,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    tree_mask: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    batch_invariant: bool = False,
    return_lse: bool | Literal["detached"] = False,
    backend: str | None = None,
) -> Any:
    """Attention over a key/value cache, for inference. The other keywords are those of `attention`.

    Args:
        q: (B, Sq, H, D), or (tokens, H, D) with `cu_seqlens_q`.
        k_cache: (B, capacity, Hk, D), or (pages, page size, Hk, D) with `page_table`. Of q's dtype, or FP8.
        v_cache: As `k_cache`, with Dv. For latent attention (MLA), the view `k_cache[..., :Dv]`.
        cache_lengths: (B,) or an int: the tokens held before `k_new`. Never changed. Negative marks an idle slot.
        cache_starts: (B,). Hides the slots before it.
        page_table: (B, pages per sequence) page numbers.
        k_new: Laid out as q, with Hk heads. Written into the cache after `cache_lengths`.
        v_new: The same for the values. It may be left out if `v_cache` is a view of `k_cache`.
        cu_seqlens_q: (B + 1,) offsets, to mix prefill chunks and decoding steps in one call.
        max_seqlen_q: An upper bound on the queries of a sequence.
        max_seqlen_k: An upper bound on its keys, the new ones included.
        finite_cache: Promises that the slots it does not see hold no NaN or infinity, which admits more backends.
        rotary_cos: (positions, rotary dim / 2). Turns q and `k_new` by each token's own position.
        rotary_sin: As `rotary_cos`.
        rotary_interleaved: Pair neighbouring channels, rather than the two halves of the rotary dim.
        k_scale: For an FP8 cache, which holds key / scale. It broadcasts to (B, Hk), and None is 1.
        v_scale: The same for the values.
        tree_mask: Boolean (B, Sq, Sq). Which of the call's own tokens, the last Sq keys, each query sees.

    Returns:
        The output, laid out as q, or with `return_lse` the output and the LSE.
    """
    tensors = (
        q, k_cache, v_cache, cache_lengths, cache_starts, page_table, k_new, v_new, cu_seqlens_q, rotary_cos,
        rotary_sin, alibi_slopes, sinks, None if score_mod is None else trace_score(score_mod, q), k_scale, v_scale,
        tree_mask,
    )  # fmt: skip
    scalars = causal, window, return_lse, scale, softcap, batch_invariant, finite_cache, rotary_interleaved
    results = attend("cache", tensors, scalars, (max_seqlen_q, max_seqlen_k, "bshd"), backend)
    return tuple(results[:2]) if return_lse else results[0]
