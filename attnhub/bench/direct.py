"""FlashAttention through its own public functions, on the calls where our adapters launch small kernels beside it.

Those kernels check offsets and clear padding. A comparison that charged them to the peer would flatter attnhub.
"""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from attnhub.call.errors import UnsupportedError
from attnhub.call.problem import Problem
from attnhub.registry.targets import target_of
from attnhub.registry.workloads import Call
from attnhub.routing.choice import exactly
from attnhub.routing.router import Router

# FlashAttention-3's module has two homes, and its adapter knows which one this build uses.
MODULES = {"fa2": "flash_attn", "fa3": "attnhub.backends.adapters.fa3:interface", "fa4": "flash_attn.cute"}


def direct(name: str, problem: Problem, call: Call) -> Callable[[], Tensor]:
    if problem.call == "dense" and not problem.sinks:
        raise UnsupportedError(f"{name} is the same call")
    changes_scores = problem.softcap or problem.alibi or problem.score_mod
    if changes_scores or problem.dropout_p or problem.deterministic or problem.appends:
        raise UnsupportedError("it is timed only with causal masks, windows and sinks")
    Router(problem, target_of(call.q.device), exactly(name), {}).route()  # raises if it is missing, or would be wrong
    module, (q, k, v, given) = pkgutil.resolve_name(MODULES[name]), call
    keywords: dict[str, Any] = {"causal": problem.right == 0, "softmax_scale": problem.scale}
    if problem.left is not None or problem.right:
        open_side = None if name == "fa4" else -1
        keywords["window_size"] = [open_side if side is None else side for side in (problem.left, problem.right)]
    if problem.sinks:
        keywords["learnable_sink"] = given["sinks"]
    if problem.packed_queries:
        keywords |= {"cu_seqlens_q": given["cu_seqlens_q"], "max_seqlen_q": problem.seq_q}
    if problem.call == "dense":
        function = module.flash_attn_func
    elif problem.call == "packed":
        sizes = {key: value for key, value in given.items() if key.startswith(("cu_seqlens", "max_seqlen"))}
        function = partial(module.flash_attn_varlen_func, **sizes)
    elif name == "fa4":
        pages = given.get("page_table")
        function = partial(module.flash_attn_varlen_func, seqused_k=given["cache_lengths"], page_table=pages)
    else:
        table = {"block_table" if name == "fa2" else "page_table": given.get("page_table")}
        function = partial(module.flash_attn_with_kvcache, cache_seqlens=given["cache_lengths"], **table)

    def attend() -> Tensor:
        result = function(q, k, v, **keywords)
        return result[0] if isinstance(result, tuple) else result

    return attend
