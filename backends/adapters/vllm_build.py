"""vLLM's build of FlashAttention-3, behind the raw forward function of the original."""

import importlib
import importlib.util
import sys
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from .builds import Build

_PACKAGE = "vllm.vllm_flash_attn"
_ALIAS = "_attnhub_vllm_flash_attn"


def from_vllm() -> Build | None:
    module = _import_interface()
    if module is None or not hasattr(module, "FA3_AVAILABLE"):
        return None
    if not module.FA3_AVAILABLE:
        raise ImportError(f"vLLM's build does not load: {module.FA3_UNAVAILABLE_REASON}")
    return Build(_Interface(module), f"vllm.{metadata.version('vllm').partition('+')[0]}", is_vllm_fork=True)


def _import_interface() -> ModuleType | None:
    """Without importing `vllm` itself, which takes seconds, sets variables and changes Inductor's settings."""
    if loaded := sys.modules.get(f"{_PACKAGE}.flash_attn_interface"):
        return loaded
    vllm = importlib.util.find_spec("vllm")
    folder = Path(vllm.origin).with_name("vllm_flash_attn") if vllm and vllm.origin else None
    if folder is None or not any(folder.glob("_vllm_fa3_C*")):  # its builds for other devices have none
        return None
    package = ModuleSpec(_ALIAS, None, is_package=True)
    package.submodule_search_locations = [str(folder)]
    sys.modules[_ALIAS] = importlib.util.module_from_spec(package)
    return importlib.import_module(f"{_ALIAS}.flash_attn_interface")


class _Interface:
    """The build has only kernels for packed queries, and no backward pass."""

    def __init__(self, module: ModuleType) -> None:
        self._attend = module.flash_attn_varlen_func

    def _flash_attn_forward(
        self, *, q: Tensor, k: Tensor, v: Tensor, softmax_scale: float, causal: bool, window_size: tuple[int, int],
        softcap: float, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, max_seqlen_q: int | None,
        max_seqlen_k: int | None, seqused_k: Tensor | None, page_table: Tensor | None, leftpad_k: Tensor | None,
        num_splits: int = 1,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        assert leftpad_k is None
        is_packed = cu_seqlens_q is not None
        if not is_packed:
            max_seqlen_q, cu_seqlens_q = q.shape[1], _even_offsets(q)
        if seqused_k is not None:
            max_seqlen_k = k.shape[1] * (1 if page_table is None else page_table.shape[1])
        elif not is_packed:
            max_seqlen_k, cu_seqlens_k, k, v = k.shape[1], _even_offsets(k), k.flatten(0, 1), v.flatten(0, 1)
        out, lse = self._attend(
            q=q.flatten(0, -3), k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
            max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k, seqused_k=seqused_k, block_table=page_table,
            softmax_scale=softmax_scale, causal=causal, window_size=list(window_size), softcap=softcap,
            num_splits=num_splits, return_softmax_lse=True, fa_version=3,
        )  # fmt: skip
        if is_packed:
            return out, lse
        return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def _even_offsets(x: Tensor) -> Tensor:
    return torch.arange(0, x.shape[0] * x.shape[1] + 1, x.shape[1], dtype=torch.int32, device=x.device)
