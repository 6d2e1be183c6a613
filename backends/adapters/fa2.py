"""`fa2` and `fa2-rocm`: flash-attn 2. Everything goes by keyword, since positions move between its releases."""

import inspect
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnhub.call.torch_internals import inner_function
from attnhub.plugin import CacheTensors, Forward, Found, Gradients, Problem, Tensors

from .builds import find_build, from_kernels_cache
from .flash_family import FlashAdapter, first_keys_to_read, new_gradients, operands, sides
from .probes import require_right_results, try_both_passes

_cached = [] if torch.version.hip else [partial(from_kernels_cache, "flash-attn2")]  # it has no ROCm build
_build = find_build(("flash_attn.flash_attn_interface",), *_cached)
interface = _build.interface


class FlashAttention2(FlashAdapter):
    def probe(self, device: torch.device) -> Found:
        # The hub's build names no release, so every known defect counts for it.
        version = _build.version("unknown" if _build.origin else sys.modules["flash_attn"].__version__)
        if "window_size" in inspect.signature(inner_function(interface._flash_attn_forward)).parameters:
            raise RuntimeError(f"flash-attn {version} is older than 2.7")
        try_both_passes(self, device)
        if not _build.origin:
            return Found(version)
        require_right_results(self, device, backward=True)
        return Found(
            version, [{"has": ["dropout"], "because": "this build draws its seeds in a way that is unverified"}]
        )

    def run_forward(self, problem: Problem, tensors: Tensors) -> Forward:
        run = interface._flash_attn_forward if problem.call == "dense" else interface._flash_attn_varlen_forward
        out, lse, _, rng_state = inner_function(run)(**_keywords(problem, tensors), return_softmax=False)
        return Forward(out, lse, (rng_state,) if problem.dropout_p else ())

    def run_backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        run = interface._flash_attn_backward if problem.call == "dense" else interface._flash_attn_varlen_backward
        gradients = new_gradients(tensors)
        inner_function(run)(
            **_keywords(problem, tensors), dout=d_out, out=saved.out, softmax_lse=saved.lse,
            dq=gradients.q, dk=gradients.k, dv=gradients.v, deterministic=problem.deterministic,
            rng_state=saved.rng_state[0] if saved.rng_state else None,
        )  # fmt: skip
        return gradients

    def run_cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        slots = tensors.k_cache.shape[1] * (1 if tensors.page_table is None else tensors.page_table.shape[1])
        starts = first_keys_to_read(problem, tensors) if tensors.page_table is None else None
        out, lse = interface.flash_attn_with_kvcache(
            q=tensors.q, k_cache=tensors.k_cache, v_cache=tensors.v_cache, cache_seqlens=tensors.cache_lengths,
            cache_leftpad=starts, block_table=tensors.page_table, softmax_scale=problem.scale,
            window_size=_sides(problem, slots), softcap=problem.softcap or 0.0, alibi_slopes=tensors.alibi_slopes,
            return_softmax_lse=True,
        )  # fmt: skip
        return Forward(out, lse)


class FlashAttention2Rocm(FlashAttention2):
    def probe(self, device: torch.device) -> Found:
        if getattr(interface, "USE_TRITON_ROCM", False):
            raise RuntimeError("this flash-attn uses its Triton kernels, whose contract is unverified")
        return super().probe(device)


def _sides(problem: Problem, keys: int) -> tuple[int, int]:
    left, right = sides(problem)
    if problem.alibi and problem.needs_lse and (left, right) == (-1, 0):
        # Its plain causal kernel adds slope * j, which shifts the LSE. A window that hides nothing avoids that kernel.
        return keys - 1, 0
    return left, right


def _keywords(problem: Problem, tensors: Tensors) -> dict[str, Any]:
    left, right = _sides(problem, problem.seq_k)
    return operands(problem, tensors) | {
        "dropout_p": problem.dropout_p, "softmax_scale": problem.scale,
        "causal": (left, right) == (-1, 0), "window_size_left": left, "window_size_right": right,
        "softcap": problem.softcap or 0.0, "alibi_slopes": tensors.alibi_slopes,
    }  # fmt: skip
