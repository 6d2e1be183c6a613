"""One attention call that runs the fastest kernel computing exactly what was asked.

The names in `__all__`, and the modules that the docs name, are the public API. Everything else is private.
"""

import importlib as _importlib
import typing as _typing
from pathlib import Path as _Path

# In a checkout, backends/ and configs/ lie beside this package. An installed copy holds them inside.
if not (_Path(__file__).parent / "backends").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))

from attnhub.api.attention import attention, kvcache_attention, varlen_attention
from attnhub.api.merge import merge
from attnhub.call.errors import (
    BackendFailureWarning,
    BadIndicesWarning,
    RoutesWarning,
    SlowPathWarning,
    UnsupportedError,
)
from attnhub.routing.backend_scope import use_backend
from attnhub.runtime.recording import record

if _typing.TYPE_CHECKING:
    from attnhub.api.explain import capabilities, explain
    from attnhub.bench.report import benchmark
    from attnhub.integrations.diffusers import register_diffusers
    from attnhub.integrations.installation import install, uninstall
    from attnhub.integrations.sdpa import patch_sdpa
    from attnhub.integrations.sdpa_function import scaled_dot_product_attention
    from attnhub.integrations.transformers import register_transformers
    from attnhub.routing.decision import Decision

__version__ = "0.1.0"

__all__ = [
    "BackendFailureWarning",
    "BadIndicesWarning",
    "Decision",
    "RoutesWarning",
    "SlowPathWarning",
    "UnsupportedError",
    "attention",
    "benchmark",
    "capabilities",
    "explain",
    "install",
    "kvcache_attention",
    "merge",
    "patch_sdpa",
    "record",
    "register_diffusers",
    "register_transformers",
    "scaled_dot_product_attention",
    "uninstall",
    "use_backend",
    "varlen_attention",
]

# Imported on first use, which keeps `import attnhub` quick.
_LAZY_MODULES = ("distributed", "flash_attn", "flash_attn_interface", "plugin", "xformers")
_LAZY_NAMES = {
    "Decision": "routing.decision",
    "benchmark": "bench.report",
    "capabilities": "api.explain",
    "explain": "api.explain",
    "install": "integrations.installation",
    "patch_sdpa": "integrations.sdpa",
    "register_diffusers": "integrations.diffusers",
    "register_transformers": "integrations.transformers",
    "scaled_dot_product_attention": "integrations.sdpa_function",
    "uninstall": "integrations.installation",
}


def __getattr__(name: str) -> _typing.Any:
    if name in _LAZY_MODULES:
        return _importlib.import_module(f"attnhub.{name}")
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module 'attnhub' has no attribute {name!r}")
    found = globals()[name] = getattr(_importlib.import_module(f"attnhub.{_LAZY_NAMES[name]}"), name)
    return found
