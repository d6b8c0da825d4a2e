"""Tests mercury-diffusion itself, which is the shipped LoRA on its real base model."""

import pytest

from mercury_engines import Engine, Sampling
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from mercury_engines.sampling import RUNGS
from mercury_serve.config import Settings
from mercury_serve.protocol.messages import Message
from mercury_serve.replica.profile import read_calibration
from mercury_serve.text.tokenizer import Tokenizer
from tests.test_default_model import POLICY, QUESTIONS

pytestmark = pytest.mark.default_model


@pytest.fixture(scope="module")
def source():
    return locate("mercury-diffusion")


def test_the_shipped_weights_are_small_and_have_their_calibration(source, tmp_path):
    assert sum(path.stat().st_size for path in source.trained_files) < 20_000_000
    shipped = read_calibration(Settings(cache_dir=tmp_path), Model(source).fingerprint, "block")
    assert list(shipped.ladder.paces) == list(RUNGS)


def test_it_reads_a_policy_that_it_was_not_trained_on_and_lower_rungs_take_fewer_steps(source):
    tokenizer, engine = Tokenizer(source.folder), Engine.load("mercury-diffusion")
    policy = Message(role="system", content=POLICY)
    prompts = [tokenizer.encode_chat([policy, Message(role="user", content=q)]) for q in QUESTIONS]
    high, low = (
        engine.generate(prompts, Sampling(max_new_tokens=48, temperature=0, quality=rung))
        for rung in ("high", "low")
    )
    assert engine.method == "block"
    assert "four working days" in tokenizer.decode(high[0].token_ids)
    assert "Forgot password" in tokenizer.decode(high[-1].token_ids)
    paces = [
        sum(len(r.token_ids) for r in each) / sum(r.steps for r in each) for each in (high, low)
    ]
    assert 1 < paces[0] < paces[1] / 1.5
