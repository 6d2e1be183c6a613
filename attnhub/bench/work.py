"""The least work that a call must do, to turn a time into TFLOP/s or GB/s."""

import torch

from attnhub._problem import Problem
from attnhub.bench.workloads import Call

TRAINING_FACTOR = 3.5  # two products forward, and five backward


def visible_pairs(problem: Problem, call: Call) -> int:
    """The (query, key) pairs inside the band, over all sequences of one head."""
    total = 0
    for queries, keys in _lengths(problem, call):
        positions = torch.arange(keys - queries, keys, device="cpu")
        starts = positions * 0 if problem.left is None else (positions - problem.left).clamp(min=0)
        ends = positions * 0 + keys if problem.right is None else (positions + problem.right + 1).clamp(max=keys)
        total += int((ends - starts).clamp(min=0).sum())
    return total


def forward_flops(problem: Problem, call: Call) -> int:
    return 2 * visible_pairs(problem, call) * problem.heads * (problem.dim + problem.dim_v)


def cache_bytes(problem: Problem, call: Call) -> int:
    reach = problem.seq_k if problem.left is None else problem.left + problem.seq_q
    keys = sum(min(keys, reach) for _, keys in _lengths(problem, call))
    return keys * problem.kv_heads * (problem.dim + problem.dim_v) * problem.dtype.itemsize


def _lengths(problem: Problem, call: Call) -> list[tuple[int, int]]:
    def per_sequence(offsets: str, default: int) -> list[int]:
        found = call.keywords.get(offsets)
        return [default] * problem.batch if found is None else found.diff().tolist()

    keys = per_sequence("cu_seqlens_k", problem.seq_k)
    if problem.call == "cache":
        keys = torch.as_tensor(call.keywords["cache_lengths"]).expand(problem.batch).clamp(min=0).tolist()
    return list(zip(per_sequence("cu_seqlens_q", problem.seq_q), keys, strict=True))
