"""Random cases, each a pure function of a seed."""

from dataclasses import replace
from random import Random

import torch

from attnhub.conformance.case import Case

_TILE_EDGES = (1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257)
_AXES = ("bhqk", "hqk", "bqk", "qk", "bk", "k", "bhk", "q")


def random_case(seed: int, kinds: int | None = None) -> Case:
    """A well-formed call. Every other kind is plain enough for backends like flash-attn.

    With `kinds`, what makes a kernel recompile (call, dtype, heads, dims, features, strides) depends on `seed % kinds`
    alone, so that many cases share few builds. Lengths, batch, window sizes and data come from the whole seed.
    """
    kind = seed if kinds is None else seed % kinds
    template = _kind(Random(f"kind {kind}"), is_plain=kind % 2 == 0)
    return replace(_sized(template, Random(f"sizes {seed}")), seed=seed)


def _kind(draw: Random, is_plain: bool) -> Case:
    """A case whose window sides only say which are open, and whose `queries` hold only their upper bound."""
    kv_heads = draw.choice((1, 2, 3))
    case = Case(
        call=draw.choice(("dense", "dense", "packed", "cache")),
        queries=(300,),
        heads=kv_heads * draw.choice((1, 1, 2, 4)),
        kv_heads=kv_heads,
        dim=draw.choice((32, 64, 64, 96, 128, 128, 256)),
        dtype=draw.choice((torch.bfloat16, torch.float16)),
        causal=draw.random() < 0.6,
        window=draw.choice(((1, 0), (1, 0), (1, 1), (1, None), (None, 1))) if draw.random() < 0.25 else None,
        scale=draw.choice((None, None, 0.05, 0.2)),
        return_lse=draw.choice((False, "detached")),
        grad=draw.random() < 0.75,
        strides=draw.choice(("plain", "plain", "sliced", "bhsd")),
    )
    if not is_plain:
        case = _with_rare_features(case, draw)
    if case.call == "cache":
        return _with_cache_features(case, draw, is_plain)
    if case.call == "packed":
        # Equal lengths are one tensor of offsets passed twice, which more backends take.
        strides = "plain" if case.strides == "bhsd" else case.strides
        case = replace(case, keys=draw.choice((None, ())), strides=strides)
    return case


def _with_rare_features(case: Case, draw: Random) -> Case:
    def sometimes(share: float = 0.25) -> bool:
        return draw.random() < share

    if sometimes():
        case = replace(case, dim=draw.choice((8, 20, 40, 72, 160, 320)))
    elif sometimes():
        dim, dim_v = draw.choice(((192, 128), (192, 128), (64, 32), (32, 128), (40, 24)))
        case = replace(case, dim=dim, dim_v=dim_v)
    case = replace(
        case,
        dtype=torch.float32 if sometimes(0.15) else case.dtype,
        scale=-0.1 if sometimes(0.05) else case.scale,
        softcap=draw.choice((2.0, 30.0)) if sometimes() else None,
        alibi=draw.choice(("h", "bh")) if sometimes() else None,
        sinks=sometimes(),
        learned=sometimes(0.7),
        return_lse=True if sometimes() else case.return_lse,
        strides=draw.choice(("expanded", "odd")) if sometimes() else case.strides,
    )
    if case.call != "cache":
        case = replace(case, dropout_p=draw.choice((0.1, 0.25)) if sometimes() else 0.0, deterministic=sometimes(0.15))
    if case.call == "dense":
        case = replace(
            case,
            bias=draw.choice(_AXES) if sometimes(0.35) else None,
            bias_dtype=torch.float32 if sometimes() else None,
            mask=draw.choice(_AXES) if sometimes(0.35) else None,
            key_range=sometimes(),
        )
    return case


def _with_cache_features(case: Case, draw: Random, is_plain: bool) -> Case:
    appends = draw.random() < 0.6
    return replace(
        case,
        queries=(draw.choice((1, 1, 4, 100)),),
        grad=False,
        strides="plain" if case.strides in ("bhsd", "expanded") else case.strides,
        append=appends,
        rotary=draw.choice((None, "halves", "interleaved")) if appends else None,
        page_size=draw.choice((None, None, 256) if is_plain else (None, 1, 16, 24, 128)),
        finite_cache=draw.random() < (0.75 if is_plain else 0.3),
        cache_starts=not is_plain and draw.random() < 0.35,
        packed_queries=not is_plain and draw.random() < 0.4,
    )


def _sized(case: Case, draw: Random) -> Case:
    def length(longest: int, may_be_empty: bool = False) -> int:
        if may_be_empty and draw.random() < 0.12:
            return 0
        return min(draw.choice(_TILE_EDGES), longest) if draw.random() < 0.4 else draw.randint(1, longest)

    batch, longest = draw.randint(1, 3 if case.call == "dense" else 5), case.queries[0]
    is_packed = case.call == "packed" or case.packed_queries
    queries = tuple(length(longest, True) for _ in range(batch)) if is_packed else (length(longest),) * batch
    keys: tuple[int, ...] | None
    if case.call == "cache":
        keys = tuple(-1 if draw.random() < 0.1 else length(draw.choice((300, 1200)), True) for _ in range(batch))
    elif case.call == "packed":
        keys = None if case.keys is None else tuple(length(longest, True) for _ in range(batch))
    else:
        keys = None if draw.random() < 0.5 else (length(2 * longest),) * batch
    if case.window is not None:
        # Sides are drawn short enough to hide something, since one that hides nothing counts as open.
        left, right = case.window
        left = left and draw.randint(0, max(max(keys or queries) - 2, 0))
        right = right and draw.randint(1, max(max(queries) - 2, 1))
        case = replace(case, window=(left, right))
    tail, lead = (draw.choice((0, 0, 1, 7)) if is_packed else 0 for _ in range(2))
    return replace(case, queries=queries, keys=keys, lead=lead, tail=tail)
