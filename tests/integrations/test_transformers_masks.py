"""The mask function and the attention function by themselves, against transformers' own dense masks."""

import itertools
import operator
from functools import partial

import pytest
import torch

import attnhub
from tests.support.helpers import DEVICE, qkv

transformers = pytest.importorskip("transformers")

from transformers import masking_utils  # noqa: E402

from attnhub.integrations.transformers import handover  # noqa: E402
from attnhub.integrations.transformers.layers import attend  # noqa: E402
from attnhub.integrations.transformers.masks import make_mask  # noqa: E402

LAYER = torch.nn.Identity()


@pytest.fixture(autouse=True)
def registered():
    attnhub.register_transformers()
    torch.manual_seed(0)


def operands(seq_q, seq_k):
    return [x.transpose(1, 2) for x in qkv(seq=seq_q, keys=seq_k, heads=2, dim=8)]


def plain_attention(q, k, v, keep, bias=0):
    scores = (q @ k.mT * 8**-0.5 + bias).masked_fill(~keep, -torch.inf)
    return (scores.softmax(-1).nan_to_num() @ v).transpose(1, 2)


def every_other_key(batch, head, query, key):
    return key % 2 == 0


def mask_functions():
    """Each with whether it should be recognised."""
    causal, sliding = masking_utils.causal_mask_function, masking_utils.sliding_window_causal_mask_function
    blocks = masking_utils.blockwise_overlay(torch.tensor([[-1, 0, 0, 0, -1, -1, 1, 1, -1, -1, -1, -1]] * 2))
    return {
        "causal": (causal, True),
        "bidirectional": (masking_utils.bidirectional_mask_function, True),
        "sliding": (sliding(3), True),
        "two windows": (masking_utils.and_masks(sliding(2), sliding(4)), True),
        "radius": (masking_utils.sliding_window_bidirectional_mask_function(2), True),
        "chunks": (masking_utils.chunked_causal_mask_function(3, torch.tensor([0, 1])), False),
        "image blocks": (masking_utils.or_masks(causal, blocks), False),
        "and a stranger": (masking_utils.and_masks(sliding(3), every_other_key), False),
    }


@pytest.mark.parametrize(
    "name", ["causal", "bidirectional", "sliding", "two windows", "radius", "chunks", "image blocks", "and a stranger"]
)
def test_every_pattern_at_every_offset_hides_what_the_dense_mask_does(name):
    function, is_recognised = mask_functions()[name]
    assert (make_mask(2, 6, 6, mask_function=function).plan is not None) == is_recognised
    places = [(6, 6, 0, 0), (1, 6, 5, 0), (3, 5, 6, 4), (3, 8, 0, 0), (1, 8, 3, 0), (2, 8, 3, 0), (6, 4, 0, 0)]
    rows = [None, "111111111", "001111111", "111100000", "011011111", "000000000"]
    for (seq_q, seq_k, q_offset, kv_offset), row, on_device in itertools.product(places, rows, (False, True)):
        if on_device and q_offset + seq_q > kv_offset + seq_k:  # a static cache would have overflowed
            continue
        padding = row and torch.tensor([[bit == "1" for bit in row], [True] * 9])[:, : q_offset + seq_q]
        arguments = (2, seq_q, seq_k, torch.tensor(q_offset) if on_device else q_offset, kv_offset, function, padding)
        keep = masking_utils.sdpa_mask(*arguments, allow_is_causal_skip=False)
        q, k, v = operands(seq_q, seq_k)
        out, _ = attend(LAYER, q, k, v, make_mask(*arguments))
        torch.testing.assert_close(out, plain_attention(q, k, v, keep), msg=lambda text, at=arguments: f"{at}: {text}")


@pytest.fixture
def hands_over(monkeypatch):
    monkeypatch.setattr(handover, "_LARGE", 0)
    monkeypatch.setattr(handover, "_has_kernel", lambda device, dtype: True)


@pytest.mark.parametrize("name", ["chunks", "image blocks", "and a stranger"])
def test_a_function_that_is_handed_over_hides_what_the_dense_mask_does(hands_over, name):
    padded = torch.tensor([[0, 1, 1, 0, 1, 1, 1, 1, 1], [1] * 9]).bool()
    places = [(6, 6, 0, 0), (3, 5, 6, 4), (2, 8, torch.tensor(3), 0)]
    for (seq_q, seq_k, q_offset, kv_offset), padding in itertools.product(places, (None, padded)):
        padding = None if padding is None else padding[:, : q_offset + seq_q]
        arguments = 2, seq_q, seq_k, q_offset, kv_offset, mask_functions()[name][0], padding
        keep, (q, k, v) = masking_utils.sdpa_mask(*arguments, allow_is_causal_skip=False), operands(seq_q, seq_k)
        with attnhub.record() as decisions:
            out, _ = attend(LAYER, q, k, v, make_mask(*arguments))
        assert decisions[0].problem.block_mask
        torch.testing.assert_close(out, plain_attention(q, k, v, keep))


def test_the_tensor_returns_where_a_function_is_not_enough(hands_over):
    (q, k, v), even = operands(6, 6), (torch.arange(6) % 2 == 0).expand(6, 6)
    edited, ids = make_mask(2, 6, 6, mask_function=every_other_key), torch.arange(6) // 4
    edited[..., 1] = 0
    offsets = torch.tensor([0, 4, 6, 10, 12], dtype=torch.int32)
    for mask, keywords, keep in [
        (edited, {}, even | (torch.arange(6) == 1)),
        (make_mask(2, 6, 6, mask_function=lambda b, h, i, j: j.fmod(2) == 0), {}, even),
        (None, {"indices": torch.arange(3).expand(2, 6, 3)}, even & (torch.arange(6) < 3)),
        (None, {"cu_seq_lens_q": offsets}, even & (ids[:, None] == ids)),
    ]:
        mask = make_mask(2, 6, 6, mask_function=every_other_key) if mask is None else mask
        torch.testing.assert_close(attend(LAYER, q, k, v, mask, **keywords)[0], plain_attention(q, k, v, keep))


@pytest.mark.gpu
def test_a_large_mask_is_handed_over_unless_a_backend_is_named():
    function = masking_utils.chunked_causal_mask_function(3000, torch.tensor([5], device=DEVICE))
    large = partial(make_mask, 1, 8192, 8192, mask_function=function, dtype=torch.bfloat16, device=DEVICE)
    with attnhub.use_backend("sdpa"):
        named = large()
    assert named.blocks is None and torch.equal(large().blocks.to_dense(), named.dense())


def test_documents_with_a_bias_stay_apart():
    ids = torch.tensor([[0, 0, 1, 1, 1, 2], [0, 0, 0, 0, 1, 1]])
    function = masking_utils.packed_sequence_mask_function(ids)
    (q, k, v), bias = operands(6, 6), torch.randn(1, 2, 6, 6)
    out, _ = attend(LAYER, q, k, v, make_mask(2, 6, 6, mask_function=function), position_bias=bias)
    torch.testing.assert_close(out, plain_attention(q, k, v, ids[:, None, :, None] == ids[:, None, None], bias))


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask[:, :, 1:, :3],
        lambda mask: torch.ones(4) + mask,
        lambda mask: 1 - mask,
        lambda mask: mask == 0,
        lambda mask: mask.expand(-1, 3, -1, -1),
        lambda mask: mask.to(torch.float64),
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: torch.add(torch.ones(4), other=mask),
        lambda mask: torch.tensor([*mask.shape, mask.size(-1), mask.dim()]),
    ],
)
def test_the_mask_acts_as_the_tensor_of_eager_attention(use):
    arguments = {"batch_size": 2, "q_length": 4, "kv_length": 4, "attention_mask": torch.rand(2, 4) > 0.3}
    assert torch.equal(use(make_mask(**arguments)), use(masking_utils.eager_mask(**arguments)))


def test_an_edit_to_the_mask_takes_effect():
    mask, (q, k, v) = make_mask(2, 4, 4), operands(4, 4)
    mask[..., :2] = 0
    keep = torch.ones(4, 4, dtype=torch.bool).tril() | (torch.arange(4) < 2)
    torch.testing.assert_close(attend(LAYER, q, k, v, mask)[0], plain_attention(q, k, v, keep))


def test_moving_the_mask_does_not_build_it():
    mask = make_mask(2, 4, 4, attention_mask=torch.arange(4) >= torch.tensor([[0], [2]])).to("meta", non_blocking=True)
    assert mask.plan.padding.start.is_meta


def test_without_a_mask_the_keywords_and_the_layer_decide():
    (q, k, v), layer = operands(6, 6), torch.nn.Identity()
    layer.is_causal = True
    distance = torch.arange(6)[:, None] - torch.arange(6)
    for keywords, keep in [
        ({}, distance >= 0),
        ({"is_causal": False}, distance < 9),
        ({"sliding_window": 3}, (distance >= 0) & (distance < 3)),
        ({"sliding_window": (1, 2), "is_causal": False}, (distance >= -2) & (distance <= 1)),
    ]:
        torch.testing.assert_close(attend(layer, q, k, v, None, **keywords)[0], plain_attention(q, k, v, keep))


def test_positions_are_read_afresh_where_no_mask_marks_a_new_pass():
    (q, k, v), positions = operands(4, 4), torch.arange(4)[None]
    attend(LAYER, q, k, v, None, is_causal=True, position_ids=positions)
    positions.zero_()  # every token is now a document
    out, _ = attend(LAYER, q, k, v, None, is_causal=True, position_ids=positions)
    torch.testing.assert_close(out, v.transpose(1, 2))


def test_promoted_queries_and_keys_take_the_dtype_of_the_values():
    q, k, v = operands(4, 4)
    assert attend(LAYER, q, k, v.bfloat16(), None)[0].dtype == torch.bfloat16


@pytest.mark.parametrize("form", ["none", "lazy", "boolean", "additive"])
def test_sparse_indices_hide_the_other_keys_whatever_the_mask(form):
    q, k, v = operands(4, 4)
    causal = torch.ones(4, 4, dtype=torch.bool).tril()
    masks = {"none": None, "lazy": make_mask(2, 4, 4), "boolean": causal, "additive": causal.float().log()}
    indices = torch.tensor([[[0, -1], [1, 3], [0, 2], [1, 4]]] * 2, dtype=torch.int32)
    keep = torch.tensor([[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0]]).bool()
    out, _ = attend(LAYER, q, k, v, masks[form], indices=indices, is_causal=True)
    torch.testing.assert_close(out, plain_attention(q, k, v, keep))


@pytest.mark.parametrize("name", ["sinks", "block_indices"])
def test_a_keyword_that_would_be_dropped_is_refused(name):
    with pytest.raises(attnhub.UnsupportedError, match=f"passes {name}"):
        attend(LAYER, *operands(4, 4), make_mask(2, 4, 4), **{name: torch.zeros(2, 4, 1)})


def test_keys_that_the_mask_was_not_made_for_are_refused():
    with pytest.raises(attnhub.UnsupportedError, match="6 keys but a mask for 4"):
        attend(LAYER, *operands(4, 6), make_mask(2, 4, 4))


def test_ambiguous_calls_are_refused():
    with pytest.raises(attnhub.UnsupportedError, match="where the queries stand"):
        attend(LAYER, *operands(2, 4), None, is_causal=True)
    with pytest.raises(TypeError, match="int64"):
        attend(LAYER, *operands(4, 4), torch.ones(2, 1, 4, 4, dtype=torch.int64))


def test_asking_for_attention_weights_warns():
    with pytest.warns(UserWarning, match="no attention weights"):
        attend(LAYER, *operands(4, 4), None, output_attentions=True)


LOGIC = [operator.and_, operator.or_, operator.xor, operator.iand, operator.ior, operator.ixor]
LOGIC_NAMES = [f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("not", "and", "or", "xor")]


def refuses_logic():
    return pytest.raises(attnhub.UnsupportedError, match="treats its mask as boolean")


def test_inverting_a_mask_is_refused():
    with refuses_logic():
        operator.invert(make_mask(2, 4, 4))


@pytest.mark.parametrize("other", [True, torch.ones(4, dtype=torch.bool)], ids=["bool", "tensor"])
@pytest.mark.parametrize("combine", LOGIC)
def test_boolean_operators_are_refused_on_either_side_of_a_mask(combine, other):
    with refuses_logic():
        combine(make_mask(2, 4, 4), other)
    with refuses_logic():
        combine(other, make_mask(2, 4, 4))


@pytest.mark.parametrize("name", LOGIC_NAMES)
def test_boolean_functions_and_methods_of_a_mask_are_refused(name):
    mask = make_mask(2, 4, 4)
    others = () if name.endswith("not") else (torch.ones(4, dtype=torch.bool),)
    for use in (partial(getattr(torch, name), mask), getattr(mask, name), getattr(mask, name + "_")):
        with refuses_logic():
            use(*others)


def test_a_mask_cast_to_boolean_marks_the_hidden_keys_as_under_eager():
    assert torch.equal(make_mask(2, 4, 4).bool(), torch.ones(2, 1, 4, 4, dtype=torch.bool).triu(1))
