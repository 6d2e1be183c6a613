"""Fine-tune a causal language model on packed documents whose tokens are split between the ranks.

torchrun --nproc-per-node 2 examples/context_parallel_finetuning.py --text notes.txt    # one document a paragraph
torchrun --nproc-per-node 2 examples/context_parallel_finetuning.py --tiny              # downloads nothing
"""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedModel

from attnhub.distributed import ring_attention, shard_sequence, ulysses_attention

METHODS = {"ring": ring_attention, "ulysses": ulysses_attention}
ORDER = "striped"  # gives all ranks the same work, whatever the documents' lengths
NO_LABEL = -100
# In these, tokens meet only in attention, and each layer passes on its window. Check both before you add a model.
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "gpt_oss")


def split_attention(model: PreTrainedModel, attend: Callable[..., Tensor], group: DeviceMesh) -> None:
    """Make the model's layers attend across `group`. Its forward pass then needs `cu_seqlens`."""
    if model.config.model_type not in MODEL_TYPES:
        raise ValueError(f"{model.config.model_type} is not known to work on a part of the tokens: see MODEL_TYPES")
    if any(kind in str(model.config.rope_parameters) for kind in ("dynamic", "longrope")):
        raise ValueError("this model scales RoPE by the largest position that it sees, which differs between ranks")

    def attention(
        layer: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, _mask: None, *, cu_seqlens: list[int], **given: Any
    ) -> tuple[Tensor, None]:
        if given["dropout"] or not layer.is_causal:
            raise ValueError("this recipe needs causal attention without dropout")
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))  # from (1, H, tokens, D)
        width = given.get("sliding_window")
        out = attend(
            q, k, v, group, order=ORDER, cu_seqlens=cu_seqlens, causal=True, window=(width - 1, 0) if width else None,
            scale=given["scaling"], softcap=given.get("softcap"), sinks=given.get("s_aux"),
        )  # fmt: skip
        return out[None], None

    # No mask function has this name, so transformers builds no mask.
    AttentionInterface.register("context_parallel", attention)
    model.set_attn_implementation("context_parallel")


def pack_and_shard(documents: list[list[int]], group: DeviceMesh) -> tuple[dict[str, Any], Tensor]:
    """The model's inputs and the labels, for this rank's tokens. All ranks of `group` pass the same documents."""
    padding = [0] * (-sum(map(len, documents)) % group.size())
    pieces = [*documents, padding]
    tokens = [token for piece in pieces for token in piece]
    positions = [position for piece in pieces for position in range(len(piece))]
    # Shift before sharding, since the next token is on another rank. The last token of a document predicts nothing.
    labels = [label for document in documents if document for label in (*document[1:], NO_LABEL)]
    labels += [NO_LABEL] * len(padding)
    own = shard_sequence(torch.tensor([tokens, positions, labels]), group, order=ORDER).to(group.device_type)
    # A list, because DDP and FSDP would move a tensor to the GPU.
    cu_seqlens = [0, *itertools.accumulate(map(len, pieces))]
    return {"input_ids": own[:1], "position_ids": own[1:2], "cu_seqlens": cu_seqlens}, own[2]


def backward_on(documents: list[list[int]], model: DistributedDataParallel, group: DeviceMesh) -> Tensor:
    """Give every rank the gradients of the mean loss over all ranks' labels, and return that loss."""
    inputs, labels = pack_and_shard(documents, group)
    # Ranks have different numbers of labels, so the mean of their means would be wrong.
    count = (labels != NO_LABEL).sum()
    dist.all_reduce(count)
    with torch.autocast(group.device_type, torch.bfloat16, enabled=group.device_type == "cuda"):
        logits = model(**inputs, use_cache=False).logits[0]
    total = torch.nn.functional.cross_entropy(logits.float(), labels, ignore_index=NO_LABEL, reduction="sum")
    share = total / count.clamp(min=1)
    (share * dist.get_world_size()).backward()  # DDP averages the gradients, but the shares must add up
    loss = share.detach()
    dist.all_reduce(loss)
    return loss


def load(arguments: argparse.Namespace) -> tuple[PreTrainedModel, list[list[int]]]:
    if arguments.tiny:
        config = LlamaConfig(
            vocab_size=64, hidden_size=128, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4,
            num_key_value_heads=2,
        )  # fmt: skip
        counting = [[(first + step) % 64 for step in range(8 + first)] for first in range(32)]
        return AutoModelForCausalLM.from_config(config), counting
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    paragraphs = [text for text in arguments.text.read_text().split("\n\n") if text.strip()]
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    return model, tokenizer(paragraphs, truncation=True, max_length=model.config.max_position_embeddings).input_ids


def train(device_type: str, argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--text", type=Path)
    source.add_argument("--tiny", action="store_true")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--method", choices=METHODS, default="ring")
    parser.add_argument("--replicas", type=int, default=1, help="groups of ranks, each with a batch of its own")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--documents", type=int, default=8, help="in each replica's batch")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    arguments = parser.parse_args(argv)
    replicas, ranks = arguments.replicas, dist.get_world_size()
    if replicas < 1 or ranks % replicas:
        parser.error(f"--replicas must divide the {ranks} ranks")

    mesh = init_device_mesh(device_type, (replicas, ranks // replicas), mesh_dim_names=("dp", "cp"))
    torch.manual_seed(0)
    model, documents = load(arguments)
    split_attention(model, METHODS[arguments.method], mesh["cp"])
    model = DistributedDataParallel(model.to(device_type).train())  # over all ranks, of both axes
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.learning_rate)
    sampler = torch.Generator().manual_seed(mesh["dp"].get_local_rank())  # the ranks of a replica draw alike

    losses = []
    for step in range(arguments.steps):
        chosen = torch.randperm(len(documents), generator=sampler)[: arguments.documents].tolist()
        loss = backward_on([documents[i] for i in chosen], model, mesh["cp"])
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if dist.get_rank() == 0:
            print(f"step {step:3}  loss {losses[-1]:.3f}")
    return losses


def main() -> None:
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(dist.get_node_local_rank())
    # With gloo beside NCCL, the ranks compare their calls without waiting for the GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    train("cuda" if on_gpu else "cpu")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
