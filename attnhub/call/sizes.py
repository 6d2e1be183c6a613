"""The checks of a call's shapes against each other, and the sizes that they give.

These run on every call, since one plan serves many lengths. They expect tensors of the right rank: others may raise
anything, and the checks in the table of arguments then find the words. torch.compile traces them with `check_only`,
which stops short of comparisons that would make it compile again for another length.
"""

from typing import Any, NoReturn

from torch import Tensor

from attnhub.call.check_scalars import integer, length_bound
from attnhub.call.check_tensors import divides, index_shape
from attnhub.call.inputs import CacheTensors
from attnhub.call.problem import round_up
from attnhub.functions.block_mask import BlockMask

FIXED_FIELDS = "heads", "kv_heads", "dim", "dim_v", "equal_lengths", "page_size", "cache_layout", "latent"
Bounds = tuple[Any, ...]  # max_seqlen_q, max_seqlen_k, and the layout in which messages quote shapes
# First the Problem's SIZE_FIELDS, and the keys that a window may reach. Then what names the call's bucket: the
# Problem's FIXED_FIELDS, and the sizes rounded up.
Sizes = tuple[tuple[Any, ...], tuple[Any, ...]]


def dense_sizes(tensors: tuple[Any, ...], bounds: Bounds, check_only: bool = False) -> Any:
    q, k, v, bias, sinks, slopes, mask, key_start, key_end, _, _, _, block_mask, score_mod = tensors
    batch, seq_q, heads, dim = q.shape
    k_batch, seq_k, kv_heads, k_dim = k.shape
    v_batch, seq_v, v_heads, dim_v = v.shape
    spare_heads = heads % kv_heads if kv_heads else heads
    if k_batch != v_batch or seq_k != seq_v or kv_heads != v_heads or dim != k_dim or spare_heads != 0:
        _refuse_operands(q, k, v, "k", "v", bounds[2])
    if batch != k_batch:
        raise ValueError(f"q and k must share a batch size, but have {batch} and {k_batch}")
    if sinks is not None or slopes is not None:
        _check_per_head(sinks, slopes, batch, heads)
    if key_start is not None:
        index_shape("the start of key_range", key_start, batch)
    if key_end is not None:
        index_shape("the end of key_range", key_end, batch)
    bias_shape = None if bias is None else _per_score_shape("bias", bias, (batch, heads, seq_q, seq_k))
    mask_shape = None if mask is None else _per_score_shape("mask", mask, (batch, heads, seq_q, seq_k))
    if block_mask is not None:
        _check_block_mask(block_mask, (batch, heads, seq_q, seq_k))
    if score_mod is not None:
        score_mod.check_limits("score_mod", (batch, heads, seq_q, seq_k))
    if check_only:
        return batch
    return (batch, seq_q, seq_k, batch * seq_q, batch * seq_k, bias_shape, mask_shape, seq_k), (
        heads, kv_heads, dim, dim_v, seq_q == seq_k, None, "rows", False, batch, round_up(seq_q), round_up(seq_k),
        bias_shape and _ones(bias_shape), mask_shape and _ones(mask_shape),
    )  # fmt: skip


def packed_sizes(tensors: tuple[Any, ...], bounds: Bounds, check_only: bool = False) -> Any:
    q, k, v, _, sinks, slopes, _, _, _, offsets_q, offsets_k, _, _, score_mod = tensors
    tokens_q, heads, dim = q.shape
    tokens_k, kv_heads, k_dim = k.shape
    tokens_v, v_heads, dim_v = v.shape
    spare_heads = heads % kv_heads if kv_heads else heads
    if tokens_k != tokens_v or kv_heads != v_heads or dim != k_dim or spare_heads != 0:
        _refuse_operands(q, k, v, "k", "v")
    batch = _count_sequences("cu_seqlens_q", offsets_q)
    if offsets_k is not offsets_q and _count_sequences("cu_seqlens_k", offsets_k) != batch:
        raise ValueError(
            "cu_seqlens_q and cu_seqlens_k must both have batch + 1 entries, but have "
            f"{offsets_q.shape[0]} and {offsets_k.shape[0]}"
        )
    if sinks is not None or slopes is not None:
        _check_per_head(sinks, slopes, batch, heads)
    if score_mod is not None:
        score_mod.check_limits("score_mod", (batch, heads))
    seq_q, seq_k = length_bound("max_seqlen_q", bounds[0]), length_bound("max_seqlen_k", bounds[1])
    if check_only:
        return batch
    seq_q, seq_k = seq_q if seq_q < tokens_q else tokens_q, seq_k if seq_k < tokens_k else tokens_k
    return (batch, seq_q, seq_k, tokens_q, tokens_k, None, None, seq_k), (
        heads, kv_heads, dim, dim_v, offsets_k is offsets_q or _is_same_view(offsets_q, offsets_k), None, "rows",
        False, round_up(batch), round_up(seq_q), round_up(seq_k), round_up(tokens_q), round_up(tokens_k),
    )  # fmt: skip


def cache_sizes(tensors: tuple[Any, ...], bounds: Bounds, check_only: bool = False) -> Any:
    (
        q, k_cache, v_cache, lengths, starts, table, k_new, v_new, offsets, cos, sin, slopes, sinks, score_mod, k_scale,
        v_scale, tree_mask,
    ) = tensors  # fmt: skip
    pages, slots, kv_heads, k_dim = k_cache.shape
    v_pages, v_slots, v_heads, dim_v = v_cache.shape
    if offsets is None:
        batch, seq_q, heads, dim = q.shape
        tokens_q = batch * seq_q
    else:
        batch, (tokens_q, heads, dim) = _count_sequences("cu_seqlens_q", offsets), q.shape
        seq_q = tokens_q
    spare_heads = heads % kv_heads if kv_heads else heads
    if pages != v_pages or slots != v_slots or kv_heads != v_heads or dim != k_dim or spare_heads != 0:
        _refuse_operands(q, k_cache, v_cache, "k_cache", "v_cache")
    capacity = slots
    if table is not None:
        index_shape("page_table", table, batch, "pages per sequence")
        capacity *= table.shape[1]
    elif pages != batch:
        raise ValueError(
            f"k_cache must have a row for each of the {batch} sequences, but has {pages}. "
            "A paged cache needs page_table"
        )
    if k_new is not None:
        _check_new_tokens(k_new, v_new, q.shape, (kv_heads, dim), (kv_heads, dim_v))
    if cos is not None:
        positions, pairs = cos.shape
        if cos.shape != sin.shape or 2 * pairs > dim:
            raise ValueError(
                f"rotary_cos and rotary_sin must share a shape (positions, at most {dim // 2}), but are "
                f"{tuple(cos.shape)} and {tuple(sin.shape)}"
            )
        capacity = min(capacity, positions)
    if starts is not None:
        index_shape("cache_starts", starts, batch)
    if sinks is not None or slopes is not None:
        _check_per_head(sinks, slopes, batch, heads)
    if score_mod is not None:
        score_mod.check_limits("score_mod", (batch, heads))
    if k_scale is not None or v_scale is not None:
        _check_scales(k_scale, v_scale, batch, kv_heads)
    if tree_mask is not None:
        _check_tree_mask(tree_mask, batch, seq_q, offsets is not None)
    most_q = None if bounds[0] is None else length_bound("max_seqlen_q", bounds[0])
    most_k = None if bounds[1] is None else length_bound("max_seqlen_k", bounds[1])
    if most_q is not None and offsets is None and most_q < seq_q:
        raise ValueError(f"max_seqlen_q is {most_q}, but q has sequences of {seq_q}")
    if isinstance(lengths, Tensor):
        index_shape("cache_lengths", lengths, batch)
    else:
        new = 0 if k_new is None or offsets is not None else k_new.shape[1]
        check_length(integer("cache_lengths", lengths), new, capacity, most_k)
    layout = "any" if check_only else _cache_layout(k_cache, v_cache, slots)
    if k_new is not None and layout == "any":
        _refuse_expanded(k_cache, v_cache)
    if check_only:
        return batch
    latent = dim_v < dim and _is_same_view(k_cache, v_cache)
    if k_new is not None and (cos is not None if latent else v_new is None):
        _refuse_append(latent)
    if dim_v < dim and (k_scale is not None or v_scale is not None):
        _check_shared_scale(k_scale, v_scale, latent, k_new is not None and v_new is None)
    capacity = capacity if pages else 0
    seq_q = seq_q if most_q is None or most_q > seq_q else most_q
    seq_k = capacity if most_k is None or most_k > capacity else most_k
    return (batch, seq_q, seq_k, tokens_q, batch * seq_k, None, None, capacity), (
        heads, kv_heads, dim, dim_v, False, None if table is None else slots, layout, latent, batch, round_up(seq_q),
        round_up(seq_k), offsets is None or round_up(tokens_q),
    )  # fmt: skip


SIZES_OF = {"dense": dense_sizes, "packed": packed_sizes, "cache": cache_sizes}


def cache_capacity(tensors: CacheTensors) -> int:
    """The most tokens that a sequence can hold: it needs a slot for each, and a rotary angle if any is used."""
    pages, slots, _, _ = tensors.k_cache.shape
    if tensors.page_table is not None:
        slots *= tensors.page_table.shape[1] if pages else 0
    return slots if tensors.rotary_cos is None else min(slots, tensors.rotary_cos.shape[0])


def check_length(length: int, new: int, capacity: int, most: int | None) -> None:
    if length >= 0 and length + new > capacity:
        raise ValueError(
            f"cache_lengths holds {length}, which with {new} new tokens passes the capacity of {capacity} "
            "(the slots of a sequence, or the rows of rotary_cos if it has fewer)"
        )
    if length >= 0 and most is not None and length + new > most:
        raise ValueError(f"max_seqlen_k is {most}, but a sequence has {length + new} keys")


def _refuse_operands(q: Tensor, k: Tensor, v: Tensor, k_name: str, v_name: str, layout: str = "bshd") -> NoReturn:
    if k.shape[:-1] != v.shape[:-1]:
        k, v = (x.transpose(1, 2) if layout == "bhsd" else x for x in (k, v))
        raise ValueError(
            f"{k_name} and {v_name} must agree in all but the head dim, but are {tuple(k.shape)} and {tuple(v.shape)}"
        )
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q and {k_name} must share a head dim, but have {q.shape[-1]} and {k.shape[-1]}")
    is_swapped = q.ndim == 4 and divides(k.shape[1], q.shape[1])
    raise ValueError(
        f"the {k.shape[-2]} heads of {k_name} must divide the {q.shape[-2]} heads of q."
        + (" Are the heads and seq axes swapped? See the layout argument of attention()." if is_swapped else "")
    )


def _check_per_head(sinks: Tensor | None, slopes: Tensor | None, batch: int, heads: int) -> None:
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(f"sinks must have shape ({heads},), a logit per head, but has {tuple(sinks.shape)}")
    if slopes is not None and slopes.shape != ((heads,) if slopes.ndim == 1 else (batch, heads)):
        raise ValueError(
            f"alibi_slopes must have shape ({heads},) or ({batch}, {heads}), but has {tuple(slopes.shape)}"
        )


def _per_score_shape(name: str, x: Tensor, scores: tuple[int, ...]) -> tuple[int, ...]:
    shape = tuple(x.shape)
    if len(shape) != 4:
        if len(shape) == 3:
            fix = f"{name}[:, None] for (B, Sq, Sk), or {name}[None] for (H, Sq, Sk)"
        else:
            fix = f"{name}[:, None, None, :] for padding (B, Sk), or {name}[None, None] for (Sq, Sk)"
        raise ValueError(f"{name} must be 4-D, (B, H, Sq, Sk), but has shape {shape}. Use {fix}")
    for size, full in zip(shape, scores, strict=True):
        if size != 1 and size != full:
            raise ValueError(
                f"each axis of {name} must be that of (B, H, Sq, Sk) = {scores} or 1, but its shape is {shape}"
            )
    return shape


def _check_block_mask(mask: BlockMask, scores: tuple[int, ...]) -> None:
    for axis, (size, full) in enumerate(zip(mask.shape, scores, strict=True)):
        if size != full and (size != 1 or axis > 1):
            raise ValueError(
                f"mask was made for the shape {mask.shape}, but this call has (B, H, Sq, Sk) = {scores}. Only B and H "
                "may be 1 instead"
            )
        if size != full and not mask.broadcasts[axis]:
            raise ValueError(
                f"the mask function reads {'bh'[axis]}, but block_mask was given {'BH'[axis]} = 1 where this call has "
                f"{full}: give it the full size"
            )
    mask.function.check_limits("the mask function", scores)


def _ones(shape: tuple[int, ...]) -> tuple[bool, ...]:
    return shape[0] == 1, shape[1] == 1, shape[2] == 1, shape[3] == 1


def _count_sequences(name: str, offsets: Tensor) -> int:
    shape = offsets.shape
    if len(shape) != 1 or shape[0] == 0:
        raise ValueError(
            f"{name} must have batch + 1 entries, but " + ("is empty" if shape == (0,) else f"is {tuple(shape)}")
        )
    return shape[0] - 1


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    """Whether they start at the same element, and step alike. Meta and empty tensors have no address to tell by."""
    if (address := a.data_ptr()) != b.data_ptr() or a.dtype != b.dtype:
        return False
    if a.stride() != b.stride() and _steps(a) != _steps(b):
        return False
    return (address != 0 and not a.is_meta) or a.untyped_storage() is b.untyped_storage()


def _steps(x: Tensor) -> list[int]:
    """The strides that count. That of an axis of size 1 is arbitrary: `unsqueeze` takes it from the next axis."""
    return [stride if size > 1 else 0 for stride, size in zip(x.stride(), x.shape, strict=True)]


def _check_scales(k_scale: Tensor | None, v_scale: Tensor | None, batch: int, kv_heads: int) -> None:
    for name, x in ("k_scale", k_scale), ("v_scale", v_scale):
        if x is None:
            continue
        rows, columns = (1, 1, *x.shape)[-2:]
        if x.ndim > 2 or (rows != 1 and rows != batch) or (columns != 1 and columns != kv_heads):
            raise ValueError(f"{name} must broadcast to (B, Hk) = ({batch}, {kv_heads}), but is {tuple(x.shape)}")


def _check_shared_scale(k_scale: Tensor | None, v_scale: Tensor | None, is_latent: bool, appends_once: bool) -> None:
    if k_scale is None or v_scale is None:
        # A copy or a compiler can turn a view into a tensor of its own, which must not change what a scale means.
        if not is_latent:
            raise ValueError(
                "with values narrower than the keys, k_scale and v_scale go together unless v_cache is a view of "
                f"k_cache, but {'k_scale' if k_scale is None else 'v_scale'} is None"
            )
    elif appends_once and not (k_scale.shape == v_scale.shape and _is_same_view(k_scale, v_scale)):
        raise ValueError(
            "k_new is stored once as both key and value, so it takes one scale, but k_scale and v_scale are different "
            "tensors: leave v_scale out"
        )


def _check_tree_mask(mask: Tensor, batch: int, seq_q: int, is_packed: bool) -> None:
    if is_packed:
        raise ValueError("tree_mask cannot be combined with cu_seqlens_q: pad the trees to one size instead")
    shape = tuple(mask.shape)
    if shape != (batch, seq_q, seq_q) and shape != (1, seq_q, seq_q):
        raise ValueError(f"tree_mask must have shape (B or 1, Sq, Sq) = ({batch}, {seq_q}, {seq_q}), but has {shape}")


def _refuse_append(is_latent: bool) -> NoReturn:
    if is_latent:
        raise ValueError(
            "rotary_cos turns a key's first channels, which are its values where v_cache is a view of k_cache: turn q "
            "and k_new yourself"
        )
    raise ValueError("k_new and v_new go together, unless v_cache is a view of k_cache, but v_new is None")


def _check_new_tokens(
    k_new: Tensor, v_new: Tensor | None, q_shape: Any, k_row: tuple[int, int], v_row: tuple[int, int]
) -> None:
    k_shape = tuple(k_new.shape)
    v_shape = (*k_shape[:-2], *v_row) if v_new is None else tuple(v_new.shape)
    for name, shape, row in ("k_new", k_shape, k_row), ("v_new", v_shape, v_row):
        if len(shape) != len(q_shape) or shape[0] != q_shape[0] or shape[-2:] != row:
            raise ValueError(
                f"{name} must have q's first size ({q_shape[0]}) and the cache's heads and dim {row}, "
                f"but has shape {shape}"
            )
    if k_shape[:-1] != v_shape[:-1]:
        raise ValueError(f"k_new and v_new must hold the same tokens, but are {k_shape} and {v_shape}")


def _cache_layout(k: Tensor, v: Tensor, slots: int) -> str:
    """Whether every row is contiguous and starts on 16 bytes ("aligned"), and they are evenly spaced too ("rows")."""
    strides = k_page, k_slot, k_head, k_column, v_page, v_slot, v_head, v_column = k.stride() + v.stride()
    steps = (k_page | k_slot | k_head | v_page | v_slot | v_head) * k.itemsize
    if k_column != 1 or v_column != 1 or 0 in strides or (steps | k.data_ptr() | v.data_ptr()) % 16:
        return "any"
    return "rows" if k_page == slots * k_slot and v_page == slots * v_slot else "aligned"


def _refuse_expanded(k_cache: Tensor, v_cache: Tensor) -> None:
    for name, cache in ("k_new", k_cache), ("v_new", v_cache):
        if any(stride == 0 and size > 1 for stride, size in zip(cache.stride(), cache.shape, strict=True)):
            raise ValueError(f"{name} cannot be written into an expanded cache (strides {cache.stride()})")
