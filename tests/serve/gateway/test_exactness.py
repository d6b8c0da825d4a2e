"""A lower quality applies only where it was asked for, and never to numbers, structured output or code."""

import json
import shutil
from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from mercury_engines import MercuryError
from mercury_engines.drafters.base import Draft
from mercury_serve.config import Settings
from mercury_serve.control.calibration import Calibration
from mercury_serve.protocol.access import digest
from mercury_serve.text.model_text import ModelText
from tests.stored.test_releases import FIRST
from tests.support.checkpoints import EOS
from tests.support.scripted import RUNNER_UP, PerfectDrafter, scripted_loop
from tests.support.servers import choice_of, joined, scripted_server

LOOSE = pytest.mark.parametrize("pace", [{"quality": "instant"}, {"denoising_steps": 4}])


@pytest.fixture
def doubtful(serve_script, monkeypatch):
    """Makes every draft token `?`, which the model finds nearly as likely as its own choice."""
    monkeypatch.setattr(
        PerfectDrafter,
        "draft",
        lambda _, works: [Draft([RUNNER_UP] * work.decision.width) for work in works],
    )

    def start(text, **options):
        server, loop = serve_script([*text.encode(), EOS], **options)
        head = loop.backend.head
        loop.backend.head = lambda hidden: (logits := head(hidden)).where(logits != 50, 99.9)
        return server

    return start


def content(response):
    return choice_of(response)["message"]["content"]


@LOOSE
def test_a_lower_rung_spoils_prose_but_no_number_and_no_code(doubtful, pace):
    exact = ["88317", "3.14", "`a + b`", "```py\nif a:\n    go(b)\n```"]
    found = content(doubtful(" some words ".join(["So", *exact, "."])).chat(temperature=0, **pace))
    assert "some words" not in found
    assert all(part in found for part in exact)


@LOOSE
def test_values_arguments_and_programs_are_written_at_high(doubtful, pace):
    value, ask = '{"note": "late again"}', {"temperature": 0, **pace}
    assert content(doubtful(value).chat(response_format={"type": "json_object"}, **ask)) == value
    call = f'<tool_call>\n{{"name": "f", "arguments": {value}}}\n</tool_call>'
    tools = [
        {"type": "function", "function": {"name": "f", "parameters": {"properties": {"note": {}}}}}
    ]
    (made,) = choice_of(doubtful(call).chat(tools=tools, **ask))["message"]["tool_calls"]
    assert made["function"]["arguments"] == value
    assert content(doubtful("import os\n").chat(code_language="python", **ask)) == "import os\n"


def test_a_cut_answer_is_not_completed_to_look_whole(serve_script):
    text = '{"reason": "' + "it never came and " * 3 + '", "order": 88317}'
    server, _ = serve_script([*text.encode(), EOS])
    schema = {
        "properties": {"reason": {"type": "string"}, "order": {"type": "integer"}},
        "required": ["reason", "order"],
    }
    choice = choice_of(
        server.chat(guided_json=schema, quality="medium", max_tokens=70, temperature=0)
    )
    assert (choice["message"]["content"], choice["finish_reason"]) == (text[:70], "length")


@pytest.mark.parametrize(
    "fields",
    [
        *({"reasoning_effort": effort} for effort in ("none", "minimal", "low", "medium")),
        *({"preset": preset} for preset in ("chat", "code", "long")),
    ],
)
def test_neither_an_effort_nor_a_preset_keeps_a_draft_that_the_model_rejects(doubtful, fields):
    reply = doubtful("Its own words.").chat(temperature=0, **fields)
    assert (content(reply), [*reply.json()["denoising"]["steps_by_quality"]]) == (
        "Its own words.",
        ["high"],
    )


@pytest.mark.parametrize(
    ("fields", "thought"),
    [({}, 30), ({"thinking_token_budget": 11}, 10), ({"reasoning_effort": "none"}, 0)],
)
def test_an_effort_sets_how_long_a_model_thinks(llama_copy, servers, fields, thought):
    tokenizer = Tokenizer.from_file(path := str(llama_copy / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(path)
    opening, closing = map(tokenizer.token_to_id, ["<think>", "</think>"])
    server = servers.enter_context(
        scripted_server(llama_copy, scripted_loop([opening, *b"x" * 30, closing, *b"ok", EOS]))
    )
    message = choice_of(server.chat(temperature=0, **fields))["message"]
    assert message.get("reasoning", "") == "x" * thought
    assert message["content"].endswith("ok")


def test_a_deadline_alone_lowers_nothing_without_a_calibration(serve_script):
    server, loop = serve_script(b"x", {"drafts": 1})
    loop.backend.seconds_per_pass = 0.01
    ask = {"deadline_ms": 300, "max_tokens": 100, "ignore_eos": True}
    assert [*server.chat(**ask).json()["denoising"]["steps_by_quality"]] == ["high"]


@pytest.mark.parametrize(
    ("scores", "floor"),
    [((0.99, 0.97, 0.5), "low"), ((0.96, 0.99, 0.99), "high"), ((1, 1, 1), "low")],
)
def test_the_usual_floor_is_the_lowest_rung_that_keeps_97_percent(scores, floor):
    stored = Calibration.read(FIRST / "calibration.json")
    rungs = zip(stored.rungs.items(), (1, *scores), strict=True)
    measured = {name: replace(record, quality=score, kept=True) for (name, record), score in rungs}
    assert replace(stored, rungs=measured).ladder.floor == floor


def test_with_a_limit_a_masked_model_at_high_has_the_references_canvas(serve):
    server, engine = serve("llada")
    forward, widths = engine.loop.backend.forward, []
    engine.loop.backend.forward = lambda spans: (
        widths.append(len(spans[0].tokens)) or forward(spans)
    )
    for fields, canvas in (
        ({"max_tokens": 160}, 160),
        ({"max_tokens": 160, "quality": "instant"}, 128),
    ):
        widths.clear()
        server.post("/v1/completions", prompt=[1, 2, 3], temperature=0, **fields)
        assert widths[0] == 3 + canvas


@pytest.mark.parametrize(("name", "fields"), [("gemma", {}), ("sdar", {"order": "random"})])
def test_temperature_0_gives_the_same_answer_each_time(serve, name, fields):
    server, _ = serve(name)
    ask = {"prompt": [5, 6, 7], "temperature": 0, "max_tokens": 16, "logprobs": 0, **fields}
    first, second = (
        choice_of(server.post("/v1/completions", **ask))["logprobs"]["tokens"] for _ in "12"
    )
    assert first == second


def test_a_keys_glossary_applies_inside_the_free_strings_of_a_format(serve_script):
    answer = {
        "acme": 'ask "acme"\n',
        "kind": "acme",
        "code": "acme",
        "short": "acme",
        "all": ["acme", {"x": "acme"}],
    }
    kinds = {
        "acme": {"type": "string"},
        "kind": {"$ref": "#/$defs/kind"},
        "code": {"pattern": "^a"},
        "short": {"maxLength": 5},
        "all": {},
    }
    schema = {
        "properties": kinds,
        "required": [*kinds],
        "$defs": {"kind": {"anyOf": [{"enum": ["acme"]}]}},
    }
    keys = [{"name": "a", "sha256": digest(b"a"), "glossary": {"replace": {"acme": 'Our "Co"'}}}]
    server, _ = serve_script([*json.dumps(answer).encode(), EOS], keys=keys)
    server.http.headers["authorization"] = "Bearer a"
    expected = answer | {"acme": 'ask "Our "Co""\n', "all": ['Our "Co"', {"x": 'Our "Co"'}]}
    assert json.loads(content(server.chat(guided_json=schema))) == expected
    assert json.loads(joined(server.events(guided_json=schema))) == expected


@pytest.fixture
def with_defaults(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    defaults = {
        "top_k": 1,
        "max_new_tokens": 12,
        "temperature": 2,
        "top_p": None,
        "eos_token_id": EOS,
    }
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder


def test_a_checkpoints_sampling_defaults_apply_unless_the_request_has_its_own(serve, with_defaults):
    server, _ = serve(with_defaults)

    def ask(**fields):
        reply = server.chat(ignore_eos=True, **fields)
        return content(reply), reply.json()["usage"]["completion_tokens"]

    assert ask(seed=1) == ask(seed=2) == (ask(temperature=0, max_tokens=12)[0], 12)
    assert ask(seed=1, top_k=0) != ask(seed=2, top_k=0)
    assert ask(max_tokens=20)[1] == 20


def test_the_operator_sets_or_caps_them(serve, with_defaults):
    def lengths(**options):
        server, _ = serve(with_defaults, **options)
        replies = (server.chat(ignore_eos=True, max_tokens=limit) for limit in (None, 99_999))
        return [reply.json().get("usage", {}).get("completion_tokens") for reply in replies]

    assert lengths(sampling_defaults={"max_tokens": 5}, max_output_tokens=7) == [5, 7]
    assert lengths(generation_config="none", max_output_tokens=30) == [30, 30]
    (with_defaults / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(MercuryError, match=r"generation_config\.json: top_p"):
        ModelText.load(Settings(model=str(with_defaults)))


def test_a_near_miss_is_not_accepted_where_it_would_repeat_the_answer(doubtful):
    found = content(doubtful("abcdefghijklmnopqrstuvwxyz").chat(temperature=0, quality="low"))
    triples = [found[at : at + 3] for at in range(len(found) - 2) if found[at + 2] == "?"]
    assert len(triples) == len(set(triples)) > 4
