"""transformers' continuous batching under attnhub, against `generate` under eager attention."""

import inspect
import runpy

import pytest
import torch

import attnhub

transformers = pytest.importorskip("transformers")

from transformers.generation.continuous_batching import cache, continuous_api, initialization, model_runner  # noqa: E402

from attnhub.integrations.transformers import batching  # noqa: E402
from attnhub.integrations.transformers.layers import attend  # noqa: E402
from tests.support.helpers import ROOT  # noqa: E402
from tests.support.tiny_models import build  # noqa: E402

SIZES = {
    "vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": None,
}  # fmt: skip
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 2},
}
# The last is longer than a batch, so it comes in chunks, beside the others' decoding steps.
PROMPTS = [[7], [9, 4, 30, 2, 11, 5, 21], [(3 * at) % 47 + 2 for at in range(29)]]
NEW_TOKENS = 6


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    attnhub.register_transformers()
    if hasattr(cache, "PagedAttentionMemoryHandler"):  # without psutil, older releases find no memory on a CPU
        monkeypatch.setattr(cache.PagedAttentionMemoryHandler, "get_available_memory", lambda *_: 2**30, raising=False)


def model_for(name, implementation, device="cpu"):
    return build(name, transformers.AutoConfig.for_model(name, **SIZES | MODELS[name]), implementation).to(device)


def batched(model, **settings):
    fields = inspect.signature(transformers.ContinuousBatchingConfig).parameters
    settings |= {"page_size" if "page_size" in fields else "block_size": 16, "num_blocks": 32, "max_batch_tokens": 16}
    results = model.generate_batch(
        PROMPTS,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**settings),
        progress_bar=False,
    )
    tokens = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [tokens.get(tuple(prompt)) for prompt in PROMPTS]


def one_by_one(model):
    settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    rows = [model.generate(torch.tensor([prompt], device=model.device), **settings) for prompt in PROMPTS]
    return [row[0, -NEW_TOKENS:].tolist() for row in rows]


@pytest.fixture
def calls(monkeypatch):
    """The names of the calls made. Generation runs on a thread of its own."""
    seen = set()
    for name in "varlen_attention", "kvcache_attention":
        call = getattr(batching, name)
        monkeypatch.setattr(batching, name, lambda *x, call=call, **y: seen.add(call.__name__) or call(*x, **y))
    return seen


@pytest.mark.parametrize("name", MODELS)
def test_generate_batch_gives_the_tokens_of_generate(name, calls, device):
    model = model_for(name, "attnhub", device)
    assert batched(model, use_cuda_graph=False) == one_by_one(model_for(name, "eager", device))
    assert calls == {"varlen_attention"} | ({"kvcache_attention"} if name == "llama" else set())
    assert model.config._attn_implementation == "attnhub"


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_batches_may_be_padded_as_for_cuda_graphs(name, monkeypatch):
    original = model_runner.ModelRunner.__init__

    def with_padding(runner, *arguments, **keywords):
        original(runner, *arguments, **keywords)
        runner.pad_inputs = True

    monkeypatch.setattr(model_runner.ModelRunner, "__init__", with_padding)
    padding = {"q_padding_interval_size": 8, "kv_padding_interval_size": 32, "max_requests_per_batch": 4}
    assert batched(model_for(name, "attnhub"), use_cuda_graph=False, **padding) == one_by_one(model_for(name, "eager"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_by_default_batches_replay_in_cuda_graphs(name, device):
    assert batched(model_for(name, "attnhub", device)) == one_by_one(model_for(name, "eager", device))


def test_a_model_on_the_cpu_is_not_captured_though_it_needs_no_mask(monkeypatch):
    seen, decide = [], initialization.decide_use_cuda_graphs

    def watched(cb_config, is_attn_mask_needed, **keywords):
        seen.append((cb_config.use_cuda_graph, is_attn_mask_needed))
        decide(cb_config, is_attn_mask_needed, **keywords)

    monkeypatch.setattr(initialization, "decide_use_cuda_graphs", watched)
    batched(model_for("llama", "attnhub"))
    assert seen == [(False, False)]


def test_a_16_bit_model_is_not_swapped_to_flash_attention(calls, monkeypatch):
    monkeypatch.setattr(continuous_api, "is_flash_attn_3_available", lambda **_: True)
    assert [len(tokens) for tokens in batched(model_for("llama", "attnhub").bfloat16())] == [NEW_TOKENS] * 3
    assert calls == {"varlen_attention", "kvcache_attention"}


def test_other_implementations_batch_as_before(calls):
    assert batched(model_for("llama", "sdpa")) == one_by_one(model_for("llama", "eager"))
    assert not calls


def test_a_layer_that_passes_no_window_gets_that_of_its_config():
    sliding, full = (layer.self_attn for layer in model_for("gemma2", "eager").model.layers)
    assert (batching._window(full, None), batching._window(sliding, None)) == (None, (5, 0))


@pytest.mark.parametrize("name", ["attention_mask", "position_bias", "indices"])
def test_what_a_continuous_batch_would_drop_is_refused(name):
    with pytest.raises(attnhub.UnsupportedError, match="in continuous batching"):
        attend(torch.nn.Identity(), *torch.randn(3, 1, 2, 4, 8), read_index=[], **{name: torch.zeros(1, 1, 4, 4)})


def test_the_benchmark_names_what_ran(capsys):
    runpy.run_path(str(ROOT / "benchmarks" / "continuous_batching.py"))["main"](["--tiny"])
    ours, theirs = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert (ours[0], theirs[0].removeprefix("paged|")) == ("attnhub", "sdpa") and int(ours[1]) > 0


def test_the_gates_are_where_they_were():
    gates = [getattr(initialization, name) for name in batching.PAGE_GATES if hasattr(initialization, name)]
    gates += [
        initialization.is_flash_attention_requested,
        getattr(transformers.ContinuousBatchingManager, batching.SWITCH),
    ]
    assert [gate.__code__.co_filename for gate in gates] == [batching.__file__] * 3
