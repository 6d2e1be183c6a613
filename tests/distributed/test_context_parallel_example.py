"""The recipe for transformers, against an eager model that one process runs on each document alone."""

import copy
import runpy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests.support.helpers import ROOT

transformers = pytest.importorskip("transformers")

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "context_parallel_finetuning.py"))
LENGTHS = [13, 1, 24, 3], [2, 9]  # of each replica's documents. Both batches need padding
SIZES = {
    "vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip
WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
FEATURES = {
    "mistral": {"sliding_window": 6},
    "qwen2": WINDOWED | {"use_sliding_window": True},
    "qwen3": WINDOWED | {"use_sliding_window": True},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": WINDOWED,
    "gpt_oss": WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2},
}


def tiny_model(model_type, **changes):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | FEATURES.get(model_type, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").train()


def mesh_of(replicas):
    return init_device_mesh("cpu", (replicas, dist.get_world_size() // replicas), mesh_dim_names=("dp", "cp"))


def run_one_step(model_type, method, replicas=1, checkpoints=False):
    batches = [[torch.randint(32, (length,)) for length in lengths] for lengths in LENGTHS[:replicas]]
    whole, mesh = tiny_model(model_type), mesh_of(replicas)
    split = copy.deepcopy(whole)
    labelled = [document[None] for batch in batches for document in batch if len(document) > 1]
    counts = [x.shape[1] - 1 for x in labelled]
    expected = sum(whole(x, labels=x).loss * count for x, count in zip(labelled, counts, strict=True)) / sum(counts)
    expected.backward()

    EXAMPLE["split_attention"](split, EXAMPLE["METHODS"][method], mesh["cp"])
    if checkpoints:
        split.gradient_checkpointing_enable()
    documents = [document.tolist() for document in batches[mesh["dp"].get_local_rank()]]
    assert_close(EXAMPLE["backward_on"](documents, DistributedDataParallel(split), mesh["cp"]), expected)
    assert_close(*({name: x.grad for name, x in model.named_parameters()} for model in (split, whole)))


@pytest.mark.parametrize("method", EXAMPLE["METHODS"])
@pytest.mark.parametrize("model_type", EXAMPLE["MODEL_TYPES"])
def test_the_loss_and_gradients_are_those_of_one_process(pools, model_type, method):
    pools[2].run(run_one_step, model_type, method)


@pytest.mark.parametrize("method", EXAMPLE["METHODS"])
@pytest.mark.parametrize("replicas", [1, 2])
def test_four_ranks_with_checkpoints_and_data_parallelism(pools, replicas, method):
    pools[4].run(run_one_step, "mistral", method, replicas, True)


def run_training():
    return EXAMPLE["train"]("cpu", ["--tiny", "--steps", "12", "--documents", "4", "--learning-rate", "3e-3"])


def test_the_example_learns(pools):
    losses, others = pools[2].run(run_training)
    assert losses == others and losses[-1] < losses[0] / 2


def run_refusals():
    group = mesh_of(1)["cp"]
    for model_type, changes, message in (
        ("gpt_neox", {}, "not known to work"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "scales RoPE"),
        ("llama", {"attention_dropout": 0.1}, "without dropout"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "needs causal attention"),
    ):
        model = tiny_model(model_type, **changes)
        with pytest.raises(ValueError, match=message):
            EXAMPLE["split_attention"](model, EXAMPLE["METHODS"]["ring"], group)
            EXAMPLE["backward_on"]([[1, 2, 3, 4]], model, group)


def test_a_model_that_would_train_wrongly_is_refused(pools):
    pools[2].run(run_refusals)
