"""use_backend() and record() belong to the task that entered them, in compiled code too, and warn if never entered."""

import asyncio
import contextvars
import gc
import warnings

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import attnhub
from tests.support.helpers import qkv


def attend(q, k, v):
    return attnhub.attention(q, k, v)


def backends_of(function=attend):
    with attnhub.record() as decisions:
        function(*qkv())
    return [decision.forward for decision in decisions]


def compiled(function, fullgraph=True):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, backend=counter, fullgraph=fullgraph), counter


def together(*coroutines):
    async def main():
        return await asyncio.gather(*coroutines)

    return asyncio.run(main())


@pytest.mark.parametrize("compiles", [False, True])
def test_each_task_keeps_its_own_backend_across_an_await(compiles):
    function, counter = compiled(attend) if compiles else (attend, None)

    async def task(text, steps):
        seen = []
        with attnhub.use_backend(text):
            for _ in range(steps):
                await asyncio.sleep(0)
                seen += backends_of(function)
        await asyncio.sleep(0)
        return seen, backends_of(function)

    assert together(task("chunked", 2), task("cpu", 4), task(None, 3), task("chunked", 5)) == [
        (["sdpa-chunked"] * 2, ["sdpa-cpu"]),
        (["sdpa-cpu"] * 4, ["sdpa-cpu"]),
        (["sdpa-cpu"] * 3, ["sdpa-cpu"]),
        (["sdpa-chunked"] * 5, ["sdpa-cpu"]),
    ]
    assert not compiles or counter.frame_count <= 4  # two texts, and no text before and after a block


def test_work_that_a_block_hands_to_a_task_or_to_its_thread_is_in_the_block():
    async def task():
        attend(*qkv())
        await asyncio.to_thread(attend, *qkv())

    with attnhub.use_backend("chunked"), attnhub.record() as decisions:
        together(task())
    assert [decision.forward for decision in decisions] == ["sdpa-chunked"] * 2


def test_each_task_records_only_its_own_calls_and_recomputations():
    def step(seq):
        checkpoint(attend, *qkv(seq=seq, grad=True), use_reentrant=False).sum().backward()

    async def unrecorded(seq):
        for _ in range(2):
            await asyncio.sleep(0)
            step(seq)

    async def recorded(seq):
        with attnhub.record() as decisions:
            await unrecorded(seq)
        return [decision.problem.seq_q for decision in decisions]

    assert together(recorded(5), unrecorded(6), recorded(7)) == [[5] * 4, None, [7] * 4]


def test_a_task_that_outlives_a_record_adds_nothing_to_it():
    async def main():
        with attnhub.record() as decisions:
            later = asyncio.create_task(asyncio.to_thread(backends_of))
        return await later, decisions

    assert asyncio.run(main()) == (["sdpa-cpu"], [])


def held(text):
    with attnhub.use_backend(text):
        yield


def test_a_block_that_ends_out_of_order_takes_only_its_own_choice_away():
    generator = held("cpu")
    next(generator)
    with attnhub.use_backend("chunked"):
        generator.close()
        assert backends_of() == ["sdpa-chunked"]
    assert attnhub.explain(*qkv()).basis == "default"


def test_a_block_that_ends_in_another_task_leaves_that_task_alone():
    generator = held("cpu")
    contextvars.copy_context().run(next, generator)
    with attnhub.use_backend("chunked"):
        generator.close()
        assert backends_of() == ["sdpa-chunked"]


def test_compiled_code_is_guarded_on_the_text_and_not_on_the_block():
    module = torch.nn.Module()
    module.forward = attend
    function, counter = compiled(module)
    for _ in range(3):
        with attnhub.use_backend("chunked"):
            assert backends_of(function) == ["sdpa-chunked"]
            with attnhub.use_backend("cpu"):
                assert backends_of(function) == ["sdpa-cpu"]
                with attnhub.use_backend("chunked"), attnhub.use_backend(None):
                    assert backends_of(function) == ["sdpa-chunked"]
    assert counter.frame_count == 2


def test_code_compiled_before_any_block_honours_the_first():
    def run():
        function, _ = compiled(attend)
        before = backends_of(function)
        with attnhub.use_backend("chunked"):
            return before + backends_of(function)

    assert contextvars.Context().run(run) == ["sdpa-cpu", "sdpa-chunked"]


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("breaks", "made_outside"), [(False, False), (True, False), (True, True)])
def test_a_block_inside_compiled_code_nests_in_one_outside(breaks, made_outside):
    outside = attnhub.use_backend("cpu") if made_outside else None

    def both(q, k, v):
        with outside if made_outside else attnhub.use_backend("cpu"):
            q = attend(q, k, v)
            if breaks:
                torch._dynamo.graph_break()
            q = attend(q, k, v)
        return attend(q, k, v)

    function, _ = compiled(both, fullgraph=not breaks)
    for _ in range(2):
        with attnhub.use_backend("chunked"):
            assert backends_of(function) == ["sdpa-cpu", "sdpa-cpu", "sdpa-chunked"]
            assert backends_of() == ["sdpa-chunked"]
        assert backends_of(function) == ["sdpa-cpu"] * 3
        assert attnhub.explain(*qkv()).basis == "default"


def test_a_block_that_compiled_code_enters_holds_across_a_graph_break():
    def stacked(q, k, v):
        block = attnhub.use_backend("chunked")
        block.__enter__()
        q = attend(q, k, v)
        torch._dynamo.graph_break()
        q = attend(q, k, v)
        block.__exit__()
        return attend(q, k, v)

    function, _ = compiled(stacked, fullgraph=False)
    assert [backends_of(function) for _ in range(2)] == [["sdpa-chunked", "sdpa-chunked", "sdpa-cpu"]] * 2


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: attnhub.use_backend("fa3"), "attnhub.use_backend('fa3')"),
        (lambda: attnhub.record(), "attnhub.record()"),
    ],
)
def test_a_bare_call_warns_at_its_line(make, call):
    with pytest.warns(RuntimeWarning) as caught:
        make()
    assert [(str(each.message), each.filename) for each in caught] == [
        (f"{call} was never entered, so it had no effect. Write `with {call}:`", __file__)
    ]


def test_nothing_warns_that_was_entered_or_refused():
    @attnhub.record()
    def decorated():
        pass

    with warnings.catch_warnings(record=True, action="always") as caught:
        with attnhub.use_backend("chunked"), attnhub.record():
            decorated()
        with pytest.raises(ValueError, match="unknown backend"):
            attnhub.use_backend("fa9")
        attnhub.use_backend(None)
        del decorated
        gc.collect()
    assert [str(each.message) for each in caught] == []
