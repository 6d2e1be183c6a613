"""Finding FlashAttention in the `kernels` cache and in vLLM. The builds are stand-ins that compute with the oracle."""

import json
import os
import socket
import sys
import uuid
from dataclasses import replace

import pytest
import torch

import attnhub
from attnhub.conformance.suite import CASES
from attnhub.conformance.verdict import check_case
from attnhub.routing.tables import package_versions
from tests.support.helpers import ints, meta_qkv

CPU = torch.device("cpu")

INTERFACE = """
    import torch
    from attnhub.conformance.oracle import reference

    def _attend(q, k, v, softmax_scale, causal, **_):
        return reference(q.float(), k.float(), v.float(), scale=softmax_scale, causal=causal)

    def _flash_attn_forward(q, k, v, **keywords):
        if q.ndim == 3:
            raise RuntimeError("left out of this build")
        out, lse = _attend(q, k, v, **keywords)
        return out.to(q.dtype) * {factor}, lse.contiguous(), None, None

    @torch.enable_grad()
    def _flash_attn_backward(dout, q, k, v, dq, dk, dv, **keywords):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        for target, gradient in zip((dq, dk, dv), torch.autograd.grad(_attend(*leaves, **keywords)[0], leaves, dout)):
            target.copy_(gradient)
"""


def cached(name, commit="abcdef0123", variant="torch-cpu", factor=1, **metadata):
    folder = f"hub/kernels--kernels-community--{name}/snapshots/{commit}/build/{variant}"
    metadata |= {
        "id": f"_build_{uuid.uuid4().hex}", "name": name, "version": 1, "license": "MIT", "python-depends": [],
        "backend": {"type": "cpu"},
    }  # fmt: skip
    return {
        f"{folder}/metadata.json": json.dumps(metadata),
        f"{folder}/__init__.py": "",
        f"{folder}/flash_attn_interface.py": INTERFACE.format(factor=factor),
        f"{folder}/flash_attn_config.py": "CONFIG = {'build_flags': {'FLASHATTENTION_DISABLE_SM8x': False}}",
    }


@pytest.fixture
def status_with(stage, monkeypatch):
    """Installs files and probes a backend. Any attempt to reach the network fails the test."""
    pytest.importorskip("kernels", "0.19")
    if torch.version.cuda or torch.version.hip:
        pytest.skip("`kernels` would look for a GPU's variant")
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("no network")

    def status_with(files, backend, gpu="h100"):
        stage.install(files)
        stage.pretend_gpu(gpu)
        return attnhub.capabilities(CPU).backends[backend]

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield status_with
    assert not attempts


@pytest.mark.parametrize(
    ("name", "backend", "gpu", "version", "trains"),
    [
        ("flash-attn2", "fa2", "h100", "unknown+hub.abcdef0", True),
        ("flash-attn3", "fa3", "h100", "3.0.0+hub.abcdef0", True),
        ("flash-attn3", "fa3", "a100", "3.0.0+hub.abcdef0", True),
        ("vllm-flash-attn3", "fa3", "h100", "3.0.0+hub.abcdef0", False),
    ],
)
def test_a_cached_build_is_found_and_claims_no_run(name, backend, gpu, version, trains, status_with):
    status = status_with(cached(name), backend, gpu)
    assert (status.reason, status.version, status.evidence) == (None, version, "declared")
    assert (status.backward is not None) == trains
    check_case(replace(CASES["gqa"], queries=(20,), grad=trains), backend, CPU)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (cached("flash-attn3", factor=0), "a trial call gave a wrong output"),
        (cached("flash-attn3", variant="torch20-cxx11-cu118-x86_64-linux"), "flash-attn3 does not load"),
        (cached("flash-attn3", **{"kernel-depends": [{"repo-id": "a/b", "version": 1}]}), "could download"),
        ({path: text for path, text in cached("flash-attn3").items() if path.endswith(".json")}, "not installed"),
        (cached("flash-attn3") | {"flash_attn_interface.py": "import its_extension"}, "its_extension"),
    ],
    ids=["wrong", "for-another-torch", "has-dependencies", "only-metadata", "behind-a-broken-package"],
)
def test_a_cached_build_that_may_not_be_used_is_a_reason(files, words, status_with):
    assert words in status_with(files, "fa3").reason


def test_the_newest_cached_build_that_loads_is_taken(stage, status_with, tmp_path):
    commits = "1111111", "0000000", "2222222"
    stage.install(cached("flash-attn2", commits[0]) | cached("flash-attn2", commits[1]))
    stage.install(cached("flash-attn2", commits[2], variant="torch20-cxx11-cu118-x86_64-linux"))
    for time, commit in enumerate(commits):
        os.utime(next(tmp_path.glob(f"hub/*/snapshots/{commit}")), (time, time))
    assert status_with({}, "fa2").version == "unknown+hub.0000000"
    rejected = attnhub.explain(*meta_qkv(), dropout_p=0.25, gpu=CPU).rejected
    assert "dropout" in rejected["fa2"][0]


def test_a_cached_build_is_found_behind_the_stand_in(stage, status_with, monkeypatch):
    stage.install(cached("flash-attn3"))
    stage.pretend_gpu("h100")
    for name in "flash_attn_interface", "flash_attn_3":
        monkeypatch.delitem(sys.modules, name)
    attnhub.install()
    try:
        assert attnhub.capabilities(CPU).backends["fa3"].version == "3.0.0+hub.abcdef0"
        assert "__attnhub_stand_in__" in vars(sys.modules["flash_attn_interface"])
    finally:
        attnhub.uninstall()


VLLM = {
    "vllm/__init__.py": "raise AssertionError('importing vllm changes the whole process')",
    "vllm-0.29.0+cu130.dist-info/METADATA": "Name: vllm\nVersion: 0.29.0+cu130",
    "vllm/vllm_flash_attn/__init__.py": "import vllm",
    "vllm/vllm_flash_attn/_vllm_fa3_C.py": "",
    "vllm/vllm_flash_attn/flash_attn_interface.py": """
        from attnhub.conformance.oracle import reference
        from . import _vllm_fa3_C

        FA3_AVAILABLE = True

        def flash_attn_varlen_func(
            q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, softmax_scale=None,
            causal=False, window_size=None, softcap=0.0, block_table=None, return_softmax_lse=False, num_splits=0,
            fa_version=2,
        ):
            assert (q.ndim, fa_version, return_softmax_lse) == (3, 3, True)
            assert (cu_seqlens_k is None) != (seqused_k is None)
            assert cu_seqlens_q.diff().max() <= max_seqlen_q
            assert (cu_seqlens_k.diff() if seqused_k is None else seqused_k).max() <= max_seqlen_k
            keys = {"cu_seqlens_k": cu_seqlens_k} if seqused_k is None else {"cache_lengths": seqused_k}
            out, lse = reference(
                q.float(), k.float(), v.float(), cu_seqlens_q=cu_seqlens_q, page_table=block_table, **keys,
                scale=softmax_scale, causal=causal, window=window_size, softcap=softcap,
            )
            return out.to(q.dtype), lse.contiguous()
    """,
}


def test_vllms_build_serves_inference_without_importing_vllm(stage):
    stage.install(VLLM)
    stage.pretend_gpu("h100")
    status = attnhub.capabilities(CPU).backends["fa3"]
    assert (status.reason, status.version, status.evidence) == (None, "3.0.0+vllm.0.29.0", "declared")
    assert status.backward is None and "cache_starts" not in status.forward.features
    for name in "softcap", "layout-bhsd", "two-sided-window", "packed-window", "append", "pages-of-24", "mixed-prefill":
        check_case(replace(CASES[name], grad=False), "fa3", CPU)
    with pytest.raises(attnhub.UnsupportedError, match="cannot hide left padding"):
        starts = ints(1, 1, device="meta")
        attnhub.explain(
            *meta_qkv(), cache_lengths=starts, cache_starts=starts, finite_cache=True, gpu=CPU, backend="fa3"
        )
    assert "vllm" not in sys.modules


@pytest.mark.parametrize(
    ("gpu", "files", "words"),
    [
        ("a100", VLLM, "sm_8x"),
        ("h100", {path: text for path, text in VLLM.items() if "_C" not in path}, "not installed"),
    ],
)
def test_vllm_without_kernels_for_this_gpu(gpu, files, words, stage):
    stage.install(files)
    stage.pretend_gpu(gpu)
    assert words in attnhub.capabilities(CPU).backends["fa3"].reason


def test_a_tuned_table_records_triton_under_its_name_on_windows(stage):
    stage.install({"triton_windows-3.8.0.dist-info/METADATA": "Name: triton-windows\nVersion: 3.8.0"})
    assert package_versions()["triton-windows"] == "3.8.0"
