"""Asking what would run, and what could. The registry, and so pydantic, is imported on first use."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnhub.api import attention as _api
from attnhub.call import check_calls as calls
from attnhub.call.inputs import Options
from attnhub.call.problem import Problem, describe, describe_cache
from attnhub.routing import selector
from attnhub.routing.decision import Decision

if TYPE_CHECKING:
    from attnhub.bench.report import Benchmark
    from attnhub.registry.report import Capabilities


def capabilities(gpu: torch.device | str | int | None = None) -> "Capabilities":
    """What each backend supports on a GPU. The result prints as a table, and is a pydantic model.

    Args:
        gpu: None for this machine's current device, a torch device, or a name such as "h100", "RTX 4090", "mi300x",
            "sm_89", "gfx1100" or "cpu". For a name, every backend that could run there counts as installed.
    """
    from attnhub.registry.report import report
    from attnhub.registry.targets import resolve

    return report(resolve(gpu))


def explain(
    q: Tensor, k: Tensor, v: Tensor, *, gpu: torch.device | str | int | None = None, **keywords: Any
) -> Decision:
    """The backends that a call would run on, and why not the others. Meta tensors will do: the call is not run.

    Args:
        q, k, v: As for any of the three calls. With `cache_lengths`, k and v are the caches.
        gpu: As for `capabilities`. The default is the tensors' device, or the current device for meta tensors.
        keywords: Those of `attention`, `varlen_attention` or `kvcache_attention`.
    """
    from attnhub.registry.targets import resolve

    problem, _, options = checked_call(q, k, v, keywords)
    return selector.preview(problem, resolve(q.device if gpu is None and not q.is_meta else gpu), options.choice)


def benchmark(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> "Benchmark":
    """Time this very call on every eligible backend and on `auto`: forward, and forward plus backward.

    The keywords are those of any of the three calls; `backend` narrows the field. The result prints as a table.
    """
    from attnhub.bench.report import benchmark_call

    return benchmark_call(q, k, v, keywords)


def function_for(keywords: dict[str, Any]) -> Callable[..., Any]:
    """Which of the three calls takes these keywords."""
    if "cache_lengths" in keywords:
        return _api.kvcache_attention
    return _api.varlen_attention if "cu_seqlens_q" in keywords else _api.attention


def checked_call(q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]) -> tuple[Problem, Any, Options]:
    """Check a call without running it. The second result is its Tensors or CacheTensors."""
    function = function_for(keywords)
    try:
        bound = inspect.signature(function).bind(q, k, v, **keywords)
    except TypeError as error:
        raise TypeError(f"{function.__name__}() {error}") from None
    bound.apply_defaults()
    if function is _api.kvcache_attention:
        cache_tensors, options = calls.cache_call(**bound.arguments)
        return describe_cache(cache_tensors, options), cache_tensors, options
    check: Callable[..., Any] = calls.dense_call if function is _api.attention else calls.packed_call
    tensors, options = check(**bound.arguments)
    return describe(tensors, options), tensors, options
