"""Calls on DTensors give what they give on whole tensors, and communicate only where a placement forces it."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.testing import assert_close

import attnhub
from tests.support.helpers import exhaustive_unless, ints, qkv


def mesh_of_ranks():
    """Four ranks make a square."""
    return init_device_mesh("cpu", (2,) * (dist.get_world_size() // 2))


def assert_like_whole(attend, attend_whole, mesh, placed):
    """`placed` pairs each tensor with its placements, of which a mesh with one axis takes the first."""
    whole = [x.detach().requires_grad_(x.is_floating_point()) for x, _ in placed]
    spread = [distribute_tensor(x, mesh, each[: mesh.ndim]) for x, (_, each) in zip(whole, placed, strict=True)]
    results, expected = attend(*spread), attend_whole(*whole)
    gathered = [x.full_tensor() for x in results]
    assert_close(gathered, list(expected))
    gradients = [
        torch.autograd.grad(sum(x.sin().sum() for x in found), [x for x in leaves if x.requires_grad])
        for found, leaves in ((gathered, spread), (expected, whole))
    ]
    assert_close([x.full_tensor() for x in gradients[0]], list(gradients[1]))
    return results[0].placements


def drop_in():
    mesh, operands = mesh_of_ranks(), [x.transpose(1, 2) for x in qkv(4, 6, 4, 8, dtype=torch.float64)]

    def ours(*operands):
        return (attnhub.scaled_dot_product_attention(*operands, is_causal=len(operands) == 3),)

    def theirs(*operands):
        return (torch_sdpa(*operands, is_causal=len(operands) == 3),)

    for placements in (Shard(0), Shard(1)), (Shard(1), Shard(1)), (Replicate(), Shard(0)):
        placed = [(x, placements) for x in operands]
        assert assert_like_whole(ours, theirs, mesh, placed) == placements[: mesh.ndim]
        assert_like_whole(ours, theirs, mesh, [*placed, (torch.ones(6, 6).tril().bool(), [Replicate()] * 2)])
        spread = [distribute_tensor(x, mesh, placements[: mesh.ndim]) for x in operands]
        with CommDebugMode() as communication:
            ours(*spread)
        assert communication.get_total_counts() == 0


@pytest.mark.parametrize("size", [2, exhaustive_unless(False, 4)])
def test_the_drop_in_takes_dtensors_as_torch_does(pools, size):
    pools[size].run(drop_in)


def compiled():
    def attend(q, k, v):
        return (attnhub.attention(q, k, v, causal=True),)

    placed = [(x, [Shard(2)]) for x in qkv(4, 6, 4, 8, dtype=torch.float64)]
    assert_like_whole(torch.compile(attend, fullgraph=True, backend="aot_eager"), attend, mesh_of_ranks(), placed)


@pytest.mark.exhaustive
def test_a_call_on_dtensors_compiles(pools):
    pools[2].run(compiled)


def features():
    mesh, copied = mesh_of_ranks(), [Replicate()] * 2

    def attend(q, k, v, bias, sinks, ends):
        return attnhub.attention(q, k, v, bias=bias, sinks=sinks, key_range=(None, ends), return_lse=True)

    # Uneven shards, ranks without a sequence or a head, groups that a shard would cut, and shards of the sequence.
    for batch, heads, kv_heads, placements, kept in [
        (3, 4, 2, (Shard(0), Shard(2)), (Shard(0), Shard(2))),
        (1, 3, 3, (Shard(2), Shard(0)), (Shard(2), Shard(0))),
        (2, 3, 1, (Shard(2), Shard(2)), (Shard(2), Shard(2))),
        (2, 1, 1, (Shard(2), Shard(0)), (Shard(2), Shard(0))),
        (2, 6, 3, (Shard(2), Shard(0)), (Replicate(), Shard(0))),
        (2, 4, 2, (Shard(2), Shard(2)), (Shard(2), Replicate())),
        (2, 4, 2, (Shard(1), Shard(2)), (Replicate(), Shard(2))),
    ]:
        operands = qkv(batch, 6, heads, 8, kv_heads=kv_heads, dtype=torch.float64)
        others = torch.randn(1, heads, 6, 6).double(), torch.randn(heads).double(), 6 - torch.arange(batch)
        placed = [*((x, placements) for x in operands), *((x, copied) for x in others)]
        assert assert_like_whole(attend, attend, mesh, placed) == kept[: mesh.ndim]

    def packed(q, k, v, offsets):
        return attnhub.varlen_attention(q, k, v, offsets, offsets, 4, 4, causal=True, return_lse=True)

    placed = [*((x[0], [Shard(1)] * 2) for x in qkv(1, 6, 4, 8, dtype=torch.float64)), (ints(0, 2, 6), copied)]
    assert assert_like_whole(packed, packed, mesh, placed) == (Shard(1),) * mesh.ndim


@pytest.mark.parametrize("size", [2, exhaustive_unless(False, 4)])
def test_every_tensor_follows_the_placements_of_the_query(pools, size):
    pools[size].run(features)


def refusals():
    mesh, whole = mesh_of_ranks(), torch.randn(4, 6, 2, 8)
    x, copies = distribute_tensor(whole, mesh, [Shard(0)]), distribute_tensor(whole, mesh, [Replicate()])
    with pytest.raises(TypeError, match="so v must be one too"):
        attnhub.attention(x, x, whole)
    with pytest.raises(ValueError, match="each axis of bias"):  # though each rank's part of it would broadcast
        attnhub.attention(x, x, x, bias=distribute_tensor(torch.randn(2, 1, 6, 6), mesh, [Shard(0)]))
    with pytest.raises(TypeError, match="score_mod"):
        attnhub.attention(x, x, x, score_mod=lambda score, b, h, i, j: score + b)
    with pytest.raises(attnhub.UnsupportedError, match="their own mask"):
        attnhub.attention(copies, copies, copies, dropout_p=0.5)
    assert attnhub.attention(x, x, x, dropout_p=0.5).placements == x.placements


def test_what_would_differ_from_the_whole_call_raises(pools):
    pools[2].run(refusals)
