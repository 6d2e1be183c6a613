"""What one rank's queries see of another rank's keys, as ordinary attention calls."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

from attnhub.call.problem import open_if_wide
from attnhub.distributed._documents import Offsets
from attnhub.distributed._sharding import Order, chunks_of


class Block(NamedTuple):
    """A dense call or, if it has offsets, a packed one."""

    queries: slice  # of the queries' shard
    keys: slice  # of the keys' shard
    left: int | None = None  # the window, relative to this call's own bottom-right diagonal
    right: int | None = None
    first_key: int = 0  # its position in the whole sequence
    stride: int = 1  # between the positions of its keys
    offsets: tuple[Offsets, Offsets] | None = None  # into `queries` and `keys`

    @property
    def batch(self) -> int | slice:
        """Indexes a shard's batch axis, which a packed call does not have."""
        return 0 if self.offsets else slice(None)


class _Chunk(NamedTuple):
    """Tokens at the positions `phase + stride * i`, for i in `span`."""

    span: range
    phase: int
    stride: int
    origin: int  # what to subtract from i to index the shard

    def documents(self, offsets: Offsets | None) -> list[range]:
        """The part of `span` in each document."""
        if offsets is None:
            return [self.span]
        edges = [-((self.phase - offset) // self.stride) for offset in offsets]
        return [range(max(start, self.span.start), min(stop, self.span.stop)) for start, stop in pairwise(edges)]

    def in_shard(self, start: int, stop: int) -> slice:
        return slice(start - self.origin, stop - self.origin)


class Geometry(NamedTuple):
    order: Order
    size: int  # the number of ranks
    shard_q: int  # the tokens in a shard
    shard_k: int
    left: int | None  # the window over the whole sequence
    right: int | None
    hides_keys: bool  # by their position, as key_range does
    documents: Offsets | None = None

    def blocks(self, query_rank: int, key_rank: int) -> Iterator[Block]:
        if self.left is None and self.right is None and not self.hides_keys and self.documents is None:
            if self.shard_q and self.shard_k:
                yield Block(slice(None), slice(None))
            return
        q_chunks = self._chunks(query_rank, self.shard_q, self.size * (self.shard_k - self.shard_q))
        for q, k in product(q_chunks, self._chunks(key_rank, self.shard_k, 0)):
            for (left, right), spans in self._spans_by_window(q, k).items():
                q_spans, k_spans = zip(*spans, strict=True)
                yield Block(
                    q.in_shard(q_spans[0].start, q_spans[-1].stop),
                    k.in_shard(k_spans[0].start, k_spans[-1].stop),
                    # A side that hides nothing would otherwise need a new plan for each batch's lengths.
                    open_if_wide(left, max(map(len, k_spans))),
                    open_if_wide(right, max(map(len, q_spans))),
                    k.phase + k.stride * k_spans[0].start,
                    k.stride,
                    _offsets(spans) if len(spans) > 1 else None,
                )

    def _chunks(self, rank: int, shard: int, first_position: int) -> Iterator[_Chunk]:
        if self.order == "striped":
            start = first_position // self.size
            yield _Chunk(range(start, start + shard), rank, self.size, start)
            return
        chunks = chunks_of(self.order, rank, self.size)
        length = shard // len(chunks)
        for place, chunk in enumerate(chunks):
            start = first_position + chunk * length
            yield _Chunk(range(start, start + length), 0, 1, start - place * length)

    def _spans_by_window(self, q: _Chunk, k: _Chunk) -> dict[tuple[int | None, int | None], list[tuple[range, range]]]:
        """Each document's queries that see a key, and keys that are seen. Those with one window can share a call."""
        left = None if self.left is None else (self.left + k.phase - q.phase) // k.stride
        right = None if self.right is None else (self.right + q.phase - k.phase) // k.stride
        if left is not None and right is not None and left + right < 0:  # the window falls between two of these keys
            return {}
        found = defaultdict(list)
        for queries, keys in zip(q.documents(self.documents), k.documents(self.documents), strict=True):
            if not (queries and keys):
                continue
            # Cutting off what the window hides altogether also keeps both its sides from turning negative.
            q_span, k_span = _within(queries, keys, right, left), _within(keys, queries, left, right)
            if q_span and k_span:
                shift = q_span.stop - k_span.stop
                window = None if left is None else left - shift, None if right is None else right + shift
                found[window].append((q_span, k_span))
        return found


@functools.lru_cache(16)  # a model's layers ask the same, with one or two windows
def ring_steps(geometry: Geometry, rank: int) -> tuple[tuple[Block, ...], ...]:
    """The blocks of each step of the ring."""
    return tuple(tuple(geometry.blocks(rank, (rank - step) % geometry.size)) for step in range(geometry.size))


def _within(span: range, other: range, before: int | None, after: int | None) -> range:
    """The part of `span` that lies at most so far before and after `other`."""
    return range(
        span.start if before is None else max(span.start, other.start - before),
        span.stop if after is None else min(span.stop, other.stop + after),
    )


def _offsets(spans: list[tuple[range, range]]) -> tuple[Offsets, Offsets]:
    """Offsets cannot skip tokens, so those between two spans form a sequence with no keys, or one with no queries."""
    edges: list[tuple[int, int]] = []
    q_first, k_first = spans[0][0].start, spans[0][1].start
    k_stop = k_first
    for q, k in spans:
        edges += (q.start, k_stop), (q.start, k.start), (q.stop, k.stop)
        k_stop = k.stop
    distinct = dict.fromkeys(edges)
    return tuple(q - q_first for q, _ in distinct), tuple(k - k_first for _, k in distinct)
