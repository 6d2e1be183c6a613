"""`merge` in either layout, above all with as many queries as heads, where shapes cannot tell the two apart."""

import pytest
import torch

import attnhub
from attnhub.conformance.oracle import reference
from tests.support.helpers import qkv

FORMS = {
    "as-given": lambda outs, lses: (outs, lses),
    "stacked": lambda outs, lses: (torch.stack(outs), torch.stack(lses)),
    "contiguous": lambda outs, lses: ([x.contiguous() for x in outs], lses),
}


def parts_of(q, k, v, layout):
    operands = [(q, k[:, span], v[:, span]) for span in (slice(3), slice(3, None))]
    if layout == "bhsd":
        operands = [[x.transpose(1, 2) for x in part] for part in operands]
    return zip(*(attnhub.attention(*part, return_lse=True, layout=layout) for part in operands), strict=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize(("seq", "heads"), [(4, 4), (5, 4), (1, 4), (4, 1), (1, 1)])
def test_merge_gives_the_whole_in_the_layout_of_its_parts(seq, heads, layout, form):
    inputs = qkv(2, seq, heads, keys=9, dtype=torch.float64, grad=True)
    out, lse = attnhub.merge(*FORMS[form](*parts_of(*inputs, layout)), layout=layout)
    merged, whole = (out.transpose(1, 2) if layout == "bhsd" else out, lse), reference(*inputs)
    incoming = [torch.randn_like(x) for x in whole]
    assert merged[0].is_contiguous()
    torch.testing.assert_close(merged, whole)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, incoming) for each in (merged, whole)))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("change", [lambda x: x, torch.clone, torch.Tensor.double, lambda x: x[..., :1]])
def test_a_swapped_layout_is_refused_by_its_strides(change, batch):
    outs, lses = parts_of(*qkv(batch, 4, 4, keys=9), "bhsd")
    outs = [change(outs[0]).contiguous(), change(outs[1])]
    for parts in (outs, lses), ([x[0] for x in outs], [x[0] for x in lses]):
        with pytest.raises(ValueError, match=r'outs\[1\] has the strides of .* pass layout="bhsd"'):
            attnhub.merge(*parts)


@pytest.mark.parametrize(("made_as", "merged_as"), [("bshd", "bhsd"), ("bhsd", "bshd")])
@pytest.mark.parametrize(("seq", "heads"), [(5, 4), (1, 4), (4, 1)])
def test_a_swapped_layout_is_refused_by_its_shapes(seq, heads, made_as, merged_as):
    with pytest.raises(ValueError, match=f'That fits layout="{made_as}"'):
        attnhub.merge(*parts_of(*qkv(2, seq, heads, keys=9), made_as), layout=merged_as)


@pytest.mark.parametrize(
    ("seq", "transposed"),
    [
        (4, lambda outs: [x.transpose(1, 2) for x in outs]),
        (4, lambda outs: torch.stack(outs).transpose(2, 3)),
        (5, lambda outs: [x.contiguous().transpose(1, 2) for x in outs]),
    ],
)
def test_parts_that_the_caller_has_transposed_need_no_layout(seq, transposed):
    inputs = qkv(2, seq, 4, keys=9)
    outs, lses = parts_of(*inputs, "bhsd")
    torch.testing.assert_close(attnhub.merge(transposed(outs), lses), reference(*inputs))


def test_an_expanded_part_shows_no_layout():
    out, lse = attnhub.attention(*qkv(2, 4, 4), return_lse=True)
    absent = torch.zeros(4, 32).expand(out.shape), torch.full_like(lse, -torch.inf)
    torch.testing.assert_close(attnhub.merge(*zip((out, lse), absent, strict=True)), (out, lse))


@pytest.mark.parametrize("layout", ["sbhd", None, ["bhsd"]])
def test_an_unknown_layout(layout):
    with pytest.raises(ValueError, match='layout must be "bshd" or "bhsd"'):
        attnhub.merge(*parts_of(*qkv(), "bshd"), layout=layout)
