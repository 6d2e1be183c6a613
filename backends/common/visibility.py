"""Which keys a block of queries sees, and the reverse: the blocks to visit, and the few of them that need a mask."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .access import Rows, Span, load_tile
from .scores import Features

NOWHERE = tl.constexpr(2**30)


class Reach(NamedTuple):
    """Along the other axis. Each row sees from `starts` to `ends`; some row from `start` to `end`; every row from
    `full_start` to `full_end`."""

    starts: Any
    ends: Any
    start: Any
    end: Any
    full_start: Any
    full_end: Any


@triton.jit
def live_keys(F: Features, batch: tl.tensor, keys: tl.tensor) -> tuple[tl.tensor, ...]:
    start, end = tl.cast(0, tl.int32), keys
    if F.key_start is not None:
        start = tl.minimum(tl.maximum(tl.load(F.key_start + batch), 0), keys)
    if F.key_end is not None:
        end = tl.maximum(tl.minimum(tl.load(F.key_end + batch), keys), 0)
    return start, end


class LiveKeys(NamedTuple):
    batch: Any
    first: Any  # as in a Span
    start: Any
    end: Any


@triton.jit
def live_span(F: Features, keys: Span) -> LiveKeys:
    start, end = live_keys(F, keys.batch, keys.length)
    return LiveKeys(keys.batch, keys.first, start, end)


@triton.jit
def load_keys(
    X: Rows, F: Features, live: LiveKeys, head: tl.tensor, k0: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    column: tl.tensor = 0,
) -> tl.tensor:  # fmt: skip
    """Keys or values, with zeros outside the key range: NaN there would survive a weight of 0."""
    span = Span(live.batch, live.first, live.end)
    return load_tile(X, span, head, k0, ROWS, COLUMNS, column, None if F.key_start is None else live.start)


@triton.jit
def _reach(
    before: tl.tensor, after: tl.tensor, start: tl.tensor, end: tl.tensor, centres: tl.tensor, first_centre: tl.tensor,
    last_centre: tl.tensor,
) -> Reach:  # fmt: skip
    starts, ends = tl.zeros_like(centres) + start, tl.zeros_like(centres) + end
    full_start, full_end = start, end
    if before is not None:
        starts = tl.maximum(centres - before, start)
        full_start, start = tl.maximum(last_centre - before, start), tl.maximum(first_centre - before, start)
    if after is not None:
        ends = tl.minimum(centres + after + 1, end)
        full_end, end = tl.minimum(first_centre + after + 1, end), tl.minimum(last_centre + after + 1, end)
    return Reach(starts, ends, start, end, full_start, full_end)


@triton.jit
def keys_in_reach(
    F: Features, batch: tl.tensor, keys: tl.tensor, positions: tl.tensor, first_position: tl.tensor,
    last_position: tl.tensor,
) -> Reach:  # fmt: skip
    start, end = live_keys(F, batch, keys)
    return _reach(F.left, F.right, start, end, positions, first_position, last_position)


@triton.jit
def queries_in_reach(
    F: Features, batch: tl.tensor, queries: tl.tensor, keys: tl.tensor, k0: tl.tensor, KEYS: tl.constexpr
) -> Reach:
    key, shift = k0 + tl.arange(0, KEYS), keys - queries
    reach = _reach(F.right, F.left, tl.cast(0, tl.int32), queries, key - shift, k0 - shift, k0 + KEYS - 1 - shift)
    if F.key_start is not None or F.key_end is not None:
        start, end = live_keys(F, batch, keys)
        reach = Reach(
            tl.where((key >= start) & (key < end), reach.starts, NOWHERE), reach.ends,
            reach.start, tl.where((k0 + KEYS > start) & (k0 < end), reach.end, 0),
            tl.where((k0 >= start) & (k0 + KEYS <= end), reach.full_start, NOWHERE), reach.full_end,
        )  # fmt: skip
    return reach


@triton.jit
def _column_parts(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """Column numbers in two parts. In NVIDIA's matrix layout the first is a constant, which saves a register each."""
    columns = tl.arange(0, x.shape[1])[None, :]
    return columns & ~6, columns & 6


@triton.jit
def _from(x: tl.tensor, starts: tl.tensor, value: tl.tensor) -> tl.tensor:
    fixed, per_thread = _column_parts(x)
    return tl.where(fixed >= starts[:, None] - per_thread, x, value)


@triton.jit
def _before(x: tl.tensor, ends: tl.tensor, value: tl.tensor) -> tl.tensor:
    fixed, per_thread = _column_parts(x)
    return tl.where(fixed < ends[:, None] - per_thread, x, value)


@triton.jit
def hide_keys(x: tl.tensor, F: Features, reach: Reach, k0: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Put `value` into a (queries, keys) tile wherever the key is out of reach."""
    # One loop with branches beats a masked and an unmasked loop, which make ptxas serialise the products.
    if k0 + x.shape[1] > reach.full_end:
        x = _before(x, reach.ends - k0, value)
    if (F.left is not None or F.key_start is not None) and k0 < reach.full_start:
        x = _from(x, reach.starts - k0, value)
    return x


@triton.jit
def hide_queries(x: tl.tensor, F: Features, reach: Reach, q0: tl.tensor) -> tl.tensor:
    """Put 0 into a (keys, queries) tile wherever the query is out of reach. Queries past the end need no mask."""
    if (F.right is not None or F.key_start is not None or F.key_end is not None) and q0 < reach.full_start:
        x = _from(x, reach.starts - q0, 0.0)
    if F.left is not None and q0 + x.shape[1] > reach.full_end:
        x = _before(x, reach.ends - q0, 0.0)
    return x
