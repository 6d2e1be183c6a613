"""The oldest releases that the integrations take. The extras in pyproject.toml state the same."""

import importlib

from packaging.version import Version

OLDEST = {"transformers": "5.16", "diffusers": "0.43"}


def require(library: str) -> None:
    """Raise before anything is registered, since an older release would fail obscurely in a forward pass."""
    found, oldest = importlib.import_module(library).__version__, OLDEST[library]
    if Version(found).release < Version(oldest).release:  # a development build counts as its release
        raise ImportError(
            f"attnhub needs {library} {oldest} or newer, but {found} is installed: "
            f'run pip install --upgrade "{library}>={oldest}"',
            name=library,
        )
