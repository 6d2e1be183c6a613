"""The mask and score functions that cases name. The oracle calls them as they are, on tensors of indices."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

MaskName = Literal["documents", "neighbours", "tiles", "holes"]
ScoreName = Literal["table", "gated", "hiding", "huge"]
Random = Callable[..., Tensor]  # of a shape, in float32


def mask_function(name: MaskName, shape: tuple[int, ...], random: Random) -> Callable[..., Any]:
    batch, heads, seq_q, seq_k = shape
    if name == "documents":  # causal ones, and a prefix that all see
        ids = (random(batch, max(seq_q, seq_k)) > 2.4).cumsum(1)
        return lambda b, h, i, j: (ids[b][i] == ids[b, j]) & ((j <= i) | (j < 9))
    if name == "neighbours":  # where C's division, which Triton follows, differs from Python's
        return lambda b, h, i, j: ((i - j) // 150 == -1) | ((i - j) % 290 == 3) | ((i % 7 == j % 7) & (i < 5))
    if name == "tiles":  # each head has its own, and none is partial
        chosen = random(heads, seq_q // 128 + 1, seq_k // 64 + 1) > 0
        return lambda b, h, i, j: chosen[h, i // 128, j // 64]
    is_kept = random(seq_q, seq_k) > -3.5  # a hole or two in some blocks
    return lambda b, h, i, j: is_kept[i, j] & (i % 50 != 7)


def score_tensors(name: ScoreName, batch: int, heads: int, random: Random) -> dict[str, Tensor]:
    if name == "table":
        return {"table": random(heads, 41)}
    return {"gain": random(24), "table": random(batch, heads, 16) / 4} if name == "gated" else {}


def score_function(name: ScoreName, table: Any = None, gain: Any = None) -> Callable[..., Any]:
    if name == "table":  # negative indices count from the end
        return lambda score, b, h, i, j: score + table[h, (j - i).clamp(-20, 20)].to(score.dtype)
    if name == "gated":
        return lambda score, b, h, i, j: (
            score * (1 + table[b, h, i % 16] * torch.cos(i.to(score.dtype) / 8)) + gain[j % 24] * torch.sigmoid(score)
        ).to(score.dtype)
    if name == "hiding":  # NaN where a causal mask hides it, and past the last query
        return lambda score, b, h, i, j: torch.where(
            (i + j) % 5 == 0, -torch.inf, score * torch.sqrt((i - j + 1).to(score.dtype) / 64)
        )
    return lambda score, b, h, i, j: torch.where(i % 3 == 0, score - 1e30, score)  # too large for an LSE to hold
