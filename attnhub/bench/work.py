"""The least work that a call must do, to turn a time into TFLOP/s or GB/s."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attnhub.call.problem import Problem
from attnhub.registry.workloads import Call

TRAINING_FACTOR = 3.5  # two products forward, and five backward


def visible_pairs(problem: Problem, call: Call) -> int:
    """The (query, key) pairs inside the window and the key range, over all sequences of one head."""
    return sum(int((ends - starts).clamp(min=0).sum()) for starts, ends in _visible_keys(problem, call))


def forward_flops(problem: Problem, call: Call) -> int:
    return 2 * visible_pairs(problem, call) * problem.heads * (problem.dim + problem.dim_v)


def cache_bytes(problem: Problem, call: Call) -> int:
    """Those of the keys and values that some query sees."""
    keys = sum(max(0, int(ends[-1] - starts[0])) for starts, ends in _visible_keys(problem, call) if len(starts))
    return keys * problem.kv_heads * (problem.dim + problem.dim_v) * problem.dtype.itemsize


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
