"""The fallback's memory is linear in the length."""

import sys

import pytest

from tests.support.helpers import run_python

# VmHWM starts afresh in a new program, while ru_maxrss would start from the peak of the test process.
SCRIPT = """
import re, torch, attnhub

def mebibytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024

def train(tokens):
    q, k, v = (torch.randn(1, tokens, 1, 64, requires_grad=True) for _ in range(3))
    attnhub.attention(q, k, v, backend="sdpa-chunked").sum().backward()
    assert abs(v.grad.mean() - 1) < 1e-3

train(16)
before = mebibytes("VmRSS")
train(20_000)
print(mebibytes("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_training_on_20000_tokens_adds_under_400_mib():
    added = float(run_python("-c", SCRIPT).stdout)
    assert 20 < added < 400  # the scores alone would take 1,526 MiB, and the tensors take 34
