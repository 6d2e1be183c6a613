"""What a call costs on the host: a tiny call, and a run of calls whose lengths never repeat.

    python benchmarks/host_time.py

Each peer is called through its own public function. Those that are not installed are left out.
"""

import importlib
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import attnhub

Attend = Callable[[Tensor, Tensor, Tensor], object]
PEERS = {"flash-attn 2": "flash_attn", "FlashAttention-3": "flash_attn_interface"}


def contenders() -> dict[str, Attend]:
    found: dict[str, Attend] = {"attnhub": partial(attnhub.attention, causal=True)}
    for name, module in PEERS.items():
        try:
            found[name] = partial(importlib.import_module(module).flash_attn_func, causal=True)
        except (ImportError, AttributeError):
            continue
    return found


def seconds(attend: Attend, calls: list[list[Tensor]]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for operands in calls:
        attend(*operands)
    torch.cuda.synchronize()
    return time.perf_counter() - began


def compare(title: str, rounds: list[list[list[Tensor]]], unit: float) -> None:
    """The first round is a warm-up."""
    attends = contenders()
    times = [{name: seconds(attend, calls) for name, attend in attends.items()} for calls in rounds][1:]
    print(title + ":", ", ".join(f"{name} {unit * statistics.median(t[name] for t in times):.1f}" for name in attends))


def random_operands(seq: int, heads: tuple[int, int], dim: int, grad: bool = False) -> list[Tensor]:
    shapes = [(1, seq, count, dim) for count in (heads[0], heads[1], heads[1])]
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=grad) for shape in shapes]


def main() -> None:
    print(torch.cuda.get_device_name())
    for grad in False, True:
        calls = [random_operands(64, (4, 4), 64, grad)] * 200
        compare(f"B1 S64 H4 D64, {'with' if grad else 'no'} gradients, us a call", [calls] * 16, 1e6 / 200)
    operands = random_operands(8192, (32, 8), 128)
    for shortest, longest in (512, 8192), (64, 2048):
        lengths = random.Random(0).sample(range(shortest, longest), 6 * 200)
        rounds = [[[x[:, :length] for x in operands] for length in lengths[at::6]] for at in range(6)]
        compare(f"200 new lengths from {shortest} to {longest}, H32/8 D128, ms in all", rounds, 1e3)


if __name__ == "__main__":
    main()
