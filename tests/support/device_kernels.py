"""CPU stand-ins for the raw operators of AMD and Intel GPUs. They test our adapters, never those GPUs' kernels.

Each has its operator's real schema, and insists on what PyTorch's source says that the real one needs.
"""

import contextlib

import torch

from attnhub.call.torch_internals import destroy_library
from attnhub.registry.specs import registry
from tests.support.fakes import forget_routing

DEVICE_BACKENDS = "sdpa-rocm", "sdpa-mps", "sdpa-xpu"


def _attend(q, k, v, bias, is_causal, scale):
    """A row without keys gets NaN, the worst that a kernel could give it."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for x in (k, v))
    scores = q.float() @ k.mT * scale + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores, k, v


def _forward(q, k, v, bias, is_causal, scale):
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert not is_causal or (bias is None and q.shape[2] == k.shape[2])
    if bias is not None:
        assert (bias.shape, bias.dtype, bias.stride(-1)) == ((*q.shape[:3], k.shape[2]), q.dtype, 1)
    scores, _, v = _attend(q, k, v, bias, is_causal, scale)
    return (scores.softmax(-1) @ v).to(q.dtype), scores.logsumexp(-1)


def _backward(d_out, q, k, v, bias, out, lse, is_causal, scale):
    assert lse.is_contiguous() and lse.shape == q.shape[:3] and not lse.isinf().any()
    scores, keys, values = _attend(q, k, v, bias, is_causal, scale)
    weights, d_out = (scores - lse[..., None]).exp(), d_out.float()
    d_scores = weights * (d_out @ values.mT - (d_out * out).sum(-1, keepdim=True)) * scale
    dk, dv = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (d_scores.mT @ q.float(), weights.mT @ d_out))
    return (d_scores @ keys).to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)


def flash(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[3] == v.shape[3] and not dropout_p
    nothing = torch.empty(0)
    return *_forward(q, k, v, None, is_causal, scale), nothing, nothing, 0, 0, nothing, nothing, nothing


def flash_backward(d_out, q, k, v, out, lse, _q, _k, max_q, max_k, dropout_p, is_causal, *seeds, scale=None):
    assert (max_q, max_k, dropout_p) == (q.shape[2], k.shape[2], 0)
    return _backward(d_out, q, k, v, None, out, lse, is_causal, scale)


def efficient(q, k, v, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    assert q.shape[1] == k.shape[1] and not dropout_p
    out, lse = _forward(q, k, v, bias, is_causal, scale)
    return out, lse if compute_log_sumexp else lse[..., :0], torch.empty(0), torch.empty(0)


def efficient_backward(d_out, q, k, v, bias, out, lse, _seed, _offset, dropout_p, wanted, is_causal=False, *, scale):
    assert q.shape[1] == k.shape[1] and not dropout_p and wanted == [True, True, True, False]
    return *_backward(d_out, q, k, v, bias, out, lse, is_causal, scale), torch.empty(0)


@contextlib.contextmanager
def on_the_cpu(patch, **replaced):
    """Offer the three backends CPU tensors. The public function is PyTorch's own, with its CPU kernels."""
    kernels = {
        "flash": flash, "flash_backward": flash_backward, "efficient": efficient,
        "efficient_backward": efficient_backward,
    } | replaced  # fmt: skip
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in kernels.items():
        family, _, backward = name.partition("_")
        library.impl(f"_scaled_dot_product_{family}_attention{'_backward' if backward else ''}", kernel, "CPU")
    for name in DEVICE_BACKENDS:
        patch.setitem(registry().specs, name, registry().specs[name].model_copy(update={"architectures": ("cpu",)}))
    patch.setattr("attnhub.backends.adapters.sdpa_devices._torch_runs", lambda kernel, device: True)
    forget_routing()
    try:
        yield
    finally:
        destroy_library(library)
        forget_routing()
