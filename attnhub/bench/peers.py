"""What the baselines have in common."""

from collections.abc import Callable

from torch import Tensor

from attnhub.call.errors import UnsupportedError
from attnhub.call.problem import Problem

Attend = Callable[[], Tensor]
Settings = dict[str, Attend]  # a peer's ways to make one call, of which the fastest counts


def refuse(problem: Problem, *lacks: str) -> None:
    """Also refuses what no peer is timed with."""
    used = {
        "packed": problem.call == "packed" or problem.packed_queries, "softcap": problem.softcap,
        "sinks": problem.sinks, "paged": problem.page_size, "deterministic": problem.deterministic,
        "dropout": problem.dropout_p, "key_range": problem.key_range, "mask": problem.mask_shape,
        "append": problem.appends, "cache_starts": problem.cache_starts, "mask_mod": problem.block_mask,
        "score_mod": problem.score_mod, "FP8": problem.cache_dtype, "tree_mask": problem.tree_mask,
        "batch_invariant": problem.batch_invariant, "ALiBi": problem.alibi, "bias": problem.bias_shape,
    }  # fmt: skip
    if found := [name for name in (*lacks, "append", "cache_starts", "tree_mask", "batch_invariant") if used[name]]:
        raise UnsupportedError(f"not timed with {found[0]}")
