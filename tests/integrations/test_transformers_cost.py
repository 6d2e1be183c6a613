"""What the integration does for each layer and each step, and that tracing it leaves the lengths open."""

import itertools
import sys
from collections import Counter

import pytest
import torch

import attnhub

transformers = pytest.importorskip("transformers")

from transformers.integrations.sdpa_attention import sdpa_attention_forward  # noqa: E402

from attnhub.integrations.transformers import layers, packing  # noqa: E402
from attnhub.integrations.transformers.masks import make_mask  # noqa: E402
from tests.support.tiny_models import build  # noqa: E402

SIZES = {
    "vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 16, "sliding_window": 5, "initializer_range": 0.15,
}  # fmt: skip


@pytest.fixture(autouse=True)
def registered():
    attnhub.register_transformers()
    torch.manual_seed(0)


def pair(name):
    config = transformers.AutoConfig.for_model(name, **SIZES)
    return build(name, config, "attnhub"), build(name, config, "eager")


def padded(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, : length // 3] = 0
    return {"input_ids": torch.randint(2, 50, mask.shape), "attention_mask": mask}


class Operations(torch.overrides.TorchFunctionMode):
    """Counts the torch functions that return a tensor."""

    def __init__(self):
        self.counts = Counter()

    def __torch_function__(self, function, _, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.counts[function.__name__] += isinstance(result, torch.Tensor)
        return result


def python_calls(run):
    events, profiler = Counter(), sys.getprofile()
    sys.setprofile(lambda _frame, event, _: events.update([event]))
    try:
        run()
    finally:
        sys.setprofile(profiler)
    return events["call"]


@pytest.mark.parametrize(("seq_q", "hidden"), [(1, slice(0)), (1, slice(3)), (8, slice(3)), (8, slice(5, 8))])
def test_a_layer_adds_three_views_and_hardly_more_python_than_under_sdpa(seq_q, hidden, monkeypatch):
    for name in "attention", "kvcache_attention":
        monkeypatch.setattr(layers, name, lambda q, *_, **__: q)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, *_, **__: q)
    keep, layer = torch.ones(2, 8, dtype=torch.bool), torch.nn.Identity()
    keep[0, hidden] = False
    mask = make_mask(2, seq_q, 8, 8 - seq_q, attention_mask=keep)
    operands = torch.randn(2, 2, seq_q, 8), *torch.randn(2, 2, 2, 8, 8)
    with torch.no_grad():
        with Operations() as operations:
            layers.attend(layer, *operands, mask)
        ours = python_calls(lambda: layers.attend(layer, *operands, mask))
        theirs = python_calls(lambda: sdpa_attention_forward(layer, *operands, None))
    assert +operations.counts == {"transpose": 3}
    assert ours <= theirs + 2  # finding the plan


@pytest.mark.parametrize(("hidden", "uploads"), [(slice(0), 0), (slice(3), 1), (slice(5, 8), 1)])
def test_padding_costs_a_step_one_copy_each_way_and_no_kernel(hidden, uploads):
    keep = torch.ones(2, 8, dtype=torch.bool)
    keep[0, hidden] = False
    with Operations() as operations:
        make_mask(2, 8, 8, attention_mask=keep)
    assert +operations.counts == +Counter(cpu=1, to=uploads)


def test_the_layers_of_a_decoding_step_share_its_lengths(monkeypatch, device):
    seen, call = [], layers.kvcache_attention
    monkeypatch.setattr(layers, "kvcache_attention", lambda *x, **y: seen.append(y["cache_lengths"]) or call(*x, **y))
    inputs = {name: x.to(device) for name, x in padded(2, 4).items()}
    pair("qwen2")[0].to(device).generate(**inputs, max_new_tokens=2, min_new_tokens=2, pad_token_id=0)
    first, second = seen
    assert first is second and first.tolist() == [5, 5]


def test_every_padding_of_two_short_rows_becomes_the_least_that_hides_it():
    slots = torch.arange(3)
    for bits in itertools.product([False, True], repeat=6):
        keep = torch.tensor(bits).view(2, 3)
        start, end, mask, _ = make_mask(2, 3, 3, attention_mask=keep).plan.padding
        assert (mask is not None) == ([True, False, True] in keep.tolist())
        if mask is None:
            first, last = (torch.full((2,), edge) if x is None else x for x, edge in ((start, 0), (end, 3)))
            assert torch.equal((slots >= first[:, None]) & (slots < last[:, None]), keep)
            assert (end is None) == all(row[-1] or not row.any() for row in keep)


def test_positions_that_the_model_counts_itself_are_not_waited_for(monkeypatch):
    reads, restarts = [], packing.restarts
    monkeypatch.setattr(packing, "restarts", lambda positions: reads.append(1) or restarts(positions))
    model, ids = pair("qwen2")[0], padded(2, 6)["input_ids"]
    model(ids)
    assert not reads
    model(ids, position_ids=torch.arange(6)[None])
    assert len(reads) == 1


def test_padding_is_read_under_torch_func():
    inputs, gradients = padded(2, 6), []
    for model in pair("qwen2"):

        def loss(embeddings, model=model):
            return model(inputs_embeds=embeddings, attention_mask=inputs["attention_mask"]).logits[:, -1].sin().sum()

        gradients.append(torch.func.grad(loss)(model.get_input_embeddings()(inputs["input_ids"]).detach()))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", ["gemma2", "bert"])
def test_a_padded_model_exports_for_all_lengths(name):
    ours, eager = pair(name)
    ours.config.use_cache = False
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    example = padded(2, 12)
    program = torch.export.export(ours, (), example, dynamic_shapes=dict.fromkeys(example, axes))
    for batch, length in (2, 1), (1, 2), (2, 4), (3, 31):
        inputs = padded(batch, length)
        live = inputs["attention_mask"].bool()
        torch.testing.assert_close(program.module()(**inputs).logits[live], eager(**inputs).logits[live])
