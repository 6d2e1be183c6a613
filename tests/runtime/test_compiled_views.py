"""A compiled append writes to the right part of a pool, however its caches are cut from that."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnhub
from tests.support.helpers import DEVICE, exhaustive_unless

# What the compiled function gets of a pool and a layer, the caches that it takes from that, and its graphs in Inductor.
LAYOUTS = {
    "halves": (lambda pool, at: (pool[at, 0], pool[at, 1]), lambda k, v: (k, v), 1),
    "interleaved": (lambda pool, at: (pool[at, :, 0], pool[at, :, 1]), lambda k, v: (k, v), 2),
    "latent": (lambda pool, at: (pool[at, 0], pool[at, 0, ..., :8]), lambda k, v: (k, v), 2),
    "interleaved-inside": (lambda pool, at: (pool[at],), lambda layer: (layer[:, 0], layer[:, 1]), 1),
    "latent-inside": (lambda pool, at: (pool[at, 0],), lambda k: (k, k[..., :8]), 1),
    "layer-inside": (lambda pool, at: (pool,), lambda pool: (pool[1, 0], pool[1, 1]), 1),
}
IN_INDUCTOR = {("halves", False), ("interleaved", False), ("latent-inside", False), ("layer-inside", True)}
CASES = [
    exhaustive_unless(backend != "inductor" or (layout, dynamic) in IN_INDUCTOR, layout, backend, dynamic)
    for layout in LAYOUTS
    for backend in ("aot_eager", "inductor")
    for dynamic in (False, True)
]


@pytest.mark.parametrize(("layout", "backend", "dynamic"), CASES)
def test_each_layer_appends_to_its_own_cache(layout, backend, dynamic):
    arguments_of, caches_of, graphs = LAYOUTS[layout]

    def step(q, new, *arguments):
        k, v = caches_of(*arguments)
        return attnhub.kvcache_attention(q, k, v, cache_lengths=3, k_new=new, v_new=new[..., : v.shape[-1]])

    torch.compiler.reset()
    counts = torch._dynamo.utils.counters["stats"]
    before, compiled = counts["unique_graphs"], torch.compile(step, backend=backend, fullgraph=True, dynamic=dynamic)
    (q, new), pool = torch.randn(2, 2, 1, 2, 16, device=DEVICE), torch.randn(3, 2, 2, 8, 2, 16, device=DEVICE)
    expected = pool.clone()
    for at in 1, 2:
        assert torch.equal(compiled(q, new, *arguments_of(pool, at)), step(q, new, *arguments_of(expected, at)))
    assert torch.equal(pool, expected)
    assert backend != "inductor" or counts["unique_graphs"] - before == graphs


def test_an_append_inside_a_checkpoint_is_guarded_too():
    def step(q, layer):
        return attnhub.kvcache_attention(q, layer[:, 0], layer[:, 1], cache_lengths=3, k_new=q, v_new=q)

    compiled = torch.compile(lambda *x: checkpoint(step, *x, use_reentrant=False), backend="aot_eager", fullgraph=True)
    q, pool = torch.randn(2, 1, 2, 16), torch.randn(2, 2, 2, 8, 2, 16)
    expected = pool.clone()
    with torch.no_grad():
        for layer, other in zip(pool, expected, strict=True):
            assert torch.equal(compiled(q, layer), step(q, other))
    assert torch.equal(pool, expected)
