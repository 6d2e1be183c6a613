"""Running a call on a backend, and comparing everything that it gives with the oracle."""

import contextlib
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from attnhub.api.explain import function_for
from attnhub.conformance.case import Case, Inputs
from attnhub.conformance.oracle import reference
from attnhub.conformance.patterns import score_function
from attnhub.registry.specs import registry
from attnhub.runtime.recording import record

OUTPUT_FACTOR, GRADIENT_FACTOR = 2, 3
# In units of eps times the largest true value. Half types are accumulated in float32; the others have nothing wider.
ROUNDING_FLOOR = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 16, torch.float64: 16}
# For a backend that rounds to 8 bits: the error's norm against the truth's, and the largest of each.
INT8_NORM_BOUND, INT8_PEAK_BOUND = 0.1, 0.25

_DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")
_RESULTS = ("out", "lse", "k_cache", "v_cache")

# q, k and v among the keywords. A "dense_mask" is what the oracle gets for the mask. With "make_score_mod", the tensors
# named in "captured" are among them too, and it makes the score function from those.
# With "latent", v is a view of k.
Arguments = dict[str, Any]


class Mismatch(AssertionError):
    """A backend's result is further from the truth than rounding explains."""


def check_case(case: Case, backend: str, device: torch.device) -> None:
    """Raises Mismatch, or UnsupportedError if the backend refuses the case."""
    inputs = Inputs(case, device)
    arguments = {"q": inputs.q, "k": inputs.k, "v": inputs.v, **inputs.keywords, "backend": backend}
    if case.latent:
        arguments["latent"] = True
    if case.block_mask:
        arguments["dense_mask"] = inputs.dense_mask()
    if case.score_mod:
        arguments |= inputs.captured | {"captured": tuple(inputs.captured)}
        arguments["make_score_mod"] = partial(score_function, case.score_mod)
    wanted = (*_DIFFERENTIABLE, *inputs.captured) if case.learned else _DIFFERENTIABLE[:3]
    wanted = wanted if case.grad and case.call != "cache" else ()
    check_call(arguments, wanted, lambda like: inputs.strided(inputs.random(*like.shape, dtype=like.dtype)))


def check_call(
    arguments: Arguments, wanted: tuple[str, ...], make_gradient: Callable[[Tensor], Tensor] = torch.randn_like
) -> None:
    """Check a call's results, and its gradients for the arguments named in `wanted`."""
    incoming: list[Tensor] = []

    def gradients_for(results: list[Tensor]) -> list[Tensor]:
        incoming.extend(make_gradient(result) for result in results[len(incoming) :])
        return [x.to(result.device).to(result.dtype) for x, result in zip(incoming, results, strict=False)]

    with record() if arguments.get("allow_int8") else contextlib.nullcontext([]) as decisions:
        got = _evaluate(_attend, arguments, wanted, gradients_for)
    is_int8 = any(registry().specs[each.forward].int8 for each in decisions)  # the permission alone widens no bound
    if arguments.get("deterministic"):
        again = _evaluate(_attend, arguments, wanted, gradients_for)
        if unstable := [name for name, x in got.items() if not torch.equal(x, again[name])]:
            raise Mismatch(f"{', '.join(unstable)} changed between two deterministic runs")
    if arguments.get("dropout_p"):
        arguments = arguments | {"dropout_factors": _dropout_factors(arguments)}
    if not has_float64(arguments["q"].device):
        arguments, got = ({name: _on_cpu(x) for name, x in each.items()} for each in (arguments, got))
    in_float64 = {name: x.double() if _is_float(x) else x for name, x in arguments.items()}
    truth, plain = (_evaluate(_reference, each, wanted, gradients_for) for each in (in_float64, arguments))
    faults = [find_fault(name, x, truth[name], plain[name], arguments["q"].dtype, is_int8) for name, x in got.items()]
    if any(faults):
        raise Mismatch("; ".join(filter(None, faults)))


def find_fault(
    name: str, got: Tensor, truth: Tensor, plain: Tensor, dtype: torch.dtype, is_int8: bool = False
) -> str | None:
    if got.shape != truth.shape:
        return f"{name} has shape {tuple(got.shape)}, not {tuple(truth.shape)}"
    is_finite = truth.isfinite()
    if not torch.equal(got.isfinite(), is_finite) or not torch.equal(got == -torch.inf, truth == -torch.inf):
        return f"{name} has {int((got.isfinite() != is_finite).sum())} values that are wrongly infinite, NaN or finite"
    if not is_finite.any():
        return None
    if is_int8:
        return _int8_fault(name, got.double()[is_finite], truth[is_finite])
    error, yardstick = (float((x.double() - truth)[is_finite].nan_to_num(0, 0, 0).abs().max()) for x in (got, plain))
    largest = float(truth[is_finite].abs().max())
    # Where the truth is 0 by cancellation, what rounds is terms of the inputs' size, about 1.
    floor = ROUNDING_FLOOR[dtype] * torch.finfo(dtype).eps * (largest if largest > 1e-9 else 1)
    allowed = (OUTPUT_FACTOR if name in _RESULTS else GRADIENT_FACTOR) * yardstick + floor
    return f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed" if error > allowed else None


def _int8_fault(name: str, got: Tensor, truth: Tensor) -> str | None:
    for measure, order, bound in ("norm", 2, INT8_NORM_BOUND), ("largest value", torch.inf, INT8_PEAK_BOUND):
        error, size = (torch.linalg.vector_norm(x, order) for x in (got - truth, truth))
        if error > bound * size:
            return f"{name} is off by {error / size:.1%} of its {measure}, where {bound:.0%} is allowed"
    return None


def has_float64(device: torch.device) -> bool:
    """Apple's GPUs have none, and neither have some of Intel's."""
    return device.type != "mps" and (device.type != "xpu" or torch.xpu.get_device_properties(device).has_fp64)


def _on_cpu(x: Any) -> Any:
    return tuple(map(_on_cpu, x)) if isinstance(x, tuple | list) else x.cpu() if isinstance(x, Tensor) else x


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.itemsize > 1  # an FP8 cache is exact as it is


def _with_score_mod(make_score_mod: Any = None, captured: tuple[str, ...] = (), **arguments: Any) -> Arguments:
    tensors = {name: arguments.pop(name) for name in captured}
    return arguments | ({"score_mod": make_score_mod(**tensors)} if make_score_mod else {})


def _reference(dense_mask: Tensor | None = None, **arguments: Any) -> tuple[Tensor, Tensor]:
    return reference(**_with_score_mod(**arguments) | ({} if dense_mask is None else {"mask": dense_mask}))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, dense_mask: Tensor | None = None, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    """The real call. Dropout always draws from the same state, and the caller's generator is left alone."""
    keywords = _with_score_mod(**keywords)
    drops, kind = bool(keywords.get("dropout_p")), "cuda" if q.is_cpu else q.device.type
    with torch.random.fork_rng([] if q.is_cpu else [q.device], enabled=drops, device_type=kind):
        if drops and q.is_cuda:
            torch.cuda.default_generators[q.get_device()].manual_seed(7)
        elif drops:
            (torch.default_generator if q.is_cpu else torch.get_device_module(kind)).manual_seed(7)
        _poison_free_memory(q)
        result = function_for(keywords)(q, k, v, **keywords)
    return result if keywords.get("return_lse") else (result, None)


def _poison_free_memory(like: Tensor) -> None:
    """Leave NaN in the blocks that the allocator hands out next, so that an unwritten result shows."""
    sizes = [like.numel(), like.numel() // 2, like.numel() // max(like.shape[-1], 1)] * 3
    held = [torch.full((size,), torch.nan, dtype=like.dtype, device=like.device) for size in sizes]
    del held


def _evaluate(
    run: Callable[..., tuple[Tensor, Any]], arguments: Arguments, wanted: tuple[str, ...],
    gradients_for: Callable[[list[Tensor]], list[Tensor]],
) -> dict[str, Tensor]:  # fmt: skip
    leaves = {name: arguments[name].detach().requires_grad_() for name in wanted if arguments.get(name) is not None}
    caches = {name: _copy_with_strides(arguments[name]) for name in "kv"} if arguments.get("k_new") is not None else {}
    arguments = dict(arguments)
    if arguments.pop("latent", False) and caches:
        caches["v"] = caches["k"][..., : caches["v"].shape[-1]]
    out, lse = run(**arguments | leaves | caches)
    results = {"out": out.detach()} | {f"{name}_cache": x if _is_float(x) else x.float() for name, x in caches.items()}
    if arguments.get("return_lse"):
        results["lse"] = lse.detach()
    if leaves:
        outputs = [out, lse] if arguments.get("return_lse") is True else [out]
        gradients: Any = map(torch.zeros_like, leaves.values())
        if out.requires_grad:  # the oracle's is a constant when there are no sequences
            incoming = gradients_for(outputs)
            _poison_free_memory(arguments["q"])
            gradients = torch.autograd.grad(outputs, list(leaves.values()), incoming, materialize_grads=True)
        results |= {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return results


def _copy_with_strides(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)


def _dropout_factors(arguments: Arguments) -> list[Tensor]:
    """The mask that the backend drew, read off with equal scores and one-hot values: (H, Sq, Sk) a sequence."""
    q, v, is_bhsd = arguments["q"], arguments["v"], arguments.get("layout") == "bhsd"
    flattened = {
        name: torch.zeros_like(arguments[name])
        for name in ("q", "bias", "alibi_slopes")
        if _is_float(arguments.get(name))
    }
    seq_axis, width = 2 if is_bhsd else v.ndim - 3, v.shape[-1]
    keys, parts = torch.arange(v.shape[seq_axis], device=v.device), []
    for start in range(0, max(len(keys), 1), width):
        one_hot = (keys[:, None] - start == torch.arange(width, device=v.device)).to(v.dtype)
        values = (one_hot if is_bhsd else one_hot[:, None]).expand(v.shape).contiguous()
        parts.append(_attend(**arguments | flattened | {"v": values})[0] != 0)
    is_kept = torch.cat(parts, -1)[..., : len(keys)]
    factors = (is_kept if has_float64(q.device) else is_kept.cpu()).double() / (1 - arguments["dropout_p"])
    if q.ndim == 4:
        return list(factors if is_bhsd else factors.transpose(1, 2))
    spans = zip(*(pairwise(arguments[name].tolist()) for name in ("cu_seqlens_q", "cu_seqlens_k")), strict=True)
    return [factors[slice(*rows), :, slice(*columns)].transpose(0, 1) for rows, columns in spans]
