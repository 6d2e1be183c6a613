"""`sdpa-cudnn` under TORCH_CUDNN_SDPA_AVOID_RECOMPILE, which changes the layout of the LSE.

torch reads the variable once a process, at its first cuDNN attention call, so each test starts a process.
"""

import os
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnhub
from attnhub.conformance.case import Case
from attnhub.conformance.verdict import check_case
from tests.support.helpers import BACKENDS, DEVICE, run_python

pytestmark = [pytest.mark.gpu, pytest.mark.skipif("sdpa-cudnn" not in BACKENDS, reason="needs sdpa-cudnn")]

VARIABLE = "TORCH_CUDNN_SDPA_AVOID_RECOMPILE"
PLAIN = Case(queries=(256, 256), heads=4, dim=64, causal=True, return_lse="detached")
CASES = [
    PLAIN,
    replace(PLAIN, queries=(200, 200)),  # shares the first one's plan
    replace(PLAIN, queries=(150,) * 3, keys=(300,) * 3, causal=False, kv_heads=2, dim=128),
    replace(PLAIN, heads=1, dtype=torch.float16),
    replace(PLAIN, dim_v=32),
    replace(PLAIN, dropout_p=0.25),
    replace(PLAIN, grad=False),
    replace(PLAIN, strides="bhsd"),  # torch leaves the mode for this one and the next
    replace(PLAIN, causal=False, mask="qk"),
]


def let_torch_read():
    x = torch.zeros(1, 2, 128, 64, dtype=torch.bfloat16, device=DEVICE)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        torch.nn.functional.scaled_dot_product_attention(x, x, x)


STEPS = {
    "set": lambda: os.environ.update({VARIABLE: "1"}),
    "unset": lambda: os.environ.pop(VARIABLE),
    "probe": attnhub.capabilities,
    "read": let_torch_read,
}


@pytest.mark.parametrize(("steps", "is_in_force"), [("probe set", True), ("set read unset", True), ("read set", False)])
def test_both_passes_are_right_whenever_the_variable_is_set(steps, is_in_force, monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    done = run_python("-m", __name__, *steps.split())
    assert ("is currently experimental" in done.stderr) == is_in_force  # torch's own warning


if __name__ == "__main__":
    for step in sys.argv[1:]:
        STEPS[step]()
    for case in CASES:
        check_case(case, "sdpa-cudnn", DEVICE)
