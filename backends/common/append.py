"""Writing new tokens into a cache, and applying RoPE to them and to the queries, in one launch."""

from collections.abc import Hashable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from attnhub.plugin import CacheTensors, Problem

from .access import Layouts, Rows, Span, head_pointer, new_like, rows_of, span_of
from .direct_launch import traits
from .float8 import BYTE, Float8, bind_float8, load_scales, quantise
from .launch import ceil_div, launcher_for, padded
from .paging import Cache, Pages, bind_cache, count_keys, find_slots, slot_pointers

_HEADS = 8  # per program


@triton.jit
def _sequence_of(Offsets: tl.tensor, batches: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The last sequence that starts at or before `token`, by bisection."""
    low, high = tl.cast(0, tl.int32), batches
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(Offsets + middle) <= token
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    return low


@triton.jit
def _load_heads(
    X: Rows, span: Span, index: tl.tensor, heads: tl.tensor, columns: tl.tensor, live: tl.tensor
) -> tl.tensor:
    token = Span(span.batch, span.first + index, span.length)
    return tl.load(head_pointer(X, token, heads)[:, None] + columns, mask=live & (columns < X.width), other=0.0)


@triton.jit
def _load_rotated(
    X: Rows, Cos: tl.tensor, Sin: tl.tensor, position: tl.tensor, span: Span, index: tl.tensor, heads: tl.tensor,
    columns: tl.tensor, live: tl.tensor, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    x = _load_heads(X, span, index, heads, columns, live)
    if Cos is not None:
        if INTERLEAVED:
            angle, partner, leads = columns // 2, columns ^ 1, columns % 2 == 0
        else:
            leads = columns < HALF
            angle, partner = columns % HALF, tl.where(leads, columns + HALF, columns - HALF)
        rotates, at = columns < 2 * HALF, tl.cast(position, tl.int64) * HALF + angle
        cos = tl.load(Cos + at, mask=rotates, other=0.0).to(tl.float32)
        sin = tl.load(Sin + at, mask=rotates, other=0.0).to(tl.float32)
        other = _load_heads(X, span, index, heads, partner, live & rotates).to(tl.float32)
        x = tl.where(rotates, (x.to(tl.float32) * cos + tl.where(leads, -other, other) * sin).to(x.dtype), x)
    return x


@triton.jit(do_not_specialize=["batches", "seq_q", "seq_new", "capacity", "pages", "table_stride", "heads", "kv_heads"])
def append_kernel(
    K: Cache, V: Cache, P: Pages, Lengths: tl.tensor, Offsets: tl.tensor, capacity: tl.tensor, pages: tl.tensor,
    table_stride: tl.tensor, NewK: Rows, NewV: Rows, Q: Rows, RotatedQ: Rows, Cos: tl.tensor, Sin: tl.tensor,
    Q8: Float8, batches: tl.tensor, seq_q: tl.tensor, seq_new: tl.tensor, heads: tl.tensor, kv_heads: tl.tensor,
    HALF: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, HEADS: tl.constexpr, INTERLEAVED: tl.constexpr,
    LATENT: tl.constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    if Offsets is None:
        batch, index = token // tl.maximum(seq_q, seq_new), token % tl.maximum(seq_q, seq_new)
    else:
        batch = _sequence_of(Offsets, batches, token)
        index = token - tl.load(Offsets + batch)
    queries, new = span_of(Offsets, batch, seq_q), span_of(Offsets, batch, seq_new)
    keys, _ = count_keys(Lengths, batch, new.length, capacity)
    columns, value_columns = tl.arange(0, D)[None, :], tl.arange(0, DV)[None, :]

    if Cos is not None:  # noqa: SIM102 (this test is made at compile time, the next at run time)
        if (index >= 0) & (index < queries.length):
            live, position = (head < heads)[:, None], tl.maximum(keys - queries.length + index, 0)
            q = _load_rotated(Q, Cos, Sin, position, queries, index, head, columns, live, HALF, INTERLEAVED)
            pointers = head_pointer(RotatedQ, Span(batch, queries.first + index, queries.length), head)
            tl.store(pointers[:, None] + columns, q, mask=live & (columns < Q.width))

    if (keys > 0) & (index >= 0) & (index < new.length) & (tl.program_id(1) * HEADS < kv_heads):
        position = keys - new.length + index
        page, slot = find_slots(P, table_stride, batch, tl.zeros_like(head) + position, head < kv_heads)
        live = ((head < kv_heads) & (page >= 0) & (page < pages))[:, None]
        k = _load_rotated(NewK, Cos, Sin, position, new, index, head, columns, live, HALF, INTERLEAVED)
        v = _load_heads(NewV, new, index, head, value_columns, live)
        if K.pointer.dtype.element_ty == BYTE:
            k_scale, v_scale = load_scales(Q8, batch, tl.minimum(head, kv_heads - 1)[:, None])
            k, v = quantise(k, k_scale, Q8), quantise(v, v_scale, Q8)
        is_key = columns < K.width
        if LATENT:  # the first channels are the values, which are written once
            is_key &= columns >= V.width
        tl.store(slot_pointers(K, page, slot, head, columns), k, mask=live & is_key)
        tl.store(slot_pointers(V, page, slot, head, value_columns), v, mask=live & (value_columns < V.width))


class Appender:
    """The host code of `append_kernel`, prepared for a problem."""

    def __init__(self, problem: Problem, layouts: Layouts) -> None:
        self._launcher, self._layouts = launcher_for(problem), layouts
        self._heads, is_interleaved = 1 if problem.latent else _HEADS, problem.rotary == "interleaved"
        self._constants = padded(problem.dim), padded(problem.dim_v), self._heads, is_interleaved, problem.latent

    def append(self, problem: Problem, tensors: CacheTensors, cache: tuple[tuple[Any, ...], Hashable]) -> Tensor:
        """Returns q, rotated if there are rotary tables. `cache` is what `bind_cache` gave."""
        q, k_new, v_new, cos, sin = tensors.q, tensors.k_new, tensors.v_new, tensors.rotary_cos, tensors.rotary_sin
        if k_new is None or v_new is None:
            return q
        layouts, seq_q, seq_new = self._layouts, problem.seq_q, k_new.shape[-3]
        rows, variant = rows_of((k_new, layouts.k), (v_new, layouts.v))
        rope: tuple[Any, ...] = (None,) * 4
        heads, half = problem.kv_heads, 0
        if cos is not None and sin is not None and cos.numel():
            (q_rows,), q_layout = rows_of((q, layouts.q))
            q, heads, half = new_like(q), problem.heads, cos.shape[1]
            rotated, rotated_layout = layouts.q.result(q, 0 if problem.packed_queries else seq_q)
            rope = q_rows, rotated, cos.contiguous(), sin.contiguous()
            variant = variant, q_layout, rotated_layout, half, traits(rope[2:])
        sizes = problem.batch, seq_q, seq_new, problem.heads, problem.kv_heads, half
        tokens = problem.tokens_q if problem.packed_queries else problem.batch * max(seq_q, seq_new)
        float8, scale_traits = bind_float8(problem, tensors)
        arguments = *cache[0], *rows, *rope, float8, *sizes, *self._constants
        grid = tokens, ceil_div(heads, self._heads), 1
        self._launcher.launch(append_kernel, grid, arguments, q.get_device(), (cache[1], variant, scale_traits))
        return q


def append(problem: Problem, tensors: CacheTensors) -> Tensor:
    """`Appender.append`, for a caller that has prepared nothing."""
    if tensors.k_new is None:
        return tensors.q
    layouts = Layouts(problem)
    return Appender(problem, layouts).append(problem, tensors, bind_cache(tensors, layouts))
