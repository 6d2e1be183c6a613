"""What a call costs on the host: tiny calls of each kind, and runs of calls whose lengths never repeat.

    python benchmarks/host_time.py

Each peer is called through its own public function. Those that are not installed are left out. PyTorch's SDPA is held
to its flash kernel, since by default it would spend tens of milliseconds planning each length.
"""

import importlib
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnhub

Attend = Callable[[Tensor, Tensor, Tensor], object]
Calls = list[list[Tensor]]

PEERS = {"FA2": "flash_attn", "FA3": "flash_attn_interface", "FA4": "flash_attn.cute"}
CALLS, ROUNDS = 200, 9


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True, enable_gqa=True
    ).transpose(1, 2)


def contenders() -> dict[str, Attend]:
    found: dict[str, Attend] = {"attnhub": partial(attnhub.attention, causal=True), "SDPA": sdpa}
    for name, module in PEERS.items():
        try:
            found[name] = partial(importlib.import_module(module).flash_attn_func, causal=True)
        except (ImportError, AttributeError):
            continue
    return found


def seconds(attend: Attend, calls: Calls) -> float:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for operands in calls:
            attend(*operands)
        torch.cuda.synchronize()
        return time.perf_counter() - began


def compare(title: str, rounds: list[Calls], unit: float) -> None:
    """The first round builds the kernels, and attnhub's routes for that range of lengths."""
    attends = contenders()
    times = [{name: seconds(attend, calls) for name, attend in attends.items()} for calls in rounds][1:]
    print(title + ":", ", ".join(f"{name} {unit * statistics.median(t[name] for t in times):.1f}" for name in attends))


def random_operands(batch: int, seq: int, heads: tuple[int, int], dim: int, grad: bool = False) -> list[Tensor]:
    shapes = [(batch, seq, count, dim) for count in (heads[0], heads[1], heads[1])]
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=grad) for shape in shapes]


def shortened(x: Tensor, length: int) -> Tensor:
    """A contiguous tensor of another length, in the same memory."""
    batch, _, heads, dim = x.shape
    return x.flatten(0, 1)[: batch * length].view(batch, length, heads, dim)


def compare_new_lengths(batch: int, shortest: int, longest: int, heads: tuple[int, int], dim: int) -> None:
    operands = random_operands(batch, longest, heads, dim)
    lengths = random.Random(shortest).sample(range(shortest, longest), ROUNDS * CALLS)
    rounds = [[[shortened(x, length) for x in operands] for length in lengths[at::ROUNDS]] for at in range(ROUNDS)]
    shape = f"B{batch} H{heads[0]}/{heads[1]} D{dim}"
    compare(f"{CALLS} new lengths from {shortest} to {longest}, {shape}, ms in all", rounds, 1e3)


def other_calls() -> dict[str, Callable[[], object]]:
    q, k, v = random_operands(2, 64, (4, 4), 64)
    leaves, step = random_operands(2, 64, (4, 4), 64, grad=True), q[:, :1].clone()
    offsets, lengths, table = (
        torch.tensor(values, dtype=torch.int32, device="cuda") for values in ([0, 50, 128], [9, 60], [[0], [1]])
    )
    packed, heads_first = ([x.flatten(0, 1) for x in (q, k, v)], [x.transpose(1, 2) for x in (q, k, v)])
    paged = partial(attnhub.kvcache_attention, step, k, v, cache_lengths=lengths, page_table=table)
    return {
        "forward and backward": lambda: torch.autograd.grad(attnhub.attention(*leaves, causal=True), leaves, q),
        "packed": partial(attnhub.varlen_attention, *packed, offsets, offsets, 78, 78, causal=True),
        "paged cache": paged,
        "paged cache with an append": partial(paged, k_new=step, v_new=step),
        "under autocast": torch.autocast("cuda", torch.bfloat16)(partial(attnhub.attention, q, k, v, causal=True)),
        "SDPA drop-in": partial(attnhub.scaled_dot_product_attention, *heads_first, is_causal=True),
    }


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(CALLS):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e6 / CALLS


def main() -> None:
    print(torch.cuda.get_device_name())
    for grad in False, True:
        calls = [random_operands(1, 64, (4, 4), 64, grad)] * CALLS
        compare(f"B1 S64 H4 D64, {'with' if grad else 'no'} gradients, us a call", [calls] * 16, 1e6 / CALLS)
    with torch.autograd.set_multithreading_enabled(False):
        for name, call in other_calls().items():
            times = [microseconds(call) for _ in range(ROUNDS)][1:]
            print(f"B2 S64 H4 D64, {name}, us a call: attnhub {statistics.median(times):.1f}")
    compare_new_lengths(1, 512, 8192, (32, 8), 128)
    compare_new_lengths(1, 64, 2048, (32, 8), 128)
    compare_new_lengths(4, 64, 2048, (12, 12), 64)


if __name__ == "__main__":
    main()
