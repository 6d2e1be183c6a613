"""Time and peak memory of `torch.func.jvp` through attnhub and through PyTorch's math kernel, its only one with a jvp.

python benchmarks/derivatives.py                 # 8,192 tokens on a GPU, 256 on a CPU
python benchmarks/derivatives.py --tokens 2048 --dims 64 --json results.json
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnhub
from attnhub.bench.timing import peak_bytes, race


def math_sdpa(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)


CONTENDERS: dict[str, Callable[..., Tensor]] = {"attnhub": attnhub.scaled_dot_product_attention, "math": math_sdpa}


def measure(device: torch.device, heads: int, tokens: int, dim: int, causal: bool) -> dict[str, Any]:
    """The output and its tangent, in bfloat16, with a tangent for each of q, k and v."""
    tensors = tuple(torch.randn(1, heads, tokens, dim, dtype=torch.bfloat16, device=device) for _ in range(6))
    steps = {
        name: partial(torch.func.jvp, partial(attend, is_causal=causal), tensors[:3], tensors[3:])
        for name, attend in CONTENDERS.items()
    }
    ours, theirs = (step()[1].float() for step in steps.values())
    return {
        "heads": heads, "tokens": tokens, "dim": dim, "causal": causal, "ms": race(steps, device, rounds=5),
        "peak_bytes": {name: peak_bytes(step, device) for name, step in steps.items()},
        "difference": ((ours - theirs).norm() / theirs.norm()).item(),
    }  # fmt: skip


def line_of(row: dict[str, Any]) -> str:
    parts = [f"dim {row['dim']:3} {'causal' if row['causal'] else 'full':6}"]
    for name, peak in row["peak_bytes"].items():
        parts.append(f"{name} {row['ms'][name]:7.2f} ms" + ("" if peak is None else f" {peak / 2**20:6.0f} MiB"))
    speedup = row["ms"]["math"] / row["ms"]["attnhub"]
    return " | ".join([*parts, f"{speedup:5.1f}x", f"tangents differ by {row['difference']:.1e}"])


def main(arguments: list[str] | None = None) -> list[dict[str, Any]]:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192 if has_gpu else 256)
    parser.add_argument("--heads", type=int, default=8, help="the math kernel holds several float32 scores of each")
    parser.add_argument("--dims", type=int, nargs="+", default=[128])
    parser.add_argument("--json", type=Path)
    options = parser.parse_args(arguments)

    device = torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")
    name = torch.cuda.get_device_name(device) if has_gpu else "CPU"
    print(f"{name}, torch {torch.__version__}: jvp of {options.heads} heads and {options.tokens:,} tokens")
    torch.manual_seed(0)
    rows = []
    for dim in options.dims:
        for causal in False, True:
            rows.append(measure(device, options.heads, options.tokens, dim, causal))
            print(line_of(rows[-1]), flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2))
    return rows


if __name__ == "__main__":
    main()
