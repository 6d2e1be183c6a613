"""The tokens a second of transformers' continuous batching, under attnhub and under its own implementations.

    python benchmarks/continuous_batching.py sdpa flash_attention_2 attnhub
    python benchmarks/continuous_batching.py attnhub --dtype float32    # in which rounding changes no token
    python benchmarks/continuous_batching.py --tiny                     # small enough for a CPU; its times mean nothing

The model is an 8-layer Llama of width 2,048 with random weights. Every implementation gets the same prompts and
transformers' defaults for it. A first round compiles kernels and captures graphs, and the best of three more counts.

`generate_batch` is checked against `generate` under SDPA. In 16 bits a random model's two best logits often lie within
rounding, so a sequence may part from that of `generate` at such a tie, and nowhere else.
"""

import argparse
import inspect
import random
import time
import traceback
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnhub
from attnhub.call.errors import summarize

LLAMA = {
    "num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16,
    "num_key_value_heads": 4,
}  # fmt: skip
SMALL_LLAMA = {
    "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "vocab_size": 128,
}  # fmt: skip
TIE = 20  # in units of the dtype's epsilon times the logits' standard deviation
PATIENCE = 60  # seconds for a round
MAY_STAY = "auto_switch_to_flash" in inspect.signature(transformers.ContinuousBatchingConfig).parameters


class Size(NamedTuple):
    model: dict[str, int]
    requests: int
    longest: int
    new_tokens: int
    checked_tokens: int


FULL, TINY = Size(LLAMA, 32, 512, 64, 16), Size(SMALL_LLAMA, 3, 32, 4, 4)


def prompts_of(size: Size, round_: int) -> list[list[int]]:
    """Each round has the same lengths, so that graphs are reused, and new tokens, so that no prefix is."""
    lengths, tokens = random.Random(0), random.Random(round_)
    # transformers sorts the prompts, so the first token keeps their order.
    return [
        [first, *tokens.choices(range(100), k=lengths.randint(size.longest // 8, size.longest - 1))]
        for first in range(size.requests)
    ]


def settings_of(size: Size) -> dict[str, Any]:
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=16 * size.requests, max_batch_tokens=4 * size.longest, max_requests_per_batch=size.requests,
        max_blocks_per_request=4, **{"auto_switch_to_flash": False} if MAY_STAY else {},
    )  # fmt: skip
    generation = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    # Its warm-up would compile for shapes that these requests never have.
    return {"generation_config": generation, "continuous_batching_config": batching, "warmup": False}


def logits_of_generate(model: Any, prompts: list[list[int]], new_tokens: int) -> torch.Tensor:
    """(prompts, new tokens, vocabulary), from one batch that is padded on the left."""
    longest = max(map(len, prompts))
    ids = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):  # cuDNN would plan for each length
        result = model.generate(
            ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=new_tokens, do_sample=False,
            eos_token_id=None, pad_token_id=0, output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
    return torch.stack(result.logits, 1).float().cpu()


def agreement(logits: torch.Tensor, tokens: torch.Tensor, dtype: torch.dtype) -> dict[str, Any]:
    """How many sequences are those of `generate`, part from them at a tie, and part elsewhere."""
    differs = tokens != logits.argmax(-1)
    gaps = (logits.amax(-1) - logits.gather(-1, tokens[..., None])[..., 0]) / logits.std(-1)
    gaps = gaps[differs & (differs.cumsum(1) == 1)]  # later tokens follow another text
    wrong = int((gaps > TIE * torch.finfo(dtype).eps).sum())
    largest = max(gaps.tolist(), default=0.0)
    return {"same": len(tokens) - len(gaps), "tied": len(gaps) - wrong, "wrong": wrong, "largest_gap": largest}


def tokens_a_second(manager: Any, prompts: list[list[int]], new_tokens: int) -> float:
    start, finished, tokens = time.perf_counter(), 0, 0
    manager.add_requests(inputs=prompts, max_new_tokens=new_tokens)
    while finished < len(prompts):
        result = manager.get_result(timeout=1)
        if result.error if result else not manager.is_running() or time.perf_counter() > start + PATIENCE:
            raise RuntimeError(result.error if result else "the generation thread has stopped or is stuck")
        if result and result.is_finished():
            finished, tokens = finished + 1, tokens + len(result.generated_tokens)
    return tokens / (time.perf_counter() - start)


def measure(
    implementation: str, device: torch.device, size: Size = FULL, dtype: torch.dtype = torch.bfloat16, rounds: int = 3
) -> dict[str, Any]:
    """The check, and the tokens a second of each round after the first. A failure leaves what came before it."""
    found: dict[str, Any] = {"ran": implementation}
    try:
        attnhub.register_transformers()
        torch.manual_seed(0)
        with device:
            config = transformers.LlamaConfig(**size.model)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")
        prompts = prompts_of(size, 0)
        logits = logits_of_generate(model.eval(), prompts, size.checked_tokens)

        # Without the prefix, releases that have no switch for it swap SDPA for any FlashAttention that they find.
        needs_prefix = not MAY_STAY and implementation in ("sdpa", "eager")
        model.set_attn_implementation("paged|" * needs_prefix + implementation)
        results = model.generate_batch(prompts, max_new_tokens=size.checked_tokens, **settings_of(size)).values()
        if len(results) < len(prompts) or any(result.error for result in results):
            raise RuntimeError(next((result.error for result in results if result.error), "requests were lost"))
        found |= agreement(logits, torch.tensor([result.generated_tokens for result in results]), dtype)

        with model.continuous_batching_context_manager(**settings_of(size), timeout=5) as manager:
            found["ran"] = model.config._attn_implementation  # transformers may have chosen another
            speeds = [tokens_a_second(manager, prompts_of(size, 1 + at), size.new_tokens) for at in range(1 + rounds)]
            found["tokens_a_second"] = speeds[1:]
    except Exception as failure:
        traceback.print_exc()
        found["failed"] = summarize(failure)
    return found


def line_of(found: dict[str, Any]) -> str:
    speed = (
        f"failed: {found['failed']}" if "failed" in found else f"{max(found['tokens_a_second']):9.0f} tokens a second"
    )
    check = "; against generate: {same} the same, {tied} part at a tie, {wrong} wrong" if "same" in found else ""
    return f"{found['ran']:26}{speed}{check.format_map(found)}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("implementations", nargs="*", default=["attnhub", "sdpa"])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu" and not arguments.tiny:
        parser.error("there is no GPU: pass --tiny")
    size = TINY if arguments.tiny else FULL

    machine = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}, {arguments.dtype}")
    print(f"{size.requests} prompts of up to {size.longest} tokens, and {size.new_tokens} new tokens for each")
    for implementation in arguments.implementations:
        print(line_of(measure(implementation, device, size, getattr(torch, arguments.dtype))), flush=True)


if __name__ == "__main__":
    main()
