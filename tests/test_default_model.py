"""Tests mercury-mini itself, which is the shipped denoiser on its real base model."""

from dataclasses import replace

import pytest

from mercury_engines import Engine, Sampling
from mercury_engines.backends.native.library import find_compiler, usable_sets
from mercury_engines.backends.self_check import TOLERANCES
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import DENOISER_WEIGHTS, locate
from mercury_serve.config import Settings
from mercury_serve.control.calibration import Calibration
from mercury_serve.protocol.messages import Message
from mercury_serve.replica.profile import SHIPPED_CALIBRATIONS, calibration_path, read_calibration
from mercury_serve.text.tokenizer import Tokenizer
from tests.support.checkpoints import greedy_answer, oracle
from tests.support.servers import run_mercury

pytestmark = pytest.mark.default_model

POLICY = """You answer the customers of an online shop for bicycle parts. Reply politely, in a few short \
sentences, and use only these rules.

Rules:
- An order leaves our warehouse within one working day, and arrives within four working days.
- To follow a parcel, open your account, choose Orders, and then choose Track.
- You can return an unused part within thirty days. Print the label from your account, and take the \
parcel to any post office.
- We send a refund to the card that you paid with, within five working days of receiving the return.
- If a part arrives damaged, send us a photo of it, and we will send a new one free of charge.
- You can cancel an order or change its address until it leaves the warehouse.
- To reset your password, choose Forgot password on the sign-in page, and follow the link in the email."""
QUESTIONS = [
    "How long will my order take to arrive?",
    "Where can I see where my parcel is?",
    "These pedals don't fit my bike. Can I send them back?",
    "I returned a saddle last week, when do I get my money?",
    "The wheel came with a bent rim!",
    "i forgot my password",
]


@pytest.fixture(scope="module")
def source():
    return locate("mercury-mini")


def test_the_shipped_denoiser_is_small(source):
    assert (source.conversion.folder / DENOISER_WEIGHTS).stat().st_size <= 15_000_000


def test_prompts_and_fp32_answers_equal_transformers(source):
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": "I lost my card 😟. What should I do?"}]
    prompt = Tokenizer(source.folder).encode_chat([Message(**messages[0])])
    theirs = AutoTokenizer.from_pretrained(source.folder).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert prompt == theirs["input_ids"]
    (result,) = Engine.load("mercury-mini", precision="fp32").generate(
        [prompt], Sampling(max_new_tokens=24, temperature=0)
    )
    assert result.token_ids == greedy_answer(oracle(source.folder), prompt, 24)
    assert result.steps <= 16


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
def test_int8_passes_the_self_check_within_20_percent(source, backend, monkeypatch):
    if backend == "native" and not (usable_sets() and find_compiler()):
        pytest.skip("needs AVX2 and a C compiler")
    # The production limit has to admit every model and GPU, so it would miss a loss of accuracy in this one.
    monkeypatch.setitem(TOLERANCES, "int8", 0.2)
    engine = Engine.load("mercury-mini", backend=backend, precision="int8", self_check=True)
    assert (engine.backend, engine.choice.precision) == (backend, "int8")


def test_the_shipped_calibrations_are_for_these_weights_and_yield_to_the_operators(
    source, tmp_path
):
    settings, fingerprint = Settings(cache_dir=tmp_path), Model(source).fingerprint
    shipped = read_calibration(settings, fingerprint, "verify")
    assert list(shipped.ladder.paces) == ["high", "medium", "low"]
    assert shipped.ladder.floor == "high"
    (small,) = map(
        Calibration.read, SHIPPED_CALIBRATIONS.glob(f"*-autoregressive-{fingerprint}.json")
    )
    assert (small.model, small.drafter) == ("mercury-small", fingerprint)

    replace(shipped, measure="mine").save(calibration_path(settings, fingerprint, "verify", None))
    assert read_calibration(settings, fingerprint, "verify").measure == "mine"


def test_chat_answers(source):
    assert (
        "Paris" in run_mercury("chat", "What is the capital of France?", "--max-tokens", 12).stdout
    )


def test_support_questions_share_their_policy_and_take_several_tokens_a_step(source):
    tokenizer = Tokenizer(source.folder)
    policy = Message(role="system", content=POLICY)
    prompts = [tokenizer.encode_chat([policy, Message(role="user", content=q)]) for q in QUESTIONS]
    results = Engine.load("mercury-mini").generate(
        prompts, Sampling(max_new_tokens=48, temperature=0)
    )
    print(
        [(r.cached_tokens, len(r.token_ids), r.steps) for r in results],
        len(tokenizer.encode_text(POLICY)),
    )
    assert all(result.cached_tokens >= 160 for result in results[1:])
    assert sum(len(r.token_ids) for r in results) > 2 * sum(r.steps for r in results)
