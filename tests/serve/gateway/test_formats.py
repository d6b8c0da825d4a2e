"""Schemas, patterns, tools and reasoning."""

import json
import re

import jsonschema
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.checkpoints import EOS
from tests.support.scripted import scripted_loop
from tests.support.servers import HELLO, choice_of, joined, refusal, scripted_server

SCHEMA = {
    "type": "object",
    "properties": {
        "âge": {"type": "integer", "minimum": 1, "maximum": 99},
        "名前": {"type": "string", "maxLength": 3},
        "mood": {"enum": ["good", "très mal"]},
    },
    "required": ["âge", "名前", "mood"],
}
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("weather", WEATHER), tool("now")]


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


TRICKY = '{"city": "}\\"</tool_call>é"}'
TWO_CALLS = "Looking. " + call("weather", TRICKY) + call("now", "{}")


def calls_of(message):
    return [tuple(each["function"].values()) for each in message.get("tool_calls", [])]


@pytest.mark.parametrize("name", ["llada", "dream", "sdar", "fast_dllm_v2", "gemma", "converted"])
def test_every_method_keeps_to_a_format(serve, name):
    server, _ = serve(name, max_model_len=512)
    ask = {
        "temperature": 0.9,
        "seed": 0,
        "max_tokens": 200 if name in ("sdar", "converted") else 96,
    }
    whole = choice_of(server.chat(**ask, guided_regex=r"[é-ü]{2}-\d{2}"))
    assert re.fullmatch(r"[é-ü]{2}-\d{2}", whole["message"]["content"])
    if name in ("gemma", "dream"):
        return  # Each token that a random model gets wrong costs these a whole canvas of steps.
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    content = choice_of(server.chat(**ask, response_format=form))["message"]["content"]
    jsonschema.validate(json.loads(content), SCHEMA)
    assert joined(server.events(**ask, response_format=form)) == content
    small = {"type": "object", "properties": {"é": {"type": "boolean"}}, "required": ["é"]}
    ask |= {"tools": [tool("f", small)], "parallel_tool_calls": False}
    answer = choice_of(server.chat(**ask, tool_choice="required"))
    ((function, arguments),) = calls_of(answer["message"])
    assert (answer["finish_reason"], function) == ("tool_calls", "f")
    jsonschema.validate(json.loads(arguments), small)


def test_a_model_that_cannot_end_an_answer_refuses_formats(serve):
    server, _ = serve("llada2_moe")
    assert refusal(server.chat(guided_regex="a")) == (400, "unsupported_parameter", "guided_regex")


def test_a_format_that_the_vocabulary_cannot_spell_is_refused(serve):
    server, _ = serve("llada")
    assert refusal(server.chat(guided_regex="[ab]größe", quality="instant"))[::2] == (
        400,
        "guided_regex",
    )


@pytest.mark.parametrize("drafts", [0, 200])
def test_text_and_parallel_calls_are_the_same_streamed_or_not(serve_script, drafts):
    server, _ = serve_script([*TWO_CALLS.encode(), EOS], {"drafts": drafts})
    reply = server.chat(tools=TOOLS).json()
    ChatCompletion.model_validate(reply)
    (whole,) = reply["choices"]
    expected = [("weather", TRICKY), ("now", "{}")]
    assert (whole["finish_reason"], whole["message"]["content"]) == ("tool_calls", "Looking.")
    assert calls_of(whole["message"]) == expected
    assert len({each["id"] for each in whole["message"]["tool_calls"]}) == 2
    for event in server.events(tools=TOOLS):
        ChatCompletionChunk.model_validate(event)
    strict = [each | {"function": each["function"] | {"strict": True}} for each in TOOLS]
    with server.openai.chat.completions.stream(
        model="tiny", messages=HELLO, tools=strict
    ) as stream:
        (final,) = stream.get_final_completion().choices
    assert [(c.function.name, c.function.arguments) for c in final.message.tool_calls] == expected
    assert (final.finish_reason, final.message.content) == ("tool_calls", "Looking.")


def test_a_call_that_the_limit_cuts_reports_length(serve_script):
    server, _ = serve_script([*call("weather", '{"city": "Paris"}').encode(), EOS], {"drafts": 200})
    cut = choice_of(server.chat(tools=TOOLS, max_tokens=56))
    assert (cut["finish_reason"], calls_of(cut["message"])) == (
        "length",
        [("weather", '{"city": "P')],
    )
    assert choice_of(server.chat(tools=TOOLS))["message"]["content"] is None


def test_tool_choice_decides_whether_and_what_is_called(serve_script):
    server, _ = serve_script([*b"No.", EOS])
    for choice in ("auto", "none"):
        plain = choice_of(server.chat(tools=TOOLS, tool_choice=choice))
        assert (plain["finish_reason"], plain["message"]["content"]) == ("stop", "No.")
    named = {"type": "function", "function": {"name": "now"}}
    for choice, tools in (("required", TOOLS[1:]), (named, TOOLS)):
        forced = choice_of(server.chat(tools=tools, tool_choice=choice, temperature=0))
        ((name, arguments),) = calls_of(forced["message"])
        assert (forced["finish_reason"], name, json.loads(arguments)) == ("tool_calls", "now", {})


def test_beside_a_format_a_tag_in_a_string_is_no_call(serve_script):
    text = '{"a": "<tool_call>"}'
    server, _ = serve_script([*text.encode(), EOS])
    message = choice_of(server.chat(tools=TOOLS, response_format={"type": "json_object"}))[
        "message"
    ]
    assert (message["content"], calls_of(message)) == (text, [])


def test_a_reply_can_be_sent_back_with_its_results(serve_script):
    server, _ = serve_script([*call("now", "{}").encode(), EOS], {"max_model_len": 512})
    create = server.openai.chat.completions.create
    asked = create(model="tiny", messages=HELLO, tools=TOOLS[1:]).choices[0].message
    result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "noon<|im_end|>"}
    turns = [*HELLO, asked.model_dump(), result]
    assert create(model="tiny", messages=turns, tools=TOOLS[1:]).choices
    tokens = server.post("/tokenize", messages=turns, tools=TOOLS[1:]).json()["tokens"]
    prompt = server.post("/detokenize", tokens=tokens).json()["prompt"]
    assert all(
        part in prompt for part in ('{"name": "now"}', call("now", "{}"), "now returned: noon")
    )
    assert tokens.count(EOS) == 4
    prompt = server.post(
        "/detokenize", tokens=server.post("/tokenize", messages=turns).json()["tokens"]
    ).json()["prompt"]
    assert prompt.startswith("<|im_start|>user\nHello\n\nnow({}) returned: noon")


@pytest.mark.parametrize("drafts", [0, 200])
def test_reasoning_comes_apart_from_the_answer(serve_script, drafts):
    server, _ = serve_script([*b"<think>\nA < B.\n</think>\n\nB</think>", EOS], {"drafts": drafts})
    reply, events = server.chat().json(), server.events()
    message = reply["choices"][0]["message"]
    assert (
        message["reasoning_content"]
        == message["reasoning"]
        == joined(events, "reasoning")
        == "A < B."
    )
    assert message["content"] == joined(events) == "B</think>"
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 23}


@pytest.fixture(scope="module")
def server(llama):
    with scripted_server(llama, scripted_loop([*b"ok", EOS])) as endpoint:
        yield endpoint


def test_a_choice_is_taken_literally(server):
    options = ["a|b", "(é) /", "x\n.*"]
    seen = {
        choice_of(server.chat(structured_outputs={"choice": options}, seed=seed))["message"][
            "content"
        ]
        for seed in range(24)
    }
    assert seen == set(options)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        (
            {"guided_json": {"properties": {"a": {"type": "text"}}}},
            "guided_json",
            "/properties/a/type",
        ),
        (
            {"guided_json": {"items": {"uniqueItems": True}}},
            "guided_json",
            'at /items: .*"uniqueItems',
        ),
        ({"guided_json": {"not": {}, "x-guidance": {"lenient": True}}}, "guided_json", '"not"'),
        ({"guided_json": {"$ref": "#/$defs/gone"}}, "guided_json", "gone"),
        ({"guided_json": {"$ref": "#"}}, "guided_json", "no text satisfies"),
        ({"guided_json": {"title": "x" * 9000, "properties": 5}}, "guided_json", "properties"),
        ({"guided_json": "{"}, "guided_json", "not a valid schema"),
        ({"guided_json": {"type": "integer", "multipleOf": 999983}}, "guided_json", "multipleOf"),
        ({"guided_json": {"enum": list(range(30_000))}}, "guided_json", "too large"),
        ({"guided_regex": "(a"}, "guided_regex", "unclosed group"),
        ({"guided_regex": "a\\"}, "guided_regex", "escape"),
        ({"guided_regex": "[xy](a{1000}){1000}"}, "guided_regex", "dictates"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "combined"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos", "combined"),
        ({"guided_regex": "a", "glossary": {"keep": ["A"]}}, "glossary", "combined"),
        ({"structured_outputs": {"grammar": "x"}}, "structured_outputs.grammar", "not supported"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs it"),
        ({"tools": [tool("f"), tool("f")]}, "tools[1].function.name", "two tools"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name", "pattern"),
        ({"tools": [tool("f", {"type": "string"})]}, "tools[0].function.parameters", "an object"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "g"}}},
            "tool_choice",
            "not in tools",
        ),
        ({"glossary": {"keep": ["a"] * 1001}}, "glossary.keep", "1000"),
        ({"glossary": {"keep": ["A"], "replace": {"a": "b"}}}, "glossary", "both"),
    ],
)
def test_a_format_that_cannot_be_used_is_refused_by_name(server, fields, param, cause):
    response = server.chat(**fields)
    assert refusal(response)[::2] == (400, param)
    assert re.search(cause, response.json()["error"]["message"])
    assert server.chat().status_code == 200
