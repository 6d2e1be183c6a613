"""Sending PyTorch's `scaled_dot_product_attention` to attnhub, for `install()` and `patch_sdpa()`.

In eager mode a kernel for that one operator does it, so other operations cost nothing. torch.compile would neither
guard on what a kernel decides nor put it in the keys of its caches, so there the call is replaced before it enters the
graph, and the kernel leaves all that is traced to PyTorch.
"""

import functools
import threading
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.compiler import is_dynamo_compiling
from torch.nn.attention.bias import CausalBias

from attnhub.call import torch_internals as internals
from attnhub.call.errors import UnsupportedError
from attnhub.call.torch_internals import (
    TORCH_SDPA,
    composite_sdpa,
    has_only_math_sdpa,
    has_own_dispatch,
    is_sdpa_pinned,
    is_transformed,
    needs_aten_ops,
    set_thread_count,
    thread_count,
)
from attnhub.integrations import permissions
from attnhub.integrations.sdpa_function import attend, with_permission
from attnhub.routing.backend_scope import choice_in_force

_OPERATOR = "aten::scaled_dot_product_attention"
# The first two serve inference mode. A composite operator has no kernel of its own for any of the four.
_DISPATCH_KEYS = "CPU", "CUDA", "AutogradCPU", "AutogradCUDA"
_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64
_DEPTH = "attnhub.patch_sdpa"


class _Traced(threading.local):
    """The blocks entered in compiled code, which cannot write to torch's thread-local state."""

    def __init__(self) -> None:
        self.blocks: list[None] = []


_traced = _Traced()
_lock = threading.RLock()
_library: torch.library.Library | None = None
_retired_kernels: list[object] = []
_open_blocks = 0  # of all threads
_is_installed = False
_in_block = internals.result_reader(lambda: thread_count(_DEPTH) > 0)
_is_on = internals.result_reader(lambda: _is_installed or thread_count(_DEPTH) > 0)


def set_installed(is_installed: bool) -> None:
    global _is_installed, _library
    with _lock:
        _is_installed = is_installed
        if is_installed:
            _register()
        elif _library is not None and not _open_blocks:
            # Another thread may be waiting for the GIL inside a kernel, which must outlive its registration.
            _retired_kernels.extend(torch.library.get_kernel(_OPERATOR, key) for key in _DISPATCH_KEYS)
            internals.destroy_library(_library)
            _library = None


def enter_block() -> None:
    global _open_blocks
    if is_dynamo_compiling() or _traced.blocks:
        _traced.blocks.append(None)
        return
    with _lock:
        _open_blocks += 1
        if _library is None:
            _register()
    set_thread_count(_DEPTH, thread_count(_DEPTH) + 1)


def leave_block() -> None:
    """The kernels stay: registering them for each block would be slow, and would race with other threads' calls."""
    global _open_blocks
    if _traced.blocks:
        _traced.blocks.pop()
    elif depth := thread_count(_DEPTH):  # a generator may end its block on another thread
        set_thread_count(_DEPTH, depth - 1)
        with _lock:
            _open_blocks -= 1


def is_patched() -> bool:
    return bool(_traced.blocks) or _in_block.value


def pytorch_sdpa() -> Any:
    """The quickest way to PyTorch's own attention, as things stand."""
    return TORCH_SDPA if _library is None else composite_sdpa


def _register() -> None:
    global _library
    _forget_unguarded_code()
    if _library is None:
        _library = torch.library.Library("aten", "IMPL")
        for key in _DISPATCH_KEYS:
            _library.impl(_OPERATOR, _kernel, key)


_forget_unguarded_code = functools.cache(internals.forget_compiled_code)  # that compiled before this module loaded


def _kernel(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    if (_is_installed or thread_count(_DEPTH)) and _is_for_attnhub(query, key, value, attn_mask):
        out = _attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        if out is not None:
            return out
    return composite_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _is_for_attnhub(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    if is_sdpa_pinned() or has_only_math_sdpa() or needs_aten_ops():
        return False
    if is_transformed() and not is_dynamo_compiling():
        return not any(x is not None and has_own_dispatch(internals.unwrapped(x)) for x in (query, key, value, mask))
    if type(query) is type(key) is type(value) is Tensor and (mask is None or type(mask) is Tensor):
        return True
    return not any(x is not None and has_own_dispatch(x) for x in (query, key, value, mask))


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor | None:  # fmt: skip
    """None if attnhub does not take these arguments. PyTorch then computes the call, or raises its own error."""
    if dropout_p and not _is_installed and internals.in_autograd_function():
        raise UnsupportedError(
            "patch_sdpa cannot serve dropout inside a reentrant checkpoint or another autograd.Function: recomputed "
            "after the block, it would silently draw another mask. Pass use_reentrant=False, or use attnhub.install()"
        )
    try:
        backend = None
        if dropout_p and _torch_would_run_math(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa):
            backend = choice_in_force(None) or _without_foreign_dropout()
        return attend(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, backend, permissions.installed
        )
    except (TypeError, ValueError):
        from attnhub.routing.choice import parse

        parse(choice_in_force(None))  # a misspelt ATTNHUB_BACKEND is no reason to step aside
        return None


def _attend_compiled(*arguments: Any, **keywords: Any) -> Tensor:
    return with_permission(permissions.installed, *arguments, **keywords)


def _torch_would_run_math(query: Tensor, *others: Any) -> bool:
    """For a call with dropout. That kernel has every derivative, which a backend with a mask of its own has not."""
    if is_dynamo_compiling():  # the ops take only attnhub's mask in any case
        return False
    if query.is_cpu:
        return True
    call = cuda.SDPAParams(query, *others)
    kernels = cuda.can_use_efficient_attention, cuda.can_use_flash_attention, cuda.can_use_cudnn_attention
    return not any(can_use(call) for can_use in kernels)


def _without_foreign_dropout() -> str:
    from attnhub.registry.specs import registry

    return ",".join(f"-{name}" for name, spec in registry().specs.items() if spec.dropout not in (None, "seeded"))


def _is_redirected(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **__: Any) -> bool:
    """For calls that have not been through the dispatcher, which would have picked the kernel by these facts."""
    if not ((_traced.blocks or _is_on.value) and all(isinstance(x, Tensor) for x in (query, key, value))):
        return False
    if query.is_nested or query.device.type not in ("cpu", "cuda") or query.dtype not in _DTYPES:
        return False
    return _is_for_attnhub(query, key, value, attn_mask)


def _is_multi_head_redirected(query: Any, key: Any, value: Any, *_: Any, **keywords: Any) -> bool:
    return not keywords.get("need_weights") and _is_redirected(query, key, value)


def _redirect_causal_biases() -> None:
    """A `causal_lower_right` takes the call before the dispatcher does, and would launch a kernel or build a mask."""
    original = CausalBias.__torch_function__.__func__  # type: ignore[attr-defined]

    def handle(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is TORCH_SDPA and _is_redirected(*args, **(kwargs or {})):
            out = _attend(*args, **(kwargs or {}))
            if out is not None:
                return out
        return original(cls, func, types, args, kwargs)

    CausalBias.__torch_function__ = classmethod(handle)  # type: ignore[assignment,method-assign]


# None of this changes a call until the redirection is on. It is done on import, since the first block may be entered
# in compiled code.
_redirect_causal_biases()
internals.replace_when_compiling(TORCH_SDPA, _attend_compiled, _is_redirected)
internals.replace_when_compiling(
    torch.nn.functional.multi_head_attention_forward, internals.traceable_multi_head_attention(),
    _is_multi_head_redirected,
)  # fmt: skip
internals.never_compile(_kernel)
