"""A direction in which the tensors of a dense or packed call change."""

from typing import NamedTuple, NoReturn

from torch import Tensor


class Tangents(NamedTuple):
    """Each has the shape and the dtype of its tensor, or is None where that does not change."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None
    bias: Tensor | None = None
    sinks: Tensor | None = None


def refuse_foreign_dropout(backend: str) -> NoReturn:
    raise NotImplementedError(
        f"attnhub has no forward-mode or second derivative of dropout that {backend} drew, since only that backend can "
        'draw the mask again. Select "triton,sdpa-chunked" instead'
    )
