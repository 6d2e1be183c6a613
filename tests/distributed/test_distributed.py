"""Ring and Ulysses attention on 2 and 4 gloo ranks, against the oracle on the whole sequence."""

import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attnhub
from attnhub.conformance.oracle import reference
from attnhub.conformance.verdict import find_fault
from attnhub.distributed import _agreement, _ring, gather_sequence, ring_attention, shard_sequence, ulysses_attention

METHODS = {"ring": ring_attention, "ulysses": ulysses_attention}
ORDERS = ["contiguous", "zigzag", "striped"]
DOCUMENTS = [0, 3, 3, 4, 11, 30, 32, 37, 40]  # one is empty, some miss a rank, and one spans several chunks
CASES = {
    "plain": {},
    "causal": {"causal": True},
    "gqa": {"causal": True, "kv_heads": 2, "scale": 0.5},
    "three-kv-heads": {"causal": True, "heads": 12, "kv_heads": 3, "dim_v": 4},
    "window": {"causal": True, "window": (7, 0), "kv_heads": 1},
    "two-sided-window": {"window": (3, 13), "softcap": 2.0},
    "more-keys": {"causal": True, "keys": 56},
    "fewer-keys": {"causal": True, "keys": 16},
    "sinks": {"causal": True, "window": (9, 0), "keys": 24, "sinks": True},
    "padding": {"key_range": (torch.tensor([0, 11]), torch.tensor([17, 39]))},
    "causal-padding": {"causal": True, "key_range": (torch.tensor([13, 40]), None)},
    "bfloat16": {"causal": True, "kv_heads": 2, "dtype": torch.bfloat16},
    "no-queries": {"causal": True, "queries": 0},
    "no-keys": {"keys": 0},
    "packed": {"documents": DOCUMENTS, "dim_v": 4},
    "packed-causal": {"documents": DOCUMENTS, "causal": True, "kv_heads": 2, "scale": 0.5},
    "packed-window": {"documents": DOCUMENTS, "causal": True, "window": (5, 0), "kv_heads": 1, "sinks": True},
    "packed-two-sided-window": {"documents": DOCUMENTS, "window": (2, 6), "softcap": 2.0},
    "packed-bfloat16": {"documents": DOCUMENTS, "causal": True, "dtype": torch.bfloat16},
    "packed-nothing": {"documents": [0], "queries": 0, "keys": 0},
}


def compare(
    attend, order, group=None, queries=40, keys=40, heads=4, kv_heads=4, dim_v=8, dtype=torch.float64, sinks=False,
    documents=None, **keywords,
):  # fmt: skip
    shapes = (queries, heads, 8), (keys, kv_heads, 8), (keys, kv_heads, dim_v), (queries, heads, dim_v)
    *whole, d_out = (torch.randn(shape if documents else (2, *shape), dtype=dtype) for shape in shapes)
    offsets, sharding = documents and torch.tensor(documents), {"order": order, "dim": -3}
    logits = [torch.randn(heads, dtype=dtype)] if sinks else []

    def results(function, tensors, d_out):
        leaves = [x.to(d_out.dtype, copy=True).requires_grad_() for x in (*tensors, *logits)]
        out = function(*leaves[:3], sinks=leaves[3] if sinks else None, **keywords)
        return [out.detach(), *torch.autograd.grad(out, leaves, d_out, materialize_grads=True)]

    def oracle(*tensors, **rest):
        out = reference(*tensors, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **rest)[0]
        return out if out.requires_grad else out.requires_grad_()  # with no documents it is a constant

    *shards, d_shard = (shard_sequence(x, group, **sharding) for x in (*whole, d_out))
    local = results(partial(attend, group=group, order=order, cu_seqlens=offsets), shards, d_shard)
    assert local[0].is_contiguous() and local[0].dtype == dtype
    got = [gather_sequence(x, group, **sharding) for x in local[:4]] + local[4:]
    if sinks:
        dist.all_reduce(got[4])
    truth, plain = (results(oracle, whole, x) for x in (d_out.double(), d_out))
    for name, *compared in zip(("out", "dq", "dk", "dv", "dsinks"), got, truth, plain, strict=False):
        assert not (fault := find_fault(name, *compared, dtype)), fault


def run_case(method, order, case):
    compare(METHODS[method], order, **CASES[case])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("method", METHODS)
def test_against_one_process(ranks, method, order, case):
    ranks.run(run_case, method, order, case)


def run_with_alibi():
    for shape in (4,), (2, 4):
        compare(ulysses_attention, "zigzag", causal=True, alibi_slopes=torch.rand(shape))
    for shape in (4,), (len(DOCUMENTS) - 1, 4):
        compare(ulysses_attention, "striped", documents=DOCUMENTS, alibi_slopes=torch.rand(shape))


def test_ulysses_takes_alibi(ranks):
    ranks.run(run_with_alibi)


def run_on_meshes():
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("cp", "dp"))
    torch.manual_seed(mesh["dp"].get_local_rank())  # each ring has data of its own, and ranks that are not adjacent
    for attend in METHODS.values():
        for group in mesh["cp"], mesh.get_group("cp"):
            compare(attend, "zigzag", group, causal=True, kv_heads=2)
    with pytest.raises(ValueError, match="1-D mesh"):
        shard_sequence(torch.ones(1, 8), mesh, order="zigzag")


def test_a_mesh_or_a_subgroup(ranks):
    ranks.run(run_on_meshes)


def run_sharding():
    rank, size = dist.get_rank(), dist.get_world_size()
    positions = torch.arange(4 * size)
    assert shard_sequence(positions, order="contiguous", dim=0).tolist() == list(range(4 * rank, 4 * rank + 4))
    last = 4 * size - 2 * rank
    assert shard_sequence(positions, order="zigzag", dim=-1).tolist() == [2 * rank, 2 * rank + 1, last - 2, last - 1]
    assert shard_sequence(positions, order="striped", dim=0).tolist() == list(range(rank, 4 * size, size))
    for order in ORDERS:
        for x in positions[None], positions[None] % 3 == 0:
            assert torch.equal(gather_sequence(shard_sequence(x, order=order), order=order), x)
        whole = torch.randn(2, 3, 4 * size)
        shard = shard_sequence(whole, order=order, dim=2).requires_grad_()
        gathered = gather_sequence(shard, order=order, dim=-1)
        gathered.backward(whole * (rank + 1))
        assert_close((gathered, shard.grad), (whole, shard * sum(range(size + 1))))
    with pytest.raises(ValueError, match=f"needs a multiple of {2 * size}"):
        shard_sequence(torch.ones(1, 3 * size), order="zigzag")


def test_sharding_and_gathering(ranks):
    ranks.run(run_sharding)


def run_disagreements(method):
    attend, is_odd_one = METHODS[method], dist.get_rank() == 1
    x = torch.randn(1, 8, 4, 8)
    usual = {"q": x, "k": x, "v": x, "order": "zigzag"}
    for change, error, message in (
        (
            dict.fromkeys("qkv", x[:, :6]),
            ValueError,
            r"shape of q, but rank 0 has \(1, 8, 4, 8\) and rank 1 has \(1, 6,",
        ),
        (dict.fromkeys("kv", x[:, :, :2]), ValueError, "agree on the shape of k"),
        (dict.fromkeys("qkv", x.double()), ValueError, "agree on the dtype"),
        ({"causal": True}, ValueError, "agree on causal"),
        ({"order": "contiguous"}, ValueError, "agree on order"),
        ({"k": x.clone().requires_grad_()}, ValueError, "need gradients"),
        ({"q": x[0]}, ValueError, "q must be 4-D"),
        ({"q": x[:, :7]}, ValueError, "two equal chunks"),
        ({"q": None}, TypeError, "q must be a tensor"),
        ({"backend": "fa3"}, attnhub.UnsupportedError, "no backend allowed by 'fa3'"),
    ):
        with pytest.raises(error, match=message):
            attend(**usual | (change if is_odd_one else {}))
    with pytest.raises(ValueError, match="agree on the function"):
        gather_sequence(x, order="zigzag") if is_odd_one else attend(**usual)
    with pytest.raises(ValueError, match="agree on the shape of x"):
        gather_sequence(x[:, :4] if is_odd_one else x, order="zigzag")
    with pytest.raises(ValueError, match="must divide the 3 heads"):
        ulysses_attention(*[x[:, :, :3]] * 3, order="zigzag")
    compare(attend, "zigzag", causal=True)  # the group is still in step


@pytest.mark.parametrize("method", METHODS)
def test_ranks_that_disagree_all_raise(ranks, method):
    ranks.run(run_disagreements, method)


def run_with_bad_offsets(method):
    attend, total, x = METHODS[method], 64 * dist.get_world_size(), torch.randn(64, 4, 8)
    usual = {"q": x, "k": x, "v": x, "order": "striped", "cu_seqlens": [*range(60), total]}
    for change, error, message in (
        ([0, 5, total], ValueError, rf"agree on cu_seqlens, but rank 0 has 61 offsets .* rank 1 has \[0, 5, {total}\]"),
        ([*range(59), 60, total], ValueError, "agree on cu_seqlens"),
        ([0, 5, 64], ValueError, f"from 0 to {total}, .* but runs from 0 to 64"),  # those of a shard
        ([2, total], ValueError, f"runs from 2 to {total}"),
        ([], ValueError, "is empty"),
        ([0, 9, 5, total], ValueError, "never fall, but goes from 9 to 5"),
        (torch.tensor([0.0, total]), TypeError, "each entry of cu_seqlens must be an int"),
        (torch.tensor([[0, total]]), TypeError, "each entry of cu_seqlens must be an int"),
        (total, TypeError, "must be a list or a 1-D tensor"),
        (torch.tensor([0, total], device="meta"), ValueError, "Keep it on the CPU"),
        ({"key_range": (None, torch.tensor([5]))}, ValueError, "key_range does not go with cu_seqlens"),
        (dict.fromkeys("kv", x[:32]), ValueError, "have 64 and 32 tokens"),
        (dict.fromkeys("qkv", x[None]), ValueError, "q must be 3-D"),
        (dict.fromkeys("qkv", x[None]) | {"cu_seqlens": None}, ValueError, "agree on the shape of q"),
        ({"backend": "fa3"}, attnhub.UnsupportedError, "no backend allowed by 'fa3'"),
    ):
        odd = change if isinstance(change, dict) else {"cu_seqlens": change}
        with pytest.raises(error, match=message):
            attend(**usual | (odd if dist.get_rank() == 1 else {}))
    compare(attend, "striped", **CASES["packed-causal"])  # the group is still in step


@pytest.mark.parametrize("method", METHODS)
def test_bad_offsets_on_one_rank_raise_on_all(ranks, method):
    ranks.run(run_with_bad_offsets, method)


def run_with_values_that_differ(method):
    attend, rank, x = METHODS[method], dist.get_rank(), torch.randn(1, 8, 4, 8)
    odd = torch.tensor([float(rank == 1), 0, 0, 0])
    cases = {"sinks": {"sinks": odd}, "the end of key_range": {"key_range": (None, torch.tensor([5 + rank]))}}
    cases |= {"alibi_slopes": {"alibi_slopes": odd}} if method == "ulysses" else {}
    for name, keywords in cases.items():
        with pytest.raises(ValueError, match=f"all ranks must agree on {name}"):
            attend(x, x, x, order="zigzag", **keywords)
        with mock.patch.object(_agreement, "_may_read", return_value=False):  # as on a GPU
            assert attend(x, x, x, order="zigzag", **keywords).isnan().all()
    with mock.patch.object(_agreement, "_may_read", return_value=False):
        compare(attend, "zigzag", **CASES["padding"], sinks=True)


@pytest.mark.parametrize("method", METHODS)
def test_values_that_differ_between_ranks_give_no_finite_result(ranks, method):
    ranks.run(run_with_values_that_differ, method)


def run_with_small_shares(method):
    """dv is 256 and a 1 from each other chunk and head. In bfloat16, 256 + 1 is 256."""
    size = dist.get_world_size()
    d_out = torch.ones(1, 2 * size, size, 8, dtype=torch.bfloat16)
    d_out[0, 0, 0] = 256
    if method == "ring":  # its shares are by chunk, and those of Ulysses by head
        d_out[:, :, 1:] = 0
    else:
        d_out[:, 1:] = 0
    q, d_shard = (shard_sequence(x, order="zigzag") for x in (torch.zeros_like(d_out), d_out))
    v = q[:, :, :1].clone().requires_grad_()
    METHODS[method](q, v.detach(), v, order="zigzag", key_range=(None, torch.tensor([1]))).backward(d_shard)
    dv = gather_sequence(v.grad, order="zigzag")[0, 0, 0]
    assert torch.equal(dv, d_out.float().sum((0, 1, 2)).bfloat16())


@pytest.mark.parametrize("method", METHODS)
def test_gradients_are_summed_in_float32(ranks, method):
    ranks.run(run_with_small_shares, method)


def run_with_dtensors():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh, x, offsets = init_device_mesh("cpu", (dist.get_world_size(),)), torch.randn(4, 8, 4, 8), torch.tensor([0, 8])

    def spread(x, placement=None):
        return distribute_tensor(x, mesh, [placement or Replicate()])

    sharded = spread(x, Shard(2))
    calls = [
        ("v", lambda: attnhub.attention(x, x, sharded)),
        ("sinks", lambda: attnhub.attention(x, x, x, sinks=torch.nn.Parameter(spread(torch.ones(4))))),
        ("mask", lambda: attnhub.attention(x, x, x, mask=spread(torch.ones(1, 1, 8, 8, dtype=torch.bool)))),
        ("cu_seqlens_k", lambda: attnhub.varlen_attention(*x[:3], offsets, spread(offsets), 8, 8)),
        ("k_cache", lambda: attnhub.kvcache_attention(x, sharded, sharded, cache_lengths=8)),
        ("q", lambda: ring_attention(sharded, sharded, sharded, order="zigzag")),
        ("k", lambda: ulysses_attention(x, sharded, x, order="zigzag")),
        ("x", lambda: shard_sequence(sharded, order="zigzag")),
    ]
    for name, call in calls:
        with pytest.raises(TypeError, match=rf"^{name} is a DTensor, .*to_local\(\)"):
            call()
    out, lse = attnhub.attention(x, x, x, return_lse=True)
    merged = attnhub.merge([spread(out, Shard(0))] * 2, [spread(lse, Shard(0))] * 2)[0]
    assert_close(merged.full_tensor(), out)


def test_a_dtensor_that_is_not_taken_gets_one_error_that_names_it(ranks):
    ranks.run(run_with_dtensors)


def run_with_a_checkpoint_and_mixed_backends(method):
    def attend(*arguments, **keywords):
        backend = "sdpa-chunked" if dist.get_rank() else "sdpa-cpu"
        return checkpoint(METHODS[method], *arguments, **keywords, backend=backend, use_reentrant=False)

    compare(attend, "zigzag", causal=True, kv_heads=2)
    compare(attend, "striped", **CASES["packed-causal"])


@pytest.mark.parametrize("method", METHODS)
def test_a_checkpoint_and_a_backend_per_rank(ranks, method):
    ranks.run(run_with_a_checkpoint_and_mixed_backends, method)


def run_and_count_scores(order):
    q = torch.randn(1, 16, 1, 8, requires_grad=True)
    with attnhub.record() as decisions:
        ring_attention(q, q, q, order=order, causal=True)
    assert {(d.forward, d.backward) for d in decisions} == {("sdpa-cpu", "sdpa-cpu")}  # it takes no LSE gradient
    problems = [decision.problem for decision in decisions]
    return sum(p.seq_q * (p.seq_q + 1) // 2 if p.right == 0 else p.seq_q * p.seq_k for p in problems)


def test_zigzag_balances_causal_work_on_the_fused_kernel(ranks):
    triangle = 16 * ranks.size * (16 * ranks.size + 1) // 2
    assert ranks.run(run_and_count_scores, "zigzag") == [triangle // ranks.size] * ranks.size
    uneven = ranks.run(run_and_count_scores, "contiguous")
    assert sum(uneven) == triangle and uneven[-1] > 2 * uneven[0]


def run_and_record_packed_calls():
    q = torch.randn(32, 1, 8, requires_grad=True)
    documents = [0, 13, 24, 41, 32 * dist.get_world_size()]
    with attnhub.record() as decisions:
        ring_attention(q, q, q, order="striped", cu_seqlens=documents, causal=True)
    return [(d.problem.call, d.problem.equal_lengths) for d in decisions]


def test_a_striped_step_is_one_packed_call_and_the_first_has_equal_lengths(ranks):
    for first, *rest in ranks.run(run_and_record_packed_calls):
        assert first == ("packed", True) and [call for call, _ in rest] == ["packed"] * (ranks.size - 1)


def run_and_trace_the_ring():
    """The order of events, and the most received tensors that were alive at any kernel."""
    events, received, alive = [], [], [0]

    class Traced(_ring.Handover):
        def __init__(self, tensors, ranks, first_tag=0):
            super().__init__(tensors, ranks, first_tag)
            self.letter = "g" if first_tag else "k"
            events.append(self.letter)
            received.extend(map(weakref.ref, self._received))

        def wait(self):
            events.append(self.letter.upper())
            return super().wait()

    def traced(function):
        def run(*arguments):
            events.append(".")
            alive.append(sum(x() is not None for x in received))
            return function(*arguments)

        return run

    q = torch.randn(1, 8, 2, 8, requires_grad=True)
    kernels = {name: traced(getattr(_ring.Plan, name)) for name in ("forward", "backward")}
    with mock.patch.object(_ring, "Handover", Traced), mock.patch.multiple(_ring.Plan, **kernels):
        out = ring_attention(q, q, q, order="contiguous")
        assert all(x() is None for x in received)
        events.append(" ")
        out.sum().backward()
    return "".join(events), max(alive)


def test_transfers_overlap_the_kernels_and_are_not_kept(ranks):
    """k and g start a transfer of keys or gradients, K and G wait for it, and a dot is a kernel."""
    expected = {2: "k.K. k.gK.GgG", 4: "k.Kk.Kk.K. k.gKk.GgKk.GgK.GgG"}[ranks.size]
    for events, alive in ranks.run(run_and_trace_the_ring):
        assert events == expected
        assert alive <= 8  # two pairs of keys and values, and two of their gradients
