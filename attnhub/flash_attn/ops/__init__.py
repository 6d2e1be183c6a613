"""Of flash-attn's fused operators, the rotary one."""
