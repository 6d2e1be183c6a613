import pytest
import torch

import attnhub
from tests.support.helpers import qkv

diffusers = pytest.importorskip("diffusers")

from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn  # noqa: E402


@pytest.fixture(autouse=True)
def registered():
    attnhub.register_diffusers()
    torch.manual_seed(0)


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(4, 4, 8),
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(2, 16, 4), "encoder_hidden_states": torch.randn(2, 5, 32),
        "pooled_projections": torch.randn(2, 32), "timestep": torch.rand(2), "img_ids": torch.randn(16, 3),
        "txt_ids": torch.randn(5, 3),
    }  # fmt: skip


def wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, in_channels=4, out_channels=4, text_dim=16, freq_dim=32,
        ffn_dim=32, num_layers=1, rope_max_seq_len=32,
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(2, 4, 3, 4, 4), "encoder_hidden_states": torch.randn(2, 7, 16),
        "timestep": torch.tensor([10, 500]),
    }  # fmt: skip


def ltx_video_with_padded_text():
    model = diffusers.LTXVideoTransformer3DModel(
        in_channels=4, out_channels=4, num_attention_heads=2, attention_head_dim=8, cross_attention_dim=16,
        num_layers=1, caption_channels=16,
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(2, 18, 4), "encoder_hidden_states": torch.randn(2, 7, 16),
        "timestep": torch.tensor([10, 500]), "encoder_attention_mask": torch.arange(7) < torch.tensor([[7], [3]]),
        "num_frames": 2, "height": 3, "width": 3,
    }  # fmt: skip


def output_and_gradients(model, inputs):
    model.zero_grad()
    out = model(**inputs).sample
    out.square().mean().backward()
    return out, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("build", [flux, wan, ltx_video_with_padded_text])
def test_a_model_matches_the_native_backend(build, device):
    model, inputs = build()
    model.to(device)
    inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    expected = output_and_gradients(model, inputs)
    model.set_attention_backend("attnhub")
    with attnhub.record() as decisions:
        torch.testing.assert_close(output_and_gradients(model, inputs), expected)
    assert len(decisions) == 2

    model.reset_attention_backend()
    with attnhub.record() as decisions:
        model(**inputs)
    assert not decisions


def test_a_model_compiles_whole():
    model, inputs = flux()
    expected = model(**inputs).sample
    model.set_attention_backend("attnhub")
    with attnhub.record() as decisions:
        torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(**inputs).sample, expected)
    assert len(decisions) == 2


@pytest.mark.parametrize(
    "keywords",
    [
        {"is_causal": True},
        {"scale": 0.7},
        {"attn_mask": torch.arange(9) < torch.tensor([[9], [4]])},
        {"attn_mask": torch.arange(54.0).view(6, 9).sin()},
        {"attn_mask": torch.arange(216.0).view(4, 6, 9).sin() > -0.5},
    ],
    ids=["top-left causal", "scale", "padding", "2-D bias", "3-D mask"],
)
def test_arguments_mean_what_they_do_natively(keywords):
    q, k, v = qkv(seq=6, keys=9, kv_heads=2)
    expected = dispatch_attention_fn(q, k, v, enable_gqa=True, **keywords)
    with attention_backend("attnhub"), attnhub.record() as decisions:
        torch.testing.assert_close(dispatch_attention_fn(q, k, v, enable_gqa=True, **keywords), expected)
    assert len(decisions) == 1


def test_dropout_arrives():
    q, k, v = qkv()
    with attention_backend("attnhub"):
        assert not torch.allclose(dispatch_attention_fn(q, k, v, dropout_p=0.5), dispatch_attention_fn(q, k, v))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"parallel_config": object()}, "context parallelism"),
        ({"attention_kwargs": {"return_lse": True}}, "return_lse"),
    ],
)
def test_what_cannot_be_honoured_raises(keywords, message):
    with attention_backend("attnhub"), pytest.raises(attnhub.UnsupportedError, match=message):
        dispatch_attention_fn(*qkv(), **keywords)


def test_a_model_whose_processors_take_no_backend_is_refused():
    model = diffusers.UNet2DModel(
        block_out_channels=(8,), down_block_types=("AttnDownBlock2D",), up_block_types=("AttnUpBlock2D",),
        norm_num_groups=2, layers_per_block=1,
    )  # fmt: skip
    with pytest.raises(attnhub.UnsupportedError, match="patch_sdpa"):
        model.set_attention_backend("attnhub")
    model.set_attention_backend("native")
    with attnhub.patch_sdpa(), attnhub.record() as decisions:
        model(torch.randn(1, 3, 4, 4), 1)
    assert decisions
