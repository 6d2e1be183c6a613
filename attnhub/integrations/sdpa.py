"""Sending a whole model's calls of PyTorch's `scaled_dot_product_attention` to attnhub."""

import warnings
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnhub.call.errors import UnsupportedError
from attnhub.call.reminder import Reminder
from attnhub.call.torch_internals import TORCH_SDPA, function_modes, is_sdpa_pinned
from attnhub.integrations.encoder import keep_padding_zero
from attnhub.integrations.sdpa_function import scaled_dot_product_attention

__all__ = ["patch_sdpa", "scaled_dot_product_attention"]


class patch_sdpa:
    """Send this thread's calls of PyTorch's `scaled_dot_product_attention` to attnhub: `with patch_sdpa(): ...`.

    It catches the function under whatever name it was imported, and inside `nn.MultiheadAttention`. With activation
    checkpointing, call `backward()` in the block too.
    """

    def __init__(self) -> None:
        self._mode, self._reminder = _Redirection(), None
        if not torch.compiler.is_compiling():
            self._reminder = Reminder("attnhub.patch_sdpa()")
            keep_padding_zero(_is_the_only_mode)

    def __enter__(self) -> Self:
        if self._reminder is not None:
            self._reminder.cancel()
        self._mode.__enter__()
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._mode.__exit__(kind, error, traceback)


def _is_the_only_mode() -> bool:
    return {type(mode) for mode in function_modes()} == {_Redirection}


class _Redirection(TorchFunctionMode):
    """Apart from `patch_sdpa`, since torch.compile takes no mode that has its own `__enter__`."""

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is TORCH_SDPA and not is_sdpa_pinned():
            return _redirect(*args, **(kwargs or {}))
        if func in _CALLERS_OF_SDPA and all(kind in (Tensor, torch.nn.Parameter) for kind in types):
            with self:
                return _CALLERS_OF_SDPA[func](*args, **(kwargs or {}))
        if func is Tensor.unflatten:  # under any mode, torch.compile cannot trace the method
            func = torch.unflatten
        return func(*args, **(kwargs or {}))


def _redirect(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, **keywords: Any,
) -> Tensor:  # fmt: skip
    if any(x.is_nested or hasattr(x, "device_mesh") for x in (query, key, value)):
        warnings.warn("patch_sdpa leaves attention over nested tensors and DTensors to PyTorch", stacklevel=2)
        return TORCH_SDPA(query, key, value, attn_mask, dropout_p, is_causal, **keywords)
    if dropout_p > 0 and _in_autograd_function():
        raise UnsupportedError(
            "patch_sdpa cannot serve dropout inside a reentrant checkpoint or another autograd.Function: recomputed "
            "after the block, it would silently draw another mask. Pass use_reentrant=False, or call "
            "attnhub.scaled_dot_product_attention"
        )
    return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **keywords)


def _in_autograd_function() -> bool:
    """Only inference mode and the forward of an autograd.Function switch forward-mode gradients off."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    return not (torch.is_inference_mode_enabled() or torch._C._is_fwd_grad_enabled())


def _without_override_check(function: Any) -> Callable[..., Any]:
    """A copy of a torch function that runs its body, where the original would hand itself to the active mode."""
    names = function.__globals__ | dict.fromkeys(("has_torch_function", "has_torch_function_unary"), _never)
    names["_check_key_padding_mask"] = _check_padding  # torch.compile cannot trace torch's own
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _check_padding(mask: Tensor, keys: int, batch: int) -> None:
    if mask.shape != (batch, keys):
        raise AssertionError(f"key_padding_mask must have shape ({batch}, {keys}), but has {tuple(mask.shape)}")


def _never(_: object) -> bool:
    return False


# torch suspends a mode while it handles a function, and these reach attention from within: the backward passes do
# when they recompute a checkpoint.
_CALLERS_OF_SDPA = {
    function: _without_override_check(function)
    for function in (
        torch.nn.functional.multi_head_attention_forward,
        Tensor.backward,
        torch.autograd.backward,
        torch.autograd.grad,
    )
}
