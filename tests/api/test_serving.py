"""FP8 and latent caches, and trees of drafts. The conformance suite holds their results to the oracle."""

import io

import pytest
import torch

import attnhub
from attnhub.call.check_tensors import FLOAT8_DTYPES
from tests.support.helpers import DEVICE, HALF, on

E4M3 = torch.float8_e4m3fn


def codes(x):
    """The bytes of an FP8 tensor, with one code for every NaN."""
    return x.view(torch.uint8).int().masked_fill(x.float().isnan(), -1)


def random_cache(*shape, dtype=E4M3):
    return torch.randn(shape, device=DEVICE).to(dtype)


@on("fp8_cache", call="cache")
@pytest.mark.parametrize("stored", FLOAT8_DTYPES, ids=str)
class TestEveryCode:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
    def test_is_read_exactly(self, stored, dtype, backend):
        v = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(stored).view(1, 1, 4, 64)
        q, k = torch.zeros(v.shape, dtype=dtype, device=DEVICE), random_cache(*v.shape, dtype=stored)
        out = attnhub.kvcache_attention(q, k, v, cache_lengths=1, backend=backend)
        torch.testing.assert_close(out, v.to(dtype), rtol=0, atol=0, equal_nan=True)

    def test_is_written_as_torch_rounds_after_clamping(self, stored, backend):
        # Every eighth bfloat16 and its neighbours: all ties, subnormals, overflows, infinities and NaN.
        bits = torch.arange(0, 2**16, 8, device=DEVICE)[:, None] + torch.tensor([-1, 0, 1, 4], device=DEVICE)
        new = bits.short().view(torch.bfloat16).view(1, 32, 8, 128)
        k, v = (random_cache(*new.shape, dtype=stored) for _ in range(2))
        scale, largest = torch.linspace(0.3, 3, 8, device=DEVICE), torch.finfo(stored).max
        attnhub.kvcache_attention(
            new[:, :1], k, v, cache_lengths=0, k_new=new, v_new=new, v_scale=scale, backend=backend
        )
        for cache, divisor in (k, 1), (v, scale[:, None]):
            assert torch.equal(codes(cache), codes((new.float() / divisor).clamp(-largest, largest).to(stored)))


@on("fp8_cache", call="cache")
def test_keys_are_turned_before_they_are_quantised(backend):
    q, new = torch.randn(2, 2, 3, 2, 32, **HALF)
    angles, scale = torch.rand(8, 16, device=DEVICE), torch.tensor(0.5, device=DEVICE)
    keywords = {"cache_lengths": 0, "k_new": new, "v_new": new, "rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    wide, narrow = torch.zeros(2, 2, 8, 2, 32, **HALF), torch.zeros(2, 2, 8, 2, 32, device=DEVICE).to(E4M3)
    attnhub.kvcache_attention(q, *wide, backend=backend, **keywords)
    attnhub.kvcache_attention(q, *narrow, k_scale=scale, v_scale=scale, backend=backend, **keywords)
    assert torch.equal(narrow.float(), (wide.float() / scale).to(E4M3).float())


@pytest.mark.gpu
def test_fp8_finds_one_key_among_128k():
    k, v = random_cache(2, 1, 2**17, 1, 128)
    q, scale = k[:, 77_777, None].to(torch.bfloat16).expand(1, 1, 4, 128), torch.tensor(0.9, device=DEVICE)
    out = attnhub.kvcache_attention(q, k, v, cache_lengths=2**17, k_scale=scale, v_scale=scale)
    truth = attnhub.attention(q.double(), k.double() * scale, v.double() * scale, backend="sdpa-chunked")
    assert (out - truth).abs().max() < 2**-7 * truth.abs().max()


@on("latent_cache", "fp8_cache", call="cache")
@pytest.mark.parametrize("stored", [torch.bfloat16, E4M3], ids=str)
def test_a_latent_cache_needs_only_its_keys_and_one_scale(stored, backend):
    if backend == "triton-hopper" and stored == E4M3:
        pytest.skip("it takes no FP8 cache this wide")
    q, new = torch.randn(2, 1, 16, 576, **HALF), torch.randn(2, 1, 1, 576, **HALF)
    first = random_cache(2, 20, 1, 576, dtype=stored)
    second, scale = first.clone(), torch.tensor(0.3, device=DEVICE) if stored == E4M3 else None
    keywords = {"cache_lengths": 9, "k_new": new, "k_scale": scale, "backend": backend}
    short = attnhub.kvcache_attention(q, first, first[..., :512], **keywords)
    full = attnhub.kvcache_attention(
        q, second, second[..., :512], v_new=new[..., :512].clone(), v_scale=scale, **keywords
    )
    assert torch.equal(short, full) and torch.equal(first.float(), second.float())


@on("latent_cache", "fp8_cache", call="cache")
def test_a_latent_cache_may_get_its_head_axis_after_it_is_sliced(backend):
    q, new, stored = torch.randn(2, 1, 4, 48, **HALF), torch.randn(2, 1, 1, 48, **HALF), random_cache(2, 20, 48)
    keywords = {"cache_lengths": 9, "k_new": new, "k_scale": torch.tensor(0.3, device=DEVICE), "backend": backend}
    usual = stored.clone().unsqueeze(2)
    out = attnhub.kvcache_attention(q, stored.unsqueeze(2), stored[..., :32].unsqueeze(2), **keywords)
    assert torch.equal(out, attnhub.kvcache_attention(q, usual, usual[..., :32], **keywords))
    assert torch.equal(codes(stored), codes(usual[:, :, 0]))


def test_only_a_view_is_a_latent_cache():
    q, k, other = torch.empty(2, 1, 16, 576, device="meta").bfloat16(), *(
        torch.empty(2, 64, 1, 576, dtype=torch.bfloat16, device="meta") for _ in range(2)
    )  # fmt: skip
    routes = [
        attnhub.explain(q, k, v, cache_lengths=9, gpu=gpu).forward
        for gpu in ("h100", "mi300x")
        for v in (k[..., :512], k[..., 64:], other[..., :512])
    ]
    assert routes == ["triton-hopper", *["sdpa-chunked"] * 2, "triton-rocm", *["sdpa-chunked"] * 2]


@on("tree_mask", call="cache")
def test_each_node_of_a_tree_gets_what_its_own_path_would(backend):
    paths = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4], [5]]
    tree = torch.tensor([[node in path for node in range(6)] for path in paths], device=DEVICE)[None]
    (q, k, v), held = torch.randn(3, 2, 6, 2, 32, device=DEVICE), torch.randn(2, 2, 70, 2, 32, device=DEVICE)
    out = attnhub.kvcache_attention(
        q, *held.clone(), cache_lengths=61, k_new=k, v_new=v, tree_mask=tree, backend=backend
    )
    for node, path in enumerate(paths):
        alone = attnhub.kvcache_attention(
            q[:, [node]], *held.clone(), cache_lengths=61, k_new=k[:, path], v_new=v[:, path], backend="sdpa-chunked"
        )
        torch.testing.assert_close(out[:, [node]], alone)


def step_inputs():
    torch.manual_seed(0)
    q, new = torch.randn(2, 3, 4, 48, **HALF), torch.randn(2, 3, 1, 48, **HALF)
    lengths, scale = torch.tensor([5, 9], dtype=torch.int32, device=DEVICE), torch.rand(2, 1, device=DEVICE) + 0.5
    return q, random_cache(2, 16, 1, 48), new, lengths, scale, torch.rand(2, 3, 3, device=DEVICE) > 0.5


class Step(torch.nn.Module):
    def forward(self, q, cache, new, lengths, scale, tree):
        return attnhub.kvcache_attention(
            q, cache, cache[..., :32], cache_lengths=lengths, k_new=new, k_scale=scale, tree_mask=tree
        )


def exported():
    torch.export.save(torch.export.export(Step(), step_inputs()), file := io.BytesIO())
    return torch.export.load(file).module()


def graphed(*inputs):
    Step()(*step_inputs())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = Step()(*inputs)
    graph.replay()
    return out


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: torch.compile(Step(), fullgraph=True, backend="aot_eager"), id="compiled"),
        pytest.param(exported, id="exported"),
        pytest.param(lambda: torch.compile(Step(), fullgraph=True), id="inductor", marks=pytest.mark.gpu),
        pytest.param(lambda: graphed, id="graphed", marks=pytest.mark.gpu),
    ],
)
def test_a_step_with_all_three_can_be_traced(make):
    eager, traced = step_inputs(), step_inputs()
    assert torch.equal(make()(*traced), Step()(*eager))
    assert torch.equal(traced[1].float(), eager[1].float())


def test_a_scale_that_is_given_twice_stays_one_through_its_conversion():
    def step(q, cache, new, lengths, scale, tree):
        scale = scale.double()
        return attnhub.kvcache_attention(
            q, cache, cache[..., :32], cache_lengths=lengths, k_new=new, k_scale=scale, v_scale=scale, tree_mask=tree
        )

    for run in step, torch.compile(step, fullgraph=True, backend="eager"):
        assert torch.equal(run(*step_inputs()), Step()(*step_inputs()))


def test_an_append_under_vmap_is_refused_and_writes_nothing():
    q, *rest = step_inputs()
    with pytest.raises(NotImplementedError, match="cannot append k_new under vmap"):
        torch.vmap(lambda q: Step()(q, *rest))(q[None])
    assert torch.equal(codes(rest[0]), codes(step_inputs()[1]))


def test_under_autocast_q_and_the_new_tokens_take_its_dtype():
    q, cache, new, *rest = step_inputs()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = Step()(q.float(), cache, new.float(), *rest)
    assert torch.equal(out, Step()(*step_inputs()))


def test_the_check_mode_accepts_a_right_step(monkeypatch):
    monkeypatch.setenv("ATTNHUB_CHECK", "1")
    with attnhub.use_backend("triton"):
        assert Step()(*step_inputs()).isfinite().all()


def test_benchmark_applies_a_latent_caches_one_scale_to_its_values_too():
    q, cache, _, lengths, scale, _ = step_inputs()
    result = attnhub.benchmark(q, cache, cache[..., :32], cache_lengths=lengths, k_scale=scale, backend="sdpa-chunked")
    assert result.measurements[0].error < 2**-7


def test_benchmark_says_why_it_timed_nothing():
    q = torch.ones(1, 2, 1, 16, dtype=torch.float64)
    assert "does not support batch_invariant=True" in str(attnhub.benchmark(q, q, q, batch_invariant=True))


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape).to(dtype)


FP8 = {"k_cache": ones(2, 9, 2, 16, dtype=E4M3), "v_cache": ones(2, 9, 2, 16, dtype=E4M3)}
LATENT, NEW = ones(2, 9, 2, 16), {"k_new": ones(2, 3, 2, 16), "v_new": ones(2, 3, 2, 16)}
TREE, ROTARY = {"tree_mask": ones(2, 3, 3).bool()}, {"rotary_cos": ones(9, 4), "rotary_sin": ones(9, 4)}
MALFORMED = {
    "are for an FP8 cache": {"k_scale": ones()},
    "k_scale must be a tensor": FP8 | {"k_scale": 0.5},
    r"v_scale must broadcast to \(B, Hk\) = \(2, 2\)": FP8 | {"v_scale": ones(3)},
    "k_scale must broadcast": FP8 | {"k_scale": ones(1, 2, 2)},
    "k_cache and v_cache must share a dtype": FP8 | {"v_cache": ones(2, 9, 2, 16)},
    "k_cache must be .* float8_e5m2, but": {"k_cache": ones(2, 9, 2, 16, dtype=torch.float8_e5m2fnuz)},
    "k_new must have q's dtype": FP8 | NEW | {"k_new": ones(2, 3, 2, 16).half()},
    "unless v_cache is a view": {"v_cache": ones(2, 9, 2, 8), "k_new": NEW["k_new"]},
    "which are its values": {"k_cache": LATENT, "v_cache": LATENT[..., :8], "k_new": NEW["k_new"]} | ROTARY,
    "narrower than the keys.*v_scale is None": FP8 | {"v_cache": ones(2, 9, 2, 8, dtype=E4M3), "k_scale": ones()},
    "takes one scale": FP8 | {
        "v_cache": FP8["k_cache"][..., :8], "k_new": NEW["k_new"], "k_scale": ones(), "v_scale": 2 * ones()
    },
    "tree_mask must be boolean": {"tree_mask": ones(2, 3, 3)},
    "tree_mask must have shape": {"tree_mask": ones(3, 3).bool()},
    "with rotary_cos.*depth yourself": TREE | NEW | ROTARY,
    "with alibi_slopes": TREE | {"alibi_slopes": ones(4)},
    "with window": TREE | {"window": (4, 0)},
    "with cu_seqlens_q": TREE | {"q": ones(6, 4, 16), "cu_seqlens_q": torch.tensor([0, 3, 6])},
}  # fmt: skip


@pytest.mark.parametrize("words", MALFORMED)
def test_a_malformed_call_is_told_why(words):
    plain = {"q": ones(2, 3, 4, 16), "k_cache": ones(2, 9, 2, 16), "v_cache": ones(2, 9, 2, 16), "cache_lengths": 4}
    with pytest.raises((TypeError, ValueError), match=words):
        attnhub.kvcache_attention(**plain | MALFORMED[words])
