"""Penalties, biases, logprobs and suffixes, with every decoding method."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from mercury_engines import Engine, RequestError, Sampling
from tests.support.checkpoints import EOS, oracle
from tests.support.goldens import MASK, load_golden

PROMPT = [11, 7, 93, 40, 7, 118, 5, 64, 21]
GREEDY = Sampling(max_new_tokens=24, temperature=0, seed=0, ignore_eos=True, quality="high")


@pytest.fixture(params=["llada", "dream", "sdar", "fast_dllm_v2", "gemma", "converted"])
def engine(request):
    if request.param not in ("gemma", "converted"):
        return load_golden(request.param)
    folder = request.getfixturevalue(request.param)
    return Engine.load(folder[0] if request.param == "gemma" else folder, backend="torch")


def one(engine, **settings):
    return engine.generate([PROMPT], replace(GREEDY, **settings))[0]


@pytest.mark.parametrize("pace", [{"quality": "instant"}, {"denoising_steps": 8}])
def test_a_bias_bans_a_token_or_forces_it_at_any_pace(engine, pace):
    usual = set(one(engine, **pace).token_ids)
    assert not usual & set(one(engine, **pace, logit_bias=dict.fromkeys(usual, -100)).token_ids)
    assert set(one(engine, **pace, logit_bias={77: 100}).token_ids) == {77}


def test_a_penalty_breaks_up_a_repetition(engine):
    def repeats(**settings):
        return Counter(one(engine, logit_bias={77: 25}, **settings).token_ids)[77]

    assert repeats(frequency_penalty=2) < repeats()


def test_min_tokens_puts_off_the_end(engine):
    eager = {
        "ignore_eos": False,
        "logit_bias": dict.fromkeys(engine.loop.limits.stop_token_ids, 100),
    }
    assert len(one(engine, **eager, quality="instant").token_ids) == 1
    assert len(one(engine, **eager, quality="instant", min_tokens=5).token_ids) == 6


@pytest.mark.parametrize("settings", [{}, {"quality": "instant", "temperature": 0.9}])
def test_logprobs_change_nothing_and_describe_each_token(engine, settings):
    scored = one(engine, **settings, logprobs=3)
    assert scored.token_ids == one(engine, **settings).token_ids
    for token, (value, top) in zip(scored.token_ids, scored.logprobs, strict=True):
        assert len(top) == 3
        assert value == dict(top)[token] if token in dict(top) else value <= top[-1][1] < 0


def test_verify_gives_the_models_own_logprobs_and_penalties(converted):
    engine, model = Engine.load(converted, backend="torch"), oracle(converted / "base")
    result = one(
        engine, logprobs=0, presence_penalty=0.2, frequency_penalty=0.1, repetition_penalty=1.3
    )
    rows = model(torch.tensor([PROMPT + result.token_ids])).logits[0, len(PROMPT) - 1 : -1]
    for at, (logits, token) in enumerate(zip(rows, result.token_ids, strict=True)):
        assert result.logprobs[at].value == pytest.approx(
            logits.log_softmax(0)[token].item(), abs=1e-4
        )
        for seen in {*PROMPT, *result.token_ids[:at]}:
            logits[seen] *= 1 / 1.3 if logits[seen] > 0 else 1.3
        for written, count in Counter(result.token_ids[:at]).items():
            logits[written] -= 0.2 + 0.1 * count
        assert token == logits.argmax()
    assert result.token_ids != one(engine).token_ids


def test_min_p_of_one_leaves_only_the_best_token(llama):
    engine = Engine.load(llama, backend="torch")
    assert one(engine, temperature=2, min_p=1).token_ids == one(engine).token_ids
    assert one(engine, temperature=2).token_ids != one(engine).token_ids


@pytest.mark.parametrize("cache", [None, "dual"])
def test_a_masked_model_sees_a_suffix_beyond_its_masks(cache):
    engine, spans = load_golden("llada"), []
    forward = engine.loop.backend.forward
    engine.loop.backend.forward = lambda batch: spans.extend(batch) or forward(batch)
    first = one(engine, suffix=[3, 4, 5], cache=cache).token_ids
    assert list(spans[0].tokens) == [*PROMPT, *[MASK] * 24, 3, 4, 5]
    assert len(first) == 24
    assert first != one(engine, suffix=[200, 100, 50], cache=cache).token_ids


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"suffix": [3]}, "suffix is not supported"), ({"logit_bias": {EOS + 99: 1}}, "token id")],
)
def test_what_cannot_be_honoured_is_refused(llama, settings, cause):
    with pytest.raises(RequestError, match=cause):
        one(Engine.load(llama, backend="torch"), **settings)
