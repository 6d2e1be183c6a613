"""Holding a backend to the oracle on the calls that its spec admits, and to a refusal on the others."""

import contextlib
import operator
from dataclasses import replace

import pytest
import torch

import attnhub
from attnhub.conformance.verdict import check_call, check_case
from attnhub.registry.specs import registry
from tests.support.helpers import DEVICE

QKV = ("q", "k", "v")


def is_declared(case, spec):
    """Read from the case itself, not through the selector. Only what no size can make void is counted."""
    is_cache, dims = case.call == "cache", (case.dim, case.dim_v or case.dim)
    if case.latent and spec.latent_dims and all(map(operator.le, dims, spec.latent_dims)):
        dims = [min(dim, spec.head_dim.max) for dim in dims]
    training = case.grad and not is_cache
    used = {
        "gqa": case.kv_heads not in (None, case.heads),
        "value_dim": case.dim_v not in (None, case.dim),
        "window": case.window,
        "key_range": case.key_range,
        "dropout": case.dropout_p,
        "softcap": case.softcap,
        "alibi": case.alibi,
        "sinks": case.sinks,
        "bias": case.bias,
        "mask": case.mask,
        "block_mask": case.block_mask,
        "score_mod": case.score_mod,
        "nonpositive_scale": case.scale is not None and case.scale <= 0,
        "deterministic": case.deterministic,
        "bias_grad": training and case.bias and case.learned,
        "sinks_grad": training and case.sinks and case.learned,
        "score_mod_grad": training and case.score_mod in ("table", "gated") and case.learned,
        "lse_grad": training and case.return_lse is True,
        "paged": case.page_size,
        "cache_starts": case.cache_starts,
        "packed_queries": case.packed_queries,
        "nonfinite_cache": is_cache and not case.finite_cache,
        "unaligned_cache": is_cache and (case.strides == "odd" or (case.cache_dtype and any(dim % 16 for dim in dims))),
        "fp8_cache": case.cache_dtype,
        "latent_cache": case.latent,
        "tree_mask": case.tree,
        "batch_invariant": case.batch_invariant,
    }
    return (
        case.call in spec.calls
        and str(case.dtype).removeprefix("torch.") in spec.dtypes
        and all(dim in spec.head_dim for dim in dims)
        and all(feature in spec.features for feature, value in used.items() if value)
    )


def hold_to_spec(case, backend):
    if not is_declared(case, registry().specs[backend]):
        with pytest.raises(attnhub.UnsupportedError, match=f"{backend}: .*does not support"):
            check_case(case, backend, DEVICE)
        return False
    try:
        check_case(case, backend, DEVICE)
    except attnhub.UnsupportedError as error:
        # Only a declared limit may refuse a declared case.
        limits = attnhub.capabilities(DEVICE).backends[backend].limits
        assert error.__cause__ is None
        assert any(limit in str(error) for limit in (*limits, "dropout_p="))
        return False
    return True


def declared_refusal(operands, keywords):
    """Why the backend's spec or its probe rules out the call, if either does. Nothing is built or run."""
    try:
        attnhub.explain(*operands, **keywords)
    except attnhub.UnsupportedError as refusal:
        assert "failed to build" not in str(refusal)
        return str(refusal)
    return None


@contextlib.contextmanager
def unless_it_declares_a_refusal(backend):
    try:
        yield
    except attnhub.UnsupportedError as error:
        assert error.__cause__ is None and "failed to build" not in str(error)
        assert backend not in ("sdpa-chunked", "triton-cuda", "triton-rocm"), "these serve every call here"
        pytest.skip(str(error).splitlines()[1].strip())


def in_both_passes(check, backend):
    """Runs `check(grad)` with gradients, or without if the spec refuses only those."""
    with unless_it_declares_a_refusal(backend):
        try:
            check(True)
        except attnhub.UnsupportedError as error:
            if "backward: " not in str(error) or "failed to build" in str(error):
                raise
            check(False)


def hold_case(case, backend):
    in_both_passes(lambda grad: check_case(replace(case, grad=grad), backend, DEVICE), backend)


def hold_call(operands, backend, wanted=QKV, make_gradient=torch.randn_like, **keywords):
    arguments = dict(zip(QKV, operands, strict=True)) | {"backend": backend, "return_lse": "detached"} | keywords
    in_both_passes(lambda grad: check_call(arguments, wanted if grad else (), make_gradient), backend)
