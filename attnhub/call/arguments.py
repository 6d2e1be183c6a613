"""Every argument of the three calls, declared once.

The checks, the key of a plan, the torch ops' schemas and the features that a backend must declare all come from these
tables. docs/architecture.md shows how to add a row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from attnhub.call import check_scalars as scalars
from attnhub.call import check_tensors as check
from attnhub.call.inputs import CacheTensors, CallKind, Options, Tensors

ALL: tuple[CallKind, ...] = ("dense", "packed", "cache")
TRAINING: tuple[CallKind, ...] = ("dense", "packed")
DENSE: tuple[CallKind, ...] = ("dense",)
CACHE: tuple[CallKind, ...] = ("cache",)


class Feature(NamedTuple):
    """What a backend must declare when a field of the Problem is not at its default."""

    name: str
    field: str
    words: str  # quote the call in a refusal; "{}" is the field's value


class Scalar(NamedTuple):
    """Its checked value becomes the option, and the field of the Problem, of the same name."""

    name: str
    calls: tuple[CallKind, ...]
    check: Callable[[str, Any], Any]
    default: Any = None
    feature: Feature | None = None
    schema: str | None = None  # its type in the torch ops, unless it is among the _FIRST_OPTIONS


class TensorArgument(NamedTuple):
    """A tensor, or a function that holds some. sizes.py checks its shape.

    Its place in a call's tuple is that of its field in Tensors or CacheTensors.
    """

    name: str
    calls: tuple[CallKind, ...]
    check: Callable[[str, Any, check.Context], None]
    convert: Callable[[Any, check.Context], Any] | None = None
    feature: Feature | None = None
    required_by: tuple[CallKind, ...] = ()
    gradient: str | None = None  # the option that says that it needs one, if it can have one
    label: str | None = None  # in messages, if not its name


# A call passes its scalars in this order.
SCALARS = (
    Scalar("causal", ALL, scalars.flag, False),  # it and the window become the options `left` and `right`
    Scalar("window", ALL, scalars.window),
    Scalar("return_lse", ALL, scalars.lse_request, False),  # becomes `returns_lse` and `lse_grad`
    Scalar("scale", ALL, scalars.optional_number),
    Scalar("softcap", ALL, scalars.softcap, None, Feature("softcap", "softcap", "softcap={}")),
    Scalar("dropout_p", TRAINING, scalars.dropout_rate, 0, Feature("dropout", "dropout_p", "dropout_p={}")),
    Scalar(
        "deterministic", TRAINING, scalars.deterministic, None,
        Feature("deterministic", "deterministic", "deterministic={}"),
    ),
    Scalar("finite_padding", TRAINING, scalars.flag, False, schema="bool"),
    Scalar(
        "batch_invariant", ALL, scalars.flag, False,
        Feature("batch_invariant", "batch_invariant", "batch_invariant=True"), "bool",
    ),
    Scalar("allow_int8", DENSE, scalars.flag, False, schema="bool"),
    Scalar("finite_cache", CACHE, scalars.flag, False),
    Scalar("rotary_interleaved", CACHE, scalars.flag, False),
)  # fmt: skip

_KEY_RANGE = Feature("key_range", "key_range", "key_range")
_APPEND = Feature("append", "appends", "k_new and v_new")
_ROTARY = Feature("rotary", "rotary", "rotary_cos and rotary_sin")

TENSORS = (
    TensorArgument("q", ALL, check.like_q, check.as_operand, required_by=ALL, gradient="grad"),
    TensorArgument("k", TRAINING, check.like_q, check.as_operand, required_by=ALL, gradient="grad"),
    TensorArgument("v", TRAINING, check.like_q, check.as_operand, required_by=ALL, gradient="grad"),
    TensorArgument(
        "bias", DENSE, check.bias, None, Feature("bias", "bias_shape", "bias of shape {}"), gradient="bias_grad"
    ),
    TensorArgument(
        "sinks", ALL, check.any_floats, check.as_statistics, Feature("sinks", "sinks", "sinks"), gradient="sinks_grad"
    ),
    TensorArgument(
        "alibi_slopes", ALL, check.any_floats, check.as_statistics, Feature("alibi", "alibi", "alibi_slopes")
    ),
    TensorArgument("mask", DENSE, check.mask, None, Feature("mask", "mask_shape", "mask of shape {}")),
    TensorArgument("key_start", DENSE, check.integers, check.as_indices, _KEY_RANGE, label="the start of key_range"),
    TensorArgument("key_end", DENSE, check.integers, check.as_indices, _KEY_RANGE, label="the end of key_range"),
    TensorArgument(
        "cu_seqlens_q", ("packed", "cache"), check.integers, check.as_indices,
        Feature("packed_queries", "packed_queries", "cu_seqlens_q with a cache"), required_by=("packed",),
    ),
    TensorArgument("cu_seqlens_k", ("packed",), check.integers, check.as_indices, required_by=ALL),
    TensorArgument("k_cache", CACHE, check.cache, required_by=ALL),
    TensorArgument("v_cache", CACHE, check.cache, required_by=ALL),
    TensorArgument("cache_lengths", CACHE, check.lengths, check.as_lengths, required_by=ALL),
    TensorArgument(
        "cache_starts", CACHE, check.integers, check.as_indices, Feature("cache_starts", "cache_starts", "cache_starts")
    ),
    TensorArgument(
        "page_table", CACHE, check.integers, check.as_indices,
        Feature("paged", "page_size", "page_table (page size {})"),
    ),
    TensorArgument("k_new", CACHE, check.like_q, check.as_operand, _APPEND),
    TensorArgument("v_new", CACHE, check.like_q, check.as_operand, _APPEND),
    TensorArgument("rotary_cos", CACHE, check.rotary_table, None, _ROTARY),
    TensorArgument("rotary_sin", CACHE, check.rotary_table, None, _ROTARY),
    TensorArgument("k_scale", CACHE, check.any_floats, check.as_float32),
    TensorArgument("v_scale", CACHE, check.any_floats, check.as_float32),
    TensorArgument("tree_mask", CACHE, check.booleans, None, Feature("tree_mask", "tree_mask", "tree_mask")),
    TensorArgument("block_mask", DENSE, check.block_mask, None, Feature("block_mask", "block_mask", "a BlockMask")),
    TensorArgument(
        "score_mod", ALL, check.function, None, Feature("score_mod", "score_mod", "score_mod"), gradient="grad"
    ),
)  # fmt: skip

FEATURES = tuple(dict.fromkeys(row.feature for row in (*TENSORS, *SCALARS) if row.feature))
TUPLE_OF: dict[CallKind, Any] = {"dense": Tensors, "packed": Tensors, "cache": CacheTensors}
SCALARS_OF = {kind: tuple(row for row in SCALARS if kind in row.calls) for kind in ALL}
TENSORS_OF = {
    kind: tuple((TUPLE_OF[kind]._fields.index(row.name), row) for row in TENSORS if kind in row.calls) for kind in ALL
}

# The ops' scalars in the first release: their types, and their values where a call has none. Exported programs name
# them, so they never change. Every later option comes after them, and has a default in the schema.
_FIRST_OPTIONS = {
    "choice": ("str", ""), "scale": ("float?", None), "left": ("SymInt?", None), "right": ("SymInt?", None),
    "softcap": ("float?", None), "returns_lse": ("bool", False), "max_seqlen_q": ("SymInt?", None),
    "max_seqlen_k": ("SymInt?", None), "dropout_p": ("float", 0), "deterministic": ("bool", False),
    "grad": ("bool", False), "bias_grad": ("bool", False), "sinks_grad": ("bool", False), "lse_grad": ("bool", False),
    "finite_cache": ("bool", False), "rotary_interleaved": ("bool", False),
}  # fmt: skip
_LATER_OPTIONS = {row.name: (row.schema, row.default) for row in SCALARS if row.schema}
FIRST_SCHEMA = [f"{kind} {name}" for name, (kind, _) in _FIRST_OPTIONS.items()]
LATER_SCHEMA = [f"{kind} {name}={default!r}" for name, (kind, default) in _LATER_OPTIONS.items()]
DEFAULT_OPTIONS: Options = {name: default for name, (_, default) in (_FIRST_OPTIONS | _LATER_OPTIONS).items()}
