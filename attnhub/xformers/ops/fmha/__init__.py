"""xformers' `memory_efficient_attention`, under the names that it has there."""

from attnhub.xformers.ops.fmha import attn_bias
from attnhub.xformers.ops.fmha._attention import (
    AnyKernel,
    memory_efficient_attention,
    memory_efficient_attention_forward,
)
from attnhub.xformers.ops.fmha.attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask

# In xformers each names a kernel for the two passes. Here `use_backend` does that.
MemoryEfficientAttentionCutlassOp = AnyKernel, AnyKernel
MemoryEfficientAttentionCutlassFwdFlashBwOp = AnyKernel, AnyKernel
MemoryEfficientAttentionFlashAttentionOp = AnyKernel, AnyKernel

__all__ = [
    "AttentionBias",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "attn_bias",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
]
