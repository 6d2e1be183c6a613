"""A prepared mask: a function that says which scores are kept, and a summary of each block of them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnhub.functions.evaluation import evaluate
from attnhub.functions.program import Function, parse

BLOCK = 64  # the queries, and the keys, of a block
# A block's summary. That of several blocks is the OR of theirs.
KEEPS, HIDES = 1, 2
FULL, EMPTY, PARTIAL = KEEPS, HIDES, KEEPS | HIDES

_DRAWN = 32  # rows or columns in a drawing, at most
_SHADES = {FULL: "##", EMPTY: "..", PARTIAL: "++"}


@dataclass(frozen=True, eq=False, repr=False)
class BlockMask:
    """What `block_mask` returns. Pass it as `mask`, to any number of calls."""

    shape: tuple[int, int, int, int]  # (B, H, Sq, Sk), where B and H may be 1
    function: Function  # the whole truth: the blocks only say where it need not be asked
    blocks: Tensor  # contiguous uint8 (B or 1, H or 1, Sq / BLOCK, Sk / BLOCK)
    broadcasts: tuple[bool, bool] = (True, True)  # whether a B or an H of 1 stands for any

    requires_grad = False

    @property
    def device(self) -> torch.device:
        return self.blocks.device

    @property
    def text(self) -> str:
        return self.function.text

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.blocks, *self.function.tensors

    @property
    def plan_key(self) -> tuple[Any, ...]:
        return self.function.text, type(self.blocks), self.blocks.device

    @property
    def density(self) -> float:
        """The share of the blocks that are not empty. On a GPU, reading it waits."""
        return int((self.blocks != EMPTY).sum()) / max(self.blocks.numel(), 1)

    def to(self, device: Any) -> "BlockMask":
        blocks = self.blocks.to(device)
        if blocks.device == self.device:
            return self
        return BlockMask(self.shape, self.function.copied_to(blocks.device), blocks, self.broadcasts)

    def to_dense(self) -> Tensor:
        """The mask as a boolean tensor of its `shape`."""
        return self.part(*(slice(0, size) for size in self.shape)).contiguous()

    def part(self, batch: slice, heads: slice, queries: slice, keys: slice) -> Tensor:
        """The mask over these ranges, perhaps as an expanded view."""
        spans = batch, heads, queries, keys
        b, h, i, j = (torch.arange(at.start, at.stop, dtype=torch.int32, device=self.device) for at in spans)
        program, inputs = parse(self.text), (None, b[:, None, None, None], h[:, None, None], i[:, None], j)
        return evaluate(program, self.function, inputs)[program.results[0]].expand(len(b), len(h), len(i), len(j))

    def draw(self, batch: int = 0, head: int = 0) -> str:
        """One head's blocks as text: ## is full, ++ is partial and .. is empty."""
        blocks = self._blocks_of(batch, head)
        step = max(1, -(-max(blocks.shape) // _DRAWN))
        return "\n".join(
            "".join(_SHADES[summary_of(cell)] for cell in rows.split(step, 1))
            for rows in (blocks.split(step) if blocks.numel() else ())
        )

    def plot(self, batch: int = 0, head: int = 0, axes: Any = None) -> Any:
        """The same with matplotlib, on these axes or new ones, which it returns. Partial blocks are grey."""
        if axes is None:
            from matplotlib import pyplot

            axes = pyplot.subplots()[1]
        blocks = self._blocks_of(batch, head)
        shades = (blocks != EMPTY).float() + (blocks == FULL)
        extent = 0, shades.shape[1] * BLOCK, shades.shape[0] * BLOCK, 0
        axes.imshow(shades.numpy(), cmap="Greys", vmin=0, vmax=2, extent=extent, interpolation="nearest")
        axes.set(xlim=(0, self.shape[3]), ylim=(self.shape[2], 0), xlabel="key", ylabel="query", title=repr(self))
        return axes

    def _blocks_of(self, batch: int, head: int) -> Tensor:
        return self.blocks.expand(*self.shape[:2], -1, -1)[batch, head].cpu()

    def __repr__(self) -> str:
        density = f", density={self.density:.1%}" if type(self.blocks) is Tensor and not self.blocks.is_meta else ""
        return f"BlockMask(shape={self.shape}{density})"

    def __str__(self) -> str:
        return f"{self!r}\n{self.draw()}" if self.blocks.numel() and not self.blocks.is_meta else repr(self)


def summary_of(blocks: Tensor) -> int:
    """That of these blocks together."""
    return KEEPS * bool((blocks != EMPTY).any()) | HIDES * bool((blocks != FULL).any())


def summarize_cells(keeps: Tensor, hides: Tensor, cell: tuple[int, int], lengths: tuple[int, int]) -> Tensor:
    """The blocks, from whether each cell of `cell` queries and keys may keep a score, and whether it may hide one."""
    summary = keeps.to(torch.uint8) * KEEPS | hides.to(torch.uint8) * HIDES
    for axis, size, length in zip((2, 3), cell, lengths, strict=True):
        starts = torch.arange(0, length, BLOCK, device=keeps.device)
        first, last = starts // size, (starts + BLOCK - 1).clamp(max=length - 1) // size
        cells, summary = summary, summary.index_select(axis, first)
        for step in range(1, -(-BLOCK // size) + (BLOCK % size != 0 and size % BLOCK != 0)):
            summary = summary | cells.index_select(axis, torch.minimum(first + step, last))
    return summary.contiguous()
