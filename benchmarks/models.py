"""Time whole models under attnhub and under PyTorch's SDPA, eagerly and with the host's time included.

    python benchmarks/models.py --json results.json
    python benchmarks/models.py llama-b1 bert     # the rows whose names start so
    python benchmarks/models.py --tiny            # small enough for a CPU; its times mean nothing

The weights are random, and the two sides take turns on the same model and inputs. A speed is the median over the
rounds of SDPA's time over attnhub's, so above 1 attnhub is the faster.

Each row is timed on one length that repeats, and then on lengths that the process has never seen. New sizes also cost
cuBLAS and the allocator some time, which an untimed pass without attention bears. There attnhub always goes first, so
that it gains nothing from a kernel that SDPA has planned.
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import attnhub

Step = Callable[[], object]

PRIMER = "no_attention"
MIN_ROUNDS = 3
NEW_ROUNDS = 3
NEW_TOKENS = 48
NEW_TOKENS_ON_NEW_LENGTHS = 4  # cuDNN takes tens of milliseconds to plan each one
LLAMA = {
    "num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16,
    "num_key_value_heads": 4, "eos_token_id": None, "pad_token_id": 0,
}  # fmt: skip
TINY = {
    "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "vocab_size": 128,
    "image_size": 32,
}  # fmt: skip
MODELS = {
    "llama": (transformers.AutoModelForCausalLM, LLAMA),
    "bert": (transformers.AutoModelForSequenceClassification, {}),
    "vit": (transformers.AutoModelForImageClassification, {}),
}


def padded_tokens(batch: int, length: int, side: str, device: torch.device) -> dict[str, Tensor]:
    """The first row is full, and the last is half padding."""
    lengths = torch.linspace(length, length // 2, batch, device=device).round()
    mask = (torch.arange(length, device=device) < lengths[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": torch.randint(1, 100, mask.shape, device=device) * mask, "attention_mask": mask}


def training(model: Any, inputs: dict[str, Any], batch: int) -> Step:
    """Float32 weights under autocast. A learning rate of 0 keeps the weights the same for both sides."""
    model.float().train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    labels = torch.randint(2, (batch,), device=model.device)

    def step() -> None:
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(**inputs, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


# Each of these returns a step. Variant 0 has the length that repeats, and every other has lengths of its own.


def llama_generate(model: Any, batch: int, length: int, variant: int) -> Step:
    count = NEW_TOKENS_ON_NEW_LENGTHS if variant else NEW_TOKENS
    inputs = padded_tokens(batch, length - variant * (count + 1), "left", model.device)
    return functools.partial(model.bfloat16().eval().generate, **inputs, max_new_tokens=count, do_sample=False)


def bert_training(model: Any, batch: int, length: int, variant: int) -> Step:
    return training(model, padded_tokens(batch, length - variant, "right", model.device), batch)


def images(batch: int, side: int, variant: int, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    pixels = torch.randn(batch, 3, side, side + 16 * variant, device=device, dtype=dtype)
    return {"pixel_values": pixels, "interpolate_pos_encoding": bool(variant)}


def vit_inference(model: Any, batch: int, side: int, variant: int) -> Step:
    inputs = images(batch, side, variant, model.device, torch.bfloat16)
    return torch.no_grad()(functools.partial(model.bfloat16().eval(), **inputs))


def vit_training(model: Any, batch: int, side: int, variant: int) -> Step:
    return training(model, images(batch, side, variant, model.device, torch.float32), batch)


class Row(NamedTuple):
    model: str
    make_step: Callable[[Any, int, int, int], Step]
    batch: int
    size: int  # tokens, or pixels a side
    patches_sdpa: bool = False  # else attnhub is the model's attn_implementation


ROWS = {
    "llama-b1": Row("llama", llama_generate, 1, 512),
    "llama-b8": Row("llama", llama_generate, 8, 512),
    "bert-128": Row("bert", bert_training, 32, 128),
    "bert-512": Row("bert", bert_training, 32, 512),
    "vit-b1": Row("vit", vit_inference, 1, 224, patches_sdpa=True),
    "vit-b64": Row("vit", vit_inference, 64, 224, patches_sdpa=True),
    "vit-train": Row("vit", vit_training, 64, 224, patches_sdpa=True),
}


@functools.lru_cache(maxsize=1)
def build(name: str, tiny: bool, device: torch.device) -> Any:
    auto, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **sizes | (TINY if tiny else {}))
    torch.manual_seed(0)
    with device:
        return auto.from_config(config, attn_implementation="sdpa")


def no_attention(_module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    """It uses k and v, so that their projections have a backward pass."""
    return (q + (k + v).mean((1, 2), keepdim=True)).to(v.dtype).transpose(1, 2).contiguous(), None


def milliseconds(model: Any, row: Row, side: str, step: Step, repeats: int = 1) -> float:
    is_patched = side == "attnhub" and row.patches_sdpa
    model.set_attn_implementation("sdpa" if is_patched else side)
    context: AbstractContextManager[Any] = attnhub.patch_sdpa() if is_patched else nullcontext()
    attnhub.uninstall()  # an earlier block's kernel would cost SDPA a few microseconds a call
    wait = torch.get_device_module(model.device).synchronize
    with context:
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        wait()
        return (time.perf_counter() - start) * 1000 / repeats


def routes(model: Any, row: Row, step: Step) -> list[str]:
    with attnhub.record() as decisions:
        milliseconds(model, row, "attnhub", step)
    return sorted({"/".join(filter(None, (decision.forward, decision.backward))) for decision in decisions})


def on_a_repeated_length(model: Any, row: Row, seconds: float) -> dict[str, Any]:
    step = row.make_step(model, row.batch, row.size, 0)
    times: dict[str, list[float]] = {"attnhub": [], "sdpa": []}
    for side in times:
        milliseconds(model, row, side, step)
    # Steps run back to back for about 40 ms, so that the host can get ahead of the GPU as it does in a real loop.
    repeats = max(1, min(8, round(40 / milliseconds(model, row, "sdpa", step))))
    milliseconds(model, row, "attnhub", step, repeats)  # a length that keeps coming may change its backend
    end = time.perf_counter() + seconds
    while len(times["sdpa"]) < MIN_ROUNDS or time.perf_counter() < end:
        for side in sorted(times, reverse=len(times["sdpa"]) % 2 == 1):
            times[side].append(milliseconds(model, row, side, step, repeats))
    return times | {"routes": routes(model, row, step)}


def on_new_lengths(model: Any, row: Row) -> dict[str, Any]:
    # Kernels for lengths that are not round are compiled here.
    found = routes(model, row, row.make_step(model, row.batch, row.size, 1))
    times: dict[str, list[float]] = {"attnhub": [], "sdpa": []}
    for variant in range(2, 2 + NEW_ROUNDS):
        step = row.make_step(model, row.batch, row.size, variant)
        milliseconds(model, row, PRIMER, step)
        for side, rounds in times.items():
            rounds.append(milliseconds(model, row, side, step))
    return times | {"routes": found}


def line(name: str, lengths: str, result: dict[str, Any]) -> str:
    ours, theirs = result["attnhub"], result["sdpa"]
    speeds = [sdpa / own for own, sdpa in zip(ours, theirs, strict=True)]
    spread = f"{min(speeds):.2f} - {max(speeds):.2f}"
    figures = f"{statistics.median(ours):11.2f}{statistics.median(theirs):10.2f}{statistics.median(speeds):7.2f}x"
    return f"{name:11}{lengths:9}{figures}{spread:>15}{len(speeds):8}  {', '.join(result['routes']) or 'no calls'}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"from {', '.join(ROWS)}")
    parser.add_argument("--lengths", nargs="+", choices=["repeated", "new"], default=["repeated", "new"])
    parser.add_argument("--seconds", type=float, default=0.8, help="of timed rounds on a row's repeated length")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args(argv)
    if unknown := [start for start in arguments.rows if not any(name.startswith(start) for name in ROWS)]:
        parser.error(f"no row starts with {unknown[0]!r}: choose from {', '.join(ROWS)}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu" and not arguments.tiny:
        parser.error("there is no GPU: pass --tiny")

    attnhub.register_transformers()
    transformers.AttentionInterface.register(PRIMER, no_attention)
    machine = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{'':11}{'lengths':9}{'attnhub ms':>11}{'SDPA ms':>10}{'speed':>8}{'range':>15}{'rounds':>8}  backends")
    report: dict[str, Any] = {"device": machine, "torch": torch.__version__, "transformers": transformers.__version__}
    report["rows"] = {}
    measures = {"repeated": functools.partial(on_a_repeated_length, seconds=arguments.seconds), "new": on_new_lengths}
    for name, row in ROWS.items():
        if not name.startswith(tuple(arguments.rows or [""])):
            continue
        model = build(row.model, arguments.tiny, device)
        if arguments.tiny:
            row = row._replace(batch=min(row.batch, 2), size=TINY["image_size"])
        for lengths in arguments.lengths:
            result = report["rows"].setdefault(name, {})[lengths] = measures[lengths](model, row)
            print(line(name, lengths, result), flush=True)
        if arguments.json:  # after each row, so that an interrupted run keeps what it has
            arguments.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
