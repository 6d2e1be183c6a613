"""`sdpa-rocm`, `sdpa-mps` and `sdpa-xpu`: the kernels that PyTorch's SDPA runs on AMD, Apple and Intel GPUs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnhub.call.problem import dtype_name
from attnhub.call.torch_internals import composite_sdpa
from attnhub.plugin import Found, Problem

from ..support.layout import packed_tight
from .device_family import DeviceAdapter, Operands
from .probes import fault_of

_FLASH = torch.ops.aten._scaled_dot_product_flash_attention.default
_FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_backward.default
_EFFICIENT = torch.ops.aten._scaled_dot_product_efficient_attention.default
_EFFICIENT_BACKWARD = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
_CHOICE = torch.ops.aten._fused_sdp_choice.default

_HALVES = torch.float16, torch.bfloat16
_DTYPES = *_HALVES, torch.float32
# Each takes another kernel on some device.
_UNMASKED: list[dict[str, Any]] = [{"causal": True}]
_MASKED_TOO: list[dict[str, Any]] = [*_UNMASKED, {"masked": True}]
_INFERENCE: list[dict[str, Any]] = [*_MASKED_TOO, {"queries": 1}]


class SdpaRocm(DeviceAdapter):
    """AOTriton. Only its flash operator takes grouped heads, and only its efficient one a mask or float32."""

    def probe(self, device: torch.device) -> Found:
        if not all(
            _torch_runs(kernel, device) for kernel in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
        ):
            raise RuntimeError("PyTorch does not run its fused kernels on this GPU")
        return _checked(self, device, dict.fromkeys(_DTYPES, _MASKED_TOO))

    def run_forward(self, problem: Problem, operands: Operands) -> tuple[Tensor, Tensor | None]:
        if operands.scores is None and problem.dtype in _HALVES:
            return _flash(problem, operands)
        out, lse, *_ = _EFFICIENT(
            *_for_every_head(problem, operands), problem.needs_lse, 0.0, operands.is_causal, scale=problem.scale
        )
        return out, lse if problem.needs_lse else None

    def run_backward(
        self, problem: Problem, operands: Operands, out: Tensor, lse: Tensor, d_out: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if operands.scores is None and problem.dtype in _HALVES:
            return _flash_backward(problem, operands, out, lse, d_out)
        seed = lse.new_zeros((), dtype=torch.int64)
        dq, dk, dv, _ = _EFFICIENT_BACKWARD(
            d_out, *_for_every_head(problem, operands), out, lse, seed, seed, 0.0, [True, True, True, False],
            operands.is_causal, scale=problem.scale,
        )  # fmt: skip
        if problem.heads != problem.kv_heads:
            dk, dv = (x.unflatten(1, (problem.kv_heads, -1)).sum(2) for x in (dk, dv))
        return dq, dk, dv


class SdpaMps(DeviceAdapter):
    """Metal kernels for some sizes, and an MPSGraph that stores its scores for the rest. None gives an LSE."""

    has_causal_flag = False  # in 16 bits, the graph's can show a query later keys: pytorch/pytorch#195910
    may_store_scores = True

    def probe(self, device: torch.device) -> Found:
        return _checked(self, device, {})

    def laid_out(self, problem: Problem, x: Tensor) -> Tensor:
        return _row_major(x.transpose(1, 2))

    def run_forward(self, problem: Problem, operands: Operands) -> tuple[Tensor, Tensor | None]:
        scores = None if operands.scores is None else _row_major(operands.scores)
        return _public_call(problem, operands._replace(scores=scores)), None


class SdpaXpu(DeviceAdapter):
    """oneDNN for inference. The LSE and the backward pass need the flash kernel, which only some GPUs have."""

    def probe(self, device: torch.device) -> Found:
        if _torch_runs(SDPBackend.FLASH_ATTENTION, device):
            return _checked(self, device, dict.fromkeys(_HALVES, _UNMASKED))
        version, limits = _checked(self, device, {})
        return Found(version, [*limits, {"has": ["needed_lse"], "because": "PyTorch has no flash kernel for this GPU"}])

    def laid_out(self, problem: Problem, x: Tensor) -> Tensor:
        # The flash kernel takes all of its tensors in one layout.
        return packed_tight(x).transpose(1, 2) if problem.needs_lse else super().laid_out(problem, x)

    def run_forward(self, problem: Problem, operands: Operands) -> tuple[Tensor, Tensor | None]:
        return _flash(problem, operands) if problem.needs_lse else (_public_call(problem, operands), None)

    def run_backward(
        self, problem: Problem, operands: Operands, out: Tensor, lse: Tensor, d_out: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        return _flash_backward(problem, operands, out, lse, d_out)


def _public_call(problem: Problem, operands: Operands) -> Tensor:
    """PyTorch's own function, past the kernel that `install()` puts in its place."""
    q, k, v, scores, is_causal = operands
    group = problem.heads // problem.kv_heads
    out = composite_sdpa(q, k, v, scores, 0.0, is_causal, scale=problem.scale, enable_gqa=group > 1)
    # A kernel can take scores that are all NaN for hidden ones, and give that row 0.
    has_nan = q.amax(-1, keepdim=True).isnan() | k.amax((2, 3), keepdim=True).isnan().repeat_interleave(group, 1)
    if scores is not None and problem.bias_shape:
        has_nan |= scores.amax(-1, keepdim=True).isnan()
    return out.masked_fill_(has_nan, torch.nan)


def _flash(problem: Problem, operands: Operands) -> tuple[Tensor, Tensor | None]:
    assert operands.scores is None
    out, lse, *_ = _FLASH(*operands[:3], 0.0, operands.is_causal, scale=problem.scale)
    return out, lse if problem.needs_lse else None


def _flash_backward(
    problem: Problem, operands: Operands, out: Tensor, lse: Tensor, d_out: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    (q, k, v, scores, is_causal), seed = operands, lse.new_zeros((), dtype=torch.int64)
    assert scores is None
    return _FLASH_BACKWARD(
        d_out, q, k, v, out, lse, None, None, q.shape[2], k.shape[2], 0.0, is_causal, seed, seed, scale=problem.scale
    )


def _for_every_head(problem: Problem, operands: Operands) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    q, k, v, scores, _ = operands
    if problem.heads != problem.kv_heads:
        k, v = (x.repeat_interleave(problem.heads // problem.kv_heads, 1) for x in (k, v))
    return q, k, v, None if scores is None else scores.expand(*q.shape[:3], -1)


def _row_major(x: Tensor) -> Tensor:
    """With the usual strides on axes of size 1 too. Metal kernels have misread others: pytorch/pytorch#181133."""
    return x.contiguous().view(-1).view(x.shape)


def _torch_runs(kernel: SDPBackend, device: torch.device) -> bool:
    """Whether PyTorch would run this kernel on the GPU. Its raw operators do not ask."""
    x = torch.zeros((1, 2, 128, 64), dtype=torch.float16, device=device)
    with sdpa_kernel([kernel, SDPBackend.MATH]):
        return _CHOICE(x, x, x) == kernel.value


def _checked(adapter: DeviceAdapter, device: torch.device, training: dict[torch.dtype, list[dict[str, Any]]]) -> Found:
    """Some builds of these kernels give wrong values and no error, so each dtype has to show that it is right."""

    def first_fault(dtype: torch.dtype, trials: list[dict[str, Any]], backward: bool) -> str | None:
        return next(filter(None, (fault_of(adapter, device, dtype, backward, **trial) for trial in trials)), None)

    limits: list[dict[str, Any]] = []
    for dtype in _DTYPES:
        if fault := first_fault(dtype, _INFERENCE, backward=False):
            limits.append({"dtypes": [dtype_name(dtype)], "because": fault})
        elif fault := first_fault(dtype, training.get(dtype, []), backward=True):
            limits.append({"dtypes": [dtype_name(dtype)], "has": ["needed_lse"], "because": fault})
    if sum("has" not in limit for limit in limits) == len(_DTYPES):
        raise RuntimeError(limits[0]["because"])
    return Found(torch.__version__, limits)
