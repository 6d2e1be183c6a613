"""Vision and audio towers that hand over their windows as offsets, against their loops under eager attention."""

import ast
import copy
from pathlib import Path

import pytest
import torch

import attnhub

transformers = pytest.importorskip("transformers")

from attnhub.integrations.transformers import towers  # noqa: E402

TEXT = {
    "vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 2, "initializer_range": 0.15, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
TOWER = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.15, "patch_size": 2}
WINDOWED = TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "window_size": 8, "fullatt_block_indexes": [1]}
PLAIN = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
IMAGE = 49


@pytest.fixture(autouse=True)
def registered():
    attnhub.register_transformers()
    torch.manual_seed(0)


def pair(model_class, config, device="cpu"):
    ours, eager = (
        model_class._from_config(copy.deepcopy(config), attn_implementation=choice).to(device).eval()
        for choice in ("attnhub", "eager")
    )
    ours.load_state_dict(eager.state_dict())
    return ours, eager


def qwen(device="cpu"):
    text = TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=WINDOWED, image_token_id=IMAGE)
    return pair(transformers.Qwen2_5_VLModel, config, device)


def images(device="cpu"):
    """Two, of 4 and 2 windows that hold up to 16 patches."""
    return torch.randn(72, 24, device=device), torch.tensor([[1, 8, 6], [1, 4, 6]], device=device)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * expected.abs().max().item())


def sizes(decisions):
    return [(decision.problem.call, decision.problem.batch, decision.problem.seq_q) for decision in decisions]


def test_each_block_of_a_windowed_tower_makes_one_call(device):
    (ours, eager), (pixels, grid) = qwen(device), images(device)
    with attnhub.record() as decisions, torch.backends.cudnn.flags(allow_tf32=False):
        outs = [model.visual(pixels.requires_grad_(), grid).pooler_output for model in (ours, eager)]
        assert_close(*outs)
        assert_close(*(torch.autograd.grad(out.sin().sum(), pixels)[0] for out in outs))
    assert sizes(decisions) == [("packed", 6, 16), ("packed", 2, 48)]


def test_a_tower_packs_once_switched_and_loops_again_when_switched_back(monkeypatch):
    monkeypatch.setattr(towers, "_implementation_of", {})
    model = transformers.AutoModel.from_config(transformers.Qwen2_5_VLConfig(text_config=TEXT, vision_config=WINDOWED))
    inputs = images()
    expected = model.visual(*inputs).pooler_output
    for choice, calls in ("attnhub", 2), ("sdpa", 0):
        model.set_attn_implementation(choice)
        with attnhub.record() as decisions:
            assert_close(model.visual(*inputs).pooler_output, expected)
        assert len(decisions) == calls


def test_a_compiled_block_needs_no_length_from_the_device():
    ours, eager = (model.visual.blocks[0] for model in qwen())
    inputs = torch.randn(12, 32), torch.tensor([0, 5, 12], dtype=torch.int32), tuple(torch.randn(2, 12, 16))
    assert_close(torch.compile(ours, fullgraph=True, backend="eager")(*inputs), eager(*inputs))


def test_a_tower_with_several_rows_splits_each_of_them():
    from transformers.models.minicpmv4_6 import modeling_minicpmv4_6 as minicpm

    config = transformers.MiniCPMV4_6VisionConfig(**PLAIN)
    ours, eager = (model.encoder.layers[0].self_attn for model in pair(minicpm.MiniCPMV4_6VisionModel, config))
    inputs = torch.randn(3, 12, 32), torch.tensor([0, 5, 12], dtype=torch.int32), None
    with attnhub.record() as decisions:
        assert_close(ours(*inputs)[0], eager(*inputs)[0])
    assert sizes(decisions) == [("packed", 6, 7)]


def test_a_tower_may_keep_its_offsets_on_the_host():
    layer, offsets = qwen()[0].visual.blocks[0].attn.to("meta"), torch.tensor([0, 5, 12], dtype=torch.int32)
    hidden, angles = torch.empty(12, 32, device="meta"), torch.empty(12, 16, device="meta")
    assert layer(hidden, offsets, position_embeddings=(angles, angles)).shape == (12, 32)


def packed_text(image_tokens):
    """One document of 3 tokens, and one that has the images."""
    ids = torch.tensor([[5, 6, 7, 8, *[IMAGE] * image_tokens, 9]])
    offsets = torch.tensor([0, 3, ids.shape[1]], dtype=torch.int32)
    longest = ids.shape[1] - 3
    return ids, {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": longest, "max_length_k": longest}


@pytest.mark.parametrize("name", ["qwen", "llava", "llava with pixtral"])
def test_the_offsets_of_packed_text_do_not_reach_the_tower(name):
    if name == "qwen":
        (ours, eager), (pixels, grid) = qwen(), images()
        (ids, offsets), inputs = packed_text(18), {"pixel_values": pixels, "image_grid_thw": grid}
    else:
        kind, strategy = ("clip_vision_model", "default") if name == "llava" else ("pixtral", "full")
        config = transformers.LlavaConfig(
            text_config=TEXT | {"model_type": "llama"}, vision_config=PLAIN | {"model_type": kind, "head_dim": 16},
            image_token_index=IMAGE, vision_feature_layer=-1, vision_feature_select_strategy=strategy,
        )  # fmt: skip
        ours, eager = pair(transformers.LlavaModel, config)
        (ids, offsets), inputs = packed_text(32), {"pixel_values": torch.randn(2, 3, 8, 8)}
        inputs |= {"image_sizes": torch.tensor([[8, 8]] * 2)} if kind == "pixtral" else {}
    positions = torch.cat([torch.arange(3), torch.arange(ids.shape[1] - 3)])[None]
    out = ours(input_ids=ids, position_ids=positions, use_cache=False, **inputs, **offsets)[0]
    assert_close(out[:, 3:], eager(input_ids=ids[:, 3:], position_ids=positions[:, 3:], **inputs)[0])


def test_in_the_file_of_a_tower_only_towers_and_constructors_ask_the_question():
    """Any other code that asked it of a tower's config would take attnhub for FlashAttention."""
    askers = []
    for path in (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py"):
        source = path.read_text(encoding="utf-8")
        if towers.QUESTION in source and "cu_seq_lens_q=" in source:
            lines = source.splitlines()
            classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
            for method in (node for owner in classes for node in owner.body if isinstance(node, ast.FunctionDef)):
                text = "\n".join(lines[method.lineno : method.end_lineno])
                if towers.QUESTION in text and method.name != "__init__":
                    askers.append((path.name, method.name == "forward" and "cu_seq_lens_q=" in text))
    assert len(askers) > 20
    assert [name for name, is_tower in askers if not is_tower] == []
