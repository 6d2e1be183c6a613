"""Random mask and score functions, each a pure function of a seed, and written as users write theirs."""

import operator
from random import Random

import torch


class _Maker:
    def __init__(self, seed, shape, device):
        self.draw, self.shape, self.device = Random(seed), shape, device
        self._generator = torch.Generator().manual_seed(seed)

    def random(self, *shape):
        return torch.randn(shape, generator=self._generator).to(self.device)

    def integer(self, depth):
        """A function of (b, h, i, j) to an integer of either sign."""
        draw = self.draw
        if not depth:
            return draw.choice([lambda b, h, i, j: i - j, lambda b, h, i, j: j - 2 * i + h, lambda b, h, i, j: j + b])
        x, y, n = self.integer(depth - 1), self.integer(depth - 1), draw.choice([-70, -3, 2, 7, 48, 100])
        return draw.choice([
            lambda *at: x(*at) // n, lambda *at: x(*at) % n, lambda *at: x(*at).abs() - n,
            lambda *at: x(*at).clamp(-abs(n), abs(n)), lambda *at: torch.maximum(x(*at), y(*at)),
            lambda *at: torch.where(x(*at) > n, y(*at), -x(*at)), lambda *at: (x(*at) >> 2) ^ y(*at),
        ])  # fmt: skip

    def mask(self, depth):
        draw, (batch, heads, seq_q, seq_k) = self.draw, self.shape
        if depth:
            x, y, join = self.mask(depth - 1), self.mask(depth - 1), draw.choice([operator.and_, operator.or_])
            return lambda *at: join(x(*at), y(*at))
        x, n, size = self.integer(1), draw.randint(0, 130), draw.choice([32, 64, 100])
        ids = (self.random(batch, max(seq_q, seq_k)) > 2.3).cumsum(1)
        chosen = self.random(heads, seq_q // size + 1, seq_k // size + 1) > 0
        return draw.choice([
            lambda b, h, i, j: ids[b, i] == ids[b, j], lambda b, h, i, j: chosen[h, i // size, j // size],
            lambda b, h, i, j: (i - j).abs() <= n, lambda b, h, i, j: ~(j > i + n), lambda *at: x(*at) < n - 40,
        ])  # fmt: skip

    def score(self, depth):
        """A function of (table, score, b, h, i, j), where the table is (heads, 19)."""
        x = self.integer(1)
        if not depth:
            return self.draw.choice([
                lambda table, score, *at: score + table[at[1], x(*at) % 19],
                lambda table, score, *at: score * torch.sigmoid(table[-1, x(*at).clamp(-19, 18)]),
                lambda table, score, *at: score - table[at[1], 3].abs() * torch.log1p(x(*at).abs().to(score.dtype)),
            ])  # fmt: skip
        f, g = self.score(depth - 1), self.score(depth - 1)
        return self.draw.choice([
            lambda *all_: 4 * torch.tanh(f(*all_) / 4), lambda *all_: (f(*all_) + g(*all_)) / 2,
            lambda *all_: torch.where(x(*all_[2:]) > 0, f(*all_), torch.sin(g(*all_))),
            lambda *all_: torch.nn.functional.softplus(f(*all_)) - 0.1 * all_[1] ** 2,
        ])  # fmt: skip


def random_mask(seed, shape, device):
    maker = _Maker(seed, shape, device)
    function = maker.mask(maker.draw.randint(0, 2))
    return lambda b, h, i, j: function(b, h, i, j)  # FlexAttention counts the parameters


def random_score(seed, shape, device):
    """A table, and a function that makes the score function from it or from a copy."""
    maker = _Maker(seed, shape, device)
    function = maker.score(maker.draw.randint(0, 2))

    def make(table):
        return lambda score, b, h, i, j: function(table, score, b, h, i, j).to(score.dtype)

    return maker.random(shape[1], 19), make


def on_grid(function, shape, device):
    """What plain torch makes of a mask function."""
    grid = torch.meshgrid([torch.arange(size, device=device) for size in shape], indexing="ij")
    return function(*grid).expand(shape)
