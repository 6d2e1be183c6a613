"""Small ragged, packed and paged calls on our kernels, for NVIDIA's memory checker:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 python -m tests.sanitize triton-cuda

Without torch's caching every tensor is an allocation of its own, so that a stray access has nothing to land in.
"""

import sys

import torch

import attnhub
from attnhub._inspection import function_for
from attnhub.conformance.case import Inputs
from attnhub.conformance.suite import CASES
from tests.test_long_sequences import LONG_CASES

NAMES = (
    "more-queries", "everything", "every-banded-feature", "value-dim", "packed-uneven-causal", "packed-deterministic",
    "images-80", "pages-of-24", "pages-alone", "decode-long-sinks", "cache-everything",
)  # fmt: skip


def main(backend, *names):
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
