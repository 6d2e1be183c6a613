"""The words in which capability files speak of a call, and what each means for a Problem."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from attnhub.call.arguments import FEATURES
from attnhub.call.problem import Problem, dtype_name, has_usual_scale
from attnhub.functions.program import parse

Pass = Literal["forward", "backward"]
DType = Literal["float16", "bfloat16", "float32", "float64"]

# A backend gets a call only if it declares every feature that the call uses. Most come from the table of arguments.
# These follow from the shapes, the window or the gradients, and give words that quote the call if it uses them.
_DERIVED_FEATURES: dict[str, Callable[[Problem], str | bool]] = {
    "gqa": lambda p: p.heads != p.kv_heads and f"grouped heads ({p.heads} query, {p.kv_heads} key/value)",
    "value_dim": lambda p: p.dim != p.dim_v and f"value dim {p.dim_v} with head dim {p.dim}",
    "causal": lambda p: p.right == 0 and "causal=True",
    "window": lambda p: (p.left is not None or bool(p.right)) and f"window=({p.left}, {p.right})",
    "nonpositive_scale": lambda p: not has_usual_scale(p) and f"scale={p.scale}",
    "bias_grad": lambda p: p.bias_grad and "a gradient for bias",
    "sinks_grad": lambda p: p.sinks_grad and "a gradient for sinks",
    "score_mod_grad": lambda p: p.score_mod_grad and "a gradient for a tensor that score_mod reads",
    "lse_grad": lambda p: p.lse_grad and 'a gradient through the LSE (return_lse=True; "detached" needs none)',
    "nonfinite_cache": lambda p: (
        p.call == "cache" and not p.finite_cache and "unused cache slots that may hold NaN (finite_cache=False)"
    ),
    "fp8_cache": lambda p: p.cache_dtype is not None and f"a cache of {dtype_name(p.cache_dtype)}",
    "latent_cache": lambda p: p.latent and "a v_cache that is a view of k_cache",
    "unaligned_cache": lambda p: (
        p.cache_layout == "any" and "a cache whose rows are not contiguous and 16-byte aligned"
    ),
}
if TYPE_CHECKING:
    Feature = str
else:
    Feature = Literal[*_DERIVED_FEATURES, *(feature.name for feature in FEATURES)]

# A circumstance needs no declaration, but a limit may name it.
Circumstance = Literal[
    "unequal_lengths", "returned_lse", "needed_lse", "traced", "foreign_bias", "broadcast_bias", "gapped_cache",
    "score_lookup", "costly_score_mod",
]  # fmt: skip
Trait = Feature | Circumstance

# What a backend copes with by itself. For the rest, backends/guards spends a copy or a launch.
Tolerance = Literal["nonfinite_key_range", "long_sequences", "long_deterministic_sequences", "bad_cache_indices"]

_COSTLY = 16  # instructions for each score, as in one tanh

GRADIENT_FEATURES: frozenset[Feature] = frozenset({"bias_grad", "sinks_grad", "score_mod_grad", "lse_grad"})
CACHE_FEATURES: frozenset[Feature] = frozenset({
    "paged", "append", "rotary", "cache_starts", "packed_queries", "nonfinite_cache", "unaligned_cache", "fp8_cache",
    "latent_cache", "tree_mask",
})  # fmt: skip

Size = Literal[
    "batch", "heads", "batch_heads", "seq_q", "seq_k", "extra_queries", "head_dim", "value_dim", "widest_dim",
    "page_size", "elements", "scores", "expanded_bias", "softcap",
]  # fmt: skip


def features_of(p: Problem) -> dict[Feature, str]:
    """The features that a call uses, each with words that quote the call."""
    used = {name: words for name, quote in _DERIVED_FEATURES.items() if isinstance(words := quote(p), str)}
    for name, field, template in FEATURES:
        value, default = getattr(p, field), Problem._field_defaults.get(field)
        if value != default and (value is not False or default is not None):
            used[name] = template.format(value)
    return used


def circumstances_of(p: Problem) -> dict[Circumstance, str]:
    lengths = f"{p.seq_q} queries with {p.seq_k} keys" if p.call == "dense" else "query and key lengths that may differ"
    found: dict[Circumstance, str | bool] = {
        "unequal_lengths": not p.equal_lengths and lengths,
        "returned_lse": p.returns_lse and "return_lse",
        "needed_lse": p.needs_lse and ("return_lse" if p.returns_lse else "gradients"),
        "traced": p.traced and "torch.compile or another tracer",
        "gapped_cache": p.cache_layout != "rows" and "a cache that is a slice of a larger tensor",
    }
    if p.score_mod:
        program = parse(p.score_mod)
        found["score_lookup"] = program.loads_per_score() and "a table lookup for each score"
        found["costly_score_mod"] = program.instructions_per_score() >= _COSTLY and "a costly score function"
    if p.bias_dtype is not None:
        found["foreign_bias"] = (
            p.bias_dtype != p.dtype and f"{dtype_name(p.bias_dtype)} bias with {dtype_name(p.dtype)} q"
        )
        found["broadcast_bias"] = p.bias_shape != (p.batch, p.heads, p.seq_q, p.seq_k) and "a broadcast bias"
    return {name: words for name, words in found.items() if isinstance(words, str)}


def _elements(p: Problem) -> int:
    """The largest tensor, counting the float32 workspaces that kernels pad to whole tiles and expand to all heads."""
    tokens = max(p.tokens_q, p.tokens_k if p.call != "cache" else 0) + 128 * p.batch
    step = 32 if max(p.dim, p.dim_v) <= 128 else 64
    return tokens * p.heads * -(-max(p.dim, p.dim_v) // step) * step


def _expanded_bias(p: Problem) -> int:
    """The size of bias and mask as one additive tensor with a full key axis, if that is larger than either."""
    shapes = [shape for shape in (p.bias_shape, p.mask_shape) if shape is not None]
    if shapes and p.key_range:
        shapes.append((p.batch, 1, 1, p.seq_k))
    size = math.prod(max((shape[axis] for shape in shapes), default=0) for axis in range(3)) * p.seq_k
    return size if all(size > math.prod(shape) for shape in shapes) else 0


SIZES: dict[Size, Callable[[Problem], int]] = {
    "batch": lambda p: p.batch,
    "heads": lambda p: p.heads,
    "batch_heads": lambda p: p.batch * p.heads,
    "seq_q": lambda p: p.seq_q,
    "seq_k": lambda p: p.seq_k,
    "extra_queries": lambda p: p.seq_q - p.seq_k,
    "head_dim": lambda p: p.dim,
    "value_dim": lambda p: p.dim_v,
    "widest_dim": lambda p: max(p.dim, p.dim_v),
    "page_size": lambda p: p.page_size or 0,
    "elements": _elements,
    "scores": lambda p: p.batch * p.heads * p.seq_q * p.seq_k,
    "expanded_bias": _expanded_bias,
    "softcap": lambda p: math.ceil(p.softcap or 0),
}
# Those that never fall as a length grows, so that the two ends of a bucket bound them. Any other is always checked.
MONOTONIC_SIZES: frozenset[Size] = frozenset({
    "batch", "heads", "batch_heads", "seq_q", "seq_k", "head_dim", "value_dim", "widest_dim", "page_size", "elements",
    "scores", "expanded_bias", "softcap",
})  # fmt: skip
