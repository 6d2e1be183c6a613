"""Tiny models under attnhub against the same weights under eager attention."""

import copy

import pytest
import torch

import attnhub
from tests.support.helpers import run_python

transformers = pytest.importorskip("transformers")

DECODER = {
    "vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.15, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": None,
}  # fmt: skip
ENCODER = {
    "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2,
    "initializer_range": 0.15,
}  # fmt: skip
CAUSAL = transformers.AutoModelForCausalLM
MODELS = {
    "llama": (CAUSAL, DECODER),
    "qwen2": (CAUSAL, DECODER),
    "mistral": (CAUSAL, DECODER | {"sliding_window": 5}),
    "gemma2": (
        CAUSAL, DECODER | {"sliding_window": 5, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    ),
    "gpt_oss": (CAUSAL, DECODER | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2}),
    "llama4_text": (
        CAUSAL, DECODER | {"attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 32},
    ),
    "doge": (CAUSAL, DECODER),
    "deepseek_v32": (
        CAUSAL,
        DECODER | {"num_key_value_heads": 4, "head_dim": 8, "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 16,
                   "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "index_topk": 4, "index_head_dim": 16},
    ),
    "bert": (transformers.AutoModelForMaskedLM, ENCODER | {"vocab_size": 50}),
    "modernbert": (transformers.AutoModelForMaskedLM, ENCODER | {"local_attention": 4}),
    "distilbert": (
        transformers.AutoModelForMaskedLM,
        {"vocab_size": 50, "dim": 32, "hidden_dim": 32, "n_layers": 2, "n_heads": 2, "initializer_range": 0.15},
    ),
    "eurobert": (transformers.AutoModelForMaskedLM, DECODER),
    "splinter": (transformers.AutoModel, ENCODER | {"vocab_size": 50, "question_token_id": 1}),
    "vit": (transformers.AutoModelForImageClassification, ENCODER | {"image_size": 8, "patch_size": 2}),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {"vocab_size": 50, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2,
         "decoder_start_token_id": 0, "eos_token_id": None},
    ),
}  # fmt: skip
DECODERS = ["llama", "qwen2", "mistral", "gemma2", "gpt_oss"]
PADDING = {
    "none": ["111111111111", "111111111111"],
    "left": ["000111111111", "111111111111"],
    "right": ["111111111111", "111111100000"],
    "both": ["001111111100", "111111111110"],
    "holes": ["110011111111", "011111101111"],
}
PACKED = [[0, 1, 2, 0, 0, 1, 2, 3, 4, 5, 6, 7], [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 1]]


@pytest.fixture(autouse=True)
def registered():
    attnhub.register_transformers()
    torch.manual_seed(0)
    torch.compiler.reset()


def pair(name, device="cpu", **changes):
    """The same weights under attnhub and under eager attention."""
    auto, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **settings | changes)
    extra = {"experts_implementation": "batched_mm"} if name == "gpt_oss" else {}
    ours, eager = (
        auto.from_config(copy.deepcopy(config), attn_implementation=choice, **extra).to(device).eval()
        for choice in ("attnhub", "eager")
    )
    ours.load_state_dict(eager.state_dict())
    return ours, eager


def tokens(device="cpu", length=12):
    return torch.randint(2, 50, (2, length), device=device)


def padding(kind, device="cpu"):
    return torch.tensor([[int(bit) for bit in row] for row in PADDING[kind]], device=device)


def results(model, inputs, live=None):
    """The logits, at real tokens only, and every gradient."""
    model.zero_grad()
    logits = model(**inputs).logits
    logits = logits if live is None else logits[live.bool()]
    (logits * torch.arange(logits.numel(), device=logits.device).view_as(logits).sin()).sum().backward()
    return [logits.detach(), *(weight.grad for weight in model.parameters() if weight.grad is not None)]


def assert_matches(actual, expected):
    """Within float32 rounding. A gradient that is 0 in theory is all rounding, so the largest sets their scale."""
    gradient_scale = max((x.abs().max().item() for x in expected[1:]), default=0)
    for at, (x, y) in enumerate(zip(actual, expected, strict=True)):
        torch.testing.assert_close(x, y, rtol=0, atol=2e-5 * (gradient_scale if at else y.abs().max().item()))


def compare(ours, eager, inputs, live=None, eager_inputs=None):
    """Returns the Problem of each call."""
    with attnhub.record() as decisions:
        actual = results(ours, inputs, live)
    assert_matches(actual, results(eager, eager_inputs or inputs, live))
    assert decisions
    return [decision.problem for decision in decisions]


def documents_apart(name, ids, positions):
    """Inputs under which eager attention keeps the documents apart, whatever the model makes of position_ids."""
    document = (positions == 0).cumsum(1)
    distance = positions[:, :, None] - positions[:, None]
    full = (document[:, :, None] == document[:, None]) & (distance >= 0)
    full, sliding = (torch.where(keep, 0.0, -1e30)[:, None] for keep in (full, full & (distance < 5)))
    masks = {"llama": full, "mistral": sliding}.get(name, {"full_attention": full, "sliding_attention": sliding})
    return {"input_ids": ids, "position_ids": positions, "attention_mask": masks}


@pytest.mark.parametrize("kind", PADDING)
@pytest.mark.parametrize("name", [*DECODERS, "bert", "modernbert"])
def test_padded_batches_match_eager_without_a_square_mask(name, kind, device):
    mask = padding(kind, device)
    for problem in compare(*pair(name, device), {"input_ids": tokens(device), "attention_mask": mask}, mask):
        assert problem.key_range == (kind in ("left", "right", "both"))
        assert problem.mask_shape == ((2, 1, 1, 12) if kind == "holes" else None)
        assert problem.bias_shape is None


def test_t5_matches_eager_with_a_gradient_for_its_bias(device):
    inputs = {"input_ids": tokens(device), "attention_mask": padding("right", device)}
    problems = compare(*pair("t5", device), inputs | {"decoder_input_ids": tokens(device, 7)})
    assert len(problems) == 6
    assert any(problem.bias_grad for problem in problems)
    assert all(problem.mask_shape is None for problem in problems)


def test_vit_matches_eager(device):
    with torch.backends.cudnn.flags(allow_tf32=False):
        problems = compare(*pair("vit", device), {"pixel_values": torch.randn(2, 3, 8, 8, device=device)})
    assert [(problem.right, problem.mask_shape) for problem in problems] == [(None, None)] * 2


def test_a_decoder_can_be_made_bidirectional():
    mask = padding("right")
    problems = compare(*pair("llama", is_causal=False), {"input_ids": tokens(), "attention_mask": mask}, mask)
    assert all(problem.right is None for problem in problems)


@pytest.mark.parametrize("way", ["positions", "positions and a cache", "positions and a mask of ones", "offsets"])
@pytest.mark.parametrize("name", DECODERS)
def test_packed_documents_become_offsets(name, way, device):
    ids, positions = tokens(device), torch.tensor(PACKED, device=device)
    inputs = {"input_ids": ids, "position_ids": positions, "use_cache": way == "positions and a cache"}
    if way == "positions and a mask of ones":
        inputs["attention_mask"] = torch.ones_like(ids)
    if way == "offsets":
        offsets = torch.tensor([0, 3, 4, 12, 22, 24], device=device)
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets.clone(), "max_length_q": 10, "max_length_k": 10}
    for problem in compare(*pair(name, device), inputs, eager_inputs=documents_apart(name, ids, positions)):
        assert (problem.call, problem.batch, problem.seq_q) == ("packed", 5, 10)


def packed_inputs(way, device="cpu"):
    inputs = {"input_ids": tokens(device)[:1], "position_ids": torch.tensor(PACKED[:1], device=device)}
    if way == "offsets":
        offsets = torch.tensor([0, 3, 4, 12], dtype=torch.int32, device=device)
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 8, "max_length_k": 8}
    return inputs


def each_alone(model, inputs):
    return torch.cat([model(input_ids=ids)[0] for ids in inputs["input_ids"].split([3, 1, 8], 1)], 1)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("way", ["positions", "offsets"])
@pytest.mark.parametrize("name", ["modernbert", "bert", "distilbert", "eurobert", "splinter"])
def test_an_encoder_gives_each_packed_document_what_it_gets_alone(name, way, compiled, device):
    (ours, eager), inputs = pair(name, device), packed_inputs(way, device)
    with attnhub.record() as decisions:
        out = torch.compile(ours, fullgraph=True, backend="eager", disable=not compiled)(**inputs)[0]
    assert_matches([out], [each_alone(eager, inputs)])
    if name != "splinter" or not compiled:  # it makes a mask of ones, which compiled code cannot read
        assert [decision.problem.call for decision in decisions] == ["packed"] * 2


def test_a_packed_encoder_recomputes_with_its_documents():
    (ours, eager), inputs = pair("modernbert"), packed_inputs("positions")
    ours.train().gradient_checkpointing_enable()
    outs = ours(inputs["input_ids"], None, position_ids=inputs["position_ids"]).logits, each_alone(eager, inputs)
    gradients = [
        torch.autograd.grad(x.sin().sum(), model.parameters()) for x, model in zip(outs, (ours, eager), strict=True)
    ]
    assert_matches([outs[0], *gradients[0]], [outs[1], *gradients[1]])


def test_an_encoder_that_is_given_a_mask_reads_no_documents_from_positions():
    """A pair of sentences may each count from 0, and must not depend on whether its batch has padding."""
    inputs = packed_inputs("positions") | {"attention_mask": torch.ones(1, 12)}
    assert {problem.call for problem in compare(*pair("modernbert"), inputs)} == {"dense"}


def test_a_failed_pass_leaves_no_documents_behind():
    (ours, eager), inputs = pair("modernbert"), packed_inputs("positions")
    with pytest.raises(IndexError):
        ours(**inputs | {"input_ids": torch.full((1, 12), 10**6)})
    compare(ours, eager, {"input_ids": inputs["input_ids"]})


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("way", ["positions", "offsets"])
@pytest.mark.parametrize("name", ["llama4_text", "doge"])
def test_documents_stay_apart_under_a_dense_mask(name, way, use_cache):
    (ours, eager), inputs = pair(name, attention_chunk_size=3), packed_inputs(way)
    assert_matches([ours(**inputs, use_cache=use_cache).logits], [each_alone(eager, inputs)])


def test_a_sparse_model_packs_by_offsets_and_refuses_positions_alone():
    (ours, eager), inputs = pair("deepseek_v32"), packed_inputs("offsets")
    assert_matches([ours(**inputs).logits], [each_alone(eager, inputs)])
    with pytest.raises(ValueError, match="pass cu_seq_lens_q"):
        ours(**packed_inputs("positions"))


def test_padding_is_declared_finite():
    inputs = {"input_ids": tokens(), "attention_mask": padding("left")}
    ours, _ = pair("llama")
    with attnhub.record() as decisions:
        ours(**inputs), ours(**packed_inputs("offsets"))
    assert [decision.problem.finite_padding for decision in decisions] == [True] * 4


def test_positions_that_are_refilled_in_place_are_read_again():
    ours, eager = pair("llama")
    ids, positions = tokens(), torch.tensor(PACKED)
    for _ in range(2):
        inputs = {"input_ids": ids, "position_ids": positions}
        compare(ours, eager, inputs, eager_inputs=documents_apart("llama", ids, positions))
        positions.copy_(positions.flip(0))


def test_offsets_with_padding_are_refused():
    ours, _ = pair("llama")
    with pytest.raises(ValueError, match="pass only one"):
        ours(tokens(), attention_mask=padding("left"), cu_seq_lens_q=torch.tensor([0, 12, 24]))


@pytest.mark.parametrize(
    ("name", "inputs", "reads"),
    [
        ("llama", {"attention_mask": padding("left")}, 1),
        ("llama", {"position_ids": torch.tensor(PACKED), "use_cache": False}, 1),
        ("gemma2", {"position_ids": torch.tensor(PACKED)}, 1),
        ("gemma2", {"attention_mask": padding("left")}, 2),  # its two kinds of mask
    ],
)
def test_the_host_reads_the_batch_once_however_many_layers(name, inputs, reads, monkeypatch):
    from attnhub.integrations.transformers import packing, plans

    seen = []
    for module, reader in ((packing, "_from_boundaries"), (plans, "_padding")):
        original = getattr(module, reader)
        monkeypatch.setattr(module, reader, lambda *arguments, read=original: seen.append(1) or read(*arguments))
    pair(name, num_hidden_layers=4)[0](tokens(), **inputs)
    assert len(seen) == reads


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    ours, eager = pair("gpt_oss")
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    ids, positions = tokens(), torch.tensor(PACKED)
    inputs = {"input_ids": ids, "position_ids": positions}
    assert len(compare(ours, eager, inputs, eager_inputs=documents_apart("gpt_oss", ids, positions))) == 4


def test_dropout_applies_in_training_only():
    ours, _ = pair("llama", attention_dropout=0.25)
    for training in (True, False):
        with attnhub.record() as decisions:
            ours.train(training)(tokens())
        assert {decision.problem.dropout_p for decision in decisions} == {0.25 * training}


def test_chunked_attention_is_served_as_a_dense_mask():
    mask = padding("left")
    problems = compare(*pair("llama4_text"), {"input_ids": tokens(), "attention_mask": mask}, mask)
    assert problems[0].mask_shape == (2, 1, 12, 12)


def test_a_model_that_computes_with_its_mask_gets_a_tensor():
    mask = padding("right")
    problems = compare(*pair("doge"), {"input_ids": tokens(), "attention_mask": mask}, mask)
    assert problems[0].bias_shape == (2, 4, 12, 12)


@pytest.mark.parametrize("additive", [False, True])
def test_a_prepared_mask_is_all_that_applies(additive, device):
    keep = torch.rand(2, 1, 12, 12, device=device) > 0.5
    keep[..., 0] = True
    bias, ids = torch.where(keep, 0.0, torch.finfo(torch.float32).min), tokens(device)
    inputs = {"input_ids": ids, "attention_mask": bias if additive else keep}
    compare(*pair("mistral", device), inputs, eager_inputs={"input_ids": ids, "attention_mask": bias})


def test_sparse_attention_matches_eager():
    mask = padding("right")
    compare(*pair("deepseek_v32"), {"input_ids": tokens(), "attention_mask": mask}, mask)


def test_a_layer_made_only_for_eager_attention_is_not_causal_without_a_mask():
    """BridgeTower marks its cross-modal layers as causal, which eager attention never reads."""
    config = transformers.BridgeTowerConfig(
        hidden_size=64, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32,
        text_config=ENCODER | {"hidden_size": 64, "vocab_size": 50},
        vision_config={"hidden_size": 64, "num_hidden_layers": 2, "image_size": 8, "patch_size": 2},
    )  # fmt: skip
    ours, eager = (
        transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation=choice).eval()
        for choice in ("attnhub", "eager")
    )
    ours.load_state_dict(eager.state_dict())
    inputs = {"input_ids": tokens(), "pixel_values": torch.randn(2, 3, 8, 8)}
    with attnhub.record() as decisions:
        assert_matches([ours(**inputs).image_features], [eager(**inputs).image_features])
    assert {decision.problem.right for decision in decisions} == {None}


def generated(model, **inputs):
    settings = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return [torch.stack(model.generate(**settings | {"disable_compile": True} | inputs).logits)]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("kind", "length"), [("none", 2), ("left", 4), ("left", 12), ("holes", 12)])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss", "t5"])
def test_generate_matches_eager(name, kind, length, cache, device):
    ours, eager = pair(name, device)
    inputs = {"input_ids": tokens(device, length), "attention_mask": padding(kind, device)[:, :length]}
    with attnhub.record() as decisions:
        assert_matches(generated(ours, **inputs, cache_implementation=cache), generated(eager, **inputs))
    assert len(decisions) >= 12
    if kind != "holes" and name != "t5":
        assert all(decision.problem.mask_shape is None for decision in decisions)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_prompt_may_arrive_in_chunks(cache, grad, device):
    ours, eager = pair("gemma2", device)
    ids, mask = tokens(device), padding("left", device)
    store = transformers.DynamicCache if cache == "dynamic" else transformers.StaticCache
    past = store(config=ours.config, **{"max_cache_len": 16} if cache == "static" else {})
    with torch.set_grad_enabled(grad):
        chunks = [
            ours(ids[:, start:end], mask[:, :end], past_key_values=past).logits
            for start, end in ((0, 2), (2, 4), (4, 9), (9, 12))
        ]
    assert_matches([torch.cat(chunks, 1)[mask.bool()]], [eager(ids, mask).logits[mask.bool()]])


def test_a_padded_batch_compiles_whole(device):
    ours, eager = pair("gemma2", device)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for kind in ("left", "holes"):
        inputs = {"input_ids": tokens(device), "attention_mask": padding(kind, device), "use_cache": False}
        problems = compare(compiled, eager, inputs, inputs["attention_mask"])
        assert all(problem.traced and problem.mask_shape == (2, 1, 1, 12) for problem in problems)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_packed_batch_compiles_to_offsets(fullgraph, device):
    ours, eager = pair("mistral", device)
    compiled = torch.compile(ours, fullgraph=fullgraph, backend="aot_eager")
    for rows, count, stance in ((PACKED, 5, "default"), ([PACKED[1]] * 2, 4, "fail_on_recompile")):
        ids, positions = tokens(device), torch.tensor(rows, device=device)
        inputs = {"input_ids": ids, "position_ids": positions, "use_cache": False}
        with torch.compiler.set_stance(stance if fullgraph else "default"):
            problems = compare(compiled, eager, inputs, eager_inputs=documents_apart("mistral", ids, positions))
        assert all((problem.traced, problem.call, problem.batch) == (True, "packed", count) for problem in problems)


def test_compiled_code_raises_for_documents_that_it_cannot_find():
    compiled = torch.compile(pair("llama")[0], fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match="pass cu_seq_lens_q"):
        compiled(tokens(), position_ids=torch.tensor(PACKED), use_cache=True)


def test_a_compiled_decoding_step_is_one_graph(device):
    ours, eager = pair("llama", device)
    graphs = []
    compiled = torch.compile(ours.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    prefill = ours.forward
    ours.forward = lambda input_ids, attention_mask, position_ids=None, **rest: (
        compiled if input_ids.shape[1] == 1 else prefill
    )(input_ids, attention_mask, position_ids, **rest)
    inputs = {"input_ids": tokens(device), "attention_mask": padding("left", device)}
    with attnhub.record() as decisions:
        assert_matches(generated(ours, **inputs, cache_implementation="static"), generated(eager, **inputs))
    assert len(graphs) == 1
    assert decisions[-1].problem.call == "cache"


@pytest.mark.gpu
def test_generate_compiles_a_static_cache_into_cuda_graphs(device):
    ours, eager = pair("llama", device)
    inputs = {"input_ids": tokens(device), "attention_mask": padding("left", device)}
    actual = generated(ours, **inputs, cache_implementation="static", disable_compile=False)
    assert_matches(actual, generated(eager, **inputs))


def test_a_model_that_would_bypass_attnhub_is_refused():
    class Subclass(transformers.BloomForCausalLM):
        pass

    config = transformers.BloomConfig(vocab_size=50, hidden_size=8, n_layer=1, n_head=2)
    with pytest.raises(attnhub.UnsupportedError, match="BloomAttention"):
        CAUSAL.from_config(copy.deepcopy(config), attn_implementation="attnhub")
    for request in ("attnhub", {"": "attnhub"}):
        with pytest.raises(attnhub.UnsupportedError, match="Subclass would never call attnhub"):
            Subclass(config).set_attn_implementation(request)


@pytest.mark.parametrize(("name", "layer"), [("git", "GitSelfAttention"), ("sam_vision_model", "SamVisionAttention")])
def test_a_model_with_a_layer_class_for_each_implementation_is_refused(name, layer):
    with torch.device("meta"), pytest.raises(attnhub.UnsupportedError, match=f"{layer} does not use"):
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name), attn_implementation="attnhub")


def test_the_other_parts_of_such_a_model_can_use_attnhub():
    choice = {"": "attnhub", "mask_decoder_config": "attnhub", "vision_config": "sdpa"}
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.SamConfig(), attn_implementation=choice)
    assert model.mask_decoder.config._attn_implementation == "attnhub"


def test_switching_reaches_every_part_of_a_model():
    _, model = pair("t5")
    for choice, calls in (("attnhub", 6), ("eager", 0)):
        model.set_attn_implementation(choice)
        with attnhub.record() as decisions:
            model(tokens(), decoder_input_ids=tokens())
        assert len(decisions) == calls


def test_the_libraries_are_imported_only_on_registration():
    check = "attnhub.register_transformers, attnhub.register_diffusers; print(*sys.modules)"
    assert not {"transformers", "diffusers"} & set(run_python("-c", f"import sys, attnhub; {check}").stdout.split())


def test_smollm2_writes_the_same_text(device):
    from huggingface_hub import file_exists
    from huggingface_hub.errors import OfflineModeIsEnabled
    from huggingface_hub.utils import httpx

    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        file_exists(name, "config.json")  # one request, where loading would retry for minutes
    except (httpx.TransportError, OfflineModeIsEnabled) as error:
        pytest.skip(f"cannot reach {name} on the Hugging Face hub: {error!r}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    prompts = ["The capital of France is", "Once upon a time, in a land far away, there"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
    model = CAUSAL.from_pretrained(name, dtype=torch.float32, attn_implementation="attnhub").to(device)

    def write(**settings):
        ids = model.generate(**inputs, max_new_tokens=12, do_sample=False, disable_compile=True, **settings)
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    with attnhub.record() as decisions:
        texts = write(), write(cache_implementation="static")
    model.set_attn_implementation("eager")
    assert len(decisions) == 2 * 12 * model.config.num_hidden_layers
    assert texts == (write(),) * 2
