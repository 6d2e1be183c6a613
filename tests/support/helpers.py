import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnhub
from attnhub.api.explain import function_for
from attnhub.registry.specs import registry

ROOT = Path(__file__).parents[2]
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_CPU = DEVICE.type == "cpu"
HALF = {"dtype": torch.bfloat16, "device": DEVICE}


def _available():
    """The backends under test. ATTNHUB_TEST_BACKENDS names those that must be there, and tests only them."""
    statuses = attnhub.capabilities(DEVICE).backends
    named = [name for name in os.environ.get("ATTNHUB_TEST_BACKENDS", "").split(",") if name]
    for name in named:
        assert statuses[name].available, f"{name}: {statuses[name].reason}"
    # One that rounds takes no call without a permission, and has tests of its own.
    return named or [name for name, status in statuses.items() if status.available and not registry().specs[name].int8]


BACKENDS = _available()
OURS = [name for name in BACKENDS if name.startswith("triton")]
PORTABLE = [name for name in OURS if name != "triton-hopper"]


def only(backend):
    """The text for one backend, without those whose names extend it."""
    return "fa2,-fa2-rocm" if backend == "fa2" else backend


def backends_with(*features, call="dense", backward=False):
    statuses = attnhub.capabilities(DEVICE).backends
    supports = {name: statuses[name].backward if backward else statuses[name].forward for name in BACKENDS}
    return [name for name, s in supports.items() if s and call in s.calls and set(features) <= set(s.features)]


def on(*features, call="dense", backward=False, dtype=None):
    """The backends that declare these features. Interpreted, triton-rocm would only repeat triton-cuda."""
    names = backends_with(*features, call=call, backward=backward)
    names = [name for name in names if dtype in (None, *registry().specs[name].dtypes)]
    return pytest.mark.parametrize("backend", [only(name) for name in names if not (ON_CPU and name == "triton-rocm")])


def finest_precision(backend):
    """float32 with `assert_close`'s own tolerance. A backend without it gets float16, and a tolerance for that."""
    if "float32" in registry().specs[backend].dtypes:
        return torch.float32, {}
    return torch.float16, {"atol": 1e-3, "rtol": 0}


def exhaustive_unless(is_always_run, *values):
    return pytest.param(*values, marks=() if is_always_run else pytest.mark.exhaustive)


def is_interpreted(backend):
    return ON_CPU and backend.startswith("triton")


def qkv(batch=2, seq=24, heads=4, dim=32, *, keys=None, kv_heads=None, dtype=torch.float32, device="cpu", grad=False):
    shapes = [(batch, seq, heads, dim), *[(batch, seq if keys is None else keys, kv_heads or heads, dim)] * 2]
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=grad) for shape in shapes]


def meta_qkv(batch=2, seq=1024, heads=8, dim=64, dtype=torch.bfloat16, **keywords):
    return qkv(batch, seq, heads, dim, dtype=dtype, device="meta", **keywords)


def operands(batch=1, seq=32, keys=None, heads=2):
    """q, k and v that every backend on the device takes."""
    return [x.bfloat16() for x in qkv(batch, seq, heads, 64, keys=keys, device=DEVICE)]


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def ints(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def offsets(lengths):
    return ints(*itertools.accumulate(lengths, initial=0), device=DEVICE)


def train_step(q, k, v, d_out, **keywords):
    out = function_for(keywords)(q, k, v, **keywords)
    return out.detach(), *torch.autograd.grad(out, (q, k, v), d_out)


def run_python(*arguments, env=None, path=(), check=True, timeout=900):
    """Run a fresh interpreter from the checkout, with Triton's interpreter off unless `env` turns it on."""
    base = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    base["PYTHONPATH"] = os.pathsep.join([*map(str, path), str(ROOT), base.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=base | (env or {}), cwd=ROOT, capture_output=True, text=True,
        timeout=timeout,
    )  # fmt: skip
    assert done.returncode == 0 or not check, done.stdout[-3000:] + done.stderr[-3000:]
    return done
