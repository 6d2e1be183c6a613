"""Between padded batches (B, S, ...) and packed ones (tokens, ...), under flash-attn's names. All differentiable."""

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at `indices`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `input` at `indices`, and `input` itself."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows: `values` at `indices`, and 0 elsewhere."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of a padded batch. This waits for the GPU, since their number sets a shape.

    Args:
        hidden_states: (B, S, ...).
        attention_mask: (B, S), 1 or True at real tokens.
        unused_mask: (B, S), further slots to pack although they hold no token.

    Returns:
        The packed tokens, their places among the B * S, `cu_seqlens`, `max_seqlen`, and each row's real tokens (B,).
    """
    _check_rows("attention_mask", attention_mask, hidden_states)
    kept = real = attention_mask.bool()
    if unused_mask is not None:
        _check_rows("unused_mask", unused_mask, hidden_states)
        kept = real | unused_mask.bool()
    return *_pack(hidden_states, kept, kept.sum(1)), real.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """`unpad_input` for rows that each hold several sequences end to end, without its last result.

    Args:
        hidden_states: (B, S, ...).
        attention_mask_in_length: (B, S). Each row lists the lengths of its sequences, and is otherwise 0.
    """
    lengths = attention_mask_in_length
    _check_rows("attention_mask_in_length", lengths, hidden_states)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`: (batch, seqlen, ...), with 0 as padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def _pack(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    places = kept.flatten().nonzero()[:, 0]
    lengths = torch.cat([lengths.new_zeros(1), lengths])
    offsets = lengths.cumsum(0, dtype=torch.int32)
    return index_first_axis(hidden_states.flatten(0, 1), places), places, offsets, int(lengths.max())


def _check_rows(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    if mask.ndim != 2 or mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} must have the (batch, seq) of hidden_states, {tuple(hidden_states.shape[:2])}, but has shape "
            f"{tuple(mask.shape)}"
        )
