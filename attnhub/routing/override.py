"""Which backend text is in force: `backend=`, then `use_backend()`, then ATTNHUB_BACKEND."""

import threading

import torch

from attnhub._internals import environment_reader

_read_variable = environment_reader("ATTNHUB_BACKEND")


class _ThreadState(threading.local):  # torch.compile guards a threading.local, and cannot trace a ContextVar
    def __init__(self) -> None:
        self.texts: tuple[str | None, ...] = (None,)


_state = _ThreadState()


class use_backend:
    """Restrict the backends of this thread's calls: `with use_backend("fa3"): ...`.

    The text is that of the `backend` argument, which beats it. It beats ATTNHUB_BACKEND. None changes nothing.
    """

    def __init__(self, backend: str | None) -> None:
        self._text = _checked(backend)
        if backend is not None and not torch.compiler.is_compiling():
            from attnhub.routing.choice import parse

            parse(backend)

    def __enter__(self) -> None:
        _state.texts = (*_state.texts, _state.texts[-1] if self._text is None else self._text)

    def __exit__(self, *_: object) -> None:
        _state.texts = _state.texts[:-1]


def choice_in_force(backend: object) -> str:
    text = _state.texts[-1] if backend is None else _checked(backend)
    return _read_variable() if text is None else text


def _checked(backend: object) -> str | None:
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f'backend must be a string such as "fa3" or "triton,auto", but is {backend!r}')
    return backend
