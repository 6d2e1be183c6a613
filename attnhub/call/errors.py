"""The exceptions and warnings that attnhub raises, and help with wording them."""

import difflib
import inspect
import warnings
from collections.abc import Iterable


class UnsupportedError(RuntimeError):
    """A well-formed call that none of the allowed backends can serve. The message has each one's reasons."""


class SlowPathWarning(UserWarning):
    """A GPU call that no fused kernel serves, so that it runs in plain PyTorch."""


class BackendFailureWarning(UserWarning):
    """A kernel failed to build or launch, and another backend took over."""


class BadIndicesWarning(UserWarning):
    """An earlier call on a GPU had bad offsets, lengths or page numbers, so that some of its sequences got NaN."""


class RoutesWarning(UserWarning):
    """A table of measured routes is damaged, stale or from another GPU, so that the shipped routes apply."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line that called into attnhub, however deep in attnhub or torch this runs."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in ("attnhub", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to `name`, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def summarize(error: BaseException) -> str:
    """An exception as one short line. Compilers put the cause last, after the source they quote."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " ... ".join([lines[0], lines[-1]] if len(lines) > 1 else lines)
    return f"{type(error).__name__}: {text[:300]}"
