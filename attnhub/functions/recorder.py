"""Stand-ins for a function's arguments, which write down what is done to them.

A function runs on them at every call. That takes microseconds, and leaves nothing to go stale: closures, globals and
attributes are read afresh. torch.compile traces this module, and so guards on all that the function reads.
"""

import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from attnhub.functions.program import INPUTS, Kind

DTYPES: dict[Kind, torch.dtype] = {"bool": torch.bool, "int": torch.int32, "long": torch.int64, "float": torch.float32}
KIND_OF: dict[torch.dtype, Kind] = {
    torch.bool: "bool", torch.uint8: "int", torch.int8: "int", torch.int16: "int", torch.int32: "int",
    torch.int64: "long", torch.float16: "float", torch.bfloat16: "float", torch.float32: "float",
    torch.float64: "float",
}  # fmt: skip
OPERATORS: dict[str, Callable[..., Any]] = {}  # by torch's names. operators.py fills it
IN_PLACE: set[str] = set()  # those of them that in torch write to their first operand

_SMALL_INTEGER = 2**28  # sums of a few of these and an index fit in 32 bits
LARGEST_INTEGER = 2**60


class Recorder:
    def __init__(self, name: str, device: torch.device, has_gradients: bool = False, is_double: bool = False) -> None:
        self.name, self.device, self.has_gradients, self._is_double = name, device, has_gradients, is_double
        self.overwritten: list[Any] = []  # by `+=` and its like, which here only return the new value
        self.nodes: list[tuple[str, Kind, Any, tuple[int, ...]]] = []
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []
        self.floats: list[float] = []
        self.limits: list[tuple[int, int]] = []

    def add(self, op: str, kind: Kind, operands: tuple[int, ...] = (), value: Any = 0) -> "Value":
        self.nodes.append((op, kind, value, operands))
        return Value(self, len(self.nodes) - 1, kind)

    def refuse(self, what: str, fix: str) -> NoReturn:
        raise ValueError(f"{self.name} {what}, which attnhub cannot run for each score: {fix}")

    def check_precision(self, dtype: torch.dtype, what: str) -> None:
        """Rounding would make equal what float64 was chosen to tell apart, such as times in seconds since 1970."""
        if dtype == torch.float64 and not self._is_double:
            self.refuse(what, "its floats are float32 here, so use .float() if that is precise enough, or integers")

    def refuse_own_gradient(self) -> NoReturn:
        self.refuse("computes under no_grad or in an autograd.Function", "stop a gradient with .detach()")

    def lift(self, x: Any) -> "Value":
        """An operand as a node."""
        for old in self.overwritten:
            if old is x:
                self.refuse("changes a value in place and reads it under another name", "write x = x + y, not x += y")
        if isinstance(x, Value):
            if x.recorder is not self:
                self.refuse("uses a value from another call of a function", "keep no argument after it returns")
            return x
        if isinstance(x, bool):
            return self.add("constant", "bool", (), 1 if x else 0)
        if isinstance(x, (np.ndarray, np.generic)) and x.ndim == 0:  # torch.compile holds it in a tensor
            return self.lift(torch.as_tensor(x) if torch.compiler.is_dynamo_compiling() else x.item())
        if isinstance(x, int | torch.SymInt | float | torch.SymFloat):
            return self.number(x)
        if isinstance(x, Tensor):
            if x.ndim == 0 and x.is_cpu and self.device.type != "cpu" and not x.requires_grad:  # as torch allows
                return self.load(x.to(self.device), ()) if torch.compiler.is_compiling() else self.lift(x.item())
            return self.load(x, ())
        if isinstance(x, Slice):
            return self.load(x.tensor, x.indices)
        if isinstance(x, numbers.Real):
            return self.number(int(x) if isinstance(x, numbers.Integral) else float(x))
        self.refuse(f"computes with a value of type {type(x).__name__}", "use numbers and entries of tensors")

    def number(self, x: Any) -> "Value":
        """Numbers are arguments of a kernel, so that a new one builds nothing."""
        if isinstance(x, float | torch.SymFloat):
            self.floats.append(x)  # type: ignore[arg-type]
            return self.add("float", "float", (), len(self.floats) - 1)
        if not -LARGEST_INTEGER < x < LARGEST_INTEGER:
            self.refuse(f"uses the integer {x}", "use one below 2**60")
        self.integers.append(x)
        is_small = -_SMALL_INTEGER < x < _SMALL_INTEGER
        return self.add("integer", "int" if is_small else "long", (), len(self.integers) - 1)

    def index(self, x: Tensor, earlier: tuple[int, ...], at: Any) -> "Value | Slice":
        indices = earlier
        for each in at if isinstance(at, tuple) else (at,):
            if each is None or each is Ellipsis or isinstance(each, slice | list):
                self.refuse("indexes a tensor with a slice, a list, None or ...", "give each axis one integer")
            index = self.lift(each)
            if index.kind not in ("int", "long"):
                self.refuse(f"indexes a tensor with a {index.kind}", "convert the index with .long()")
            indices = (*indices, index.node)
        return Slice(self, x, indices) if len(indices) < x.ndim else self.load(x, indices)

    def load(self, x: Tensor, indices: tuple[int, ...]) -> "Value":
        if len(indices) != x.ndim:
            self.refuse(
                f"uses a tensor of shape {tuple(x.shape)} with {len(indices)} indices",
                "give each axis one index, as in table[h, i - j]",
            )
        if x.dtype not in KIND_OF:
            self.refuse(f"reads a {x.dtype} tensor", "convert it outside the function")
        if indices:
            self.check_precision(x.dtype, "reads a float64 tensor")
        for axis, node in enumerate(indices):
            if node < len(INPUTS):
                self.limits.append((node - 1, x.shape[axis]))
        op = "learned" if x.requires_grad and self.has_gradients else "load"
        for slot, known in enumerate(self.tensors):
            if known is x:
                return self.add(op, KIND_OF[x.dtype], indices, slot)
        self.tensors.append(x)
        return self.add(op, KIND_OF[x.dtype], indices, len(self.tensors) - 1)


class Recorded:
    """What torch's functions and a tensor's methods hand to `OPERATORS`."""

    recorder: Recorder

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return recorded_among(arguments, keywords or {})[0].apply(name_of(function), arguments, keywords or {})

    def apply(self, name: str, arguments: Any, keywords: dict[str, Any]) -> Any:
        if name in ("__bool__", "__float__", "__index__", "__iter__", "__setitem__"):  # as a mode reports them
            getattr(self, name)(*arguments[1:])
        if name not in OPERATORS:
            self.recorder.refuse(
                f"uses the operator {name}",
                "compute that outside the function and index the result, or use the operators in docs/masks.md",
            )
        if keywords.get("out") is not None:
            self.recorder.refuse(f"gives {name} the argument out", "use what it returns")
        if self.recorder.has_gradients and not torch.is_grad_enabled():
            self.recorder.refuse_own_gradient()
        result = OPERATORS[name](self.recorder, *arguments, **keywords)
        if name in IN_PLACE or keywords.get("inplace"):
            self.recorder.overwritten.append(arguments[0])
        # An operator such as clone hands its operand back, which must not be overwritten along with the copy.
        return Value(self.recorder, result.node, result.kind) if isinstance(result, Value) else result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        return self.apply(name, (self,), {})

    def __bool__(self) -> bool:
        self.recorder.refuse(
            "branches on a tensor (with if, and, or, not, min, max or a chained comparison)",
            "use torch.where, &, |, ~, torch.minimum or torch.maximum",
        )

    def __float__(self) -> float:
        self.recorder.refuse("turns a tensor into a Python number", "use torch's functions, not those of math")

    def __index__(self) -> int:
        self.recorder.refuse("turns a tensor into a Python int", "make a tensor of what it indexes")

    def __iter__(self) -> NoReturn:
        """Python would otherwise count up for ever, since no index is out of range here."""
        self.recorder.refuse("iterates over a tensor", "index each entry, as in points[i, 0] and points[i, 1]")

    def __setitem__(self, at: Any, value: Any) -> None:
        self.recorder.refuse("assigns to a part of a tensor", "use torch.where")


def name_of(function: Any) -> str:
    """Its key in `OPERATORS`. The method `where` takes its operands in another order than the function."""
    name = f"{function.__name__}"  # torch 2.11 knows that of a builtin for a string only after this
    return "Tensor.where" if name == "where" and function is not torch.where else name


def recorded_among(arguments: Any, keywords: dict[str, Any]) -> list[Recorded]:
    flat = [each for x in (*arguments, *keywords.values()) for each in (x if isinstance(x, tuple | list) else (x,))]
    return [x for x in flat if isinstance(x, Recorded)]


class Value(Recorded):
    """One number for each score. To the function it is a tensor with no axes."""

    ndim, shape = 0, ()

    def __init__(self, recorder: Recorder, node: int, kind: Kind) -> None:
        self.recorder, self.node, self.kind = recorder, node, kind

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.kind]

    @property
    def device(self) -> torch.device:
        return self.recorder.device

    def __len__(self) -> int:
        """With `__getitem__`, this is the first thing that torch.tensor() asks of what it is given."""
        self.recorder.refuse("uses one number as a sequence, as torch.tensor() does", "use it as it is, or with .to()")

    def __getitem__(self, at: Any) -> NoReturn:
        self.recorder.refuse("indexes what is one number", "use it as it is")


class Slice(Recorded):
    """A captured tensor that has only its first indices, as in the middle of `ids[b][i]`."""

    def __init__(self, recorder: Recorder, tensor: Tensor, indices: tuple[int, ...]) -> None:
        self.recorder, self.tensor, self.indices = recorder, tensor, indices
        self.shape, self.ndim = tensor.shape[len(indices) :], tensor.ndim - len(indices)
        self.dtype, self.device = tensor.dtype, tensor.device

    def __getitem__(self, at: Any) -> "Value | Slice":
        return self.recorder.index(self.tensor, self.indices, at)

    def __len__(self) -> int:
        return self.shape[0]
