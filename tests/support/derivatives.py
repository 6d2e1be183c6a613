"""A conformance case as a function of its differentiable tensors, on attnhub and on the oracle."""

import torch

from attnhub.api.explain import function_for
from attnhub.backends.support import dropout
from attnhub.call.inputs import Tensors
from attnhub.conformance.case import Inputs
from attnhub.conformance.oracle import reference
from attnhub.runtime import ops
from tests.support.helpers import DEVICE


class Differentiated:
    """`primals` are q, k, v and any bias and sinks. Padding holds NaN in them, and in their `directions`."""

    def __init__(self, case, backend=None, device=DEVICE):
        self.inputs = inputs = Inputs(case, device)
        self.names = [name for name in ("bias", "sinks") if name in inputs.keywords]
        self.primals = inputs.q, inputs.k, inputs.v, *(inputs.keywords[name] for name in self.names)
        self.keywords = inputs.keywords | {"return_lse": True, "backend": backend}
        self._keeps = self._dropout_mask(case) if case.dropout_p else None

    def directions(self):
        randoms = (self.inputs.random(*x.shape, dtype=x.dtype) for x in self.primals)
        return tuple(
            t.masked_fill(x.isnan() | x.isposinf(), torch.nan) for t, x in zip(randoms, self.primals, strict=True)
        )

    def ours(self, q, k, v, *others):
        torch.manual_seed(0)
        keywords = self.keywords | dict(zip(self.names, others, strict=True))
        return _finite(*function_for(keywords)(q, k, v, **keywords))

    def oracle(self, q, k, v, *others):
        keywords = self.keywords | dict(zip(self.names, others, strict=True))
        factors = None if self._keeps is None else self._keeps.to(q.dtype) / (1 - keywords["dropout_p"])
        return _finite(*reference(q, k, v, factors, **keywords))

    def _dropout_mask(self, case):
        """The one that `ours` draws in a dense call."""
        torch.manual_seed(0)
        seed, sizes = ops.seeded(Tensors(*self.primals[:3])).seed, (case.heads, case.queries[0], self.inputs.k.shape[1])
        ranges = (torch.arange(size, dtype=torch.int32, device=seed.device) for size in (self.inputs.batch, *sizes))
        return dropout.keeps(seed, case.dropout_p, *torch.meshgrid(*ranges, indexing="ij"))


def _finite(out, lse):
    return out, lse.masked_fill(lse == -torch.inf, 0)


def without_nan(tensors):
    """For the oracle, since the derivatives of its own operators would spread NaN from the padding."""
    return tuple(x.nan_to_num(0, 0, -torch.inf) for x in tensors)


def doubled(tensors):
    return tuple(x.double() for x in tensors)


def assert_as_accurate(found, plain, truth, factor):
    """The conformance suite's rule: `factor` times the error of plain PyTorch in this dtype, and a rounding floor."""
    dtype = found[0].dtype
    for ours, theirs, exact in zip(found, plain, truth, strict=True):
        floor = torch.finfo(dtype).eps * (16 if dtype.itemsize > 2 else 1) * exact.abs().max()
        assert (ours.double() - exact).abs().max() <= factor * (theirs.double() - exact).abs().max() + floor
