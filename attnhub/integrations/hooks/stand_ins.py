"""Making `flash_attn`, `flash_attn_interface` and `xformers` importable where the real one is absent or cannot load.

A stand-in is a module with the names of its namesake under `attnhub.`. It keeps the real package's folder as its path,
so that what lies there and works, such as FlashAttention-4's `flash_attn.cute`, can still be imported.
"""

import contextlib
import importlib
import re
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from importlib import metadata
from importlib.machinery import ModuleSpec, NamespaceLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from attnhub.integrations.hooks.finders import WrappedLoader, find_elsewhere

_MARK = "__attnhub_stand_in__"  # registry/probing.py looks for it
_DISTRIBUTIONS = {
    "flash_attn": ("flash_attn", "2.8.3"),
    "flash_attn_interface": ("flash_attn_3", "3.0.0"),
    "xformers": ("xformers", "0.0.35"),
}
_MODULES = (
    "flash_attn", "flash_attn.bert_padding", "flash_attn.flash_attn_interface", "flash_attn.layers",
    "flash_attn.layers.rotary", "flash_attn.ops", "flash_attn.ops.triton", "flash_attn.ops.triton.rotary",
    "flash_attn_interface",
    "xformers", "xformers.ops", "xformers.ops.fmha", "xformers.ops.fmha.attn_bias",
)  # fmt: skip
_LOAD_KERNELS = *_DISTRIBUTIONS, "xformers.ops"  # where a broken install shows


class _Thread(threading.local):
    is_loading_real = False


_thread = _Thread()


class _Finder:
    """For `sys.meta_path`: a finder of modules and of their metadata, and the loader of the stand-ins."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _MODULES or _thread.is_loading_real:
            return None
        real, package = find_elsewhere(self, name, path), name.partition(".")[0]
        if self._is_absent(name) if name == package else _is_stand_in(package):
            spec = ModuleSpec(name, self)  # type: ignore[arg-type]
            if any(other.startswith(f"{name}.") for other in _MODULES):
                spec.submodule_search_locations = list((real and real.submodule_search_locations) or ())
            return spec
        if real is not None and real.loader is not None and name in _LOAD_KERNELS:
            real.loader = WrappedLoader(real, _load_real)  # type: ignore[assignment]
        return real

    def create_module(self, spec: ModuleSpec) -> None:
        """The usual kind of module will do."""

    def exec_module(self, module: ModuleType) -> None:
        _stand_in(module)

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        """Only for questions about this process. A tool that lists a folder, as pip does, passes its own path."""
        if _thread.is_loading_real or getattr(context, "path", sys.path) is not sys.path:
            return
        wanted = getattr(context, "name", None)
        for package, (name, _) in _DISTRIBUTIONS.items():
            if (wanted is None or re.sub(r"[-_.]+", "_", wanted).lower() == name) and self._is_absent(package):
                yield _Distribution(package)

    def _is_absent(self, package: str) -> bool:
        real = find_elsewhere(self, package, None)
        if real is None and package == "flash_attn_interface":  # some builds keep it inside a package
            home = find_elsewhere(self, "flash_attn_3", None)
            real = home and find_elsewhere(self, f"flash_attn_3.{package}", home.submodule_search_locations or [])
        return real is None or real.loader is None  # a bare folder, as FlashAttention-4 makes, has no loader


stand_in_finder = _Finder()


class _Distribution(metadata.Distribution):
    def __init__(self, package: str) -> None:
        name, version = _DISTRIBUTIONS[package]
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: attnhub's stand-in\n",
            "top_level.txt": package,
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[2] / path


def adopt_bare_folders() -> None:
    """Importing FlashAttention-4 without the finder leaves an empty `flash_attn`, which no import looks up again."""
    for package in _DISTRIBUTIONS:
        if isinstance(_loader_of(package), NamespaceLoader):
            _stand_in(sys.modules[package])


def unload_stand_ins() -> None:
    for name in _MODULES:
        if _loader_of(name) is stand_in_finder:
            del sys.modules[name]


def _loader_of(name: str) -> object:
    return getattr(sys.modules.get(name), "__loader__", None)


def _is_stand_in(name: str) -> bool:
    return _MARK in getattr(sys.modules.get(name), "__dict__", ())


def _stand_in(module: ModuleType) -> None:
    ours = vars(importlib.import_module(f"attnhub.{module.__name__}"))
    names = [name for name in ours if not name.startswith("__") or name in ("__all__", "__doc__", "__version__")]
    vars(module).update({name: ours[name] for name in names} | {_MARK: True})


def _load_real(loader: Any, module: ModuleType) -> None:
    package = module.__name__.partition(".")[0]
    try:
        with _stand_ins_hidden():
            loader.exec_module(module)
        if package == "xformers":
            _check_xformers()
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        warnings.warn(f"{module.__name__} cannot load ({reason}), so attnhub stands in for it", stacklevel=1)
        for name in _MODULES:
            if name.partition(".")[0] == package and name in sys.modules:
                _stand_in(sys.modules[name])


def _check_xformers() -> None:
    """It imports even when its kernels do not load, and from 0.0.36 when the package that has them is missing."""
    if (ops := sys.modules.get("xformers.ops")) is None:
        return
    if not hasattr(ops, "memory_efficient_attention"):
        raise ImportError("it has no memory_efficient_attention")
    kernels = [family.FwOp for name in ("cutlass", "ck") if (family := getattr(ops.fmha, name, None))]
    if kernels and not any(kernel.is_available() for kernel in kernels):
        raise ImportError("its attention kernels were not built for this torch")


@contextlib.contextmanager
def _stand_ins_hidden() -> Iterator[None]:
    """The real xformers reaches into any flash-attn that it finds, and would fail on ours."""
    hidden = {name: sys.modules.pop(name) for name in filter(_is_stand_in, _MODULES)}
    _thread.is_loading_real = True
    try:
        yield
    finally:
        _thread.is_loading_real = False
        sys.modules.update(hidden)
        adopt_bare_folders()
