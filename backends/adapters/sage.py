"""`sage`: SageAttention 1 and 2. They get copies of q, k and v within the ranges that their arithmetic can hold."""

import contextlib
from collections.abc import Callable
from importlib import metadata

import sageattention
import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from attnhub.plugin import Backend, Forward, Found, Problem, Tensors

from .probes import try_call

# Its masks are finite, from -1e6 in base 2, so scores must stay within the product of these two. Both fit float16.
_KEY_PEAK, _QUERY_SUM = 4.0, 2.0**15
_CAUSAL_TILE = 128


class Sage(Backend):
    def probe(self, device: torch.device) -> Found:
        try_call(self, device)
        with contextlib.suppress(metadata.PackageNotFoundError):
            return Found(metadata.version("sageattention"))
        return Found()

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        # With an axis for the query heads of a group, all that is kept for a key/value head broadcasts.
        q, k, v = (x.unflatten(2, (problem.kv_heads, -1)) for x in tensors[:3])
        k, k_unit = _centred_keys(k)
        q, q_factor = _scaled_queries(q, k_unit * problem.scale)
        v, v_unit = _unit_values(v)
        out = _attend(q.flatten(2, 3), k.squeeze(3), v.squeeze(3), causal=problem.right == 0).unflatten(2, q.shape[2:4])
        if problem.dtype == torch.float16:
            out.clamp_(-1, 1)  # or rounding could take a mean of values near 65504 to infinity
        # A cast to INT8 loses NaN. This is NaN in the rows that had any in q or k, and 0 in the others.
        lost = (q_factor * 0).to(problem.dtype)
        return Forward(torch.addcmul(lost, out, v_unit, out=q).flatten(2, 3), None)


def _centred_keys(k: Tensor) -> tuple[Tensor, Tensor]:
    """Keys less their mean, which the softmax ignores, and the unit that they are now in."""
    halves = torch.lerp(k, -k.mean(1, keepdim=True), 0.5, out=k.new_empty(k.shape))  # the whole could overflow
    peak = vector_norm(halves, torch.inf, (1, 4), keepdim=True, dtype=torch.float32)
    unit = (peak / _KEY_PEAK).clamp(min=torch.finfo(torch.float32).tiny)
    return halves.div_(unit), 2 * unit


def _scaled_queries(q: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Queries times the scale, and each row's factor.

    A row whose scores could pass Sage's masks gets a smaller one. At that size, one step of a key's rounding already
    moves a score by up to 1000.
    """
    total = vector_norm(q, 1, -1, keepdim=True, dtype=torch.float32)
    factor = torch.minimum(scale, _QUERY_SUM / total) + total * 0  # the last term makes infinity NaN
    return torch.mul(q, factor, out=q.new_empty(q.shape)), factor


def _unit_values(v: Tensor) -> tuple[Tensor, Tensor]:
    """Values within 1, since Sage casts and sums them in float16, and each channel's unit."""
    unit = vector_norm(v, torch.inf, 1, keepdim=True).to(v.dtype)
    # For FP8, version 2 divides by a channel's largest value. So a channel of zeros becomes ones, with a unit of 0.
    is_zero = (unit == 0).to(v.dtype)
    return torch.addcdiv(is_zero, v, unit + is_zero, out=v.new_empty(v.shape)), unit


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    length = q.shape[1]
    if causal and (missing := -length % _CAUSAL_TILE):  # its Triton kernel would read a scale past the last key's
        q, k, v = (pad(x, (0, 0, 0, 0, 0, missing)) for x in (q, k, v))
    # Version 2 multiplies its masks by `sm_scale`, so a small one would let hidden keys through.
    return _function(q.device)(q, k, v, tensor_layout="NHD", is_causal=causal, sm_scale=1.0, smooth_k=False)[:, :length]


def _function(device: torch.device) -> Callable[..., Tensor]:
    """Version 2 launches its CUDA kernels on the default stream, where they would race or escape a CUDA graph."""
    in_triton = getattr(sageattention, "sageattn_qk_int8_pv_fp16_triton", None)
    if in_triton and torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
        return in_triton
    return sageattention.sageattn
