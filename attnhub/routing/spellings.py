"""What to tell a user who names a backend as PyTorch, transformers, diffusers or vLLM would.

These are not aliases: most stand for a kernel that attnhub does not run, or for more than one.
"""

import re

_HINTS = {
    "math|eager|native-math|naive|vanilla|reference": "The backend in plain PyTorch is 'sdpa-chunked'",
    "(native-)?flash(-?attention)?|flash-varlen": "PyTorch's flash kernel is 'sdpa-flash', and flash-attn's is 'fa2'",
    "(native-)?cudnn(-attention)?": "cuDNN's kernel is 'sdpa-cudnn'",
    "(native-|mem-|memory-)?efficient(-attention)?": "PyTorch's memory-efficient kernel is 'sdpa-efficient'",
    "native|(py)?torch(-sdpa)?|scaled-dot-product-attention": "PyTorch's own kernels are 'sdpa'",
    ".*flash.*3.*": "FlashAttention-3 is 'fa3'",
    ".*flash.*4.*": "FlashAttention-4 is 'fa4'",
    ".*flash-?att.*": "flash-attn 2 is 'fa2'",
    "triton-attn": "attnhub's Triton kernels are 'triton'",
    "flex.*": "attnhub does not run FlexAttention. 'triton' takes masks, biases, ALiBi and softcap",
    "sage.*": "SageAttention is 'sage', which needs allow_int8=True",
    "flashinfer|overrideable": "attnhub has no such backend. 'auto' takes the best that it has",
    "default|none|best|any|all|attnhub": "'auto' leaves the choice to attnhub",
}


def hint_for(word: str) -> str:
    """A sentence that leads from another library's name to ours, or nothing."""
    name = re.split(r"[.|]", word.lower())[-1].replace("_", "-").strip("-")  # as in SDPBackend.MATH and paged|eager
    return next((f" {hint}." for pattern, hint in _HINTS.items() if re.fullmatch(pattern, name)), "")
