"""Small ragged, packed and paged calls, some with bad indices, for NVIDIA's memory checker:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 python -m tests.tools.sanitize triton-cuda

Without torch's caching every tensor is an allocation of its own, so that a stray access has nothing to land in.
"""

import contextlib
import sys

import torch

import attnhub
from attnhub.api.explain import function_for
from attnhub.conformance.case import Inputs
from attnhub.conformance.suite import CASES
from tests.support.long_cases import LONG_CASES

NAMES = (
    "more-queries", "everything", "every-windowed-feature", "value-dim", "packed-uneven-causal", "packed-deterministic",
    "images-80", "pages-of-24", "pages-alone", "decode-long-sinks", "cache-everything", "few-queries", "few-keys",
    "block-mask-cross", "padding-mask", "mixed-window", "latent-drafts", "fp8",
)  # fmt: skip


def run_with_bad_indices(backend):
    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device="cuda")

    q, k, v = (torch.randn(700, 2, 64, device="cuda").bfloat16().requires_grad_() for _ in range(3))
    cache = torch.randn(2, 256, 2, 64, device="cuda").bfloat16()
    for deterministic in False, True:
        for offsets in [0, 10, 700], [0, 900, 5000], [-70, 500, 20]:
            with contextlib.suppress(attnhub.UnsupportedError):
                given, keywords = ints(offsets), {"causal": True, "deterministic": deterministic, "backend": backend}
                attnhub.varlen_attention(q, k, v, given, given, 20, 20, **keywords).sum().backward()
    new = cache[:, :2].clone()
    for tokens in {}, {"k_new": new, "v_new": new}:
        with contextlib.suppress(attnhub.UnsupportedError):
            attnhub.kvcache_attention(
                new, cache, cache.clone(), cache_lengths=ints([300, 9000]), page_table=ints([[2, -1], [0, 1]]),
                finite_cache=True, backend=backend, **tokens,
            )  # fmt: skip
    torch.cuda.synchronize()
    print(backend, "bad indices ran", flush=True)


def main(backend, *names):
    run_with_bad_indices(backend)
    for name in names or NAMES:
        inputs = Inputs((LONG_CASES | CASES)[name], torch.device("cuda"))
        keywords = inputs.keywords | {"backend": backend, "return_lse": False}
        for x in inputs.q, keywords.get("bias"), keywords.get("sinks"):
            if x is not None:
                x.requires_grad_(inputs.case.call != "cache")
        try:
            out = function_for(keywords)(inputs.q, inputs.k, inputs.v, **keywords)
        except attnhub.UnsupportedError as refusal:
            assert refusal.__cause__ is None, refusal
            continue
        if out.requires_grad:
            out.backward(out.detach())
            with torch.no_grad():  # no LSE is needed, and none may be allocated
                function_for(keywords)(inputs.q, inputs.k, inputs.v, **keywords)
        torch.cuda.synchronize()
        print(backend, name, "ran", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
