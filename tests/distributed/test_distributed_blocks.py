"""The parts of ring attention that need no second process: its blocks, and each backend's work on them."""

import itertools
import random
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from attnhub.conformance.oracle import reference
from attnhub.conformance.verdict import find_fault
from attnhub.distributed import ring_attention, ulysses_attention
from attnhub.distributed._blocks import Geometry
from attnhub.distributed._sharding import split
from tests.support.helpers import DEVICE, backends_with, on, only, qkv

ORDERS = ["contiguous", "zigzag", "striped"]
DOCUMENTS = [0, 41, 203, 272]
WINDOWS = list(itertools.product([None, 0, 1, 3, 7], repeat=2))


def window_mask(queries, keys, left, right):
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    return (ahead >= -(999 if left is None else left)) & (ahead <= (999 if right is None else right))


def packed_band(offsets_q, offsets_k, left, right):
    lengths = zip(*(torch.tensor(side).diff().tolist() for side in (offsets_q, offsets_k)), strict=True)
    return torch.block_diag(*(window_mask(queries, keys, left, right) for queries, keys in lengths))


def count_scores(geometry):
    """How often each rank computes each score: (ranks, Sq, Sk)."""
    order, size = geometry.order, geometry.size
    rows, columns = (split(torch.arange(size * n), size, order, 0) for n in (geometry.shard_q, geometry.shard_k))
    counts = torch.zeros(size, rows.numel(), columns.numel(), dtype=torch.int64)
    for query_rank, key_rank in itertools.product(range(size), repeat=2):
        for block in geometry.blocks(query_rank, key_rank):
            i, j = rows[query_rank][block.queries], columns[key_rank][block.keys]
            offsets = block.offsets or ((0, len(i)), (0, len(j)))
            assert [(side[0], side[-1]) for side in offsets] == [(0, len(i)), (0, len(j))]
            seen = packed_band(*offsets, block.left, block.right)
            assert block.offsets or (seen.any(0).all() and seen.any(1).all())
            assert min(block.left or 0, block.right or 0) >= 0
            counts[query_rank, i[:, None], j] += seen
    return counts


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("size", "shard_q", "shard_k"), [(1, 6, 6), (2, 6, 6), (3, 4, 4), (3, 2, 6), (2, 8, 2)])
def test_the_blocks_cover_each_visible_score_once(order, size, shard_q, shard_k):
    for left, right in WINDOWS:
        counts = count_scores(Geometry(order, size, shard_q, shard_k, left, right, False))
        assert torch.equal(counts.sum(0), window_mask(size * shard_q, size * shard_k, left, right).long())


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_the_blocks_of_packed_documents_cover_each_visible_score_once(order, size):
    generator = random.Random(size)
    for left, right in WINDOWS * 2:
        documents = (0, *sorted(generator.choices(range(8 * size + 1), k=generator.randrange(8))), 8 * size)
        counts = count_scores(Geometry(order, size, 8, 8, left, right, False, documents))
        assert torch.equal(counts.sum(0), packed_band(documents, documents, left, right).long())


def test_stripes_balance_causal_documents_in_every_step():
    documents = 0, 201, 230, 231, 300, 343, 400
    striped, zigzag = (Geometry(order, 4, 100, 100, None, 0, False, documents) for order in ("striped", "zigzag"))
    by_step = count_scores(striped).sum(1).view(4, 100, 4).sum(1)  # by query rank and key rank
    assert by_step.max() - by_step.min() <= 2 * 100  # a diagonal and an edge, of some 1,600 scores
    by_rank = count_scores(zigzag).sum((1, 2))
    assert by_rank.max() > 3 * by_rank.min()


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


def compare(attend, backend, documents=None):
    tensors = [x[0] if documents else x for x in qkv(2, 272, 2, 64, dtype=torch.float16, device=DEVICE)]
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), documents and torch.tensor(documents))
    d_out = torch.randn_like(tensors[0])

    def results(function, dtype):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in tensors]
        out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, d_out.to(dtype))

    got = results(partial(attend, order="zigzag", cu_seqlens=documents, causal=True, backend=backend), torch.float16)
    oracle = partial(reference, causal=True, **offsets)
    truth, plain = (results(lambda *x: oracle(*x)[0], dtype) for dtype in (torch.float64, torch.float16))
    for name, *compared in zip(("out", "dq", "dk", "dv"), got, truth, plain, strict=True):
        assert find_fault(name, *compared, torch.float16) is None


@pytest.mark.parametrize("backend", backends_with("causal", backward=True))
def test_each_backward_pass_gives_a_blocks_share_of_a_longer_row(one_rank, backend):
    """Zigzag on one rank makes three blocks, and two of them share their rows."""
    compare(ring_attention, only(backend))


@on("causal", call="packed", backward=True)
def test_each_packed_backward_pass_gives_a_blocks_share(one_rank, backend):
    """Each chunk makes a packed block, and the document that spans both makes a dense one too."""
    compare(ring_attention, backend, DOCUMENTS)


@pytest.mark.parametrize("documents", [None, DOCUMENTS], ids=["dense", "packed"])
def test_ulysses_on_the_device(one_rank, documents):
    compare(ulysses_attention, None, documents)


def test_no_second_derivative_passes_for_zero(one_rank):
    q, k, v = qkv(device=DEVICE, grad=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(ring_attention(q, k, v, order="zigzag").sum(), q, create_graph=True)
