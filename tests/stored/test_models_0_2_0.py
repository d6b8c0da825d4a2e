"""The quantised folders and the calibration that 0.2.0 wrote open whole, under the names that it gave them."""

import shutil
from pathlib import Path

import pytest

from mercury_engines import Engine, Sampling
from mercury_serve.config import Settings
from mercury_serve.replica.loading import load_engine
from mercury_serve.replica.profile import profile_of
from mercury_serve.text.model_text import ModelText

SECOND = Path(__file__).with_name("0.2.0")
CONVERTED = Path(__file__).with_name("0.1.0") / "converted"
GREEDY = Sampling(max_new_tokens=8, temperature=0, ignore_eos=True, logprobs=1)


def answer(engine):
    (result,) = engine.generate([[*b"Question 1"]], GREEDY)
    return result.token_ids, [each.value for each in result.logprobs[:3]]


def served(model, tmp_path, **options):
    cache = shutil.copytree(SECOND / "cache", tmp_path / "cache")
    settings = Settings(model=str(model), cache_dir=cache, **options)
    return load_engine(settings, ModelText.load(settings)), settings


@pytest.mark.parametrize("options", [{"backend": "torch"}, {}], ids=str)
def test_a_folder_in_groups_of_64_gives_the_answer_that_it_gave(options):
    engine = Engine.load(SECOND / "quantised", **options)
    tokens, logprobs = answer(engine)
    assert engine.model.fingerprint == "abf70c8312cb864b0a64600d547bc854"
    assert tokens == [103, 22, 114, 79, 124, 23, 219, 103]
    assert logprobs == pytest.approx([-2.82, -2.54, -3.26], abs=0.1)


def test_a_calibration_with_a_draft_model_is_found_in_the_cache(tmp_path):
    engine, settings = served(SECOND / "quantised", tmp_path, draft_model=str(CONVERTED))
    profile = profile_of(engine, settings)
    assert (profile.ladder.calibrated, profile.draft.ladder.calibrated) == (True, True)
    assert list(profile.rungs) == ["high", "instant"]
    assert profile.draft.ladder.quality == {"high": 0.0}


def test_weights_that_the_server_calibrated_are_not_made_again(tmp_path, monkeypatch):
    monkeypatch.delattr("mercury_engines.optimize.job.optimize")
    engine, _ = served(CONVERTED / "base", tmp_path, precision="fp8", backend="torch")
    tokens, logprobs = answer(engine)
    assert engine.model.fingerprint == "c9eb2d3919b2a35dc91aa0c1f5486aa8"
    assert tokens == [*[148] * 6, 4, 4]
    assert logprobs == pytest.approx([-4.32, -3.7, -3.85], abs=0.02)
