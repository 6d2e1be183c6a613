"""Which keys a block of queries sees, and the reverse: the blocks to visit, and the few of them that need a mask.

`key_window` and `query_window` define the window for every kernel. A query stands at its position among the keys, and a
key at its position among the queries.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .access import Rows, Span, load_tile
from .features import Features
from .scores import Head, split_columns

NOWHERE = tl.constexpr(2**30)


@triton.jit
def live_keys(F: Features, batch: tl.tensor, keys: tl.tensor) -> tuple[tl.tensor, ...]:
    """The start and end of a sequence's key range."""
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
def key_window(F: Features, first: tl.tensor, last: tl.tensor) -> tl.tuple:
    """The start and end of the keys, real or not, in the window of some query at a position from `first` to `last`.

    With `first` and `last` swapped, those in the window of every such query. With a vector for both, those of each.
    """
    return 0 if F.left is None else first - F.left, NOWHERE if F.right is None else last + F.right + 1


@triton.jit
def query_window(F: Features, first: tl.tensor, last: tl.tensor) -> tl.tuple:
    """The reverse of `key_window`: the queries whose windows hold keys at these positions."""
    return 0 if F.right is None else first - F.right, NOWHERE if F.left is None else last + F.left + 1


@triton.jit
def key_bounds(F: Features, start: tl.tensor, end: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tuple:
    """`key_window`, within the keys from `start` to `end`."""
    window_start, window_end = key_window(F, first, last)
    if F.left is not None:
        start = tl.maximum(window_start, start)
    if F.right is not None:
        end = tl.minimum(window_end, end)
    return start, end


@triton.jit
def query_bounds(F: Features, start: tl.tensor, end: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tuple:
    """`query_window`, within the queries from `start` to `end`."""
    window_start, window_end = query_window(F, first, last)
    if F.right is not None:
        start = tl.maximum(window_start, start)
    if F.left is not None:
        end = tl.minimum(window_end, end)
    return start, end


@triton.jit
def hide_before(x: tl.tensor, columns: tl.tensor, starts: tl.tensor, value: tl.tensor) -> tl.tensor:
    """`x` with `value` in the columns before each row's start."""
    fixed, per_thread = split_columns(columns)
    return tl.where(fixed >= starts - per_thread, x, value)


@triton.jit
def hide_from(x: tl.tensor, columns: tl.tensor, ends: tl.tensor, value: tl.tensor) -> tl.tensor:
    """`x` with `value` in the columns from each row's end on."""
    fixed, per_thread = split_columns(columns)
    return tl.where(fixed < ends - per_thread, x, value)


class Visible(NamedTuple):
    """What a tile's rows see along the other axis. Each row sees from `starts` to `ends`; some row from `start` to
    `end`, which the tile visits; and every row from `full_start` to `full_end`, which needs no mask."""

    starts: Any
    ends: Any
    start: Any
    end: Any
    full_start: Any
    full_end: Any


@triton.jit
def visible_keys(
    F: Features, batch: tl.tensor, keys: tl.tensor, positions: tl.tensor, first: tl.tensor, last: tl.tensor
) -> Visible:
    start, end = live_keys(F, batch, keys)
    zeros = tl.zeros_like(positions)
    starts, ends = key_bounds(F, zeros + start, zeros + end, positions, positions)
    full_start, full_end = key_bounds(F, start, end, last, first)
    start, end = key_bounds(F, start, end, first, last)
    return Visible(starts, ends, start, end, full_start, full_end)


@triton.jit
def anchored(first_key: tl.tensor, visible: Visible, SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The bounds of a loop whose tiles count from a sequence's first key, so that padding before it moves none."""
    return first_key + (visible.start - first_key) // SIZE * SIZE, visible.end


@triton.jit
def visible_queries(
    F: Features, batch: tl.tensor, queries: tl.tensor, keys: tl.tensor, k0: tl.tensor, KEYS: tl.constexpr
) -> Visible:
    key, shift, zero = k0 + tl.arange(0, KEYS), keys - queries, tl.cast(0, tl.int32)
    zeros, first, last = tl.zeros_like(key), k0 - shift, k0 + KEYS - 1 - shift
    starts, ends = query_bounds(F, zeros, zeros + queries, key - shift, key - shift)
    full_start, full_end = query_bounds(F, zero, queries, last, first)
    start, end = query_bounds(F, zero, queries, first, last)
    if F.key_start is not None or F.key_end is not None:
        key_start, key_end = live_keys(F, batch, keys)
        starts = tl.where((key >= key_start) & (key < key_end), starts, NOWHERE)
        end = tl.where((k0 + KEYS > key_start) & (k0 < key_end), end, 0)
        full_start = tl.where((k0 >= key_start) & (k0 + KEYS <= key_end), full_start, NOWHERE)
    return Visible(starts, ends, start, end, full_start, full_end)


@triton.jit
def hide_keys(x: tl.tensor, F: Features, visible: Visible, k0: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Put `value` into a (queries, keys) tile wherever the query does not see the key."""
    # One loop with branches beats a masked and an unmasked loop, which make ptxas serialise the products.
    if k0 + x.shape[1] > visible.full_end:
        x = hide_from(x, tl.arange(0, x.shape[1])[None, :], (visible.ends - k0)[:, None], value)
    if (F.left is not None or F.key_start is not None) and k0 < visible.full_start:
        x = hide_before(x, tl.arange(0, x.shape[1])[None, :], (visible.starts - k0)[:, None], value)
    return x


@triton.jit
def hide_queries(x: tl.tensor, F: Features, visible: Visible, q0: tl.tensor) -> tl.tensor:
    """Put 0 into a (keys, queries) tile wherever the query does not see the key. Queries past the end need no mask."""
    if (F.right is not None or F.key_start is not None or F.key_end is not None) and q0 < visible.full_start:
        x = hide_before(x, tl.arange(0, x.shape[1])[None, :], (visible.starts - q0)[:, None], 0.0)
    if F.left is not None and q0 + x.shape[1] > visible.full_end:
        x = hide_from(x, tl.arange(0, x.shape[1])[None, :], (visible.ends - q0)[:, None], 0.0)
    return x


@triton.jit
def hide_masked(
    x: tl.tensor, F: Features, head: Head, q0: tl.tensor, k0: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    value: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Put `value` into a tile wherever the block mask hides the key. That is right for a tile of any kind."""
    if F.mask_mod is not None:
        x = tl.where(F.mask_mod(head.batch, head.index, q0, k0, queries, keys, F.mask_values), x, value)
    return x
