"""What `FlopCounterMode` counts for the ops: matrix products, with no discount for a mask, as it counts SDPA."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnhub.call.inputs import CacheTensors, CheckedCall, Tensors
from attnhub.call.sizes import cache_capacity
from attnhub.call.torch_internals import active_flop_formulas, has_own_dispatch
from attnhub.runtime import ops
from attnhub.runtime.derivative_ops import NAMES, Kind, parse


def teach_counters() -> None:
    """Gives the formulas to the counters that are running. Registering them would import Triton with attnhub."""
    for formulas in active_flop_formulas():
        for op, formula in _formulas().items():
            formulas.setdefault(op, formula)


@functools.cache
def _formulas() -> dict[Any, Callable[..., int]]:
    by_name: dict[str, Callable[..., int]] = {"read_cache": _count_cache, "update_cache": _count_cache}
    by_name |= {name: functools.partial(_count, kind) for kind, name in NAMES.items()}
    # These take a function's text and values first, and then the arguments of the op without the prefix.
    for name in "forward", "backward", "read_cache", "update_cache":
        by_name[f"flex_{name}"] = functools.partial(_after_functions, by_name[name])
    return {getattr(torch.ops.attnhub, name): formula for name, formula in by_name.items()}


def _after_functions(count: Callable[..., int], *arguments: Any, **_: Any) -> int:
    return count(*arguments[next(at for at, x in enumerate(arguments) if isinstance(x, Tensor)) :])


def _count(kind: Kind, *arguments: Any, **_: Any) -> int:
    call = parse(kind, arguments)
    tensors, options = Tensors(*call.tensors), call.options
    q, k, v = tensors[:3]
    if tensors.cu_seqlens_q is None or tensors.cu_seqlens_k is None:
        pairs = q.shape[0] * q.shape[1] * k.shape[1]
    else:
        queries = _lengths(tensors.cu_seqlens_q, options["max_seqlen_q"])
        keys = _lengths(tensors.cu_seqlens_k, options["max_seqlen_k"])
        pairs = sum(a * b for a, b in zip(queries, keys, strict=True))
    by_dim, by_dim_v = _products(kind, call.directions)
    return 2 * pairs * q.shape[-2] * (by_dim * q.shape[-1] + by_dim_v * v.shape[-1])


def _products(kind: Kind, directions: Sequence[Sequence[Any]]) -> tuple[int, int]:
    """How many products have the width of q, and how many that of v. A missing tangent saves its own."""
    in_scores = sum(x is not None for each in directions for x in each[:2])
    in_values = sum(each[2] is not None for each in directions)
    if kind.is_reverse:
        return 3 + 2 * in_scores, 2 + in_values
    if kind.directions == 2:  # the queries of each direction meet the keys of the other
        in_scores += sum(a[0] is not None and b[1] is not None for a, b in itertools.permutations(directions))
    return 1 + in_scores, 1 + in_values


def _count_cache(*arguments: Any, **_: Any) -> int:
    call: CheckedCall = ops.call_of(arguments, CacheTensors)
    tensors, options = call.tensors, call.options
    q, batch = tensors.q, len(tensors.cache_lengths)
    queries = [q.shape[1]] * batch
    if tensors.cu_seqlens_q is not None:
        queries = _lengths(tensors.cu_seqlens_q, options["max_seqlen_q"] or len(q))
    keys = [options["max_seqlen_k"] or cache_capacity(tensors)] * batch
    if _has_values(tensors.cache_lengths):
        held, appends = tensors.cache_lengths.tolist(), tensors.k_new is not None
        keys = [0 if old < 0 else old + new * appends for old, new in zip(held, queries, strict=True)]
    pairs = sum(a * b for a, b in zip(queries, keys, strict=True))
    return 2 * pairs * q.shape[-2] * (q.shape[-1] + tensors.v_cache.shape[-1])


def _has_values(x: Tensor) -> bool:
    return not (x.is_meta or has_own_dispatch(x))


def _lengths(offsets: Tensor, longest: int) -> list[int]:
    return offsets.diff().tolist() if _has_values(offsets) else [longest] * (len(offsets) - 1)
