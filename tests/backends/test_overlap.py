"""The steps of a build that can overlap do, and tracing does not. These fail when Triton's private names move."""

import pytest

pytest.importorskip("triton")

from tests.support import overlapping


def test_triton_is_hashed_while_its_driver_is_made(compiler):
    assert compiler(overlapping.hash_meets_driver)


def test_a_build_finds_the_hash_made(compiler):
    assert compiler(overlapping.hashes_made_and_reused) == (1, True)


@pytest.mark.parametrize("language", ["triton", "gluon"])
def test_a_thread_has_the_turn_while_it_traces_and_not_while_it_compiles(compiler, language):
    assert compiler(overlapping.turn_by_step, language) == {"tracing": True, "compiled": False, "restored": True}


def test_a_pass_starts_with_its_large_kernel(compiler):
    assert compiler(overlapping.order_of_builds)[:2] == ["backward_kernel", "preprocess_kernel"]


def test_a_build_that_traces_nothing_or_fails_gives_up_its_turn(compiler):
    assert compiler(overlapping.turn_after_a_hit_and_a_failure) == [False, False]
