"""Packed and cache calls on a CPU, against a plain loop that gives each sequence to PyTorch's SDPA.

python benchmarks/cpu_loop.py
"""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnhub
from attnhub.bench.timing import race

Steps = dict[str, Callable[[], object]]

HEADS, DIM = 8, 64


def packed(lengths: list[int], dtype: torch.dtype, kv_heads: int) -> Steps:
    q, k, v = (torch.randn(sum(lengths), heads, DIM, dtype=dtype) for heads in (HEADS, kv_heads, kv_heads))
    offsets, longest = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), max(lengths)

    def loop() -> torch.Tensor:
        each = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in (q, k, v)), strict=True)
        return torch.cat([sdpa(*operands, is_causal=True, enable_gqa=True)[0].transpose(0, 1) for operands in each])

    ours = partial(attnhub.varlen_attention, q, k, v, offsets, offsets, longest, longest, causal=True)
    return {"attnhub": ours, "loop": loop}


def cache(lengths: list[int], dtype: torch.dtype, kv_heads: int) -> Steps:
    q = torch.randn(len(lengths), 1, HEADS, DIM, dtype=dtype)
    k, v = torch.randn(2, len(lengths), max(lengths), kv_heads, DIM, dtype=dtype)

    def loop() -> torch.Tensor:
        each = ([x[at : at + 1, :length].transpose(1, 2) for x in (q, k, v)] for at, length in enumerate(lengths))
        return torch.cat([sdpa(*operands, enable_gqa=True) for operands in each]).transpose(1, 2)

    held = torch.tensor(lengths, dtype=torch.int32)
    return {"attnhub": partial(attnhub.kvcache_attention, q, k, v, cache_lengths=held), "loop": loop}


def main() -> None:
    batches = {"long": [2000, 130, 900, 17, 1400, 512, 60, 1000], "short": [90, 20, 128, 55] * 4, "few": [128, 70]}
    for make, (name, lengths), (dtype, kv_heads) in itertools.product(
        (packed, cache), batches.items(), ((torch.float32, HEADS), (torch.bfloat16, 2))
    ):
        steps = make(lengths, dtype, kv_heads)
        torch.testing.assert_close(*(step() for step in steps.values()), atol=0.02, rtol=0.02)
        ms = race(steps, torch.device("cpu"), rounds=9)
        row = f"{make.__name__} {name} {str(dtype).removeprefix('torch.')} H{HEADS}/{kv_heads}"
        print(
            f"{row:32} {ms['attnhub']:8.3f} ms, loop {ms['loop']:8.3f} ms: {ms['attnhub'] / ms['loop']:.2f}x the time"
        )


if __name__ == "__main__":
    main()
