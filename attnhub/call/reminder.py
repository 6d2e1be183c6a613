"""A warning for a context manager that is dropped unused, like that for a coroutine that is never awaited."""

from attnhub.call.errors import warn


class Reminder:
    """Belongs to one context manager, which cancels it when it is entered."""

    def __init__(self, call: str) -> None:
        self._call = call

    def cancel(self) -> None:
        self._call = ""

    def __del__(self) -> None:
        if self._call:
            warn(f"{self._call} was never entered, so it had no effect. Write `with {self._call}:`", RuntimeWarning)
