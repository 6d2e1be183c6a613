"""padding.py's copies of k and v under a mask tensor, in one launch that reads as little of the mask as it can."""

import torch
import triton
import triton.language as tl

from attnhub.plugin import Problem, Tensors

from ..common.access import Layouts, Rows, Span, load_tile, new_like, rows_of, store_tile, variable_stride
from ..common.direct_launch import traits
from ..common.launch import Launcher, ceil_div, padded
from ..support.layout import collapsed

_LAUNCHER = Launcher()
_KEYS, _QUERIES = tl.constexpr(32), tl.constexpr(256)


@triton.jit(do_not_specialize=["seq_q", "planes", "members", "copies"])
def zero_unseen_kernel(
    K: Rows, V: Rows, NewK: Rows, NewV: Rows, Mask: tl.tensor, strides: tl.tuple, Starts: tl.tensor, Ends: tl.tensor,
    seq_q: tl.tensor, seq_k: tl.tensor, planes: tl.tensor, members: tl.tensor, copies: tl.tensor, D: tl.constexpr,
    DV: tl.constexpr,
) -> None:  # fmt: skip
    """A plane is `members` heads of the mask, which decide for `copies` heads of k and v."""
    blocks, steps = tl.cdiv(seq_k, _KEYS), tl.cdiv(seq_q, _QUERIES)
    k0, rest = tl.program_id(0) % blocks * _KEYS, tl.program_id(0) // blocks
    batch, plane, keys = rest // planes, rest % planes, k0 + tl.arange(0, _KEYS)
    is_open = keys < seq_k  # those that may yet turn out to be seen
    if Starts is not None:
        is_open &= keys >= tl.load(Starts + batch)
    if Ends is not None:
        is_open &= keys < tl.load(Ends + batch)
    is_seen, step = keys < 0, tl.cast(0, tl.int32)
    diagonal = tl.maximum(k0 + seq_q - seq_k, 0) // _QUERIES  # where most masks keep a key, so the search starts there
    Mask += tl.cast(batch, tl.int64) * strides[0] + keys.to(tl.int64)[None, :] * strides[3]
    while (step < steps * members) & (tl.max((is_open & ~is_seen).to(tl.int32)) != 0):
        queries = ((diagonal + step) % steps * _QUERIES + tl.arange(0, _QUERIES))[:, None]
        offsets = (plane * members + step // steps).to(tl.int64) * strides[1] + queries.to(tl.int64) * strides[2]
        is_seen |= tl.max(tl.load(Mask + offsets, (queries < seq_q) & (keys < seq_k)[None, :], 0), 0) != 0
        step += 1
    span, is_kept = Span(batch, tl.cast(0, tl.int32), seq_k), (is_open & is_seen)[:, None]
    for head in range(plane * copies, (plane + 1) * copies):
        k, v = load_tile(K, span, head, k0, _KEYS, D), load_tile(V, span, head, k0, _KEYS, DV)
        store_tile(NewK, span, head, k0, tl.where(is_kept, k, 0))
        store_tile(NewV, span, head, k0, tl.where(is_kept, v, 0))


def with_unseen_keys_zeroed(problem: Problem, tensors: Tensors, by_key_range: bool) -> Tensors:
    assert tensors.mask is not None
    mask, own = collapsed(tensors.mask).view(torch.uint8), Layouts(problem, variable_stride)
    strides = tuple([stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True)])
    planes = problem.kv_heads if mask.shape[1] > 1 else 1
    k, v = new_like(tensors.k), new_like(tensors.v)
    rows, layouts = rows_of((tensors.k, own.k), (tensors.v, own.v), (k, own.k), (v, own.v))
    ranges = (tensors.key_start, tensors.key_end) if by_key_range else (None, None)
    arguments = (
        *rows, mask, strides, *ranges, mask.shape[2], problem.seq_k, planes, mask.shape[1] // planes,
        problem.kv_heads // planes, padded(problem.dim), padded(problem.dim_v),
    )  # fmt: skip
    variant = k.dtype, problem.dim, problem.dim_v, layouts, traits((mask, strides, ranges, problem.seq_k))
    grid = problem.batch * planes * ceil_div(problem.seq_k, _KEYS.value), 1, 1
    _LAUNCHER.launch(zero_unseen_kernel, grid, arguments, k.get_device(), variant)
    return tensors._replace(k=k, v=v)
