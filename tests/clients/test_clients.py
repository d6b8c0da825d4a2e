"""Real clients, with only their base URL, key and model changed. They have no telemetry, and no route out."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.support.servers import loopback_only, mercury_serve
from tests.support.shop import ANSWER, QUESTION, RESULT, call_of, order_status, shop_server

CLIENTS = Path(os.environ.get("CLIENTS", ""))
ROWS = [
    {"question": "The capital of France is", "choices": ["Paris", "a fish", "Rome"], "label": 0},
    {"question": "Two and two make", "choices": ["five", "four", "é😀"], "label": 1},
    {"question": "Cats", "choices": ["bark loudly at night", "purr", "x"], "label": 1},
    {"question": "Ice is", "choices": ["hot", "cold", "very, very loud"], "label": 1},
]


@pytest.fixture(autouse=True)
def no_route_out():
    with loopback_only():
        yield


def run(command, home, **variables):
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "DO_NOT_TRACK": "1"} | variables
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 300}
    result = subprocess.run(command, cwd=home, env=environment, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_openais_agents_sdk(llama_copy):
    import agents

    agents.set_tracing_disabled(True)

    async def converse(server):
        agents.set_default_openai_client(
            openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused"), False
        )
        agent = agents.Agent(
            "Shop",
            model="tiny",
            instructions="Be kind.",
            tools=[agents.function_tool(order_status)],
        )
        first = agents.Runner.run_streamed(agent, QUESTION)
        kinds = [event.item.type async for event in first.stream_events() if hasattr(event, "item")]
        assert kinds == ["tool_call_item", "tool_call_output_item", "message_output_item"]
        second = await agents.Runner.run(
            agent, "Thanks", previous_response_id=first.last_response_id
        )
        return first.final_output, second.final_output

    with shop_server(llama_copy) as server:
        assert asyncio.run(converse(server)) == (ANSWER, ANSWER)


def test_vercels_sdk(llama_copy, tmp_path):
    script = shutil.copy(Path(__file__).with_name("vercel.mjs"), CLIENTS)
    with shop_server(llama_copy) as server:
        said = run(["node", script, f"{server.url}/v1", QUESTION, RESULT], tmp_path)
    assert said.splitlines() == [ANSWER, ANSWER]
    assert ANSWER in server.prompts[-1]


def test_codex_runs_a_command_and_reads_its_output(llama_copy, tmp_path):
    (tmp_path / "order.txt").write_text(RESULT)
    with shop_server(
        llama_copy, call_of("exec_command", cmd="cat order.txt"), context=131_072
    ) as server:
        provider = f'{{name="Mercury", base_url="{server.url}/v1", env_key="KEY"}}'
        settings = [f"model_providers.mercury={provider}", "model_provider=mercury", "model=tiny"]
        settings += ["analytics.enabled=false", "check_for_update_on_startup=false"]
        flags = [word for setting in settings for word in ("--config", setting)]
        codex = [CLIENTS / "node_modules/.bin/codex", "exec", "--skip-git-repo-check", *flags]
        assert run([*codex, QUESTION], tmp_path, KEY="unused").strip() == ANSWER
    assert RESULT not in server.prompts[0]


def test_lm_eval_scores_as_it_does_through_transformers(llama, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))

    def scores(kind, arguments):
        command = [
            sys.executable,
            "-m",
            "lm_eval",
            "--model",
            kind,
            "--model_args",
            arguments,
            "--device",
            "cpu",
        ]
        command += [
            "--tasks",
            "local",
            "--include_path",
            ".",
            "--log_samples",
            "--output_path",
            kind,
        ]
        run(
            command,
            tmp_path,
            HF_HUB_OFFLINE="1",
            HF_DATASETS_OFFLINE="1",
            HF_HUB_DISABLE_TELEMETRY="1",
        )
        (samples,), (results,) = (
            list((tmp_path / kind).rglob(f"{n}_*")) for n in ("samples", "results")
        )
        rows = map(json.loads, samples.read_text().splitlines())
        each = [float(logprob) for row in rows for logprob, _ in row["filtered_resps"]]
        return each, json.loads(results.read_text())["results"]["local"]

    with mercury_serve(llama, "--lite", "--dtype", "float32") as (server, _):
        ours = scores(
            "local-completions",
            f"model=tiny,tokenizer={llama},base_url={server.url}/v1/completions",
        )
    theirs = scores("hf", f"pretrained={llama},dtype=float32")
    assert ours[0] == pytest.approx(theirs[0], abs=1e-3)
    assert (len(ours[0]), ours[1]) == (12, theirs[1])
