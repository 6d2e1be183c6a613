"""`attnhub explain`."""

from typing import Annotated

import torch
from typer import Option

import attnhub
from attnhub.cli.output import GpuOption, JsonFlag, print_json
from attnhub.registry import files
from attnhub.registry.workloads import Workload

_MAX_PACKED = 2**20  # their lengths are listed


def explain(
    batch: int = 1,
    seq: Annotated[int | None, Option(help="Queries a sequence. The default is 4096, or 1 with --cache.")] = None,
    seq_k: Annotated[int | None, Option(help="Keys a sequence, if not as many as queries.")] = None,
    heads: int = 32,
    kv_heads: int | None = None,
    dim: Annotated[int, Option("--dim", "--head-dim")] = 128,
    dim_v: int | None = None,
    dtype: str = "bfloat16",
    causal: bool = False,
    window: Annotated[tuple[int, int] | None, Option(help="Left and right; -1 leaves a side open.")] = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    alibi: bool = False,
    sinks: bool = False,
    bias: bool = False,
    mask: bool = False,
    key_range: bool = False,
    deterministic: bool = False,
    allow_int8: Annotated[bool, Option(help="Permit 8-bit attention, in a dense call.")] = False,
    lse: Annotated[bool, Option(help="Return the LSE, with a gradient under --grad.")] = False,
    grad: Annotated[
        bool, Option("--grad", "--backward", help="Training: q, k, v, bias and sinks need gradients.")
    ] = False,
    packed: Annotated[bool, Option(help="A packed batch.")] = False,
    cache: Annotated[int | None, Option(help="A cache call with this capacity.")] = None,
    page: Annotated[int | None, Option(help="The page size of the cache.")] = None,
    finite_cache: bool = False,
    backend: Annotated[str | None, Option(help="A backend selection, such as fa3,triton.")] = None,
    gpu: GpuOption = None,
    json: JsonFlag = False,
) -> None:
    """Show the backends that a call would run on, and why not the others. Nothing runs."""
    seq = (1 if cache else 4096) if seq is None else seq
    fields = {
        "batch": batch, "seq_k": seq_k, "heads": (heads, heads if kv_heads is None else kv_heads), "dim": dim,
        "dim_v": dim_v, "dtype": dtype, "causal": causal, "window": window,
        "dropout": dropout, "softcap": softcap, "alibi": alibi, "sinks": sinks, "bias": bias, "mask": mask,
        "key_range": key_range, "deterministic": deterministic, "cache": cache, "page": page,
        "seq": seq,
    }  # fmt: skip
    if grad and cache:
        raise ValueError("--grad does not go with --cache: a cache call is for inference")
    if finite_cache and not cache:
        raise ValueError("--finite-cache needs --cache")
    if allow_int8 and (packed or cache):
        raise ValueError("--allow-int8 does not go with --packed or --cache")
    workload = files.validate(fields, Workload, "the options")
    if packed:
        if batch > _MAX_PACKED or cache:
            raise ValueError(f"--packed takes at most {_MAX_PACKED} sequences, and does not go with --cache")
        workload = files.validate(fields | {"seq": None, "lengths": [seq] * batch}, Workload, "the options")
    q, k, v, keywords = workload.make(torch.device("meta"))
    if cache:
        keywords["finite_cache"] = finite_cache
    if allow_int8:
        keywords["allow_int8"] = True
    for x in q, k, v, keywords.get("bias"), keywords.get("sinks"):
        if x is not None:
            x.requires_grad_(grad)
    decision = attnhub.explain(q, k, v, gpu=gpu, **keywords, return_lse=lse, backend=backend)
    if json:
        print_json(
            {name: getattr(decision, name) for name in ("forward", "backward", "basis", "outranked", "rejected")}
        )
    else:
        print(decision)
