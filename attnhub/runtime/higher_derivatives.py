"""Third and higher derivatives of dense calls, from the whole matrix of scores, as PyTorch's math kernel gives them.

No forward pass can foresee one, so without these `install()` would break a program that takes one.

A value is carried with its mixed derivatives along every subset of the directions, in a list that the subset's bits
index. Only plain operators are used, so torch differentiates further by itself. Nested `torch.func` calls would be
shorter, but cannot run inside an op's Autograd kernel.
"""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from attnhub.call.check_tensors import statistics_dtype, without_autocast
from attnhub.call.inputs import Options, Tensors
from attnhub.call.problem import open_if_wide

Jet = list[Tensor]


def differentiate(
    tensors: Tensors, options: Options, directions: Sequence[Sequence[Any]], incoming: Sequence[Any]
) -> tuple[Tensor | None, ...]:
    """The derivative of the output and the LSE along the directions or, with `incoming`, that of the gradients."""
    others = tensors.cu_seqlens_q, options["softcap"], tensors.alibi_slopes, tensors.sinks
    if any(x is not None for x in others):
        raise NotImplementedError("attnhub has no third derivative of a packed call, or with a softcap, ALiBi or sinks")
    with without_autocast(tensors.q.device):
        return _differentiate(tensors, options, directions, incoming)


def _differentiate(
    tensors: Tensors, options: Options, directions: Sequence[Sequence[Any]], incoming: Sequence[Any]
) -> tuple[Tensor | None, ...]:
    dtype, (_, _, heads, dim) = statistics_dtype(tensors.q.dtype), tensors.q.shape
    scale, group = options["scale"], heads // max(tensors.k.shape[2], 1)
    scale = (dim or 1) ** -0.5 if scale is None else scale
    visible, kept = _visible(tensors, options), _dropout_factors(tensors, options["dropout_p"], dtype)

    def jet_of(at: int) -> Jet:
        x: Any = tensors[at]
        given = {0: x} | {1 << bit: each[at] for bit, each in enumerate(directions) if each[at] is not None}
        return [given.get(subset, torch.zeros_like(x)).to(dtype) for subset in range(1 << len(directions))]

    q, k, v = ([x.transpose(1, 2) for x in jet_of(at)] for at in range(3))
    is_seen = visible.any(2)[..., None]  # padding may hold NaN
    k, v = ([torch.where(is_seen, x.repeat_interleave(group, 1), 0) for x in each] for each in (k, v))
    scores = _product(lambda q, k: q @ k.mT * scale, q, k)
    if tensors.bias is not None:
        scores = [x + bias for x, bias in zip(scores, jet_of(3), strict=True)]
    weights, lse = _softmax([torch.where(visible, x, 0) for x in scores], visible)
    if not incoming:
        out = _product(lambda p, v: (p * kept) @ v, weights, v)[-1]
        return out.transpose(1, 2).to(tensors.q.dtype), lse[..., 0]

    d_out, d_lse = incoming[0].transpose(1, 2).to(dtype), incoming[1]
    d_weights = [d_out @ x.mT * kept for x in v]
    deltas = _product(lambda p, d: (p * d).sum(-1, keepdim=True), weights, d_weights)
    deltas[0] = deltas[0] if d_lse is None else deltas[0] - d_lse[..., None]
    d_scores = _product(torch.mul, weights, [d - delta for d, delta in zip(d_weights, deltas, strict=True)])
    dq = _product(torch.matmul, d_scores, k)[-1] * scale
    per_head = _product(lambda d, q: d.mT @ q, d_scores, q)[-1] * scale, (weights[-1] * kept).mT @ d_out
    dk, dv = (x.unflatten(1, (tensors.k.shape[2], group)).sum(2) for x in per_head)
    d_bias = None if tensors.bias is None else d_scores[-1].sum_to_size(tensors.bias.shape).to(tensors.bias.dtype)
    return *(x.transpose(1, 2).to(tensors.q.dtype) for x in (dq, dk, dv)), d_bias, None


def _splits(subset: int) -> Iterator[tuple[int, int]]:
    return ((part, subset ^ part) for part in range(subset + 1) if part & subset == part)


def _sum(terms: Iterator[Tensor]) -> Tensor:
    return sum(terms, next(terms))


def _product(multiply: Callable[[Tensor, Tensor], Tensor], x: Jet, y: Jet) -> Jet:
    """Leibniz's rule."""
    return [_sum(multiply(x[a], y[b]) for a, b in _splits(subset)) for subset in range(len(x))]


def _softmax(scores: Jet, visible: Tensor) -> tuple[Jet, Tensor]:
    """The weights, and the LSE's derivative along all directions, from tLSE = rowsum(P tS) and tP = P (tS - tLSE)."""
    is_hidden = ~visible & visible.any(-1, keepdim=True)  # a row without a key must not give NaN
    plain = scores[0].masked_fill(is_hidden, -torch.inf)
    weights, lse = [plain.softmax(-1) * visible], {}
    for subset in range(1, len(scores)):
        first = subset & -subset
        splits = [(a | first, b) for a, b in _splits(subset ^ first)]
        lse[subset] = _sum((scores[a] * weights[b]).sum(-1, keepdim=True) for a, b in splits)
        weights.append(_sum((scores[a] - lse[a]) * weights[b] for a, b in splits))
    return weights, lse[len(scores) - 1]


def _visible(tensors: Tensors, options: Options) -> Tensor:
    """(B or 1, H or 1, Sq, Sk)."""
    seq_q, seq_k, device = tensors.q.shape[1], tensors.k.shape[1], tensors.q.device
    key = torch.arange(seq_k, device=device)
    ahead = key - torch.arange(seq_k - seq_q, seq_k, device=device)[None, None, :, None]
    visible = torch.ones_like(ahead, dtype=torch.bool)
    if (left := open_if_wide(options["left"], seq_k)) is not None:
        visible = visible & (ahead >= -left)
    if (right := open_if_wide(options["right"], seq_q)) is not None:
        visible = visible & (ahead <= right)
    if tensors.key_start is not None:
        visible = visible & (key >= tensors.key_start[:, None, None, None])
    if tensors.key_end is not None:
        visible = visible & (key < tensors.key_end[:, None, None, None])
    if tensors.bias is not None:
        visible = visible & (tensors.bias != -torch.inf)
    return visible if tensors.mask is None else visible & tensors.mask


def _dropout_factors(tensors: Tensors, rate: float, dtype: torch.dtype) -> Tensor | float:
    if not rate:
        return 1.0
    (batch, seq_q, heads, _), device = tensors.q.shape, tensors.q.device
    ranges = (
        torch.arange(size, dtype=torch.int32, device=device) for size in (batch, heads, seq_q, tensors.k.shape[1])
    )
    keeps = pkgutil.resolve_name("attnhub.backends.support.dropout:keeps")
    return keeps(tensors.seed, rate, *torch.meshgrid(*ranges, indexing="ij")).to(dtype) / (1 - rate)
