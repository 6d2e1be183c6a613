"""`fa3`: FlashAttention-3. Its version is always 3.0.0, so the adapter reads signatures and tries each feature."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnhub.call.torch_internals import inner_function
from attnhub.plugin import CacheTensors, Forward, Found, Gradients, Problem, Tensors
from attnhub.registry import targets

from .builds import find_build, from_kernels_cache
from .flash_family import FlashAdapter, new_gradients, operands, sides
from .probes import require_right_results, try_cache_call, try_call
from .vllm_build import from_vllm

_build = find_build(
    ("flash_attn_interface", "flash_attn_3.flash_attn_interface"),
    partial(from_kernels_cache, "flash-attn3"),
    from_vllm,
    partial(from_kernels_cache, "vllm-flash-attn3"),
)
interface = _build.interface

_BUILT_DIMS = (256, 192, 128, 96, 64)


class _RawCall:
    """One of its raw functions under today's argument names, with None for required arguments that we do not use."""

    def __init__(self, function: Any) -> None:
        self._function = inner_function(function)
        parameters = inspect.signature(self._function).parameters
        self._unused = {name: None for name, found in parameters.items() if found.default is found.empty}
        self._causal = "is_causal" if "is_causal" in parameters else "causal"
        self._takes_pair = "window_size" in parameters

    def __call__(self, problem: Problem, **keywords: Any) -> Any:
        left, right = sides(problem)
        keywords |= {"softmax_scale": problem.scale, "softcap": problem.softcap or 0.0}
        keywords[self._causal] = (left, right) == (-1, 0)
        if self._takes_pair:
            keywords["window_size"] = (left, right)
        else:
            keywords |= {"window_size_left": left, "window_size_right": right}
        return self._function(**self._unused | keywords)


class FlashAttention3(FlashAdapter):
    def __init__(self) -> None:
        self._forward = _RawCall(interface._flash_attn_forward)
        self._backward = _no_backward if _build.is_vllm_fork else _RawCall(interface._flash_attn_backward)
        self._splits = 0  # 0 lets it choose

    def probe(self, device: torch.device) -> Found:
        flags = _build_flags()
        # It would launch its sm_90 kernel all the same, and a failed launch ends the process from C.
        if targets.target_of(device).gpu.architecture != "sm_90" and flags.get("FLASHATTENTION_DISABLE_SM8x", True):
            state = "was made without" if flags else "has no flash_attn_config module to show that it holds"
            raise RuntimeError(f"this build {state} the kernels for sm_8x")
        widest = next(
            (dim for dim in _BUILT_DIMS if _works(partial(try_call, self, device, False, torch.bfloat16, dim))), 0
        )
        if not widest:
            try_call(self, device, dtype=torch.bfloat16)  # for its error
        limits = [{"because": f"this build lacks {what}", **when} for what, when in self._gaps(device, widest, flags)]
        if not flags:
            because = "this build has no flash_attn_config module to show that it holds the kernels for unequal dims"
            limits.append({"because": because, "has": ["value_dim"], "unless_forced": True})
        if _build.is_vllm_fork:
            limits.append({"because": "vLLM's build cannot hide left padding in a cache", "has": ["cache_starts"]})
        if _build.origin:
            trains = all(limit.get("passes") != ["backward"] or "has" in limit for limit in limits)
            require_right_results(self, device, backward=trains, dim=min(widest, 128))
        return Found(_build.version("3.0.0"), limits)

    def _gaps(self, device: torch.device, widest: int, flags: dict[str, bool]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Builds leave out features to compile sooner, and only recent ones say which."""
        call = partial(try_call, self, device, dtype=torch.bfloat16, dim=widest)
        cache_call = partial(try_cache_call, self, device, torch.bfloat16, widest)
        if not _works(partial(cache_call, paged=False)):
            self._splits = 1
        trials: list[tuple[str, dict[str, Any], Callable[[], None]]] = [
            ("the backward pass", {"passes": ["backward"]}, partial(call, backward=True)),
            ("float16", {"dtypes": ["float16"]}, partial(call, dtype=torch.float16)),
            ("softcap", {"has": ["softcap"]}, partial(call, softcap=30.0)),
            ("sliding windows", {"has": ["window"]}, partial(call, left=3, right=0)),
            ("packed batches", {"calls": ["packed"]}, partial(call, packed=True)),
            ("per-sequence lengths", {"calls": ["cache"]}, partial(cache_call, paged=False)),
            ("paged caches", {"has": ["paged"]}, partial(cache_call, paged=True)),
        ]
        yield from ((what, when) for what, when, trial in trials if not _works(trial))
        if widest < _BUILT_DIMS[0]:
            yield f"head dims above {widest}", {"sizes": {"widest_dim": {"min": widest + 1}}}
        # Without these kernels it accepts unequal dims all the same, and runs the kernel for equal ones.
        if flags.get("FLASH_ATTENTION_DISABLE_HDIMDIFF192") or flags.get("FLASHATTENTION_DISABLE_HDIM192"):
            yield "unequal head dims", {"has": ["value_dim"]}
        # The change that made the flag work also made it an error at head dim 256. The build flags came later still.
        if not flags and (widest < 256 or _works(partial(call, backward=True, deterministic=True))):
            yield "a deterministic flag that is known to work", {"passes": ["backward"], "has": ["deterministic"]}

    def run_forward(self, problem: Problem, tensors: Tensors) -> Forward:
        out, lse, *_ = self._forward(problem, **operands(problem, tensors))
        return Forward(out, lse)

    def run_backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        gradients = new_gradients(tensors)
        self._backward(
            problem, **operands(problem, tensors), dout=d_out, out=saved.out, softmax_lse=saved.lse,
            dq=gradients.q, dk=gradients.k, dv=gradients.v, deterministic=problem.deterministic,
        )  # fmt: skip
        return gradients

    def run_cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        out, lse, *_ = self._forward(
            problem, q=tensors.q, k=tensors.k_cache, v=tensors.v_cache, seqused_k=tensors.cache_lengths,
            leftpad_k=tensors.cache_starts, page_table=tensors.page_table, cu_seqlens_q=tensors.cu_seqlens_q,
            max_seqlen_q=problem.seq_q if problem.packed_queries else None, num_splits=self._splits,
        )  # fmt: skip
        return Forward(out, lse)


def _no_backward(problem: Problem, **keywords: Any) -> Any:
    raise RuntimeError("vLLM's fork is kept up only for inference")


def _works(trial: Callable[[], None]) -> bool:
    try:
        trial()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True


def _build_flags() -> dict[str, bool]:
    if _build.is_vllm_fork:
        return {}
    package = f"{interface.__package__}." if _build.origin else ""
    try:
        return importlib.import_module(f"{package}flash_attn_config").CONFIG["build_flags"]
    except ImportError:
        return {}
