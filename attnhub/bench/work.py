"""The least work that a call must do, to turn a time into TFLOP/s or GB/s."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attnhub.call.problem import Problem
from attnhub.functions.block_mask import BlockMask
from attnhub.registry.workloads import Call

TRAINING_FACTOR = 3.5  # two products forward, and five backward
_SCORES_AT_ONCE = 2**24


def visible_pairs(problem: Problem, call: Call) -> int:
    """The (query, key) pairs inside the window, the key range and a prepared mask, over all sequences and heads."""
    bounds = _visible_keys(problem, call)
    if problem.block_mask:
        return sum(_kept_pairs(call.keywords["mask"], b, problem.heads, *each) for b, each in enumerate(bounds))
    return problem.heads * sum(int((ends - starts).clamp(min=0).sum()) for starts, ends in bounds)


def forward_flops(problem: Problem, call: Call) -> int:
    return 2 * visible_pairs(problem, call) * (problem.dim + problem.dim_v)


def cache_bytes(problem: Problem, call: Call) -> int:
    """Those of the keys and values that some query sees."""
    keys = sum(max(0, int(ends[-1] - starts[0])) for starts, ends in _visible_keys(problem, call) if len(starts))
    width = problem.dim if problem.latent else problem.dim + problem.dim_v
    return keys * problem.kv_heads * width * (problem.cache_dtype or problem.dtype).itemsize


def _kept_pairs(mask: BlockMask, sequence: int, heads: int, starts: Tensor, ends: Tensor) -> int:
    distinct, (seq_q, seq_k) = mask.blocks.shape[1], mask.shape[2:]
    keys, step = torch.arange(seq_k, device=mask.device), max(1, _SCORES_AT_ONCE // max(distinct * seq_k, 1))
    starts, ends, total = starts.to(mask.device)[:, None], ends.to(mask.device)[:, None], 0
    for first in range(0, seq_q, step):
        rows = slice(first, min(first + step, seq_q))
        kept = mask.part(slice(sequence, sequence + 1), slice(0, distinct), rows, slice(0, seq_k))
        total += int((kept & (keys >= starts[rows]) & (keys < ends[rows])).sum())
    return total * heads // distinct


def _visible_keys(problem: Problem, call: Call) -> Iterator[tuple[Tensor, Tensor]]:
    """For each sequence, where each query's keys start and end."""

    def listed(values: Tensor | int | None, default: int) -> list[int]:
        return torch.as_tensor(default if values is None else values, device="cpu").expand(problem.batch).tolist()

    def lengths(offsets: Tensor | None, default: int) -> list[int]:
        return listed(None if offsets is None else offsets.diff(), default)

    given = call.keywords.get
    queries, keys = lengths(given("cu_seqlens_q"), problem.seq_q), lengths(given("cu_seqlens_k"), problem.seq_k)
    if problem.call == "cache":
        new = lengths(given("cu_seqlens_q"), given("k_new", call.q).shape[1]) if problem.appends else listed(0, 0)
        keys = [
            held + added if held >= 0 else 0 for held, added in zip(listed(given("cache_lengths"), 0), new, strict=True)
        ]
    first, last = given("key_range") or (given("cache_starts"), None)
    for rows, count, start, end in zip(queries, keys, listed(first, 0), listed(last, problem.seq_k), strict=True):
        positions = torch.arange(count - rows, count, device="cpu")
        left, right = (count + rows if side is None else side for side in (problem.left, problem.right))
        yield (positions - left).clamp(min=max(start, 0)), (positions + right + 1).clamp(max=min(end, count))
