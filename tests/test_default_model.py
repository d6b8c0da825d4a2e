"""Tests mercury-mini itself, which is the shipped denoiser on its real base model."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.backends.native.library import find_compiler, usable_sets
from mercury_engines.backends.self_check import TOLERANCES
from mercury_engines.models.model import Model
from mercury_engines.models.source import DENOISER_WEIGHTS, locate
from mercury_serve.config import Settings
from mercury_serve.control.calibration import Calibration
from mercury_serve.protocol.messages import Message
from mercury_serve.replica.profile import SHIPPED_CALIBRATIONS, calibration_path, read_calibration
from mercury_serve.text.tokenizer import Tokenizer
from tests.support.checkpoints import greedy_answer, oracle
from tests.support.servers import run_mercury

pytestmark = pytest.mark.default_model

SUPPORT = Path(__file__).parents[2] / "shared" / "data" / "support.jsonl"


@pytest.fixture(scope="module")
def source():
    try:
        return locate("mercury-mini")
    except MercuryError as error:
        pytest.skip(str(error))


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


@pytest.mark.skipif(not SUPPORT.exists(), reason="the support workload is not beside the checkout")
def test_support_questions_share_their_policy_and_take_several_tokens_a_step(source):
    tokenizer = Tokenizer(source.folder)
    rows = [json.loads(line)["messages"] for line in SUPPORT.read_text().splitlines()[:6]]
    prompts = [tokenizer.encode_chat([Message(**message) for message in row]) for row in rows]
    results = Engine.load("mercury-mini").generate(
        prompts, Sampling(max_new_tokens=48, temperature=0)
    )
    assert all(result.cached_tokens >= 240 for result in results[1:])
    assert sum(len(r.token_ids) for r in results) > 2 * sum(r.steps for r in results)
