"""Between a Workload, which users write and store, and a Problem, which routing sees."""

import torch

from attnhub.call.inputs import CallKind
from attnhub.call.problem import Problem, dtype_name
from attnhub.registry.workloads import Workload


def problem_of(w: Workload) -> Problem:
    """The workload's inference call, as far as routing by time looks at it."""
    call: CallKind = "cache" if w.cache else "packed" if w.lengths else "dense"
    seq_q = max(w.lengths) if w.lengths else w.seq or 1
    seq_k, batch = w.cache or w.seq_k or seq_q, len(w.lengths) if w.lengths else w.batch
    tokens_q, tokens_k = (sum(w.lengths),) * 2 if w.lengths else (batch * seq_q, batch * seq_k)
    left, right = (None if side < 0 else side for side in w.window or (-1, -1))
    right = 0 if w.causal or w.cache else right
    return Problem(
        call, getattr(torch, w.dtype), batch, seq_q, seq_k, *w.heads, w.dim, w.dim_v or w.dim, tokens_q, tokens_k, 1.0,
        left if left is not None and left < seq_k - 1 else None, right if seq_q > 1 else None, w.softcap or None,
        w.alibi, w.sinks, False, w.dropout, w.deterministic, key_range=w.key_range, page_size=w.page,
        bias_shape=(1, w.heads[0], seq_q, seq_k) if w.bias else None,
        mask_shape=(batch, 1, seq_q, seq_k) if w.mask else None, batch_invariant=w.batch_invariant, latent=w.latent,
        cache_dtype=torch.float8_e4m3fn if w.fp8 else None,
    )  # fmt: skip


def workload_of(p: Problem) -> Workload:
    """A workload that costs about what the call did. Lengths that lay on the GPU are made up from their bounds."""
    sizes: dict[str, object] = {"batch": p.batch, "seq": p.seq_q}
    if p.call == "cache":
        sizes |= {"cache": p.seq_k, "page": p.page_size, "seq": max(1, p.tokens_q // p.batch)}
    elif p.call == "packed":
        others = max(1, min(p.seq_q, (p.tokens_q - p.seq_q) // max(p.batch - 1, 1)))
        sizes = {"lengths": [p.seq_q] + [others] * (p.batch - 1)}
    elif p.seq_k != p.seq_q:
        sizes["seq_k"] = p.seq_k
    window = [-1 if side is None else side for side in (p.left, p.right)] if p.left is not None or p.right else None
    features = {
        "heads": (p.heads, p.kv_heads), "dim": p.dim, "dim_v": p.dim_v if p.dim_v != p.dim else None,
        "dtype": dtype_name(p.dtype), "causal": p.right == 0, "window": window, "dropout": p.dropout_p,
        "softcap": p.softcap, "alibi": p.alibi, "sinks": p.sinks, "bias": p.bias_shape is not None,
        "mask": p.mask_shape is not None, "key_range": p.key_range, "deterministic": p.deterministic,
        "batch_invariant": p.batch_invariant, "latent": p.latent, "fp8": p.cache_dtype is not None,
    }  # fmt: skip
    return Workload.model_validate(sizes | features)
