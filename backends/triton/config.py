"""Choosing the KernelConfig of each portable kernel. The tiles come from configs/tiles.toml."""

from typing import NamedTuple

from attnhub.plugin import Problem

from ..common.config import KernelConfig
from ..common.launch import ceil_div, padded
from ..common.tiles import Family, Tile, Tiles, is_short

MAX_SPLITS = 128
MIN_SPLIT_KEYS = 256
_SHORT_CACHE, _LONG_CACHE = 1024, 4096  # keys


class DenseConfigs(NamedTuple):
    """Those of a dense or packed call's kernels."""

    forward: KernelConfig[Tile]
    dq: KernelConfig[Tile]
    dkv: KernelConfig[Tile]
    bias: KernelConfig[Tile]
    dv: KernelConfig[Tile] | None  # if dV has a launch of its own
    columns: int  # of the output, in one program
    parts: int  # programs that share a row of the output


class Configs:
    """The configs of a prepared problem. Each call's own sizes choose among them."""

    def __init__(self, problem: Problem, family: Family, num_sms: int) -> None:
        self._num_sms = num_sms
        self._rows = family.row_for(problem, short=False), family.row_for(problem, short=True)
        self._dense = [_dense_configs(problem, row) for row in self._rows]
        self._streaming = [row.for_pages() if problem.page_size else row.decode for row in self._rows]

    def dense(self, problem: Problem) -> DenseConfigs:
        return self._dense[is_short(problem)]

    def decode(self, problem: Problem) -> tuple[KernelConfig[Tile], int]:
        """The config of a cache call, and the columns of the output in one program."""
        at = is_short(problem)
        return _decode_config(problem, self._rows[at], self._streaming[at], self._num_sms), self._dense[at].columns


def _dense_configs(problem: Problem, row: Tiles) -> DenseConfigs:
    columns = min(row.columns, padded(problem.dim_v))
    return DenseConfigs(
        KernelConfig(row.forward), KernelConfig(row.dq), KernelConfig(row.dkv), KernelConfig(row.bias),
        KernelConfig(row.dv) if row.dv else None, columns, ceil_div(problem.dim_v, columns),
    )  # fmt: skip


def _decode_config(problem: Problem, row: Tiles, streaming: Tile, num_sms: int) -> KernelConfig[Tile]:
    """`streaming` is the tile for programs that each walk many keys."""
    batch, is_paged = problem.batch, problem.page_size is not None
    tile, programs = row.decode, batch * problem.kv_heads
    keys = problem.seq_k if problem.left is None else min(problem.seq_k, problem.left + problem.seq_q)
    most_splits = min(keys // MIN_SPLIT_KEYS, MAX_SPLITS) or 1
    if problem.seq_q * problem.heads > 2 * tile.queries * problem.kv_heads:  # prefill
        tile = Tile(*row.forward[:4])  # without the forward kernel's cap on registers
        programs = max(programs, problem.tokens_q * problem.heads // tile.queries)
        return KernelConfig(tile, min(num_sms // programs, most_splits) or 1)
    if not is_paged and 3 * num_sms < programs <= 6 * num_sms and tile.stages > 1 and tile.keys >= 64:
        # The sequences of a dense cache are mostly about as long. With half tiles all run at once, and end together.
        return KernelConfig(Tile(tile.queries, tile.keys // 2, tile.warps // 2, tile.stages, tile.registers))
    if is_paged and row.paged_few and batch > 1 and programs <= 3.5 * num_sms:
        if keys < _SHORT_CACHE and programs > num_sms:
            return KernelConfig(streaming, 1, batch)
        # A program with an SM to itself is fast enough that the longest sequence needs few splits, or none.
        splits = int((1.5 if keys < _LONG_CACHE else 2) * num_sms / programs + 0.7)
        return KernelConfig(row.paged_few, min(splits, max(16, num_sms // programs), most_splits) or 1, batch)
    if programs > num_sms:
        # A split costs a pipeline start and a merge. Starting the longest sequences first balances the SMs without.
        splits = ceil_div(3 * num_sms, programs)
        if not is_paged and problem.dim >= 128:  # where a split's start costs least beside its loads
            splits = max(splits, 8 * num_sms // programs)
        return KernelConfig(streaming, min(splits, most_splits), batch)
    if batch > 1:  # few sequences of unequal lengths
        splits = (9 * num_sms // 2 if is_paged else 3 * num_sms) // programs
        return KernelConfig(streaming, min(splits, max(16, 2 * num_sms // programs), most_splits))
    return KernelConfig(streaming, min(num_sms // programs, most_splits))
