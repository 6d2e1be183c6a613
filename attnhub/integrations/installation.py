"""`install()` and `uninstall()`: attnhub for a whole process."""

import contextlib
import sys
from functools import partial
from typing import Any

from attnhub.integrations import redirection
from attnhub.integrations.diffusers import register_diffusers
from attnhub.integrations.imports import AfterImport
from attnhub.integrations.transformers import register_transformers


def install() -> None:
    """Send PyTorch's `scaled_dot_product_attention` to attnhub on every thread. Further calls do nothing.

    What attnhub cannot serve, and what is pinned with `sdpa_kernel`, stays with PyTorch. transformers and diffusers
    get the backend "attnhub" once they are imported.
    """
    redirection.set_installed(True)
    if _libraries not in sys.meta_path:
        sys.meta_path.insert(0, _libraries)
    for module, register in _libraries.callbacks.items():
        if module in sys.modules:
            register()


def uninstall() -> None:
    """Give `scaled_dot_product_attention` back to PyTorch. Models that were given "attnhub" by name keep it."""
    redirection.set_installed(False)
    if _libraries in sys.meta_path:
        sys.meta_path.remove(_libraries)


def _register(register: Any) -> None:
    if register.cache_info().misses:  # it has run, or is running and has caused this import
        return
    with contextlib.suppress(ImportError):  # a release that is too old for the backend still calls PyTorch's function
        register()


# The modules that define their model classes: the packages themselves load nearly nothing.
_libraries = AfterImport(
    {
        "transformers.modeling_utils": partial(_register, register_transformers),
        "diffusers.models.modeling_utils": partial(_register, register_diffusers),
    }
)
