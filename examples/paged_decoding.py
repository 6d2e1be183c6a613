"""Greedy decoding of a Llama-style model over a paged key/value cache. On a GPU each step replays one CUDA graph.

python examples/paged_decoding.py "The capital of France is" "def fibonacci(n):"
python examples/paged_decoding.py --tiny     # random weights and tokens; downloads nothing
"""

import argparse
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import attnhub

PAGE_SIZE = 16


class PagedModel:
    """Runs the model's own weights, with attnhub turning, storing and attending to the keys in one call."""

    def __init__(self, model: LlamaForCausalLM, sequences: int, longest: int) -> None:
        self.model, config, pages_each = model, model.config, -(-longest // PAGE_SIZE)
        shape = (config.num_hidden_layers, 2, sequences * pages_each, PAGE_SIZE, config.num_key_value_heads)
        self.caches = torch.empty(*shape, config.head_dim, dtype=model.dtype, device=model.device)
        self.page_table = torch.zeros(sequences, pages_each, dtype=torch.int32, device=model.device)
        self.free_pages = list(range(sequences * pages_each))
        self.pages_held = [0] * sequences
        positions = torch.arange(pages_each * PAGE_SIZE, device=model.device)
        tables = model.model.rotary_emb(self.caches, positions[None])
        self.cos, self.sin = (table[0, :, : config.head_dim // 2].contiguous() for table in tables)

    def reserve(self, sequence: int, tokens: int) -> None:
        while self.pages_held[sequence] * PAGE_SIZE < tokens:
            self.page_table[sequence, self.pages_held[sequence]] = self.free_pages.pop()
            self.pages_held[sequence] += 1

    def hidden_states(self, tokens: Tensor, lengths: Tensor, **packing: Any) -> Tensor:
        """Appends `tokens`, (B, 1) or packed, to sequences that hold `lengths` tokens."""
        x = self.model.model.embed_tokens(tokens)
        for layer, (k_cache, v_cache) in zip(self.model.model.layers, self.caches, strict=True):
            block, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                project(normed).unflatten(-1, (-1, block.head_dim))
                for project in (block.q_proj, block.k_proj, block.v_proj)
            )
            out = attnhub.kvcache_attention(
                q, k_cache, v_cache, cache_lengths=lengths, page_table=self.page_table, k_new=k, v_new=v,
                rotary_cos=self.cos, rotary_sin=self.sin, **packing,
            )  # fmt: skip
            x = x + block.o_proj(out.flatten(-2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.model.norm(x)


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """Runs `step` once, so that its kernels are built, then records it as a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        step()
    return graph.replay


@torch.inference_mode()
def generate(model: LlamaForCausalLM, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    device, sizes = model.device, [len(prompt) for prompt in prompts]
    paged = PagedModel(model, len(prompts), max(sizes) + new_tokens)
    # A graph reads fixed addresses, so these two and the page table are only ever changed in place.
    tokens = torch.zeros(len(prompts), 1, dtype=torch.long, device=device)
    lengths = torch.full((len(prompts),), -1, dtype=torch.int32, device=device)  # idle: capturing writes nothing

    def step() -> None:
        tokens.copy_(model.lm_head(paged.hidden_states(tokens, lengths)).argmax(-1))

    decode = captured(step) if device.type == "cuda" else step

    # All the prompts in one packed call.
    for sequence, size in enumerate(sizes):
        paged.reserve(sequence, size)
    offsets = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device)
    packed = torch.tensor([token for prompt in prompts for token in prompt], device=device)
    hidden = paged.hidden_states(packed, lengths.zero_(), cu_seqlens_q=offsets, max_seqlen_q=max(sizes))
    tokens.copy_(model.lm_head(hidden[offsets[1:] - 1]).argmax(-1, keepdim=True))
    lengths += offsets.diff()

    generated = [tokens.clone()]
    for count in range(1, new_tokens):
        for sequence, size in enumerate(sizes):
            paged.reserve(sequence, size + count)
        decode()
        lengths += 1
        generated.append(tokens.clone())
    return torch.cat(generated, dim=1).tolist()


def tiny_model() -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256, hidden_size=256, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, initializer_range=0.1, eos_token_id=None,
    )  # fmt: skip
    return LlamaForCausalLM(config).eval()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=["The capital of France is", "Once upon a time,"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args(argv)

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    if arguments.tiny:
        prompts = [list(prompt.encode()) for prompt in arguments.prompts]
        for continuation in generate(tiny_model().to(device), prompts, arguments.new_tokens):
            print(continuation)
        return
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = LlamaForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    continuations = generate(model, tokenizer(arguments.prompts).input_ids, arguments.new_tokens)
    for prompt, continuation in zip(arguments.prompts, continuations, strict=True):
        print(prompt + tokenizer.decode(continuation), end="\n\n")


if __name__ == "__main__":
    main()
