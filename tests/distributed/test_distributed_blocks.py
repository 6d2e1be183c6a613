"""The parts of ring attention that need no second process: its blocks, and each backend's work on them."""

import itertools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from attnhub.conformance.oracle import reference
from attnhub.conformance.verdict import find_fault
from attnhub.distributed import ring_attention, ulysses_attention
from attnhub.distributed._blocks import Geometry
from attnhub.distributed._sharding import split
from tests.support.helpers import DEVICE, backends_with, only, qkv


def band(queries, keys, left, right):
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    return (ahead >= -(99 if left is None else left)) & (ahead <= (99 if right is None else right))


@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
@pytest.mark.parametrize(("size", "shard_q", "shard_k"), [(1, 6, 6), (2, 6, 6), (3, 4, 4), (3, 2, 6), (2, 8, 2)])
def test_the_blocks_cover_each_visible_score_once(order, size, shard_q, shard_k):
    rows, columns = (split(torch.arange(size * shard), size, order, 0) for shard in (shard_q, shard_k))
    for left, right in itertools.product([None, 0, 1, 3, 7], repeat=2):
        geometry, covered = Geometry(order, size, shard_q, shard_k, left, right, False), 0
        for query_rank, key_rank in itertools.product(range(size), repeat=2):
            for block in geometry.blocks(query_rank, key_rank):
                i, j = rows[query_rank][block.queries], columns[key_rank][block.keys]
                seen = band(len(i), len(j), block.left, block.right)
                assert seen.any(0).all() and seen.any(1).all() and min(block.left or 0, block.right or 0) >= 0
                blank = torch.zeros(rows.numel(), columns.numel(), dtype=torch.int64)
                covered = covered + blank.index_put_((i[:, None], j), seen.long())
        assert torch.equal(covered, band(rows.numel(), columns.numel(), left, right).long())


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        store = (tmp_path_factory.mktemp("rank") / "store").as_uri()
        kind = "nccl" if DEVICE.type == "cuda" else "gloo"
        dist.init_process_group(kind, init_method=store, rank=0, world_size=1, timeout=timedelta(seconds=60))
        yield
        dist.destroy_process_group()


def compare(attend, backend):
    tensors = qkv(2, 272, 2, 64, dtype=torch.float16, device=DEVICE)
    d_out = torch.randn_like(tensors[0])

    def results(function, dtype):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in tensors]
        out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, d_out.to(dtype))

    got = results(lambda *x: attend(*x, order="zigzag", causal=True, backend=backend), torch.float16)
    truth, plain = (results(lambda *x: reference(*x, causal=True)[0], t) for t in (torch.float64, torch.float16))
    for name, *compared in zip(("out", "dq", "dk", "dv"), got, truth, plain, strict=True):
        assert find_fault(name, *compared, torch.float16) is None


@pytest.mark.parametrize("backend", backends_with("causal", backward=True))
def test_each_backward_pass_gives_a_blocks_share_of_a_longer_row(one_rank, backend):
    """Zigzag on one rank makes three blocks, and two of them share their rows."""
    compare(ring_attention, only(backend))


def test_ulysses_on_the_device(one_rank):
    compare(ulysses_attention, None)


def test_no_second_derivative_passes_for_zero(one_rank):
    q, k, v = qkv(device=DEVICE, grad=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(ring_attention(q, k, v, order="zigzag").sum(), q, create_graph=True)
