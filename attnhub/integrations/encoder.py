"""Leaving the fused inference paths of `nn.MultiheadAttention` and the encoder, which attend without SDPA.

The encoder's path drops the padding and puts zeros back, where the ordinary one computes padded rows like any other.
Those zeros are kept.
"""

import functools
from types import FunctionType

import torch
from torch import Tensor, nn

from attnhub.call.torch_internals import result_reader
from attnhub.integrations.redirection import is_patched

# torch.compile knows torch's getter only by its name, which is about to be taken.
_torch_switch = result_reader(torch.backends.mha.get_fastpath_enabled)


def leave_fast_paths_when_patched() -> None:
    """Wrap torch's switch for those paths, and the encoder's forward pass. Both change only inside `patch_sdpa`."""
    torch.backends.mha.get_fastpath_enabled = get_fastpath_enabled
    _keep_padding_zero()


def get_fastpath_enabled() -> bool:
    if not torch.jit.is_scripting():  # in this form, TorchScript leaves the branch uncompiled
        return _torch_switch.value and not is_patched()
    return True


def _keep_padding_zero() -> None:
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
    if not (_torch_switch.value and getattr(encoder, "use_nested_tensor", False)):
        return None
    if first.training or torch.is_autocast_enabled() or src.is_nested or src.is_meta:
        return None
    if torch.overrides.has_torch_function((src,)):
        return None
    if src.ndim != 3 or padding.shape != src.shape[:2]:
        return None
    if torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters())):
        return None
    lengths = padding.logical_not().sum(1, keepdim=True)
    tails = torch.arange(src.shape[1], device=padding.device) >= lengths
    return tails if not getattr(encoder, "mask_check", True) or torch.equal(tails, padding.bool()) else None
