"""Recording a function under torch.compile, which knows all of Python's operators only for tensors.

So there a function gets tensors that stand for the values, and that nothing reads.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnhub.functions import dynamo_internals
from attnhub.functions.recorder import Recorded, Slice, Value, name_of, recorded_among

# Strict export reports Python's operators as the functions of the module `operator`.
_OPERATOR_NAMES = "truediv floordiv mod and_ or_ xor lshift rshift invert pos getitem"
_IN_PLACE_NAMES = "iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift"
_SPECIAL_NAMES = {name: f"__{name.rstrip('_')}__" for name in f"{_OPERATOR_NAMES} {_IN_PLACE_NAMES}".split()}


def call_on_tensors(function: Callable[..., Any], inputs: list[Value]) -> Any:
    mode = _AsTensors()
    tensors = [mode.tensor_for(value) for value in inputs]
    return mode.value_of(dynamo_internals.call_in_mode(mode, function, tensors))


class _AsTensors(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._values: list[Recorded] = []
        self._numbers: dict[Tensor, int] = {}
        self._depth = dynamo_internals.autograd_function_depth()

    def tensor_for(self, value: Any) -> Any:
        if not isinstance(value, Value | Slice):
            return value
        x = torch.empty(value.shape, dtype=value.dtype, device=value.recorder.device)
        dynamo_internals.number_newest_tensor(len(self._values))
        self._numbers[x] = len(self._values)
        self._values.append(value)
        return x

    def value_of(self, x: Any) -> Any:
        if type(x) is tuple:
            return tuple([self.value_of(each) for each in x])
        if not isinstance(x, Tensor):
            return x
        if x in self._numbers:
            return self._values[self._numbers[x]]
        # torch.compile applies a few operators, such as abs(), without asking a mode. Such a result would pass for a
        # captured tensor, whose memory nobody has written.
        number, names = dynamo_internals.numbered_origin(x)
        if number < 0:
            return x
        value = self._values[number]
        for name in names.split():
            value = value.apply("__iter__" if name == "getitem" else name, (value,), {})
        return value

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        name = name_of(function)
        if name == "__get__":
            return function(*arguments, **keywords)
        values, named = self.value_of(tuple(arguments)), {key: self.value_of(x) for key, x in keywords.items()}
        recorded = recorded_among(values, named)
        if not recorded:
            return function(*arguments, **keywords)
        if recorded[0].recorder.has_gradients and dynamo_internals.autograd_function_depth() > self._depth:
            recorded[0].recorder.refuse_own_gradient()
        return self.tensor_for(recorded[0].apply(_SPECIAL_NAMES.get(name, name), values, named))
