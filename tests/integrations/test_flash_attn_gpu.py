"""attnhub.flash_attn against the real flash-attn 2, where that is installed.

The truth is attnhub's result in float64. flash-attn's error against it must be mere rounding, which shows that the two
mean the same, and attnhub's own error in half precision must be no more than a small multiple of flash-attn's.
"""

import importlib
import inspect

import pytest
import torch

import attnhub
from attnhub import flash_attn as ours
from attnhub.conformance.verdict import find_fault
from tests.support.helpers import ints

pytestmark = pytest.mark.gpu
DTYPE = torch.float16


@pytest.fixture(scope="module")
def real():
    pytest.importorskip("flash_attn.flash_attn_interface", exc_type=ImportError)
    return importlib.import_module("flash_attn")


def halves(*shape):
    return torch.randn(shape, device="cuda", dtype=DTYPE)


def evaluate(function, tensors, keywords, dtype):
    """The results of a call, then the caches after it or else the gradients."""
    is_cache = "k_cache" in tensors or "block_table" in keywords
    inputs = {name: x.to(dtype, copy=True).requires_grad_(not is_cache) for name, x in tensors.items()}
    results = function(**inputs, **keywords)
    found = dict(zip(("out", "lse"), [results] if torch.is_tensor(results) else results, strict=False))
    if is_cache:
        return found | {name: x for name, x in inputs.items() if name.endswith("_cache")}
    d_out = torch.randn(found["out"].shape, generator=torch.Generator().manual_seed(1)).to("cuda", DTYPE).to(dtype)
    gradients = torch.autograd.grad(found["out"], list(inputs.values()), d_out)
    found |= {f"d{name}": x for name, x in zip(inputs, gradients, strict=True)}
    return {name: x.detach() for name, x in found.items()}


def compare(real, name, tensors, **keywords):
    theirs, got = (evaluate(getattr(module, name), tensors, keywords, DTYPE) for module in (real, ours))
    with attnhub.use_backend("sdpa-chunked"):
        truth = evaluate(getattr(ours, name), tensors, keywords, torch.float64)
    assert {key: x.dtype for key, x in got.items()} == {key: x.dtype for key, x in theirs.items()}
    for key, x in truth.items():
        rounding = 4 * torch.finfo(DTYPE).eps * float(x[x.isfinite()].abs().max())
        torch.testing.assert_close(theirs[key].double(), x, atol=rounding, rtol=0, msg=lambda m, k=key: f"{k}: {m}")
        assert find_fault(key, got[key], x, theirs[key], DTYPE) is None


@pytest.mark.parametrize("name", [name for name in ours.__all__ if name.startswith("flash_attn_")])
def test_signatures(real, name):
    mine, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (ours, real))
    assert [(p.name, p.kind, p.default) for p in mine] == [(p.name, p.kind, p.default) for p in theirs]


def test_dense(real):
    tensors = {"q": halves(2, 200, 4, 64), "k": halves(2, 130, 2, 64), "v": halves(2, 130, 2, 64)}
    compare(real, "flash_attn_func", tensors, causal=True, return_attn_probs=True)  # 70 rows see no key
    slopes = torch.rand(4, device="cuda") / 8
    compare(
        real, "flash_attn_qkvpacked_func", {"qkv": halves(2, 150, 3, 4, 64)}, window_size=(40, 9), alibi_slopes=slopes
    )


def test_varlen(real):
    offsets = {
        "cu_seqlens_q": ints(0, 70, 71, 200, device="cuda"),
        "cu_seqlens_k": ints(0, 90, 300, 429, device="cuda"),
    }
    keywords = offsets | {"max_seqlen_q": 129, "max_seqlen_k": 210, "causal": True}
    q = halves(200, 4, 64)
    compare(real, "flash_attn_varlen_kvpacked_func", {"q": q, "kv": halves(429, 2, 2, 64)}, **keywords, softcap=5.0)
    pages = {"q": q, "k": halves(4, 256, 2, 64), "v": halves(4, 256, 2, 64)}
    compare(real, "flash_attn_varlen_func", pages, **keywords, block_table=ints([3], [0], [2], device="cuda"))


@pytest.mark.parametrize(
    ("queries", "new", "keywords"),
    [
        (1, 1, {"block_table": ([2], [0])}),
        (4, 4, {"cache_batch_idx": (2, 0)}),
        (4, 4, {"window_size": (999, -1)}),
        (3, 5, {"causal": True, "cache_leftpad": (7, 0), "rotary_interleaved": False}),
    ],
)
def test_cache(real, queries, new, keywords):
    angles = 3 * halves(256, 16)
    tensors = {
        "q": halves(2, queries, 4, 64), "k_cache": halves(3, 256, 2, 64), "v_cache": halves(3, 256, 2, 64),
        "k": halves(2, new, 2, 64), "v": halves(2, new, 2, 64), "rotary_cos": angles.cos(), "rotary_sin": angles.sin(),
    }  # fmt: skip
    keywords = keywords | {"cache_seqlens": (200, 31)}
    indices = {name: ints(*x, device="cuda") for name, x in keywords.items() if name.startswith(("cache", "block"))}
    compare(real, "flash_attn_with_kvcache", tensors, **keywords | indices, return_softmax_lse=True)


def test_bert_padding(real):
    theirs = pytest.importorskip("flash_attn.bert_padding")
    states, mask = halves(3, 9, 2, 8), torch.rand(3, 9, device="cuda") > 0.4
    lengths = torch.tensor([[2, 5] + [0] * 7, [9] + [0] * 8, [1, 1, 3] + [0] * 6], device="cuda")
    packed = theirs.unpad_input(states, mask)
    for name, arguments in (
        ("unpad_input", (states, mask)),
        ("unpad_input", (states, mask.int(), (~mask).int())),
        ("unpad_input_for_concatenated_sequences", (states, lengths)),
        ("pad_input", (*packed[:2], 3, 9)),
    ):
        got, expected = (getattr(module, name)(*arguments) for module in (ours.bert_padding, theirs))
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
