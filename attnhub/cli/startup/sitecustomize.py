"""Python runs this as it starts, in every process under `attnhub run`.

It puts off `attnhub.install()` until torch has been imported. So a script can still set torch's environment variables
first, and a process that never uses torch starts quickly.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_FOLDER = Path(__file__).resolve().parent
_PACKAGE = _FOLDER.parents[1]


def _load(spec: ModuleSpec | None) -> ModuleType:
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_this_attnhub() -> bool:
    """A child process may be another environment's Python."""
    spec = importlib.util.find_spec("attnhub")
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve().parent == _PACKAGE


def _install_with_torch() -> None:
    # By its path, since importing the package `attnhub` would import torch.
    source = _PACKAGE / "integrations" / "hooks" / "__init__.py"
    hooks = _load(importlib.util.spec_from_file_location("attnhub.integrations.hooks", source))
    hooks.add()

    def after_torch() -> None:
        if "attnhub" not in sys.modules:  # or else it is half loaded, and is what imported torch
            importlib.import_module("attnhub")

    def after_attnhub() -> None:
        sys.meta_path.remove(finder)
        sys.modules["attnhub"].install()

    finder = hooks.finders.AfterImport({"torch": after_torch, "attnhub": after_attnhub})
    sys.meta_path.insert(0, finder)
    if "torch" in sys.modules:  # by a .pth file
        importlib.import_module("attnhub").install()


sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != str(_FOLDER)]
if _is_this_attnhub():
    _install_with_torch()
if _shadowed := PathFinder.find_spec("sitecustomize"):
    _load(_shadowed)
