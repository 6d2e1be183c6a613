"""Asking what would run, and what could."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnhub.api.attention import attention, kvcache_attention, varlen_attention
from attnhub.call.check_calls import check_keywords, describe
from attnhub.call.inputs import CallKind, Options
from attnhub.call.problem import Problem
from attnhub.registry.report import Capabilities, report
from attnhub.registry.targets import resolve
from attnhub.routing import history
from attnhub.routing.backend_scope import choice_in_force
from attnhub.routing.decision import Decision
from attnhub.routing.router import Router

_FUNCTIONS: dict[CallKind, Callable[..., Any]] = {
    "dense": attention,
    "packed": varlen_attention,
    "cache": kvcache_attention,
}


def capabilities(gpu: torch.device | str | int | None = None) -> Capabilities:
    """What each backend supports on a GPU. The result prints as a table, and is a pydantic model.

    Args:
        gpu: None for this machine's current device, a torch device, or a name such as "h100", "RTX 4090", "mi300x",
            "sm_89", "gfx1100" or "cpu". For a name, every backend that could run there counts as installed.
    """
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
    problem, _, options = checked_call(q, k, v, keywords)
    target, choice = resolve(q.device if gpu is None and not q.is_meta else gpu), options["choice"]
    may_plan = history.is_planned(problem, target, choice)
    router = Router(problem, target, choice, history.failures(problem, target), may_plan)
    return Decision(*router.route()[:3], problem, router)


def function_for(keywords: dict[str, Any]) -> Callable[..., Any]:
    """Which of the three calls takes these keywords."""
    return _FUNCTIONS[_kind_of(keywords)]


def checked_call(q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]) -> tuple[Problem, Any, Options]:
    """Check a call without running it. The second result is its Tensors or CacheTensors."""
    function = function_for(keywords)
    try:
        bound = inspect.signature(function).bind(q, k, v, **keywords)
    except TypeError as error:
        raise TypeError(f"{function.__name__}() {error}") from None
    bound.apply_defaults()
    call = check_keywords(_kind_of(keywords), choice_in_force(keywords.get("backend")), **bound.arguments)
    return describe(call), call.tensors, call.options


def _kind_of(keywords: dict[str, Any]) -> CallKind:
    return "cache" if "cache_lengths" in keywords else "packed" if "cu_seqlens_q" in keywords else "dense"
