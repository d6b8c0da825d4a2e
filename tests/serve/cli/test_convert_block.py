"""`mercury convert --method block`, in this process and on Ray Train."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from mercury_engines import MercuryError
from mercury_serve.deploy.training import place_workers
from tests.serve.cli.test_commands import mercury
from tests.support.servers import run_mercury


@pytest.fixture
def command(llama, tmp_path):
    system = {"role": "system", "content": "Be kind."}
    rows = [{"messages": [system, {"role": "user", "content": f"Say {n}"}]} for n in range(40)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sizes = ["--max-tokens", 8, "--epochs", 1, "--backend", "torch", "--precision", "fp32"]
    return [
        "convert",
        "--method",
        "block",
        "--input",
        llama,
        "--data",
        tmp_path / "rows.jsonl",
        *sizes,
    ]


def test_it_ends_with_a_table_and_makes_a_model_that_chat_can_use(command, tmp_path):
    result = mercury(*command, "--output", tmp_path / "out", "--steps", 8)
    header, *rows = result.stdout.partition("\n\n")[2].splitlines()
    assert header.split() == ["rung", "steps", "per", "32", "tokens", "agreement"]
    assert [row.split()[0] for row in rows] == [
        "autoregressive",
        "high",
        "medium",
        "low",
        "instant",
    ]
    assert "Training: 3/3" in result.stderr
    asked = ["--model", tmp_path / "out", "--max-tokens", 32, "--temperature", 0]
    tokens, steps = re.search(
        r"(\d+) tokens in (\d+) steps", mercury("chat", "Hi", *asked).stderr
    ).groups()
    assert (int(tokens), int(steps) <= 8) == (32, True)
    again = mercury(*command, "--output", tmp_path / "out", "--steps", 8)
    assert (again.stdout, again.stderr) == (result.stdout, "")
    with pytest.raises(MercuryError, match="already holds another converted model"):
        mercury(*command, "--output", tmp_path / "out", "--steps", 9)


def test_training_goes_on_at_the_rank_of_the_earlier_result(command, diffusion, tmp_path):
    result = mercury(*command, "--output", tmp_path / "out", "--start-from", diffusion, "--json")
    assert json.loads(result.stdout)["recipe"]["rank"] == 16


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--steps", 2], "--steps must be from 6 to 32 with blocks of 6"),
        (["--full", "--rank", 4], "leave out --rank"),
        (["--mask-token-id", 999], "token id 999"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(command, tmp_path, flags, cause):
    with pytest.raises(MercuryError, match=cause):
        mercury(*command, "--output", tmp_path / "out", *flags)


def test_a_flag_of_block_is_refused_for_a_denoiser(llama, tmp_path):
    with pytest.raises(MercuryError, match="--teacher needs --method block"):
        mercury("convert", "--input", llama, "--output", tmp_path, "--teacher", llama)


@pytest.mark.ray
@pytest.mark.slow
def test_two_workers_of_ray_train_learn_what_one_process_does(command, tmp_path):
    mercury(*command, "--output", tmp_path / "one", "--threads", 1)
    result = run_mercury(*command, "--output", tmp_path / "two", "--workers", 2, "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["prompts"] > 30
    assert "Training: 3/3" in result.stderr
    assert "Ray Train" not in result.stderr
    one, two = (load_file(tmp_path / name / "diffusion.safetensors") for name in ("one", "two"))
    assert one["layers.0.qkv.weight.up"].abs().max() > 1e-4
    torch.testing.assert_close(two, one, atol=2e-6, rtol=0)


@pytest.mark.parametrize(
    ("workers", "nodes", "expected"),
    [
        (None, [{"CPU": 8, "GPU": 4}, {"CPU": 8, "GPU": 2}, {}], (6, {"GPU": 1, "CPU": 1})),
        (None, [{"CPU": 8}, {"CPU": 16}, {}], (2, {"CPU": 8})),
        (3, [{"CPU": 8}, {"CPU": 8}], (3, {"CPU": 4})),
    ],
)
def test_there_is_a_worker_for_each_gpu_or_else_each_node(workers, nodes, expected):
    assert place_workers(workers, None, nodes) == expected
    with pytest.raises(MercuryError, match="the cluster has room for"):
        place_workers(99, None, nodes)
