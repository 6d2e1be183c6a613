"""One attention call that runs the fastest kernel computing exactly what was asked.

The names in `__all__`, and the modules that the docs name, are the public API. Everything else is private.
"""

from pathlib import Path as _Path

# In a checkout, backends/ and configs/ lie beside this package. An installed copy holds them inside.
if not (_Path(__file__).parent / "backends").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))

from attnhub._api import attention, kvcache_attention, varlen_attention
from attnhub._errors import BackendFailureWarning, SlowPathWarning, UnsupportedError
from attnhub._inspection import capabilities, explain
from attnhub._merge import merge
from attnhub.routing.decision import Decision
from attnhub.routing.override import use_backend
from attnhub.routing.recording import record

__version__ = "0.1.0"

__all__ = [
    "BackendFailureWarning",
    "Decision",
    "SlowPathWarning",
    "UnsupportedError",
    "attention",
    "capabilities",
    "explain",
    "kvcache_attention",
    "merge",
    "record",
    "use_backend",
    "varlen_attention",
]


def __getattr__(name: str) -> object:
    import importlib

    if name in ("flash_attn", "distributed"):
        return importlib.import_module(f"attnhub.{name}")
    homes = {"register_transformers": "transformers", "register_diffusers": "diffusers"}
    homes |= {"scaled_dot_product_attention": "sdpa", "patch_sdpa": "sdpa"}
    if name in homes:
        return getattr(importlib.import_module(f"attnhub.integrations.{homes[name]}"), name)
    raise AttributeError(f"module 'attnhub' has no attribute {name!r}")
