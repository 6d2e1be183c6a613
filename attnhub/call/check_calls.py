"""From a call's arguments to a checked call, by the table of arguments, and on to its Problem.

No tensor's values are read, and torch.compile traces the checks.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnhub.call import check_scalars
from attnhub.call import check_tensors as check
from attnhub.call.arguments import DEFAULT_OPTIONS, SCALARS_OF, TENSORS_OF, TUPLE_OF
from attnhub.call.inputs import CacheTensors, CallKind, CheckedCall, Options, all_tensors
from attnhub.call.problem import HUGE, SIZE_FIELDS, TINY, Problem, open_if_wide
from attnhub.call.sizes import FIXED_FIELDS, SIZES_OF, Bounds, Sizes
from attnhub.call.torch_internals import autocast_dtype, has_forward_tangent
from attnhub.functions.block_mask import BlockMask
from attnhub.functions.tracing import trace_score


class Conversions(NamedTuple):
    """What turns a call's tensors into those that backends get."""

    steps: Sequence[tuple[int, Callable[[Any, check.Context], Any]]]
    context: check.Context

    def apply(self, tensors: Sequence[Any]) -> list[Any]:
        converted = list(tensors)
        for at, convert in self.steps:
            # Offsets or scales that are passed twice must stay one tensor, which is how they are known to be equal.
            is_repeat = tensors[at] is tensors[at - 1] and (convert is check.as_indices or convert is check.as_float32)
            converted[at] = converted[at - 1] if is_repeat else convert(tensors[at], self.context)
        return converted


def heads_last(layout: Any, q: Any, k: Any, v: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Views (B, S, H, D) of operands in another layout."""
    if layout != "bhsd":
        raise ValueError(f'layout must be "bshd" or "bhsd", but is {check_scalars.shown(layout)}')
    if not (type(q) is type(k) is type(v) is Tensor and q.ndim == k.ndim == v.ndim == 4):
        for name, x in ("q", q), ("k", k), ("v", v):
            check.operand(name, x, check.LAYOUTS[layout], None, may_be_sharded=True)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def key_bounds(key_range: Any) -> Sequence[Any]:
    if not isinstance(key_range, tuple | list) or len(key_range) != 2:
        shown = check_scalars.shown(key_range)
        raise TypeError(f"key_range must be a pair (start, end) of tensors or None, but is {shown}")
    return key_range


def check_keywords(kind: CallKind, choice: str, **given: Any) -> CheckedCall:
    """`check_call` for arguments by name. Those that are left out have their defaults."""
    layout = given.get("layout", "bshd")
    if layout != "bshd":
        given["q"], given["k"], given["v"] = heads_last(layout, given["q"], given["k"], given["v"])
    if given.get("key_range") is not None:
        given["key_start"], given["key_end"] = key_bounds(given["key_range"])
    if type(given.get("mask")) is BlockMask:
        given["mask"], given["block_mask"] = None, given["mask"]
    if given.get("score_mod") is not None:
        given["score_mod"] = trace_score(given["score_mod"], given["q"])
    tensors = tuple(given.get(name) for name in TUPLE_OF[kind]._fields)
    scalars = tuple(given.get(row.name, row.default) for row in SCALARS_OF[kind])
    return check_call(kind, tensors, scalars, (given.get("max_seqlen_q"), given.get("max_seqlen_k"), layout), choice)[0]


def check_call(
    kind: CallKind, tensors: tuple[Any, ...], scalars: tuple[Any, ...], bounds: Bounds, choice: str
) -> tuple[CheckedCall, Conversions]:
    named = TUPLE_OF[kind](*tensors)
    axes = check.LAYOUTS["bshd"] if kind != "packed" and named.cu_seqlens_q is None else check.PACKED
    q = check.operand("q", named.q, axes, None)
    context = check.Context(kind, q.device, axes, q.dtype, autocast_dtype(q))
    present = [(at, row) for at, row in TENSORS_OF[kind] if tensors[at] is not None or kind in row.required_by]
    for at, row in present:
        row.check(row.label or row.name, tensors[at], context)
    if kind == "cache":
        _check_cache_arguments(named, context)
    follows_cache = kind == "cache" and context.autocast and named.k_cache.dtype not in check.FLOAT8_DTYPES
    target = named.k_cache.dtype if follows_cache else context.autocast
    dtype = target if target and (kind == "cache" or q.dtype != torch.float64) else q.dtype
    context = check.Context(kind, q.device, axes, dtype, target, SIZES_OF[kind](tensors, bounds, True))
    conversions = Conversions([(at, row.convert) for at, row in present if row.convert], context)
    converted = TUPLE_OF[kind](*conversions.apply(tensors))
    _check_dtypes(converted)
    if kind == "cache" or converted.score_mod is not None or converted.block_mask is not None:
        refuse_tangents(all_tensors(converted))
    return CheckedCall(kind, converted, _options(kind, converted, scalars, bounds, choice)), conversions


def refuse_tangents(tensors: Sequence[Tensor | None]) -> None:
    if has_forward_tangent(tensors):
        raise NotImplementedError("attnhub has no forward-mode derivative with a cache, a score_mod or a block mask")


def _check_cache_arguments(tensors: CacheTensors, context: check.Context) -> None:
    may_be_latent = tensors.v_cache.shape[-1] < tensors.k_cache.shape[-1]  # only real tensors show whether it is
    if (tensors.k_new is None) != (tensors.v_new is None) and (tensors.k_new is None or not may_be_latent):
        raise ValueError(f"k_new and v_new go together, but {'k_new' if tensors.k_new is None else 'v_new'} is None")
    has_scale = tensors.k_scale is not None or tensors.v_scale is not None
    if has_scale and tensors.k_cache.dtype not in check.FLOAT8_DTYPES:
        raise TypeError(f"k_scale and v_scale are for an FP8 cache, but k_cache is {tensors.k_cache.dtype}")
    if tensors.rotary_cos is not None or tensors.rotary_sin is not None:
        check.rotary_table("rotary_cos", tensors.rotary_cos, context)
        check.rotary_table("rotary_sin", tensors.rotary_sin, context)
        if tensors.k_new is None:
            raise ValueError("rotary_cos and rotary_sin need k_new and v_new: keys are turned as they enter the cache")
    for name, cache in ("k_new", tensors.k_cache), ("v_new", tensors.v_cache):
        if tensors.k_new is not None and not torch.compiler.is_compiling() and cache.is_neg():
            raise ValueError(f"{name} cannot be written into a lazily negated cache: call resolve_neg() on it first")


def _check_dtypes(tensors: Any) -> None:
    (q, k, v), (_, k_name, v_name) = tensors[:3], tensors._fields[:3]
    is_float8 = k.dtype in check.FLOAT8_DTYPES
    if is_float8 and k.dtype != v.dtype:
        raise TypeError(f"{k_name} and {v_name} must share a dtype, but are {k.dtype} and {v.dtype}")
    if not is_float8 and not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, {k_name} and {v_name} must share a dtype, but are {q.dtype}, {k.dtype} and {v.dtype}")
    for name in "k_new", "v_new":
        if (x := getattr(tensors, name, None)) is not None and x.dtype != q.dtype:
            owner = "q" if is_float8 else "the cache"
            raise TypeError(f"{name} must have {owner}'s dtype, {q.dtype}, but is {x.dtype}")


def _check_tree(tensors: CacheTensors, options: Options) -> None:
    """A node's position is its depth, whereas these count slots."""
    for name, is_used in (
        ("rotary_cos", tensors.rotary_cos is not None),
        ("alibi_slopes", tensors.alibi_slopes is not None),
        ("window", options["left"] is not None or bool(options["right"])),
    ):
        if is_used:
            fix = ": turn q and k_new by each node's depth yourself" if name == "rotary_cos" else ""
            raise ValueError(f"tree_mask cannot be combined with {name}, which takes a slot for a position{fix}")


def _options(kind: CallKind, tensors: Any, scalars: tuple[Any, ...], bounds: Bounds, choice: str) -> Options:
    options: Options = dict(DEFAULT_OPTIONS, choice=choice)
    for row, value in zip(SCALARS_OF[kind], scalars, strict=True):
        options[row.name] = row.check(row.name, value)
    for name, bound in ("max_seqlen_q", bounds[0]), ("max_seqlen_k", bounds[1]):
        options[name] = None if bound is None else check_scalars.integer(name, bound)
    for at, argument in TENSORS_OF[kind] if torch.is_grad_enabled() else ():
        if tensors[at] is None or not tensors[at].requires_grad:
            continue
        if kind != "cache" and argument.gradient:
            options["grad"] = options[argument.gradient] = True
        elif argument.name == "alibi_slopes":
            raise ValueError(check.LEARNED_SLOPES)
        else:
            raise ValueError(
                f"{argument.name} requires a gradient, but kvcache_attention is for inference: call it under "
                "torch.no_grad() or torch.inference_mode()"
            )
    (left, right), lse = options.pop("window"), options.pop("return_lse")
    options["left"], options["right"] = left, 0 if options.pop("causal") else right
    options["returns_lse"], options["lse_grad"] = lse is not False, options["grad"] and lse is True
    if kind == "cache" and tensors.tree_mask is not None:
        _check_tree(tensors, options)
    if options["batch_invariant"] and options["dropout_p"] > 0:
        raise ValueError("batch_invariant=True cannot be combined with dropout, whose mask depends on the batch")
    return options


def bounds_of(options: Options) -> Bounds:
    return options["max_seqlen_q"], options["max_seqlen_k"], "bshd"


def describe(call: CheckedCall, sizes: Sizes | None = None) -> Problem:
    kind, tensors, options = call
    exact, bucket = sizes or SIZES_OF[kind](tensors, bounds_of(options))
    fields = {name: value for name, value in options.items() if name in Problem._fields}
    for at, row in TENSORS_OF[kind]:
        if row.feature and kind not in row.required_by:
            fields[row.feature.field] = fields.get(row.feature.field) or tensors[at] is not None
    fields |= zip((*SIZE_FIELDS, *FIXED_FIELDS), (*exact[:-1], *bucket), strict=False)
    fields |= {
        "scale": (fields["dim"] or 1) ** -0.5 if options["scale"] is None else options["scale"],
        # A smaller cap also leaves every weight equal, and a larger one also changes none.
        "softcap": options["softcap"] and min(max(options["softcap"], TINY), HUGE),
        "left": open_if_wide(options["left"], exact[-1]),
        "right": open_if_wide(options["right"], fields["seq_q"]),
        "rotary": ("interleaved" if options["rotary_interleaved"] else "halves") if fields.get("rotary") else None,
        "bias_dtype": tensors.bias.dtype if fields["bias_shape"] else None,
        "cache_dtype": tensors[1].dtype if tensors[1].dtype in check.FLOAT8_DTYPES else None,
        "strided": kind != "cache" and not tensors.q.is_contiguous(),
        "block_mask": tensors.block_mask.text if fields.get("block_mask") else None,
        "score_mod": tensors.score_mod.text if fields["score_mod"] else None,
        "score_mod_grad": fields["score_mod"] and tensors.score_mod.requires_grad,
    }
    return Problem(kind, tensors.q.dtype, **fields)
