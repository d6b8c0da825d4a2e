"""A job's fields, choices and settings are honoured, refused or named as unused, but never dropped."""

import json
from pathlib import Path

import pyarrow
import pytest

from mercury_engines import MercuryError, RequestError
from mercury_serve import LLM, GenerationStage
from mercury_serve.offline.rows import RowRequest
from mercury_serve.offline.runner import parse_request
from mercury_serve.offline.task import RowTask
from tests.support.batch_jobs import Echo, job_for, mercury
from tests.support.servers import HELLO, json_lines, write_rows

BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO},
}
TEMPLATE = "{{ tone }}{% for m in messages %}{{ m.content }}{% endfor %}"
DESCRIBED = {"a": "the first letter", "b": "the second letter"}
QUICK = {"backend": "torch", "precision": "fp32", "self_check": False}


def request_for(url, fields, **own):
    (row,) = RowTask(fields=fields).requests(RowRequest(url, {"model": "m", **BODIES[url], **own}))
    return parse_request(row).body


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize(
    ("url", "own"),
    [
        ("/v1/chat/completions", {"max_tokens": 500}),
        ("/v1/chat/completions", {"max_completion_tokens": 500}),
        ("/v1/chat/completions", {"extra_body": {"max_tokens": 500}}),
        ("/v1/responses", {"max_output_tokens": 500}),
        ("/v1/messages", {"max_tokens": 500}),
    ],
)
def test_a_rows_own_token_limit_wins_in_every_spelling(name, url, own):
    requests = request_for(url, {name: 8}, **own), request_for(url, {name: 8})
    assert [each.token_limit or each.token_cap for each in requests] == [500, 8]


@pytest.mark.parametrize("url", BODIES)
def test_the_jobs_fields_reach_each_api_under_its_names(url):
    schema, function = {"type": "array"}, {"name": "now", "parameters": {"type": "object"}}
    fields = {
        "stop": "END",
        "top_k": 3,
        "reasoning_effort": "low",
        "thinking_token_budget": 7,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": "now"}},
        "parallel_tool_calls": False,
    }
    got = request_for(url, fields)
    assert (got.stop, got.top_k, got.reasoning_effort, got.thinking_tokens) == (
        ["END"],
        3,
        "low",
        7,
    )
    assert (got.format().value, got.parallel_tool_calls) == (schema, False)
    assert [got.tools[0].function.name, got.tool_choice.function.name] == ["now", "now"]


def test_a_rows_own_choice_wins_under_another_name():
    fields = {"stop": "END", "reasoning_effort": "low", "guided_choice": ["a"]}
    own = {"stop_sequences": ["X"], "output_config": {"effort": "high", "format": {"schema": {}}}}
    got = request_for("/v1/messages", fields, **own)
    assert (got.stop, got.reasoning_effort, got.format().kind) == (["X"], "high", "json")


@pytest.mark.parametrize("layout", [{"system": "Be brief"}, {"raw": True}])
def test_a_flag_for_plain_rows_is_refused_for_openais_requests(tmp_path, layout):
    job = job_for(write_rows(tmp_path / "in.jsonl", 1), tmp_path / "out.jsonl", **layout)
    with pytest.raises(MercuryError, match=r"--(system|raw) is for plain rows"):
        job.run(Echo())


@pytest.fixture
def batch(llama, tmp_path, monkeypatch):
    """Runs the command on rows, and returns the output's rows and the command's notes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MERCURY_SELF_CHECK", "false")

    def run(rows, *flags, status=0):
        Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
        model = ("--model", llama, "--backend", "torch", "--lite", "--overwrite")
        done = mercury("batch", "in.jsonl", "out.jsonl", *model, *flags, status=status)
        return json_lines(Path("out.jsonl").read_text()), done.stderr

    return run


def test_choices_take_the_fields_of_a_decision_and_name_the_others(batch):
    rows = [{"prompt": "x", "chat_template_kwargs": {"tone": "12"}, "top_k": 1}, {"prompt": "x"}]
    flags = ("--choices", "a,b", "--chat-template", TEMPLATE, "--temperature", 0)
    (own, other), notes = batch(rows, *flags, "--set", 'chat_template_kwargs={"tone": "12345"}')
    assert other["prompt_tokens"] - own["prompt_tokens"] == 3
    assert "these are unused: temperature" in notes
    assert "these columns are unused: top_k" in notes
    assert "read as request fields: chat_template_kwargs." in notes
    with pytest.raises(RequestError, match="nosuchfield is not supported"):
        batch(rows, *flags, "--set", "nosuchfield=1")
    with pytest.raises(RequestError, match="comes from each row"):
        batch(rows, *flags, "--set", "prompt=y")


def test_descriptions_of_choices_are_used_everywhere(llama, batch):
    listed = [{"value": value, "description": text} for value, text in DESCRIBED.items()]
    with LLM(llama, **QUICK) as llm:
        (bare,), (mapped,), (same,) = (
            llm.classify("x", c) for c in (["a", "b"], DESCRIBED, listed)
        )
    assert mapped == pytest.approx(same)
    assert mapped != pytest.approx(bare, rel=1e-4)
    (row,), _ = batch([{"prompt": "x"}], "--choices", json.dumps(DESCRIBED))
    staged = GenerationStage(llama, choices=listed, settings=QUICK)(
        pyarrow.table({"prompt": ["x"]})
    )
    best = pytest.approx(max(mapped.values()), rel=1e-5)
    assert (row["probability"], staged["probability"][0].as_py()) == (best, best)


def test_the_library_raises_only_request_errors_for_bad_arguments(llama):
    with LLM(llama, **QUICK) as llm:
        for call in (
            lambda: llm.classify("x", []),
            lambda: llm.classify("x", "ab"),
            lambda: llm.classify("x", ["a", "a"]),
            lambda: llm.classify("x", [1, 2]),
            lambda: llm.classify("x", {"a": 1, "b": 2}),
            lambda: llm.classify("x", [{"label": "a"}, {"label": "b"}]),
            lambda: llm.classify("x", ["a", "b"], question=7),
            lambda: llm.classify(None, ["a", "b"]),
            lambda: llm.classify([None], ["a", "b"]),
            lambda: llm.generate(7),
            lambda: llm.generate("x", "y"),
            lambda: llm.generate("x", {"prompt": "y"}),
            lambda: llm.chat(HELLO[0]),
        ):
            with pytest.raises(RequestError):
                call()


def test_the_library_reports_the_settings_that_it_has_no_use_for(llama, caplog):
    LLM(llama, trust_remote_code=True, port=9, **QUICK).close()
    assert "trust_remote_code: not needed" in caplog.text
    assert "Only a server uses these settings: port" in caplog.text
    with pytest.raises(MercuryError, match="not among the settings"):
        GenerationStage(settings={"model": llama})
    with pytest.raises(RequestError, match="nosuchfield"):
        GenerationStage(llama, choices=["a", "b"], fields={"nosuchfield": 1})


def test_a_row_may_name_an_alias_or_an_adapter(llama, adapters):
    name, folder = "tuned", adapters[0] / "all"
    with LLM(llama, served_model_aliases=["gpt"], adapters={name: folder}, **QUICK) as llm:
        params = {"max_tokens": 1, "temperature": 0, "logprobs": 0}
        found = llm.generate(["x"] * 3, [params | {"model": m} for m in (None, "gpt", name)])
        with pytest.raises(RequestError, match="asks for 'other'"):
            llm.generate("x", {"model": "other"})
    own, alias, adapted = (each.outputs[0].logprobs["token_logprobs"] for each in found)
    assert own == pytest.approx(alias, abs=1e-4)
    assert own != pytest.approx(adapted, abs=1e-3)


def test_a_seeded_library_repeats_its_samples_which_differ_from_each_other(llama):
    def samples(seed):
        with LLM(llama, seed=seed, **QUICK) as llm:
            found = llm.generate(["x"] * 3, {"max_tokens": 8, "ignore_eos": True, "logprobs": 0})
        return [tuple(each.outputs[0].logprobs["tokens"]) for each in found]

    first = samples(0)
    assert (len(set(first)), samples(0)) == (3, first)
    assert samples(1) != first
