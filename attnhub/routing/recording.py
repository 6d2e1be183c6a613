"""`record()`: the decisions of the calls in a block."""

import contextlib
import threading
from collections.abc import Iterator

from attnhub._internals import in_backward_pass
from attnhub.routing.decision import Decision

_open: dict[object, tuple[int, list[Decision]]] = {}


@contextlib.contextmanager
def record() -> Iterator[list[Decision]]:
    """Collect the Decision of every call that this thread runs in the block, recomputations included."""
    key = object()
    _open[key] = (threading.get_ident(), [])
    try:
        yield _open[key][1]
    finally:
        del _open[key]


def note(decision: Decision) -> None:
    if not _open:
        return
    blocks, thread = list(_open.values()), threading.get_ident()
    listeners = [decisions for owner, decisions in blocks if owner == thread]
    if not listeners and in_backward_pass():  # autograd recomputes GPU calls on threads of its own
        listeners = [decisions for _, decisions in blocks]
    for decisions in listeners:
        decisions.append(decision)
