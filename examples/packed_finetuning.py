"""Fine-tune a causal language model on documents packed end to end, with no padding.

python examples/packed_finetuning.py --text notes.txt     # one document a paragraph
python examples/packed_finetuning.py --tiny               # random weights and tokens; downloads nothing
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening, LlamaConfig

import attnhub


def load(arguments: argparse.Namespace) -> tuple[AutoModelForCausalLM, list[list[int]]]:
    if arguments.tiny:
        config = LlamaConfig(
            vocab_size=64, hidden_size=128, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2,
            num_key_value_heads=1,
        )  # fmt: skip
        counting = [[(first + step) % 64 for step in range(8 + first)] for first in range(32)]
        return AutoModelForCausalLM.from_config(config, attn_implementation="attnhub"), counting
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, attn_implementation="attnhub")
    paragraphs = [text for text in arguments.text.read_text().split("\n\n") if text.strip()]
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    return model, tokenizer(paragraphs, truncation=True, max_length=2048).input_ids


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--text", type=Path)
    source.add_argument("--tiny", action="store_true")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--documents", type=int, default=8, help="in each step")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    arguments = parser.parse_args(argv)

    attnhub.register_transformers()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, documents = load(arguments)
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.learning_rate)
    # Joins the documents into one row. Its position_ids restart at each, which is all that attnhub needs.
    pack = DataCollatorWithFlattening()

    losses = []
    for step in range(arguments.steps):
        chosen = torch.randperm(len(documents))[: arguments.documents].tolist()
        batch = {name: x.to(device) for name, x in pack([{"input_ids": documents[i]} for i in chosen]).items()}
        with attnhub.record() as decisions, torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        route = f"{decisions[0].forward} forward, {decisions[0].backward} backward"
        print(f"step {step:3}  {batch['input_ids'].numel():5} tokens  loss {losses[-1]:.3f}  ({route})")
    return losses


if __name__ == "__main__":
    main()
