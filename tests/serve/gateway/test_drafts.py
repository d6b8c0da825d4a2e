"""Speculative decoding over HTTP, for a model with no denoiser."""

import pytest

from mercury_engines.hooks import FullWidth
from mercury_serve.config import Settings
from mercury_serve.control.cascade import controller_for
from mercury_serve.control.cost import CostModel, CostTracker
from tests.support.checkpoints import random_prompts, write_checkpoint
from tests.support.drafters import write_drafter
from tests.support.servers import choice_of, refusal

ASK = {"max_tokens": 40, "temperature": 1, "seed": 4, "ignore_eos": True}
LETTERS = {"logit_bias": dict.fromkeys(map(str, range(ord("a"), ord("z"))), 100)}


@pytest.fixture
def controllers(monkeypatch):
    """Those of the replicas that a test has started."""
    made = []
    monkeypatch.setattr(
        "mercury_serve.replica.engine_thread.controller_for",
        lambda *given: made.append(controller_for(*given)) or made[-1],
    )
    return made


@pytest.mark.parametrize(
    "fields", [{}, {"guided_regex": "[a-z]{9}-[0-9]{20}", "quality": "instant"}]
)
def test_a_draft_model_changes_no_answer(serve, llama, fields):
    ask = ASK | fields | {"ignore_eos": "guided_regex" not in fields}
    plain, _ = serve(llama, method="autoregressive")
    drafting, _ = serve(llama, draft_model=str(llama))
    reply = drafting.chat(**ask)
    assert choice_of(reply) == choice_of(plain.chat(**ask))
    assert list(reply.json()["denoising"]["steps_by_quality"]) == ["high"]


def test_instant_is_the_draft_models_own_answer_and_says_so(serve, llama, stranger):
    server, engine = serve(llama, draft_model=str(stranger))
    ask = {"prompt": [5, 6, 7]} | ASK
    reply = server.post("/v1/completions", **ask, quality="instant", **LETTERS)
    alone, _ = serve(stranger, method="autoregressive")
    assert choice_of(reply) == choice_of(alone.post("/v1/completions", **ask, **LETTERS))
    assert reply.json()["denoising"]["tokens_by_quality"] == {"instant": 40}
    assert server.metric("mercury_request_tokens_total", quality="instant") == 40
    assert server.http.get("/v1/models").json()["data"][0]["ladder"]["rungs"][-1] == "instant"
    assert not engine.loop.busy


@pytest.mark.parametrize(
    ("settings", "fields", "is_allowed"),
    [
        ({}, {}, False),
        ({}, {"min_quality": "instant"}, True),
        ({"min_quality": "instant"}, {}, True),
    ],
)
def test_a_late_answer_is_handed_over_only_if_the_caller_or_the_operator_allows_it(
    serve, llama, settings, fields, is_allowed, controllers
):
    server, _ = serve(llama, draft_model=str(llama), **settings)
    controllers[-1].forecast.costs = CostTracker(CostModel((1, 2), (100, 101), 1e-9))
    reply = server.chat(**ASK, tpot_ms=5000, **fields)
    assert ("instant" in reply.json()["denoising"]["tokens_by_quality"]) == is_allowed


def test_a_prediction_reaches_the_engine_as_text_or_in_parts(serve, llama, controllers):
    server, _ = serve(llama)
    controllers[-1].decide = FullWidth().decide  # Costs must not matter.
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


def test_a_drafter_in_the_published_layout_saves_passes_and_changes_no_answer(
    tmp_path, serve, controllers
):
    """A wrong loader would still give the right text. Only the saving shows that the parts fit."""
    target = write_checkpoint(tmp_path / "target", "qwen3", head_dim=16, initializer_range=0.1)
    prompts = random_prompts([6] * 12)
    drafter = write_drafter(target, tmp_path / "drafter", prompts, answer_tokens=16, steps=250)

    def answers(server, **fields):
        ask = {"max_tokens": 16, "ignore_eos": True, "temperature": 0} | fields
        # Each has a salt of its own, so that none is drafted from an earlier answer.
        replies = [
            server.post(
                "/v1/completions", prompt=prompt, cache_salt=f"{prompt}{fields}", **ask
            ).json()
            for prompt in prompts
        ]
        steps = sum(reply["denoising"]["steps"] for reply in replies)
        return [reply["choices"][0]["text"] for reply in replies], 16 * len(prompts) / steps

    (plain, _), (drafted, _) = serve(target), serve(target, draft_model=str(drafter))
    controllers[-1].decide = FullWidth().decide  # A model this small is not worth drafting for.
    (expected, by_lookup), (found, tokens_a_pass) = answers(plain), answers(drafted)
    assert found == expected
    assert tokens_a_pass > max(2, 1.5 * by_lookup)
    assert answers(drafted, temperature=1, seed=3)[0] == answers(plain, temperature=1, seed=3)[0]
