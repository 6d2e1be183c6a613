"""Registering with transformers and diffusers once they are used."""

import contextlib
import pkgutil
import sys
from functools import partial
from importlib import metadata

from attnhub.integrations.hooks.finders import AfterImport


def _register(name: str) -> None:
    register = pkgutil.resolve_name(name)
    if register.cache_info().misses:  # it has run, or is running and has caused this import
        return
    with contextlib.suppress(ImportError):  # a release that is too old for the backend still calls PyTorch's function
        register()


# The modules that define their model classes: the packages themselves load nearly nothing.
library_finder = AfterImport(
    {
        "transformers.modeling_utils": partial(_register, "attnhub:register_transformers"),
        "diffusers.models.modeling_utils": partial(_register, "attnhub.integrations.diffusers:add_backend"),
    }
)


def register_with_those_loaded() -> None:
    for module, register in library_finder.callbacks.items():
        if module in sys.modules and module not in library_finder.loading:
            register()


def refresh_transformers() -> None:
    """Make transformers look for flash-attn again, if it is loaded. It remembers which packages it has found."""
    names = getattr(sys.modules.get("transformers.utils.import_utils"), "__dict__", {})
    for name, member in list(names.items()):
        if ("flash_attn" in name or name == "_package_distribution_mapping") and hasattr(member, "cache_clear"):
            member.cache_clear()
    if isinstance(mapping := names.get("PACKAGE_DISTRIBUTION_MAPPING"), dict):  # in older releases
        mapping.update(metadata.packages_distributions())
