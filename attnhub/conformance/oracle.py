"""Attention written the plain way, a sequence at a time, sharing no code with any backend.

In float64 it is the truth. In the input dtype its error is the yardstick for a kernel's.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def reference(q: Tensor, k: Tensor, v: Tensor, dropout_factors: Any = None, **keywords: Any) -> tuple[Tensor, Tensor]:
    """Output and LSE, in the dtype of q, for the arguments of any of the three calls. Writes a cache as they do.

    `dropout_factors[sequence]` is (H, Sq, Sk), and multiplies the weights. `mask` must be a tensor.
    """
    if keywords.get("layout") == "bhsd":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out, lse = reference(q, k, v, dropout_factors, **keywords | {"layout": "bshd"})
        return out.transpose(1, 2), lse
    is_cache = "cache_lengths" in keywords
    keywords = {"causal": is_cache} | keywords
    offsets_q, offsets_k = keywords.get("cu_seqlens_q"), keywords.get("cu_seqlens_k")
    out = q.new_zeros((*q.shape[:-1], v.shape[-1]))
    lse = q.new_full(q.shape[:-1], -torch.inf)
    for sequence, rows in enumerate(_sequences(offsets_q, len(q))):
        if is_cache:
            queries, keys, values = _use_cache(sequence, rows, q, k, v, keywords)
        else:
            key_rows = _sequences(offsets_k, len(k))[sequence]
            queries, keys, values = q[rows], k[key_rows], v[key_rows]
        factors = None if dropout_factors is None else dropout_factors[sequence]
        out[rows], lse[rows] = _one_sequence(sequence, queries, keys, values, factors, keywords)
    return out, lse.mT


def _sequences(offsets: Tensor | None, batch: int) -> list[Any]:
    return list(range(batch)) if offsets is None else [slice(*span) for span in pairwise(offsets.tolist())]


def _own(x: Tensor, sequence: int) -> Tensor:
    return x[sequence if len(x) > 1 else 0]


def _keys_ahead(seq_q: int, seq_k: int, device: torch.device) -> Tensor:
    return torch.arange(seq_k, device=device) - (torch.arange(seq_q, device=device)[:, None] + seq_k - seq_q)


def visibility(sequence: int, seq_q: int, seq_k: int, device: torch.device, keywords: dict[str, Any]) -> Tensor:
    """Which keys each query of a sequence sees: (H or 1, Sq, Sk)."""
    key, ahead = torch.arange(seq_k, device=device), _keys_ahead(seq_q, seq_k, device)
    visible = torch.ones_like(ahead, dtype=torch.bool)[None]
    left, right = keywords.get("window") or (None, None)
    start, end = keywords.get("key_range") or (keywords.get("cache_starts"), None)
    if keywords.get("causal"):
        visible &= ahead <= 0
    if left not in (None, -1):
        visible &= ahead >= -left
    if right not in (None, -1):
        visible &= ahead <= right
    if start is not None:
        visible &= key >= start[sequence]
    if end is not None:
        visible &= key < end[sequence]
    if (tree := keywords.get("tree_mask")) is not None:
        own = min(seq_q, seq_k)
        visible[..., seq_k - own :] &= _own(tree, sequence)[:, seq_q - own :]
    return visible if keywords.get("mask") is None else visible & _own(keywords["mask"], sequence)


def _one_sequence(
    sequence: int, q: Tensor, k: Tensor, v: Tensor, dropout_factors: Tensor | None, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    (seq_q, heads, dim), seq_k = q.shape, len(k)
    q, k, v = (x.transpose(0, 1).repeat_interleave(heads // max(x.shape[1], 1), 0) for x in (q, k, v))
    ahead, visible = _keys_ahead(seq_q, seq_k, q.device), visibility(sequence, seq_q, seq_k, q.device, keywords)
    k, v = (x.masked_fill(~visible.any(1)[..., None], 0) for x in (k, v))  # what no query sees may hold anything

    scale = keywords.get("scale")
    scores = q @ k.mT * (max(dim, 1) ** -0.5 if scale is None else scale)
    if softcap := keywords.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    if (slopes := keywords.get("alibi_slopes")) is not None:
        slopes = slopes if slopes.ndim == 1 else slopes[sequence]
        scores = scores - slopes.to(q.dtype)[:, None, None] * ahead.abs().to(q.dtype)
    if (bias := keywords.get("bias")) is not None:
        scores = scores + _own(bias, sequence).to(q.dtype)
    if (score_mod := keywords.get("score_mod")) is not None:
        scores = _modified(scores, score_mod, sequence, visible)
    scores = scores.masked_fill(~visible, -torch.inf)

    sinks = keywords.get("sinks")
    sink = scores.new_full((heads,), -torch.inf) if sinks is None else sinks.to(q.dtype)
    scores = torch.cat([scores, sink[:, None, None].expand(heads, seq_q, 1)], -1)
    is_empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    weights = scores.softmax(-1).masked_fill(is_empty, 0)[..., :seq_k]
    if dropout_factors is not None:
        weights = weights * dropout_factors.to(q.dtype)
    return (weights @ v).transpose(0, 1), _log_sum_exp(scores).masked_fill(is_empty[..., 0], -torch.inf).T


def _modified(scores: Tensor, score_mod: Any, sequence: int, visible: Tensor) -> Tensor:
    """The function gets only the scores that stay visible, as a vector: its derivative at the others may be NaN."""

    def at(is_chosen: Tensor) -> Tensor:
        place = h, i, j = is_chosen.nonzero(as_tuple=True)
        new = torch.as_tensor(score_mod(scores[place], torch.full_like(h, sequence), h, i, j), device=h.device)
        return torch.full_like(scores, -torch.inf).index_put(place, new.to(scores.dtype))

    return at(at(visible.expand(scores.shape)) != -torch.inf)


def _log_sum_exp(scores: Tensor) -> Tensor:
    """torch's own takes its gradient from the result, which for huge scores has no bits left for the sum."""
    top = scores.detach().amax(-1, keepdim=True)
    return (scores - top).logsumexp(-1) + top[..., 0]


def _use_cache(
    sequence: int, rows: Any, q: Tensor, k_cache: Tensor, v_cache: Tensor, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    lengths, table = keywords["cache_lengths"], keywords.get("page_table")
    held = lengths if isinstance(lengths, int) else int(lengths[sequence])
    new = 0 if keywords.get("k_new") is None else len(keywords["k_new"][rows])
    positions = torch.arange(held + new if held >= 0 else 0, device=q.device)
    if table is None:
        page, slot = torch.full_like(positions, sequence), positions
    else:
        page, slot = table[sequence, positions // k_cache.shape[1]].long(), positions % k_cache.shape[1]
    queries, heads = q[rows], k_cache.shape[2]
    k_scale, v_scale = (_scale(keywords.get(name), sequence, heads, q.device) for name in ("k_scale", "v_scale"))
    if new and held >= 0:
        k_new, v_new = _turn(keywords["k_new"][rows], held, keywords), keywords["v_new"][rows]
        k_cache[page[held:], slot[held:]] = _stored(k_new, k_scale, k_cache.dtype)
        v_cache[page[held:], slot[held:]] = _stored(v_new, v_scale, v_cache.dtype)
        queries = _turn(queries, held + new - len(queries), keywords)
    page = page.clamp(0, max(len(k_cache) - 1, 0))  # the entry of a page that no query sees may hold anything
    k, v = (x[page, slot].to(q.dtype) for x in (k_cache, v_cache))
    return queries, k * k_scale.to(q.dtype), v * v_scale.to(q.dtype)


def _scale(given: Tensor | None, sequence: int, heads: int, device: torch.device) -> Tensor:
    """(Hk, 1)."""
    scales = torch.atleast_2d(torch.ones((), device=device) if given is None else given)
    return _own(scales, sequence).expand(heads)[:, None]


def _stored(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize > 1:
        return x
    return (x.float() / scale.float()).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def _turn(x: Tensor, first_position: int, keywords: dict[str, Any]) -> Tensor:
    if keywords.get("rotary_cos") is None:
        return x
    positions = torch.arange(first_position, first_position + len(x), device=x.device).clamp(min=0)
    cos, sin = (keywords[name][positions, None].to(x.dtype) for name in ("rotary_cos", "rotary_sin"))
    pairs = torch.arange(cos.shape[-1], device=x.device)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if keywords.get("rotary_interleaved") else (pairs, pairs + len(pairs))
    turned = x.clone()
    turned[..., real] = x[..., real] * cos - x[..., imaginary] * sin
    turned[..., imaginary] = x[..., real] * sin + x[..., imaginary] * cos
    return turned
