"""Tests mercury-diffusion itself, which is the shipped LoRA on its real base model."""

import re

import pytest

from mercury_engines import Engine, Sampling
from mercury_engines.convert.block.ladder import WHOLE_BLOCKS, steps_per_window
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from mercury_engines.sampling import RUNGS
from mercury_serve import LLM, SamplingParams
from mercury_serve.config import Settings
from mercury_serve.protocol.messages import Message
from mercury_serve.replica.profile import read_calibration
from mercury_serve.text.tokenizer import Tokenizer
from tests.test_default_model import POLICY

pytestmark = pytest.mark.default_model

FACTS = {
    "How many days do I have to return an unused part?": "thirty days",
    "How do I follow my parcel?": "Track",
    "How do I reset my password?": "Forgot password",
    "A part arrived damaged. What should I send you?": "photo",
    "How soon is a refund sent?": "five working days",
    "Where do I take a parcel that I am returning?": "post office",
    "How soon does an order leave the warehouse?": "one working day",
    "Until when can I cancel an order?": "leaves the warehouse",
}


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
    prompts = [tokenizer.encode_chat([policy, Message(role="user", content=q)]) for q in FACTS]
    high, instant = (
        engine.generate(
            prompts, Sampling(max_new_tokens=48, temperature=0, quality=rung), policy=WHOLE_BLOCKS
        )
        for rung in ("high", "instant")
    )
    assert engine.method == "block"
    texts = [tokenizer.decode(result.token_ids) for result in high]
    # A model this small gets some wrong, and which ones depends on the processor's rounding.
    assert sum(fact in text for fact, text in zip(FACTS.values(), texts, strict=True)) >= 4, texts
    assert 1.5 * steps_per_window(instant) < steps_per_window(high) < 26


def test_the_text_that_a_grammar_dictates_takes_no_step_for_each_token():
    pattern = r"Urgent: (yes|no)\. Zebras quietly juggle seven purple umbrellas near Tuesday\."
    turns = [{"role": "user", "content": "I have lost my card."}]
    with LLM("mercury-diffusion") as llm:
        jumped, stepped = (
            llm.chat(turns, SamplingParams(temperature=0, guided_regex=pattern, logprobs=wanted))[0]
            for wanted in (False, True)
        )
    assert re.fullmatch(pattern, jumped.outputs[0].text)
    assert jumped.outputs[0].text == stepped.outputs[0].text
    assert 2 * jumped.response["denoising"]["steps"] < stepped.response["denoising"]["steps"]
