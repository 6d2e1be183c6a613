"""Parts for finders that step in as a module loads."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def find_elsewhere(finder: object, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """What the finders after this one make of a name."""
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]  # type: ignore[arg-type]
    specs = (other.find_spec(name, path) for other in later if hasattr(other, "find_spec"))
    return next(filter(None, specs), None)


class WrappedLoader:
    """Loads one module through `load(loader, module)`, and leaves it with its own loader."""

    def __init__(self, spec: ModuleSpec, load: Callable[[Any, ModuleType], None]) -> None:
        self._spec, self._loader, self._load = spec, spec.loader, load

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._load(self._loader, module)


class AfterImport:
    """A finder for `sys.meta_path` that calls `callbacks[name]()` at the end of that module's import."""

    def __init__(self, callbacks: dict[str, Callable[[], None]]) -> None:
        self.callbacks = callbacks
        self.loading: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = find_elsewhere(self, name, path) if name in self.callbacks else None
        if spec is not None and spec.loader is not None:
            spec.loader = WrappedLoader(spec, self._load)  # type: ignore[assignment]
        return spec

    def _load(self, loader: Any, module: ModuleType) -> None:
        name = module.__name__
        self.loading.add(name)
        try:
            loader.exec_module(module)
        finally:
            self.loading.discard(name)
        self.callbacks[name]()
