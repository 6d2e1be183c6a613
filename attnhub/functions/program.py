"""A traced function: a list of scalar operations, apart from the tensors and numbers that it captured.

The list travels as text, so it can be a key, an argument of a torch op, and part of an exported program.
"""

import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Kind = Literal["bool", "int", "long", "float"]  # 1, 32 and 64 bits, and the dtype of the softmax
KINDS: tuple[Kind, ...] = ("bool", "int", "long", "float")  # in the order of promotion
INPUTS = "score", "b", "h", "i", "j"  # the first nodes of every program
_INSTRUCTIONS = {
    "score": 0,
    **dict.fromkeys(("div", "floor_divide", "remainder", "sigmoid"), 6),
    **dict.fromkeys(("tanh", "sin", "cos", "erf", "pow"), 16),
}


class Node(NamedTuple):
    """`op` is an input, an operator, or one of these, which have a `value`:

    - "constant": the value itself;
    - "integer", "float": the captured number in that slot;
    - "load": an entry of the captured tensor in that slot, with an operand for each axis;
    - "learned": a load that needs a gradient.

    bounds.py adds "lowest" and "highest", of an operand over the tokens of a block.
    """

    op: str
    kind: Kind
    value: Any
    operands: tuple[int, ...]  # earlier nodes


class Program(NamedTuple):
    nodes: tuple[Node, ...]
    results: tuple[int, ...]

    def needed(self) -> list[int]:
        """The nodes that the results depend on, in order."""
        found = set(self.results)
        for at in reversed(range(len(self.nodes))):
            if at in found:
                found.update(self.nodes[at].operands)
        return sorted(found)

    def axes(self) -> list[set[str]]:
        """For each node, which of "i" and "j" it depends on. The score depends on both."""
        found: list[set[str]] = []
        for node in self.nodes:
            own = {"i", "j"} if node.op == "score" else {node.op} & {"i", "j"}
            found.append(own.union(*(found[each] for each in node.operands)))
        return found

    def per_score(self) -> list[Node]:
        """The nodes that depend on both the query and the key. A kernel shares the others."""
        axes = self.axes()
        return [self.nodes[at] for at in self.needed() if len(axes[at]) == 2]

    def loads_per_score(self) -> bool:
        return any(node.op in ("load", "learned") for node in self.per_score())

    def instructions_per_score(self) -> int:
        """A rough count."""
        return sum(_INSTRUCTIONS.get(node.op, 1) for node in self.per_score())

    def learned(self) -> list[int]:
        return [at for at in self.needed() if self.nodes[at].op == "learned"]

    def learned_slots(self) -> set[int]:
        """The captured tensors that get a gradient, which is 0 for one that the result does not depend on."""
        return {node.value for node in self.nodes if node.op == "learned"}


@dataclass(frozen=True, eq=False)
class Function:
    """A mask or score function as it stood at one moment. Only `text` decides which kernel runs it."""

    text: str
    tensors: tuple[Tensor, ...]
    integers: tuple[int, ...]
    floats: tuple[float, ...]
    # For each tensor axis that b, h, i or j indexes directly: which of the four, and the size of that axis.
    limits: tuple[tuple[int, int], ...] = ()

    @property
    def requires_grad(self) -> bool:
        return "learned" in self.text

    def check_limits(self, name: str, sizes: tuple[int, ...]) -> None:
        """`sizes` are the first few of (B, H, Sq, Sk)."""
        for axis, size in self.limits:
            if axis < len(sizes) and size < sizes[axis]:
                raise ValueError(
                    f"{name} indexes a tensor's axis of size {size} with {INPUTS[axis + 1]}, which runs up to "
                    f"{sizes[axis] - 1}"
                )

    def copied_to(self, device: torch.device) -> "Function":
        tensors = [without_repeats(x).to(device, copy=True).expand(x.shape) for x in self.tensors]
        return Function(self.text, tuple(tensors), self.integers, self.floats, self.limits)

    @property
    def plan_key(self) -> tuple[Any, ...]:
        return self.text, *[(type(x), x.device, x.layout) for x in self.tensors]


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    """The last node is the result."""
    nodes = []
    for line in text.split(";"):
        op, kind, value, *operands = line.split()
        nodes.append(Node(op, KINDS[KINDS.index(kind)], int(value), tuple(map(int, operands))))
    return Program(tuple(nodes), (len(nodes) - 1,))


def without_repeats(x: Tensor) -> Tensor:
    """With each expanded axis cut back to size 1."""
    for axis in range(x.ndim):
        x = x.narrow(axis, 0, 1) if x.stride(axis) == 0 and x.shape[axis] > 1 else x
    return x
