"""Errors of the drop-ins. PyTorch and flash-attn raise RuntimeError where attnhub raises ValueError or TypeError."""

import functools
from collections.abc import Callable
from typing import NoReturn, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class RuntimeValueError(ValueError, RuntimeError):
    pass


class RuntimeTypeError(TypeError, RuntimeError):
    pass


def raise_as_runtime_error(error: ValueError | TypeError) -> NoReturn:
    if type(error) not in (ValueError, TypeError):
        raise error
    both = RuntimeValueError if isinstance(error, ValueError) else RuntimeTypeError
    raise both(*error.args).with_traceback(error.__traceback__) from None


def raising_runtime_errors(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make the errors of a malformed call fit the `except` clauses written for either library."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            return function(*arguments, **keywords)
        except (ValueError, TypeError) as error:
            raise_as_runtime_error(error)

    return call
