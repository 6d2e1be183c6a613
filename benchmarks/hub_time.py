"""The host time that attnhub itself adds to each kind of call, with a backend that returns at once. It needs no GPU.

python benchmarks/hub_time.py
"""

import contextlib
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import attnhub
from attnhub.plugin import Backend, Forward, Problem
from attnhub.registry.specs import fallback, registry

CALLS, ROUNDS = 200, 150


class Idle(Backend):
    def forward(self, problem: Problem, tensors: Any) -> Forward:
        return Forward(tensors.q.new_empty(size=tensors.q.shape), None)

    cache = forward


def rows() -> dict[str, Callable[[], object]]:
    q, k, v = torch.randn(3, 2, 16, 4, 32, dtype=torch.bfloat16).unbind()
    packed, offsets = q.flatten(0, 1), torch.tensor([0, 12, 32], dtype=torch.int32)
    lengths, table = torch.tensor([9, 16], dtype=torch.int32), torch.tensor([[0], [1]], dtype=torch.int32)
    step, heads_first = q[:, :1].clone(), q.transpose(1, 2)
    new_lengths = itertools.cycle([torch.randn(1, length, 1, 8).bfloat16() for length in range(300, 700)])
    sdpa = partial(attnhub.scaled_dot_product_attention, is_causal=True)
    return {
        "dense": partial(attnhub.attention, q, k, v, causal=True),
        "dense, new lengths": lambda: attnhub.attention(x := next(new_lengths), x, x, causal=True),
        "dense with sinks": partial(attnhub.attention, q, k, v, causal=True, sinks=torch.zeros(4)),
        "packed": partial(attnhub.varlen_attention, packed, packed, packed, offsets, offsets, 20, 20, causal=True),
        "cache": partial(attnhub.kvcache_attention, step, k, v, cache_lengths=lengths),
        "paged cache": partial(attnhub.kvcache_attention, step, k, v, cache_lengths=lengths, page_table=table),
        "autocast": partial(attnhub.attention, q, k, v, causal=True),
        "autocast from float32": partial(attnhub.attention, q.float(), k.float(), v.float(), causal=True),
        "SDPA drop-in": partial(sdpa, *[heads_first] * 3),
        "SDPA drop-in, contiguous": partial(sdpa, *[heads_first.contiguous()] * 3),
    }


def microseconds(name: str, call: Callable[[], object]) -> float:
    with torch.autocast("cpu", torch.bfloat16) if name.startswith("autocast") else contextlib.nullcontext():
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        return (time.perf_counter() - began) * 1e6 / CALLS


def main() -> None:
    idle = {"name": "idle", "adapter": f"{__name__}:Idle", "aliases": (), "fallback": False, "outranks": ("sdpa-cpu",)}
    registry().specs["idle"] = fallback().model_copy(update=idle)
    calls = rows()
    rounds = [{name: microseconds(name, call) for name, call in calls.items()} for _ in range(ROUNDS)]
    best = {name: min(times[name] for times in rounds) for name in calls}
    for name, us in best.items():
        print(f"{name:26} {us:6.1f} us  {us / best['dense']:.2f}x")


if __name__ == "__main__":
    main()
