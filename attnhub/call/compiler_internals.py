"""Repairs to torch.compile, without which an append to a view of a larger tensor writes to the wrong place.

torch replaces each view that an op writes to by a base and offsets into it, and gets those offsets wrong in several
ways. The repairs use private names of Dynamo and Inductor. tests/runtime/test_compiled_views.py has a case for each.
"""

import functools
import operator
import sys
from typing import Any

import torch


def guard_offsets(k_cache: torch.Tensor, v_cache: torch.Tensor) -> None:
    """For code that Dynamo traces. Where a graph would keep its inputs' first offsets, others now compile again."""
    torch._dynamo.comptime.comptime(_guard_offsets)


def _guard_offsets(context: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import TensorProperty, TensorPropertySource
    from torch.fx.experimental.symbolic_shapes import guard_int

    graph = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    caches = [context.get_local(name).as_fake() for name in ("k_cache", "v_cache")]
    pools = [cache.untyped_storage() for cache in caches]
    inputs = [node.meta["grapharg"] for node in graph.root_tracer.graph.find_nodes(op="placeholder")]
    inputs = [x for x in inputs if isinstance(x.fake_tensor, torch.Tensor) and x.fake_tensor.untyped_storage() in pools]
    overlapping = torch._C._dynamo.guards.compute_overlapping_tensors([x.example for x in inputs], symbolic=False)
    # Only Inductor counts a view that the graph takes from wherever its input starts.
    takes_views = not {*map(id, caches)} <= {id(x.fake_tensor) for x in inputs}
    keeps_offsets = takes_views and getattr(graph.compiler_fn, "_compiler_name", None) != "inductor"
    for at, each in enumerate(inputs):
        x = each.fake_tensor
        if at in overlapping:
            for size in x.storage_offset(), *x.shape, *x.stride():
                guard_int(size)
        elif not keeps_offsets or isinstance(x.storage_offset(), torch.SymInt):
            continue
        offset = TensorPropertySource(each.source, TensorProperty.STORAGE_OFFSET)
        install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
        context.graph().call_function(operator.pos, (int(x.storage_offset()),))  # the disk caches see only the graph


def repair_offsets() -> None:
    _repair_slices()
    if lowering := sys.modules.get("torch._inductor.lowering"):
        _repair_inductor(lowering)


@functools.cache
def _repair_slices() -> None:
    """A view may be rebuilt as a slice of its base, but that forgets the base's own offset."""
    from torch._higher_order_ops import auto_functionalize
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    try_use_slice = auto_functionalize.try_use_slice

    def from_the_start(base: torch.Tensor, tensor: torch.Tensor) -> Any:
        return try_use_slice(base, tensor) if statically_known_true(base.storage_offset() == 0) else None

    auto_functionalize.try_use_slice = from_the_start


@functools.cache
def _repair_inductor(lowering: Any) -> None:
    aten = torch.ops.aten
    as_strided = lowering.lowerings[aten.as_strided.default]

    def expression(x: Any) -> Any:
        return x.node.expr if isinstance(x, torch.SymInt) else x

    def traced_offset(_: Any) -> Any:
        """Inductor would take a symbolic offset for 0."""
        return expression(lowering.V.graph.current_node.meta["val"])

    def from_the_storage(x: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
        """Before torch 2.13, Inductor counts an offset from an input's first element, rather than its storage's."""
        name = (x.data.unwrap_view() if isinstance(x.data, lowering.ir.BaseView) else x).maybe_get_name()
        for node in lowering.V.graph.module.graph.find_nodes(op="placeholder"):
            if node.name == name and storage_offset is not None:
                storage_offset -= expression(node.meta["val"].storage_offset())
        return as_strided(x, size, stride, storage_offset)

    lowering.lowerings[aten.sym_storage_offset.default] = traced_offset
    if torch.__version__ < "2.13":
        lowering.lowerings[aten.as_strided.default] = from_the_storage
