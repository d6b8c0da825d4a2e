"""`mercury optimize`, and the figures that `mercury eval` reports for a precision."""

import json
import math
import shutil

import pytest
import torch
from typer.testing import CliRunner

from mercury_engines import Engine, MercuryError
from mercury_engines.backends.base import Span
from mercury_serve.cli.main import app
from mercury_serve.text.datasets import read_rows
from mercury_serve.text.tokenizer import Tokenizer
from tests.support.checkpoints import greedy_answer, oracle


def mercury(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


@pytest.fixture
def data(tmp_path):
    rows = (json.dumps({"prompt": f"Question {number}"}) for number in range(8))
    (tmp_path / "data.jsonl").write_text("\n".join(rows))
    return ["--data", tmp_path / "data.jsonl", "--max-tokens", 8]


def test_eval_gives_the_perplexity_ratio_on_transformers_own_answers(llama, data, tmp_path):
    model, backend = oracle(llama), Engine.load(llama, precision="int8").loop.backend
    gaps = []
    for row in read_rows(data[1])[:3]:
        prompt = row.token_ids(Tokenizer(llama))
        answer = greedy_answer(model, prompt, 8)
        exact = model(torch.tensor([prompt + answer[:-1]])).logits[0]
        rounded = backend.head(backend.forward([Span.causal(prompt + answer[:-1], [], 0)]).hidden)
        gap = (exact.log_softmax(1) - rounded.log_softmax(1))[-len(answer) :]
        gaps += gap[range(len(answer)), answer].tolist()
    flags = [*data, "--limit", 3, "--plot", tmp_path / "p.png"]
    report = mercury("eval", llama, *flags, "--precision", "int8")
    assert report["perplexity_ratio"] == pytest.approx(math.exp(sum(gaps) / len(gaps)), abs=1e-3)
    assert (report["scored_tokens"], "high" in report["rungs"]) == (len(gaps), True)
    assert 8 < report["bits_per_weight"] < 8.6
    exact = mercury("eval", llama, *flags, "--precision", "fp32", "--no-ladder")
    assert exact["perplexity_ratio"] == pytest.approx(1, abs=1e-4)
    assert (exact["top_token_agreement"], exact["bits_per_weight"]) == (1, 32)


def test_an_optimized_folder_has_its_report_and_is_judged_against_its_original(
    llama_copy, data, tmp_path
):
    output = tmp_path / "out"
    report = mercury("optimize", llama_copy, *data, "--output", output, "--max-size", "0.1MB")
    assert json.loads((output / "report.json").read_text())["bytes"] == report["bytes"] <= 10**5
    assert (output / "report.png").read_bytes().startswith(b"\x89PNG")
    moved = shutil.move(llama_copy, tmp_path / "moved")
    with pytest.raises(MercuryError, match="--original"):
        mercury("eval", output, *data, "--no-ladder")
    judged = mercury("eval", output, *data, "--no-ladder", "--original", moved)
    assert (judged["precision"], judged["bytes"]) == ("mixed", report["bytes"])
    assert judged["kl_divergence"] > 0


def test_int4_of_a_plain_checkpoint_is_calibrated_once_into_the_cache(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("mercury_engines.optimize.job._MAX_PROMPTS", 4)
    flags = [llama, "--precision", "int4", "--cache-dir", tmp_path]
    assert not mercury("doctor", *flags)["built"]
    first = mercury("build", *flags)
    monkeypatch.delattr("mercury_engines.optimize.job.optimize")
    assert (mercury("build", *flags), mercury("doctor", *flags)["built"]) == (first, True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-size 1kB", "is impossible"),
        ("--max-size lots", "such as 120MB"),
        ("--max-loss 2", "written as 1% or 0.01"),
        ("--max-loss 0%", "above 0%"),
        ("--data empty.jsonl", "holds no prompts"),
        ("--data one.txt", "at least two prompts"),
        ("--max-tokens 512", "leave no room"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(llama, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jsonl").write_text("\n")
    (tmp_path / "one.txt").write_text("One text.")
    with pytest.raises(MercuryError, match=cause):
        mercury("optimize", llama, *flags.split())
    assert len(list(tmp_path.iterdir())) == 2


def test_fp8_is_refused_on_a_cpu_before_any_calibration(llama, tmp_path):
    with pytest.raises(MercuryError, match="needs a GPU of sm89 or later"):
        mercury("build", llama, "--precision", "fp8", "--cache-dir", tmp_path)
    assert not list(tmp_path.iterdir())
