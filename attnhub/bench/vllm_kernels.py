"""The kernels that vLLM ships: its build of FlashAttention-3, and FlashMLA.

A cache call's schedule is made beforehand, as vLLM makes it once a step for all layers. Over an FP8 cache both need an
FP8 q, which is quantised beforehand too: that shows in their error, and not in their time.
"""

import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnhub.bench.peers import Attend, Settings, refuse
from attnhub.call.errors import UnsupportedError
from attnhub.call.problem import Problem
from attnhub.registry.workloads import Call

_SPLITS = 0, 1, 32  # its own choice, none, and vLLM's in a CUDA graph
_FP8 = torch.float8_e4m3fn


def vllm_fa3(problem: Problem, call: Call) -> Attend | Settings:
    """It has softcap, sinks, FP8 and latent caches, which many other builds lack, and no backward pass."""
    if problem.grad:
        raise UnsupportedError("it has no backward pass")
    if not (problem.page_size or (problem.call == "dense" and (problem.softcap or problem.sinks))):
        raise UnsupportedError("it is timed only on paged caches, and on dense calls with softcap or sinks")
    if problem.latent and problem.cache_dtype:
        raise UnsupportedError("its latent cache has only 16 bits")
    refuse(problem, "ALiBi", "dropout", "key_range", "bias", "mask", "mask_mod", "score_mod")
    module, (q, k, v, given) = importlib.import_module("vllm.vllm_flash_attn"), call
    steps = torch.arange(problem.batch + 1, dtype=torch.int32, device=q.device)
    causal = _is_causal(problem)
    window = -1 if problem.left is None else problem.left, problem.right or -1
    shared: dict[str, Any] = {
        "max_seqlen_q": problem.seq_q, "max_seqlen_k": problem.seq_k, "causal": causal, "window_size": window,
        "cu_seqlens_q": given["cu_seqlens_q"] if problem.packed_queries else steps * problem.seq_q,
    }  # fmt: skip
    own: dict[str, Any] = {"softmax_scale": problem.scale, "softcap": problem.softcap or 0.0, "fa_version": 3}
    own["s_aux"] = given["sinks"].to(q.dtype) if problem.sinks else None
    q = q.flatten(0, -3)

    def attend(**setting: Any) -> Tensor:
        return module.flash_attn_varlen_func(q, k, v, **shared, **own, **setting).view(*call.q.shape[:-1], -1)

    if problem.call == "dense":
        k, v = k.flatten(0, 1), v.flatten(0, 1)
        return partial(attend, cu_seqlens_k=steps * problem.seq_k, num_splits=1)
    own |= {"seqused_k": given["cache_lengths"], "block_table": given["page_table"]}
    if problem.latent:  # its q and k are the rotary channels alone
        own["q_v"], q, k = q[..., : problem.dim_v], q[..., problem.dim_v :], k[..., problem.dim_v :]
    if problem.cache_dtype:
        q, q_scale = _quantised(q)
        scales = {"q_descale": q_scale, "k_descale": given["k_scale"], "v_descale": given["v_scale"]}
        own |= {name: x.expand(problem.batch, problem.kv_heads) for name, x in scales.items()}
    schedule = partial(
        module.get_scheduler_metadata, batch_size=problem.batch, num_heads_q=problem.heads,
        num_heads_kv=problem.kv_heads, headdim=q.shape[-1], headdim_v=problem.dim_v, qkv_dtype=q.dtype,
        cache_seqlens=given["cache_lengths"], page_size=problem.page_size, has_softcap=bool(problem.softcap), **shared,
    )  # fmt: skip
    return {
        f"num_splits={splits}": partial(attend, num_splits=splits, scheduler_metadata=schedule(num_splits=splits))
        for splits in _SPLITS
    }


def flashmla(problem: Problem, call: Call) -> Attend:
    if not problem.latent or (problem.dim, problem.dim_v, problem.page_size) != (576, 512, 64):
        raise UnsupportedError("it needs a latent cache with head dims of 576 and 512, in pages of 64")
    if problem.left is not None or problem.right:
        raise UnsupportedError("it has no window")
    refuse(problem, "packed", "softcap", "sinks", "ALiBi", "score_mod")
    q, k, _, given = call
    lengths, table, causal = given["cache_lengths"], given["page_table"], _is_causal(problem)
    if problem.cache_dtype:
        importlib.import_module("vllm._flashmla_extension_C")
        ops, (q, q_scale) = torch.ops._flashmla_extension_C, _quantised(q)
        rows = problem.seq_q * problem.heads // problem.kv_heads
        schedule = ops.get_mla_decoding_metadata_dense_fp8(lengths, rows, problem.kv_heads)
        arguments = q, k, problem.dim_v, lengths, table, problem.scale, causal, *schedule
        attend = partial(ops.fwd_kvcache_mla_fp8, *arguments, q_scale, given["k_scale"].reshape(1))
    else:
        module = importlib.import_module("vllm.third_party.flashmla.flash_mla_interface")
        schedule = module.get_mla_metadata()[0]  # the first call fills it
        attend = partial(
            module.flash_mla_with_kvcache, q, k, table, lengths, problem.dim_v, schedule, softmax_scale=problem.scale,
            causal=causal,
        )  # fmt: skip
    return lambda: attend()[0]


def _is_causal(problem: Problem) -> bool:
    """A lone query sees the same keys either way, but FlashAttention-3 picks its tile by the flag, which vLLM sets."""
    return problem.right == 0 or (problem.call == "cache" and problem.seq_q == 1)


def _quantised(q: Tensor) -> tuple[Tensor, Tensor]:
    scale = q.abs().max().float().reshape(1) / torch.finfo(_FP8).max
    return (q / scale).to(_FP8), scale
