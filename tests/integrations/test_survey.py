"""The survey of transformers' architectures, on one of each kind, and on an attention function that is wrong."""

import pytest

import attnhub

transformers = pytest.importorskip("transformers")

from attnhub.integrations.transformers import masks  # noqa: E402
from attnhub.integrations.transformers.layers import attend  # noqa: E402
from tests.tools.survey_transformers import survey  # noqa: E402


@pytest.fixture(autouse=True)
def registered():
    attnhub.register_transformers()


@pytest.mark.parametrize("name", ["gemma3_text", "deepseek_v3", "bart", "whisper", "clip"])
def test_an_architecture_agrees_with_eager(name):
    assert survey(name) == ("agrees", "")


def test_a_model_that_needs_a_boolean_mask_agrees_with_sdpa():
    verdict, remark = survey("nemotron_asr_streaming_encoder")
    assert verdict == "agrees"
    assert "only with eager" not in remark


def test_such_a_model_is_refused_until_it_is_listed(monkeypatch):
    monkeypatch.setattr(masks, "NEEDS_BOOLEAN_MASK", set())
    verdict, remark = survey("nemotron_asr_streaming_encoder")
    assert verdict == "refused"
    assert "treats its mask as boolean" in remark


def test_a_model_that_would_bypass_attnhub_counts_as_refused():
    assert survey("bloom")[0] == "refused"


def test_ignored_padding_is_found(monkeypatch):
    def without_mask(module, query, key, value, attention_mask, **keywords):
        return attend(module, query, key, value, None, **keywords)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "attnhub", without_mask)
    assert survey("llama") == ("WRONG", "left padding")
