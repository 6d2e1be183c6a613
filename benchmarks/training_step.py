"""Time a transformers training step on packed batches, under attnhub and under transformers' own implementations.

    python benchmarks/training_step.py --json results.json
    python benchmarks/training_step.py --models gpt-oss --implementations attnhub flex_attention
    python benchmarks/training_step.py --tiny     # small enough for a CPU; its times mean nothing

A step is forward, backward and AdamW, in bfloat16. The layers have the named model's shape and random weights; there
are only a few, and the vocabulary is cut so that the output layer does not swamp them.

Every run has new batches, on which the implementations take turns from the same weights, in a rotating order. So each
timed step meets lengths that its attention has never seen. New sizes also cost cuBLAS and the allocator some time,
which would fall on whichever went first: an untimed pass without attention bears that. flex_attention runs only when
named, since it compiles for so long.
"""

import argparse
import gc
import json
import os
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import create_masks_for_generate

import attnhub

Batch = dict[str, Any]


class Shape(NamedTuple):
    model_type: str
    config: dict[str, Any]
    implementations: tuple[str, ...] = ("attnhub", "flash_attention_2", "sdpa")


SHAPES = {
    "qwen2-7b": Shape("qwen2", {
        "num_hidden_layers": 4, "hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28,
        "num_key_value_heads": 4,
    }),
    "gemma-2-9b": Shape("gemma2", {
        "num_hidden_layers": 4, "hidden_size": 3584, "intermediate_size": 14336, "num_attention_heads": 16,
        "num_key_value_heads": 8, "head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
    }, ("attnhub", "flash_attention_2", "flash_attention_4", "sdpa")),
    "gpt-oss": Shape("gpt_oss", {
        "num_hidden_layers": 2, "hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64,
        "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "num_local_experts": 32,
    }, ("attnhub", "flash_attention_4", "eager")),
}  # fmt: skip
TINY = {
    "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "sliding_window": 8, "num_local_experts": 4,
}  # fmt: skip
DROPPED = {("gemma2", "sdpa"): "drops the softcap"}
PRIMER = "no_attention"


@dataclass
class Row:
    implementation: str
    ms: list[float] = field(default_factory=list)  # a step, for each run
    peak_bytes: int | None = None
    losses: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failure: str | None = None


def packed_batch(rng: random.Random, tokens: int, vocabulary: int, with_offsets: bool, device: torch.device) -> Batch:
    total = round(tokens * rng.uniform(0.95, 1.05))
    offsets = [0, *sorted(rng.sample(range(2, total - 1), rng.randint(1, 5))), total]
    lengths = [end - start for start, end in pairwise(offsets)]
    # Low token numbers are commoner, so that there is something to learn.
    ids = torch.tensor([[int(vocabulary ** rng.random()) for _ in range(total)]], device=device)
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(device)
    batch = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    if with_offsets:  # which spares flash attention a wait for the GPU in every layer
        cu_seq_lens = torch.tensor(offsets, dtype=torch.int32, device=device)
        batch |= {"cu_seq_lens_q": cu_seq_lens, "cu_seq_lens_k": cu_seq_lens}
        batch |= {"max_length_q": max(lengths), "max_length_k": max(lengths)}
    return batch


def no_attention(_module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    """It uses k and v, so that their projections have a backward pass."""
    return (q + (k + v).mean(1, keepdim=True)).transpose(1, 2).contiguous(), None


class Trainer:
    """One model and one optimizer, put back to their first state for each run."""

    def __init__(self, config: Any, device: torch.device) -> None:
        torch.manual_seed(0)
        with device:
            self.model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, attn_implementation="eager"
            ).train()
        self.device, self.on_gpu = device, device.type == "cuda"
        self.first_weights = [weight.detach().clone() for weight in self.model.parameters()]
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def switch_to(self, implementation: str) -> str:
        self.model.set_attn_implementation(implementation)
        return self.model.config._attn_implementation

    def inputs(self, batch: Batch) -> Batch:
        config, positions = self.model.config, batch["position_ids"]
        if config.model_type == "gpt_oss" and config._attn_implementation in ("eager", "flex_attention"):
            # This model makes its masks without position_ids, so its documents would see each other.
            like = torch.empty(*positions.shape, 0, dtype=torch.bfloat16, device=self.device)
            batch = batch | {"attention_mask": create_masks_for_generate(config, like, None, None, positions)}
        return batch | {"use_cache": False}

    def keeps_documents_apart(self, batch: Batch) -> bool:
        """Whether the later documents' outputs have a gradient of exactly 0 on the first one's embeddings."""
        inputs = self.inputs(batch)
        del inputs["labels"]
        embeddings = self.model.get_input_embeddings()(inputs.pop("input_ids")).detach().requires_grad_()
        second = int((batch["position_ids"][0] == 0).nonzero()[1])
        later = self.model.model(inputs_embeds=embeddings, **inputs).last_hidden_state[:, second:]
        (gradient,) = torch.autograd.grad(later, embeddings, torch.randn_like(later))
        return bool(gradient[:, second:].any()) and not gradient[:, :second].any()

    def run(self, batches: list[Batch], row: Row) -> list[float]:
        self.reset()
        if self.on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        losses, start = [], time.perf_counter()
        for batch in batches:
            loss = self.model(**self.inputs(batch)).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.detach())
        row.losses = torch.stack(losses).tolist()  # waits for the GPU
        row.ms.append((time.perf_counter() - start) * 1000 / len(batches))
        if self.on_gpu:  # as requested: the allocator's rounding depends on what ran before
            peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
            row.peak_bytes = max(row.peak_bytes or 0, peak - sum(weight.nbytes for weight in self.first_weights))
        return row.losses

    @torch.no_grad()
    def reset(self) -> None:
        self.optimizer.zero_grad()
        for weight, first in zip(self.model.parameters(), self.first_weights, strict=True):
            weight.copy_(first)
            for moment in self.optimizer.state.get(weight, {}).values():
                moment.zero_()


@contextmanager
def noting_failure(row: Row) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        row.failure = f"{type(error).__name__}: {' '.join(str(error).split())}"


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def warm_up(trainer: Trainer, row: Row, batches: list[Batch]) -> None:
    chosen = trainer.switch_to(row.implementation)
    if chosen != row.implementation:
        row.notes.append(f"ran as {chosen}")
    if dropped := DROPPED.get((trainer.model.config.model_type, chosen)):
        row.notes.append(dropped)
    trainer.reset()
    if not trainer.keeps_documents_apart(batches[0]):
        raise RuntimeError("documents attend to each other")
    with attnhub.record() as decisions:
        trainer.run(batches, Row(chosen))
    row.notes += routes(decisions)


def routes(decisions: list[attnhub.Decision]) -> list[str]:
    return sorted({f"{decision.forward} forward, {decision.backward} backward" for decision in decisions})


def deterministic_runs(trainer: Trainer, warm_up_batches: list[Batch], batches: list[Batch], row: Row) -> bool:
    trainer.switch_to("attnhub")
    torch.use_deterministic_algorithms(True)
    try:
        trainer.run(warm_up_batches, Row(row.implementation))
        with attnhub.record() as decisions:
            first = trainer.run(batches, row)
        identical = trainer.run(batches, row) == first
    finally:
        torch.use_deterministic_algorithms(False)
    row.notes += [f"two runs' losses {'are bit-identical' if identical else 'DIFFER'}", *routes(decisions)]
    return identical


def compare(shape: Shape, arguments: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    sizes = {name: TINY.get(name, size) if arguments.tiny else size for name, size in shape.config.items()}
    tokens, vocabulary = (64, 128) if arguments.tiny else (arguments.tokens, arguments.vocabulary)
    config = transformers.AutoConfig.for_model(shape.model_type, vocab_size=vocabulary, **sizes)
    trainer, rng = Trainer(config, device), random.Random(0)
    warm_up_batches, *runs = (
        [packed_batch(rng, tokens, vocabulary, arguments.offsets, device) for _ in range(steps)]
        for steps in (2, *[arguments.steps] * arguments.runs)
    )

    rows = [Row(name) for name in arguments.implementations or shape.implementations]
    for row in rows:
        with noting_failure(row):
            warm_up(trainer, row, warm_up_batches)
        if row.failure:
            release_memory()
    working = [row for row in rows if not row.failure]
    for turn, batches in enumerate(runs if working else []):
        trainer.switch_to(PRIMER)
        trainer.run(batches, Row(PRIMER))
        first = turn % len(working)
        for row in working[first:] + working[:first]:
            if not row.failure:
                with noting_failure(row):
                    trainer.switch_to(row.implementation)
                    trainer.run(batches, row)

    identical = None
    if any(row.implementation == "attnhub" for row in working):
        rows.append(Row("attnhub, deterministic"))
        with noting_failure(rows[-1]):
            identical = deterministic_runs(trainer, warm_up_batches, runs[-1], rows[-1])
    return {
        "config": sizes | {"vocab_size": vocabulary},
        "tokens": [batch["input_ids"].numel() for batches in runs for batch in batches],
        "rows": [asdict(row) for row in rows],
        "deterministic_losses_identical": identical,
    }


def print_table(name: str, result: dict[str, Any]) -> None:
    tokens, rows = result["tokens"], [Row(**row) for row in result["rows"]]
    print(f"\n{name}: {result['config']['num_hidden_layers']} layers, {min(tokens)} to {max(tokens)} tokens a step")
    print(f"{'':23}{'ms a step':>10}{'range':>16}{'peak MiB':>11}{'loss':>19}{'loss gap':>10}")
    reference = next((row.losses for row in rows if not row.failure), [])
    for row in rows:
        if row.failure:
            print(f"{row.implementation:23}failed: {row.failure[:150]}")
            continue
        spread = f"{min(row.ms):.1f} - {max(row.ms):.1f}"
        peak = "-" if row.peak_bytes is None else f"{row.peak_bytes / 2**20:.1f}"
        course = f"{row.losses[0]:.4f} > {row.losses[-1]:.4f}"
        gap = max(abs(loss - other) for loss, other in zip(row.losses, reference, strict=True))
        figures = f"{statistics.mean(row.ms):10.1f}{spread:>16}{peak:>11}{course:>19}{gap:10.4f}"
        print(f"{row.implementation:23}{figures}  {'; '.join(row.notes)}")
    print(end="", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--implementations", nargs="+", help="values of attn_implementation")
    parser.add_argument("--steps", type=positive, default=5, help="in each run")
    parser.add_argument("--runs", type=positive, default=4)
    parser.add_argument("--tokens", type=positive, default=6500)
    parser.add_argument("--vocabulary", type=positive, default=32000)
    parser.add_argument("--no-offsets", dest="offsets", action="store_false", help="pack by position_ids alone")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args(argv)

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for the deterministic runs
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu" and not arguments.tiny:
        parser.error("there is no GPU: pass --tiny")
    attnhub.register_transformers()
    transformers.AttentionInterface.register(PRIMER, no_attention)
    machine = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}")
    print("Times are means of runs. The loss gap is the largest at any step of the last run, against the first row.")
    report: dict[str, Any] = {"device": machine, "torch": torch.__version__, "transformers": transformers.__version__}
    report |= {"offsets_given": arguments.offsets, "models": {}}
    for name in arguments.models:
        whole = Row(name)
        with noting_failure(whole):
            report["models"][name] = compare(SHAPES[name], arguments, device)
        if whole.failure:
            report["models"][name] = {"failure": whole.failure}
            print(f"\n{name} failed: {whole.failure}", flush=True)
        else:
            print_table(name, report["models"][name])
        if arguments.json:  # after each model, so that an interrupted run keeps what it has
            arguments.json.write_text(json.dumps(report, indent=1))
        release_memory()


if __name__ == "__main__":
    main()
