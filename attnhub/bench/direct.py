"""FlashAttention through its own public functions, on the calls where our adapters launch small kernels beside it.

Those kernels check offsets and clear padding. A comparison that charged them to the peer would flatter attnhub.
"""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnhub.call.errors import UnsupportedError
from attnhub.call.problem import Problem
from attnhub.registry.targets import target_of
from attnhub.registry.workloads import Call
from attnhub.routing.choice import exactly
from attnhub.routing.router import Router

# FlashAttention-3's module has two homes, and its adapter knows which one this build uses.
MODULES = {"fa2": "flash_attn", "fa3": "attnhub.backends.adapters.fa3:interface", "fa4": "flash_attn.cute"}
VLLM_FA3 = "vllm.vllm_flash_attn:flash_attn_varlen_func"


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


def vllm_fa3(problem: Problem, call: Call) -> Callable[[], Tensor]:
    """vLLM's build of FlashAttention-3. It has softcap and sinks, which many others lack, and no backward pass."""
    if problem.grad:
        raise UnsupportedError("it has no backward pass")
    if problem.call != "dense" or not (problem.softcap or problem.sinks):
        raise UnsupportedError("it is timed only on dense calls with softcap or sinks")
    if problem.alibi or problem.dropout_p or problem.key_range or problem.bias_shape or problem.mask_shape:
        raise UnsupportedError("it has no ALiBi, dropout, key range, bias or mask")
    if problem.block_mask or problem.score_mod:
        raise UnsupportedError("it takes no mask function or score function")
    function, (q, k, v, given) = pkgutil.resolve_name(VLLM_FA3), call
    steps = torch.arange(problem.batch + 1, dtype=torch.int32, device=q.device)
    attend = partial(
        function, *(x.flatten(0, 1) for x in (q, k, v)), max_seqlen_q=problem.seq_q, max_seqlen_k=problem.seq_k,
        cu_seqlens_q=steps * problem.seq_q, cu_seqlens_k=steps * problem.seq_k, softmax_scale=problem.scale,
        causal=problem.right == 0, window_size=[-1 if side is None else side for side in (problem.left, problem.right)],
        softcap=problem.softcap or 0.0, s_aux=given["sinks"].to(q.dtype) if problem.sinks else None, num_splits=1,
        fa_version=3,
    )  # fmt: skip
    return lambda: attend().unflatten(0, q.shape[:2])
