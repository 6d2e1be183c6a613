"""The tokens a second of transformers' continuous batching, under attnhub and under its own implementations.

    python benchmarks/continuous_batching.py attnhub sdpa flash_attention_3
    python benchmarks/continuous_batching.py --tiny     # small enough for a CPU; its times mean nothing

The model is an 8-layer Llama of width 2,048 with random weights, in bfloat16. Every implementation gets the same
prompts and transformers' defaults for it. A first round compiles kernels and captures graphs, and the second is timed.
"""

import argparse
import gc
import inspect
import random
import time
from typing import Any

import torch
import transformers

import attnhub

LLAMA = {
    "num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16,
    "num_key_value_heads": 4,
}  # fmt: skip
TINY = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "vocab_size": 128}


def tokens_a_second(manager: Any, prompts: list[list[int]], new_tokens: int) -> float:
    start, finished, tokens = time.perf_counter(), 0, 0
    manager.add_requests(inputs=prompts, max_new_tokens=new_tokens)
    while finished < len(prompts):
        result = manager.get_result(timeout=1)
        if result.error if result else not manager.is_running():
            raise RuntimeError(result.error if result else "the generation thread has stopped")
        if result and result.is_finished():
            finished, tokens = finished + 1, tokens + len(result.generated_tokens)
    return tokens / (time.perf_counter() - start)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("implementations", nargs="*", default=["attnhub", "sdpa"])
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu" and not arguments.tiny:
        parser.error("there is no GPU: pass --tiny")
    requests, longest, new_tokens = (3, 32, 4) if arguments.tiny else (32, 512, 64)

    attnhub.register_transformers()
    torch.manual_seed(0)
    with device:
        config = transformers.LlamaConfig(**TINY if arguments.tiny else LLAMA)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    rng = random.Random(0)
    rounds = [
        [rng.choices(range(100), k=rng.randint(longest // 8, longest)) for _ in range(requests)] for _ in range(2)
    ]
    settings: dict[str, Any] = {"num_blocks": 8 * requests, "max_batch_tokens": 4 * longest}
    settings["max_requests_per_batch"] = requests
    if "auto_switch_to_flash" in inspect.signature(transformers.ContinuousBatchingConfig).parameters:
        settings["auto_switch_to_flash"] = False

    machine = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{requests} prompts of up to {longest} tokens, and {new_tokens} new tokens for each")
    for implementation in arguments.implementations:
        model.set_attn_implementation(implementation)
        with model.continuous_batching_context_manager(
            generation_config=transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
            continuous_batching_config=transformers.ContinuousBatchingConfig(**settings),
        ) as manager:
            _, speed = (tokens_a_second(manager, prompts, new_tokens) for prompts in rounds)
            # transformers may have chosen another, so this is the name of what ran.
            print(f"{model.config._attn_implementation:26}{speed:9.0f} tokens a second", flush=True)
        del manager
        gc.collect()


if __name__ == "__main__":
    main()
