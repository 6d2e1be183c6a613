"""The description of a call that routing sees: frozen, hashable and free of tensors."""

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from attnhub.call.inputs import CallKind

# Kernels multiply and divide by the scale and the softcap in float32, which has room for factors of this size.
TINY, HUGE = 1e-18, 1e18


class Problem(NamedTuple):
    """Sizes, features and needed gradients of one call.

    In packed and cache calls `seq_q` and `seq_k` are upper bounds. Query i stands at key position p = i + Sk - Sq
    and sees keys from p - left to p + right. A side that hides nothing is None, so causal is `right == 0`.
    """

    call: CallKind
    dtype: torch.dtype
    batch: int
    seq_q: int
    seq_k: int
    heads: int
    kv_heads: int
    dim: int
    dim_v: int
    tokens_q: int
    tokens_k: int
    scale: float
    left: int | None
    right: int | None
    softcap: float | None
    alibi: bool
    sinks: bool
    returns_lse: bool
    dropout_p: float = 0.0
    deterministic: bool = False
    grad: bool = False
    bias_grad: bool = False
    sinks_grad: bool = False
    lse_grad: bool = False
    key_range: bool = False
    bias_shape: tuple[int, ...] | None = None
    bias_dtype: torch.dtype | None = None
    mask_shape: tuple[int, ...] | None = None
    equal_lengths: bool = False  # every sequence is known to have as many queries as keys
    traced: bool = False  # the call came through the torch op, as under torch.compile
    strided: bool = False  # q is not contiguous
    page_size: int | None = None
    packed_queries: bool = False
    cache_starts: bool = False
    appends: bool = False
    rotary: Literal["halves", "interleaved"] | None = None
    finite_cache: bool = False
    cache_layout: Literal["rows", "aligned", "any"] = "rows"
    finite_padding: bool = False
    partial_keys: bool = False  # the LSE that the backward pass gets covers more keys than the call holds
    block_mask: str | None = None  # the text of its program
    score_mod: str | None = None  # likewise
    score_mod_grad: bool = False  # a tensor that it reads needs a gradient
    batch_invariant: bool = False
    cache_dtype: torch.dtype | None = None  # of an FP8 cache. Any other has `dtype`
    latent: bool = False  # v_cache is a view of the first channels of k_cache
    tree_mask: bool = False
    allow_int8: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.batch and self.heads and self.seq_q and self.seq_k and self.tokens_q and self.tokens_k)

    @property
    def needs_lse(self) -> bool:
        return self.returns_lse or self.grad

    @property
    def may_have_empty_rows(self) -> bool:
        if self.key_range or self.bias_shape or self.mask_shape or self.block_mask or self.score_mod:
            return True
        if self.call == "dense":
            return self.right is not None and self.seq_q - self.seq_k > self.right
        return not self.equal_lengths

    def __str__(self) -> str:
        dims = f"D{self.dim}" if self.dim == self.dim_v else f"D{self.dim}/{self.dim_v}"
        sizes = f"B{self.batch} Sq{self.seq_q} Sk{self.seq_k} H{self.heads}/{self.kv_heads} {dims}"
        return f"{self.call} {dtype_name(self.dtype)} {sizes}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_usual_scale(problem: Problem) -> bool:
    """Whether a kernel may fold the scale into its exponential, and so multiply a hidden score of -inf by it."""
    return TINY < problem.scale < HUGE


def has_long_mask(problem: Problem) -> bool:
    """Whether finding the empty tiles of a mask tensor is worth its launches. The bounds are estimates, not timed."""
    scores = problem.batch * problem.heads * problem.seq_q * problem.seq_k
    return problem.mask_shape is not None and min(problem.seq_q, problem.seq_k) >= 512 and scores >= 2**26


def open_if_wide(distance: int | None, length: int) -> int | None:
    """One side of a window, or None if it hides nothing."""
    return None if distance is None or distance >= length - 1 else distance


# Calls that differ only in these, and little in the first five, lie in one bucket and share a plan.
SIZE_FIELDS = "batch", "seq_q", "seq_k", "tokens_q", "tokens_k", "bias_shape", "mask_shape"
_pick_with_sizes = operator.itemgetter(*[
    len(Problem._fields) + SIZE_FIELDS.index(name) if name in SIZE_FIELDS else at
    for at, name in enumerate(Problem._fields)
])  # fmt: skip


def with_sizes(problem: Problem, sizes: tuple[Any, ...]) -> Problem:
    """`_replace` of the SIZE_FIELDS, in a fraction of the time. Every new length comes through here."""
    return tuple.__new__(Problem, _pick_with_sizes(problem + sizes))


def without_sizes(problem: Problem) -> Problem:
    """The problem without what changes from one step of a model to the next."""
    sizes = 0, 0, 0, 0, 0, problem.bias_shape and (), problem.mask_shape and ()
    return with_sizes(problem, sizes)._replace(equal_lengths=False, scale=float(has_usual_scale(problem)))


def round_up(size: int) -> int:
    """To four significant bits. Lengths that close rank alike."""
    return size if size < 16 else ((size - 1) | ((1 << size.bit_length() - 4) - 1)) + 1


def largest_in_bucket(problem: Problem) -> Problem:
    return _with_lengths(problem, round_up)


def smallest_in_bucket(problem: Problem) -> Problem:
    """With sizes no larger than those of any problem in this one's bucket."""
    return _with_lengths(problem, lambda size: round_up(size) - round_up(size) // 8)


def _with_lengths(p: Problem, change: Callable[[int], int]) -> Problem:
    """The number of packed sequences counts as a length, since it changes from step to step as they do."""
    batch, seq_q, seq_k = change(p.batch) if p.call == "packed" else p.batch, change(p.seq_q), change(p.seq_k)
    tokens_q = change(p.tokens_q) if p.call == "packed" or p.packed_queries else batch * seq_q
    tokens_k = change(p.tokens_k) if p.call == "packed" else batch * seq_k
    shapes = [
        shape and (*shape[:2], seq_q if shape[2] > 1 else shape[2], seq_k if shape[3] > 1 else shape[3])
        for shape in (p.bias_shape, p.mask_shape)
    ]
    return with_sizes(p, (batch, seq_q, seq_k, tokens_q, tokens_k, *shapes))
