"""Preparing a mask from each kind of source."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import attnhub
from attnhub.functions.block_mask import BLOCK, HIDES, KEEPS
from tests.support.helpers import DEVICE, PORTABLE, qkv
from tests.support.random_functions import on_grid, random_mask

SHAPE = 2, 2, 150, 200


def causal(b, h, i, j):
    return j <= i


def blocks_of(dense):
    def any_in_block(x):
        return torch.nn.functional.max_pool2d(x.float(), BLOCK, ceil_mode=True).to(torch.uint8)

    return any_in_block(dense) * KEEPS | any_in_block(~dense) * HIDES


def assert_is(mask, dense):
    truth = blocks_of(dense)
    assert torch.equal(mask.to_dense(), dense)
    assert torch.equal(mask.blocks.expand_as(truth), truth)


@pytest.mark.parametrize("seed", range(12))
def test_a_function_and_its_tensor_give_exact_blocks(seed):
    function = random_mask(seed, SHAPE, DEVICE)
    dense = on_grid(function, SHAPE, DEVICE)
    assert_is(attnhub.block_mask(function, SHAPE, device=DEVICE), dense)
    assert_is(attnhub.block_mask(dense), dense)


@pytest.mark.skipif(not PORTABLE, reason="needs Triton")
@pytest.mark.parametrize(("seed", "shape"), [(0, SHAPE), (1, SHAPE), (5, SHAPE), (3, (1, 2, 520, 1100))])
def test_the_kernel_gives_exact_blocks(seed, shape):
    from attnhub.backends.functions.summary import summarize

    function = random_mask(seed, shape, DEVICE)
    mask = attnhub.block_mask(function, shape, device=DEVICE)
    mask.blocks.zero_()
    summarize(mask)
    assert_is(mask, on_grid(function, shape, DEVICE))


@pytest.mark.parametrize("size", [2, 48, 64, 100, 128])
def test_each_entry_of_a_tensor_stands_for_a_square(size):
    generator = torch.Generator().manual_seed(size)
    cells = (torch.rand(2, 1, -(-150 // size), -(-200 // size), generator=generator) < 0.6).to(DEVICE)
    dense = cells.repeat_interleave(size, 2).repeat_interleave(size, 3)
    assert_is(attnhub.block_mask(cells, block_size=size), dense)
    assert_is(attnhub.block_mask(cells, SHAPE, block_size=size), dense[:, :, :150, :200].expand(SHAPE))


@pytest.mark.parametrize("size", [16, 128, (64, 32)])
def test_a_mask_of_flex_attention_keeps_its_meaning(size):
    function = random_mask(1, SHAPE, DEVICE)
    mask = attnhub.block_mask(flex.create_block_mask(function, *SHAPE, DEVICE, size))
    dense = on_grid(function, SHAPE, DEVICE)
    assert torch.equal(mask.to_dense(), dense)
    assert torch.equal(mask.blocks | blocks_of(dense), mask.blocks)  # a block may only be called partial needlessly


def test_flex_attentions_lists_outrank_its_function():
    counts, indices = torch.tensor([[[1, 1]]], device=DEVICE).int(), torch.tensor([[[[0, 1], [1, 0]]]], device=DEVICE)
    listed = flex.BlockMask.from_kv_blocks(counts, indices.int(), BLOCK_SIZE=64, mask_mod=causal)
    expected = torch.block_diag(*[torch.ones(64, 64, device=DEVICE).tril()] * 2).bool()
    assert torch.equal(attnhub.block_mask(listed).to_dense()[0, 0], expected)


def test_flex_attentions_lists_for_one_head_do_not_serve_a_function_of_the_head():
    mask = flex.create_block_mask(lambda b, h, i, j: j <= i + 16 * h, None, None, 24, 24, DEVICE, 8)
    with pytest.raises(ValueError, match="reads h"):
        attnhub.flex_attention(*(x.transpose(1, 2) for x in qkv(device=DEVICE)), block_mask=mask)


def test_a_sliced_mask_of_flex_attention_needs_its_lengths_and_its_function():
    mask = flex.create_block_mask(causal, None, None, 24, 24, DEVICE, 8)[:, :, 1]
    with pytest.raises(ValueError, match="set its seq_lengths and its mask_mod"):
        attnhub.block_mask(mask)
    mask.seq_lengths, mask.mask_mod = (1, 24), lambda b, h, i, j: j <= i + 10
    assert attnhub.block_mask(mask).to_dense().flatten().tolist() == [True] * 11 + [False] * 13


def test_an_axis_that_the_function_ignores_is_stored_once():
    assert attnhub.block_mask(causal, (8, 32, 128, 256), device=DEVICE).blocks.shape == (1, 1, 2, 4)


def test_a_mask_stays_as_it_was_made():
    ids, dense = torch.arange(200, device=DEVICE) // 70, on_grid(causal, SHAPE, DEVICE).clone()
    masks = attnhub.block_mask(lambda b, h, i, j: ids[i] == ids[j], SHAPE), attnhub.block_mask(dense)
    before = [mask.to_dense() for mask in masks]
    ids.zero_(), dense.zero_()
    for mask, truth in zip(masks, before, strict=True):
        assert_is(mask, truth)


def test_a_mask_moves_with_what_it_reads():
    mask = attnhub.block_mask(torch.ones(1, 1, 1, 200, dtype=torch.bool), SHAPE)
    assert mask.to("cpu") is mask
    assert {(x.device.type, x.stride(2)) for x in mask.to("meta").function.tensors} == {("meta", 0)}
    assert mask.to("meta").blocks.is_meta


def test_a_mask_prints_its_density_and_its_blocks():
    mask = attnhub.block_mask(lambda b, h, i, j: j <= i + 64 * h, (1, 2, 128, 192), device=DEVICE)
    assert str(mask) == "BlockMask(shape=(1, 2, 128, 192), density=66.7%)\n++....\n##++.."
    assert mask.draw(head=1) == "##++..\n####++"


def test_a_long_mask_is_drawn_in_larger_squares():
    rows = attnhub.block_mask(torch.eye(40).bool()[None, None], block_size=64).draw().splitlines()
    assert rows == [".." * at + "++" + ".." * (19 - at) for at in range(20)]


def test_a_mask_plots_its_blocks():
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    assert attnhub.block_mask(causal, (1, 1, 100, 150), device=DEVICE).plot(axes=axes) is axes
    assert axes.images[0].get_array().tolist() == [[1, 0, 0], [2, 1, 0]]
    assert (axes.get_xlim(), axes.get_ylim()) == ((0, 150), (100, 0))


def test_preparing_holds_nothing_the_size_of_the_scores():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        mask = attnhub.block_mask(causal, (1, 1, 4096, 4096), device="cpu")
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 4096**2 / 4
    assert mask.density == 65 / 128


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((causal,), TypeError, "needs a shape"),
        ((causal, (8, 8)), TypeError, r"shape must be \(B, H, Sq, Sk\)"),
        ((causal, (1, 1, -8, 8)), ValueError, "each size in shape"),
        (("causal", SHAPE), TypeError, "source must be a mask function"),
        ((lambda b, h, i, j: i - j, SHAPE), TypeError, "must return a bool"),
        ((lambda b, h, i, j: j <= i and j > 3, SHAPE), ValueError, "branches on a tensor"),
        ((lambda b, h, i, j: torch.ones(9).bool()[j], SHAPE), ValueError, "axis of size 9 with j"),
        ((torch.ones(8, 8).bool(),), TypeError, "4-D"),
        ((torch.ones(1, 1, 8, 8),), TypeError, "boolean"),
        ((torch.ones(1, 1, 8, 8).bool(), SHAPE), ValueError, "each axis of source"),
    ],
)
def test_a_bad_source_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        attnhub.block_mask(*arguments)


@pytest.mark.parametrize(
    ("function", "shape", "message"),
    [
        (causal, (1, 1, 24, 32), r"made for the shape \(1, 1, 24, 32\)"),
        (causal, (3, 1, 24, 24), "made for the shape"),
        (lambda b, h, i, j: j <= i + h, (1, 1, 24, 24), "reads h, but block_mask was given H = 1"),
    ],
)
def test_a_mask_for_another_call_is_refused(function, shape, message):
    with pytest.raises(ValueError, match=message):
        attnhub.attention(*qkv(device=DEVICE), mask=attnhub.block_mask(function, shape, device=DEVICE))


def test_an_unprepared_function_is_refused():
    with pytest.raises(TypeError, match=r"attnhub\.block_mask"):
        attnhub.attention(*qkv(), mask=causal)
