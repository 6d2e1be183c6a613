"""flash-attn's rotary embedding, in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from attnhub.call.errors import UnsupportedError
from attnhub.flash_attn._arguments import split_qkv, unstack
from attnhub.flash_attn._rotation import rotate
from attnhub.flash_attn.ops.triton.rotary import apply_rotary
from attnhub.integrations.errors import raising_runtime_errors

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
]


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False,
    seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None, max_seqlen: int | None = None,
) -> Tensor:  # fmt: skip
    """`apply_rotary`, with its arguments in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """For x (B, S, H, D), and tables that hold exactly its positions: (S, rotary dim / 2), or with B before that."""
    return rotate(x.to(torch.promote_types(x.dtype, cos.dtype)), cos[..., None, :], sin[..., None, :], interleaved)


@raising_runtime_errors
def apply_rotary_emb_qkv_(
    qkv: Tensor, cos: Tensor, sin: Tensor, cos_k: Tensor | None = None, sin_k: Tensor | None = None,
    interleaved: bool = False, seqlen_offsets: int | Tensor = 0, num_heads_q: int | None = None,
) -> Tensor:  # fmt: skip
    """Turn q and k in place, in (B, S, 3, H, D) or, with `num_heads_q`, in (B, S, H + 2 * Hk, D)."""
    q, k, v = split_qkv(qkv, num_heads_q)
    q = apply_rotary_emb(q, cos, sin, interleaved, True, seqlen_offsets)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    k = apply_rotary_emb(k, cos_k, sin_k, interleaved, True, seqlen_offsets)
    return _joined(qkv, q, k, v)


@raising_runtime_errors
def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turn k in place, in (B, S, 2, Hk, D)."""
    k, v = unstack("kv", kv, "batch", "seq")
    return _joined(kv, apply_rotary_emb(k, cos, sin, interleaved, True, seqlen_offsets), v)


def _joined(whole: Tensor, *parts: Tensor) -> Tensor:
    """`whole` holds the values already, but only the parts know their gradient."""
    if not (torch.is_grad_enabled() and any(part.requires_grad for part in parts)):
        return whole
    return torch.cat(parts, 2).view(whole.shape)


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for `dim` channels, and applies them. Subclasses read its attributes by these names."""

    inv_freq: Tensor

    def __init__(
        self, dim: int, base: float = 10000.0, interleaved: bool = False, scale_base: float | None = None,
        device: Any = None,
    ) -> None:  # fmt: skip
        if scale_base is not None:
            raise UnsupportedError(f"scale_base={scale_base} asks for xPos, which attnhub does not compute")
        super().__init__()
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale = self.scale_base = None
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._seq_len_cached = 0

    def forward(
        self, qkv: Tensor, kv: Tensor | None = None, seqlen_offset: int | Tensor = 0, max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
        """Turn a packed qkv in place or, with `kv`, q and kv. Offsets in a tensor need `max_seqlen` the first time."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor, so max_seqlen must say how many positions the tables need")
        tables = self._cos_cached, self._sin_cached
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *tables, None, None, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *tables, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *tables, self.interleaved, seqlen_offset)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim
        return (self.base**exponents).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: torch.dtype | None = None) -> None:
        held = self._cos_cached
        if held is not None and seqlen <= self._seq_len_cached and (held.device, held.dtype) == (device, dtype):
            return
        # Casting the model rounds the buffer, and large positions would magnify that error.
        rates = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        angles = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None] * rates.to(device)
        self._cos_cached, self._sin_cached = angles.cos().to(dtype=dtype), angles.sin().to(dtype=dtype)
        self._seq_len_cached = seqlen
