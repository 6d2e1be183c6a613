"""The results of `nn.TransformerEncoder`'s inference path, which any TorchFunctionMode switches off.

That path drops the padding and puts zeros back, where the ordinary one computes padded rows like any other.
"""

import functools
from collections.abc import Callable
from types import FunctionType

import torch
from torch import Tensor, nn


@functools.cache
def keep_padding_zero(is_patched: Callable[[], bool]) -> None:
    """Wrap the encoder's forward pass. It changes only while `is_patched()` holds."""
    original = nn.TransformerEncoder.forward

    def forward(
        self: nn.TransformerEncoder, src: Tensor, mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None, is_causal: bool | None = None,
    ) -> Tensor:  # fmt: skip
        padding = None
        if mask is None and src_key_padding_mask is not None and not torch.compiler.is_compiling() and is_patched():
            padding = _dropped_rows(self, src, src_key_padding_mask)
        if padding is None:
            return original(self, src, mask, src_key_padding_mask, is_causal)
        states = src.masked_fill(padding[..., None], 0)
        for layer in self.layers:
            states = layer(states, src_mask=None, is_causal=False, src_key_padding_mask=padding)
        states = states.masked_fill(padding[..., None], 0)
        return states if self.norm is None else self.norm(states)

    # TorchScript compiles the source of the wrapped function, but looks its names up in the wrapper's globals.
    names = original.__globals__ | forward.__globals__
    wrapper = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    nn.TransformerEncoder.forward = functools.wraps(original)(wrapper)  # type: ignore[method-assign]


def _dropped_rows(encoder: nn.TransformerEncoder, src: Tensor, padding: Tensor) -> Tensor | None:
    """(B, S), or None if PyTorch would not take its inference path."""
    first = encoder.layers[0]
    if not (torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)):
        return None
    if first.training or torch.is_autocast_enabled() or src.is_nested or src.is_meta:
        return None
    if src.ndim != 3 or padding.shape != src.shape[:2]:
        return None
    if torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters())):
        return None
    lengths = padding.logical_not().sum(1, keepdim=True)
    tails = torch.arange(src.shape[1], device=padding.device) >= lengths
    return tails if not getattr(encoder, "mask_check", True) or torch.equal(tails, padding.bool()) else None
