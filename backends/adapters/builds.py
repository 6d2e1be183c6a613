"""Finding a build of FlashAttention: its own package, or else one that another project has put on this machine.

Nothing is ever downloaded.
"""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from attnhub.call.errors import summarize
from attnhub.registry.probing import is_stand_in


class Build(NamedTuple):
    interface: Any  # has the functions of FlashAttention's `flash_attn_interface`
    origin: str | None = None  # of another project's build, as the local part of a version
    is_vllm_fork: bool = False

    def version(self, release: str) -> str:
        return f"{release}+{self.origin}" if self.origin else release


def find_build(modules: tuple[str, ...], *others: Callable[[], Build | None]) -> Build:
    """The first of `modules` that is installed, or else the first of `others` that loads.

    A package that is installed but broken raises, since its user would want to hear of that.
    """
    missing: list[ModuleNotFoundError] = []
    for name in modules:
        try:
            return Build(_import_real(name))
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            missing.append(error)
    failures = []
    for find in others:
        try:
            if build := find():
                return build
        except Exception as error:
            failures.append(error)
    raise failures[0] if failures else missing[0]


def _import_real(name: str) -> ModuleType:
    module = importlib.import_module(name)
    if is_stand_in(module):
        raise ModuleNotFoundError(f"{name} is attnhub's stand-in", name=name)
    return module


def from_kernels_cache(name: str) -> Build | None:
    """The newest download of `kernels-community/<name>` that loads under this torch."""
    try:
        from huggingface_hub.constants import HF_HUB_CACHE
    except ImportError:
        return None
    cache = Path(os.environ.get("KERNELS_CACHE") or HF_HUB_CACHE).expanduser()
    snapshots = [path for path in cache.glob(f"kernels--kernels-community--{name}/snapshots/*") if _has_build(path)]
    failures = []
    for snapshot in sorted(snapshots, key=os.path.getmtime, reverse=True):
        try:
            interface = importlib.import_module(".flash_attn_interface", _load(snapshot).__name__)
            return Build(interface, f"hub.{snapshot.name[:7]}", is_vllm_fork=name.startswith("vllm"))
        except Exception as error:
            failures.append(summarize(error))
    if failures:
        raise ImportError(f"the cached kernels-community/{name} does not load: {failures[0]}")
    return None


def _has_build(snapshot: Path) -> bool:
    """`kernels` also fetches metadata alone, to see whether a build would fit."""
    return any(file.name != "metadata.json" for file in snapshot.glob("build/*/*"))


def _load(snapshot: Path) -> ModuleType:
    import kernels

    for file in snapshot.glob("build/*/metadata.json"):
        if kernels.Metadata.read_from_file(file).kernel_depends:
            raise ImportError("it depends on other kernels, which loading it could download")
    return kernels.get_local_kernel(snapshot)
