"""Print the error of `sage` on the real activations in tests/data/smollm2.pt, for docs/backends.md.

Without a GPU it runs SageAttention 1 in Triton's interpreter.

    python -m tests.tools.int8_error
"""

import os

import pytest
import torch

import attnhub
from attnhub.conformance.oracle import reference
from attnhub.registry.probing import installed
from attnhub.registry.targets import resolve
from tests.tools.capture_activations import FILE


def error_of(backend, device):
    """The norm of the output's error, as a share of the true output's."""
    q, k, v = map(torch.load(FILE, map_location=device, weights_only=True).get, "qkv")
    truth = reference(q.double(), k.double(), v.double(), causal=True)[0]
    out = attnhub.attention(q, k, v, causal=True, allow_int8=True, backend=backend)
    return float((out - truth).norm() / truth.norm())


def main():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        from tests.support.interpreted_sage import on_the_cpu

        on_the_cpu(pytest.MonkeyPatch())
    target = resolve(device)
    print(f"SageAttention {installed('sage', target).version} on {target.gpu}: {error_of('sage', device):.1%}")
    print(f"sdpa-chunked: {error_of('sdpa-chunked', device):.1%}")


if __name__ == "__main__":
    main()
