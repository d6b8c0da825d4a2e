"""The engine's own benchmark, which must run without the service or any weights."""

import json
import subprocess
import sys

import pytest
import torch

from mercury_engines import Engine
from mercury_engines.benchmark.measure import load_baseline
from mercury_engines.benchmark.shapes import SHAPES, ResidentDummy
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate

WITHOUT_THE_SERVICE = (
    "import runpy, sys; sys.modules.update(ray=None, mercury_serve=None, onnxruntime=None, triton=None);"
    "runpy.run_module('mercury_engines.benchmark', run_name='__main__')"
)


def test_the_benchmark_reports_every_case_without_ray_or_weights():
    flags = "--shape tiny --batch 1 3 --width 4 32 --new-tokens 40 --steps 4 8 --prompt-tokens 20 --json"
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_THE_SERVICE, *flags.split()])
    (report,) = json.loads(output)["reports"]
    steps = [(row["batch"], row["width"]) for row in report["steps"]]
    assert steps == [(1, 4), (1, 32), (3, 4), (3, 32)]
    generations = [(row["batch"], row["steps_per_32_tokens"]) for row in report["generation"]]
    assert generations == [(1, 4), (1, 8), (3, 4), (3, 8)]
    for row in report["generation"]:
        assert row["ratio"] == pytest.approx(
            row["tokens_per_s"] / row["transformers_tokens_per_s"], abs=0.02
        )
    assert report["device"].startswith("CPU")
    assert report["peak_memory_gb"] > 0


@pytest.mark.parametrize("shape", SHAPES)
def test_the_baseline_has_the_same_parameters(tmp_path, shape):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape]))
    baseline = load_baseline(SHAPES[shape], torch.bfloat16, torch.device("meta"))
    assert baseline.num_parameters() == Model(locate(tmp_path, load_format="dummy")).count()


def test_a_tied_head_is_the_embedding_and_passes_the_self_check(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(SHAPES["tiny"] | {"tie_word_embeddings": True})
    )
    model = ResidentDummy(locate(tmp_path, load_format="dummy"), torch.device("cpu"))
    assert model.read("head.weight").equal(model.read("embed.weight"))
    Engine.load(model, backend="torch", self_check=True)


def test_rows_are_printed_before_a_later_case_fails():
    flags = "--shape tiny --batch 1 --width 4 --new-tokens 40 --steps 1 --prompt-tokens 20"
    program = "from mercury_engines.benchmark import measure; measure.throughput = None;"
    done = subprocess.run(
        [sys.executable, "-c", program + WITHOUT_THE_SERVICE, *flags.split()],
        capture_output=True,
        text=True,
    )
    assert done.returncode
    assert "batch 1  width 4  ms " in done.stdout
