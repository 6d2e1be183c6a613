"""Which backend selection is in force: `backend=`, then `use_backend()`, then ATTNHUB_BACKEND."""

import threading
from contextvars import ContextVar

# By this name, since after a graph break torch.compile would compile a method that names `torch`, for each text anew.
from torch.compiler import is_compiling

from attnhub.call.reminder import Reminder
from attnhub.call.torch_internals import context_reader, environment_reader
from attnhub.routing.spellings import hint_for

_read_variable = environment_reader("ATTNHUB_BACKEND")

_blocks: ContextVar[tuple["use_backend", ...]] = ContextVar("attnhub.use_backend", default=())
# That of the innermost block, kept apart so that compiled code is guarded on the text alone.
_text: ContextVar[str | None] = ContextVar("attnhub.backend_text")
_text_reader = context_reader(_text)


class _Traced(threading.local):
    """The blocks entered in compiled code, which cannot set a ContextVar. Nor can it await, so no task cuts in."""

    def __init__(self) -> None:
        self.texts: list[str] = []  # changed in place: torch.compile loses an assignment to a threading.local


_traced = _Traced()


class use_backend:
    """Restrict the backends of the calls of this thread or asyncio task: `with use_backend("fa3"): ...`.

    The text is that of the `backend` argument, which beats it. It beats ATTNHUB_BACKEND. None changes nothing.
    """

    def __init__(self, backend: str | None) -> None:
        self._text, self._reminder = _checked(backend), None
        if backend is not None and not is_compiling():
            from attnhub.routing.choice import parse

            parse(backend)
            self._reminder = Reminder(f"attnhub.use_backend({backend!r})")

    def __enter__(self) -> None:
        if self._text is None:
            return
        if self._reminder is not None:
            self._reminder.cancel()
        if is_compiling() or _traced.texts:
            _traced.texts.append(self._text)
        else:
            _set_blocks((self, *_blocks.get()))

    def __exit__(self, *_: object) -> None:
        if self._text is None:
            return
        if _traced.texts:
            _traced.texts.pop()
        else:
            _leave(self)


def choice_in_force(backend: object) -> str:
    if backend is not None:
        text = _checked(backend)
    else:
        traced = _traced.texts
        text = traced[-1] if traced else _text_reader.value
    return text if isinstance(text, str) else _read_variable()


def _leave(block: use_backend) -> None:
    """A generator may end its block out of order, or in another task, and must then leave the others' alone."""
    blocks = _blocks.get()
    if block in blocks:
        at = blocks.index(block)
        _set_blocks(blocks[:at] + blocks[at + 1 :])


def _set_blocks(innermost_first: tuple[use_backend, ...]) -> None:
    _blocks.set(innermost_first)
    _text.set(innermost_first[0]._text if innermost_first else None)


def _checked(backend: object) -> str | None:
    if backend is not None and not isinstance(backend, str):
        hint = hint_for(str(getattr(backend, "name", "")))  # as of an SDPBackend
        raise TypeError(
            f'backend must be a string such as "fa3" or "triton,auto", but is {backend!r}.{hint}'.rstrip(".")
        )
    return backend
