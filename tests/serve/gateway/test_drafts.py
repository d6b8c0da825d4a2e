"""Speculative decoding over HTTP, for a model with no denoiser."""

import pytest

from mercury_engines.hooks import FullWidth
from mercury_serve.config import Settings
from tests.support.servers import choice_of, refusal

ASK = {"max_tokens": 40, "temperature": 1, "seed": 4, "ignore_eos": True}
LETTERS = {"logit_bias": dict.fromkeys(map(str, range(ord("a"), ord("z"))), 100)}


@pytest.mark.parametrize(
    "fields", [{}, {"quality": "instant"}, {"guided_regex": "[a-z]{9}-[0-9]{20}"}]
)
def test_a_draft_model_changes_no_answer(serve, llama, fields):
    ask = ASK | fields | {"ignore_eos": "guided_regex" not in fields}
    plain, _ = serve(llama, method="autoregressive")
    drafting, _ = serve(llama, draft_model=str(llama))
    reply = drafting.chat(**ask)
    assert choice_of(reply) == choice_of(plain.chat(**ask))
    assert list(reply.json()["denoising"]["steps_by_quality"]) == ["high"]


def test_a_prediction_reaches_the_engine_as_text_or_in_parts(serve, llama):
    server, engine = serve(llama)
    engine.loop.policy.decide = FullWidth().decide  # Costs must not matter.
    first = server.chat(**ASK, **LETTERS)
    text = choice_of(first)["message"]["content"]
    parts = [{"type": "text", "text": part} for part in (text[:9], text[9:])]
    for salt, content in enumerate((text, parts)):
        prediction = {"type": "content", "content": content}
        reply = server.chat(**ASK, **LETTERS, prediction=prediction, cache_salt=str(salt))
        assert choice_of(reply) == choice_of(first)
        assert reply.json()["denoising"]["steps"] < first.json()["denoising"]["steps"] / 3
    assert refusal(server.chat(prediction="text"))[0] == 400


@pytest.mark.parametrize(
    ("settings", "drafter"),
    [
        ({}, "mercury-mini"),
        ({"draft_model": "other"}, "other"),
        ({"draft_model": "none"}, None),
        ({"method": "autoregressive"}, None),
    ],
)
def test_mercury_small_comes_with_a_draft_model(settings, drafter):
    assert Settings(model="mercury-small", **settings).drafter == drafter
