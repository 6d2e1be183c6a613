"""What `install()` adds to Python's import system.

`attnhub run` loads this package before torch and the rest of attnhub, so it imports only the standard library. Its
modules are imported by their full names: `from PACKAGE import MODULE` would load `attnhub` itself.
"""

import sys

from attnhub.integrations.hooks.libraries import library_finder, refresh_transformers, register_with_those_loaded
from attnhub.integrations.hooks.stand_ins import adopt_bare_folders, stand_in_finder, unload_stand_ins

_FINDERS = stand_in_finder, library_finder


def add() -> None:
    if missing := [finder for finder in _FINDERS if finder not in sys.meta_path]:
        sys.meta_path[:0] = missing
        adopt_bare_folders()
        refresh_transformers()
    register_with_those_loaded()


def remove() -> None:
    if present := [finder for finder in _FINDERS if finder in sys.meta_path]:
        for finder in present:
            sys.meta_path.remove(finder)
        unload_stand_ins()
        refresh_transformers()
