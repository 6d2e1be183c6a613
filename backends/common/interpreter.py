"""Repairs that Triton's interpreter needs to run the kernels correctly. They hold only during our own launches.

The interpreter keeps bfloat16 as raw 16-bit integers and does integer arithmetic on them, truncates where a GPU
rounds, rounds twice in a fused multiply-add, gives a dot product other last bits in another tile, broadcasts a
comparison of scalars as integers (which 3.9 refuses as a mask), and in 3.6 cannot take a loop bound from a tensor
under numpy 2.4. It also spends most of its time on work that has no effect, which is left out. All its private names
are used here alone.
"""

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_Builder = interpreter.InterpreterBuilder
_lock = threading.Lock()  # the interpreter patches triton.language for the length of a launch


def _widen(x: Any) -> Any:
    if x.dtype.scalar != tl.bfloat16:
        return x
    return interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_bfloat16(data: Any) -> Any:
    rounded = torch.from_numpy(np.array(data, dtype=np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


@contextlib.contextmanager
def repaired() -> Iterator[None]:
    cast, splat = _Builder.cast_impl, _Builder.create_splat
    patch_tensor, patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang
    builder, patched = interpreter.interpreter_builder, dict[str, Any]()

    def new_cast(self: Any, x: Any, dtype: Any, *_rounding: Any) -> Any:
        x = _widen(x)
        return _round_to_bfloat16(x.data) if dtype.scalar == tl.bfloat16 else cast(self, x, dtype)

    def new_dot(self: Any, a: Any, b: Any, start: Any, *_precision: Any) -> Any:
        sums = _widen(a).data.astype(np.float64) @ _widen(b).data.astype(np.float64) + start.data
        return interpreter.TensorHandle(sums.astype(start.data.dtype), start.dtype.scalar)

    def new_fma(self: Any, x: Any, y: Any, z: Any) -> Any:
        return interpreter.TensorHandle(
            (x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
        )

    def new_splat(self: Any, block: Any, x: Any) -> Any:
        return splat(self, block, interpreter.TensorHandle(x.data, tl.int1) if x.data.dtype == np.bool_ else x)

    def new_patch_tensor(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def patch_language_once(function: Any) -> Any:
        """Triton patches it again at every call of a device function, though only the function's module matters."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    # Outside debug mode, the interpreter checks each integer operation for overflow and drops the answer.
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    with (
        _lock,
        mock.patch.multiple(
            _Builder,
            cast_impl=new_cast,
            create_fp_to_fp=new_cast,
            create_dot=new_dot,
            create_fma=new_fma,
            create_splat=new_splat,
        ),
        mock.patch.multiple(interpreter, _patch_lang_tensor=new_patch_tensor, _patch_lang=patch_language_once),
        mock.patch.object(builder, "options", options),
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
    ):
        yield
