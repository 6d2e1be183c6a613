"""What a plain mask tensor costs beside a prepared mask, and what preparing one costs beside FlexAttention.

    python benchmarks/masks.py                          # both, on each mask row of `attnhub bench`
    python benchmarks/masks.py streaming --tokens 32768

`extra_reads` is the plain tensor's extra time, in units of the time to read it once. A mask is prepared for one head.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

import attnhub
from attnhub.bench.compare import measuring_on
from attnhub.bench.suite import BenchWorkload, mask_function
from attnhub.bench.timing import graphed, peak_bytes, race
from attnhub.call.errors import summarize
from attnhub.registry.workloads import load_suite
from attnhub.routing.history import REPEATS

SUITE = load_suite(None, torch.device("cuda"), [], BenchWorkload)
ROWS = {name: workload for name, workload in SUITE.items() if workload.mask_mod}
TOKENS = 131_072


def as_tensor(mask: attnhub.BlockMask) -> Tensor:
    """With a size of 1 along the batch and the heads where the mask ignores them, as a user would make it."""
    (batch, heads), (seq_q, seq_k) = mask.blocks.shape[:2], mask.shape[2:]
    spans = (slice(first, min(first + 1024, seq_q)) for first in range(0, seq_q, 1024))
    return torch.cat([mask.part(slice(0, batch), slice(0, heads), rows, slice(0, seq_k)) for rows in spans], 2)


def reading_ms(tensor: Tensor, rounds: int) -> float:
    """Eight entries at a time, since a sum of booleans is slower than the memory. The graph leaves the host out."""
    read = tensor.flatten()[: tensor.numel() // 8 * 8].view(torch.int64).sum
    read()
    step, calls = graphed(read, tensor.device)
    return race({"read": step}, tensor.device, rounds)["read"] / calls


def plain_tensor(
    workload: BenchWorkload, device: torch.device, rounds: int = 5, backend: str = "auto"
) -> dict[str, Any]:
    """Milliseconds with the mask as a tensor and prepared, in each pass."""
    q, k, v, keywords = workload.make(device)
    prepared = attnhub.block_mask(keywords["mask"], (len(q), q.shape[2], q.shape[1], k.shape[1]), device=device)
    masks, d_out = {"plain": as_tensor(prepared), "prepared": prepared}, torch.randn_like(q)

    def step(mask: Any) -> Tensor:
        out = attnhub.attention(q, k, v, **keywords | {"mask": mask, "backend": backend})
        if q.requires_grad:
            torch.autograd.grad(out, (q, k, v), d_out)
        return out.detach()

    found: dict[str, Any] = {"read_ms": reading_ms(masks["plain"], rounds)}
    for mode in "forward", "training":
        for x in q, k, v:
            x.requires_grad_(mode == "training")
        steps = {name: partial(step, mask) for name, mask in masks.items()}
        for _ in range(REPEATS):  # lets the routes settle
            with attnhub.record() as decisions:
                difference = torch.sub(*(each() for each in steps.values())).abs().max()
        ms = race(steps, device, rounds)
        found[mode] = {
            "ms": ms, "extra_reads": (ms["plain"] - ms["prepared"]) / found["read_ms"], "difference": float(difference),
            "routes": {name: (each.forward, each.backward) for name, each in zip(steps, decisions, strict=True)},
        }  # fmt: skip
    return found


def preparing(workload: BenchWorkload, device: torch.device, rounds: int = 5, tokens: int = TOKENS) -> dict[str, Any]:
    """Milliseconds and peak bytes to prepare the row's function at this length, or why that failed."""
    assert workload.mask_mod
    function = mask_function(workload.mask_mod, tokens, 1, device)
    makers: dict[str, Callable[[], Any]] = {
        "attnhub": partial(attnhub.block_mask, function, (1, 1, tokens, tokens), device=device),
        "flex": partial(torch.compile(create_block_mask, dynamic=False), function, 1, 1, tokens, tokens, device),
    }
    found: dict[str, Any] = {}
    for name, make in list(makers.items()):
        try:
            with torch.compiler.config.patch(recompile_limit=256):  # past the limit it would run uncompiled
                make()
            found[name] = {"peak_bytes": peak_bytes(make, device)}
        except torch.AcceleratorError:
            raise
        except Exception as failure:
            found[name] = {"skipped": summarize(failure)}
            del makers[name]
    for name, ms in race(makers, device, rounds).items():
        found[name]["ms"] = ms
    return found


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--tokens", type=int, default=TOKENS, help="the length at which masks are prepared")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no mask row {unknown[0]}. The rows are {', '.join(ROWS)}")
    if not torch.cuda.is_available():
        parser.error("there is no GPU")

    device = torch.device("cuda", torch.cuda.current_device())
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}")
    with measuring_on(device):
        for name in options.rows:
            print(name, "as a tensor:", json.dumps(plain_tensor(ROWS[name], device)), flush=True)
            print(name, "preparing:", json.dumps(preparing(ROWS[name], device, tokens=options.tokens)), flush=True)


if __name__ == "__main__":
    main()
