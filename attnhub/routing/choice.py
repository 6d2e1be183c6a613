"""The meaning of a backend selection such as "fa3,triton,-triton-hopper"."""

import functools
from typing import NamedTuple

from attnhub.call.errors import suggest
from attnhub.registry.specs import registry
from attnhub.routing.spellings import hint_for


class Entry(NamedTuple):
    """Backends among which each pass is chosen."""

    names: frozenset[str]
    forced: bool


@functools.lru_cache(256)
def parse(text: str) -> tuple[Entry, ...]:
    words = [word for word in "".join(text.split()).split(",") if word]
    excluded = frozenset().union(*(_select(word[1:], text) for word in words if word.startswith("-")))
    wanted = [word for word in words if not word.startswith("-")] or ["auto"]
    return tuple(Entry(_select(word, text) - excluded, forced=word.lower() != "auto") for word in wanted)


def exactly(name: str) -> str:
    """The text that allows this backend, and none whose name extends it."""
    return ",".join([name, *(f"-{other}" for other in registry().specs if other.startswith(f"{name}-"))])


def _normal(name: str) -> str:
    return name.lower().replace("_", "-")


def _select(word: str, text: str) -> frozenset[str]:
    specs, name = registry().specs, _normal(word)
    if name == "auto":
        return frozenset(specs)
    aliases = {_normal(alias): spec.name for spec in specs.values() for alias in spec.aliases}
    known = [*specs, *registry().broken_plugins]
    prefix = name if name in known else aliases.get(name, name)
    names = frozenset(known_name for known_name in known if f"{known_name}-".startswith(f"{prefix}-"))
    if not names:
        # Too many short words are half like "auto".
        hint = hint_for(word) or suggest(name, [*known, *aliases, *(["auto"] if name.startswith("a") else [])])
        raise ValueError(
            f"unknown backend {word!r}{'' if word == text else f' in {text!r}'} (from backend=, use_backend() or "
            f"ATTNHUB_BACKEND).{hint} The backends are: {', '.join(known)}"
        )
    return names
