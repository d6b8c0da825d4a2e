"""Conversations with tools, as real clients and frameworks send them. What OpenAI accepts must work here."""

import datetime
import enum
import json
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import AnyUrl, BaseModel, Field

from tests.support.checkpoints import EOS
from tests.support.servers import HELLO, choice_of, refusal
from tests.support.shop import ANSWER, NUMBER, QUESTION, RESULT, order_status, shop_server


def tool(name="order_status", parameters=NUMBER, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


@pytest.fixture
def shop(llama_copy, servers, monkeypatch):
    for name, value in {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LANGSMITH_TRACING": "false",
        "OTEL_SDK_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    return servers.enter_context(shop_server(llama_copy))


def result_for(call):
    return {
        "role": "tool",
        "tool_call_id": call.id,
        "content": order_status(**json.loads(call.function.arguments)),
    }


@pytest.mark.parametrize("streams", [False, True])
def test_openai(shop, streams):
    def reply():
        ask = {
            "model": "tiny",
            "messages": history,
            "tools": [tool(strict=True)],
            "store": True,
            "prompt_cache_retention": "24h",
        }
        if not streams:
            return shop.openai.chat.completions.parse(**ask).choices[0].message
        with shop.openai.chat.completions.stream(
            **ask, stream_options={"include_obfuscation": True}
        ) as stream:
            return stream.get_final_completion().choices[0].message

    history = [{"role": "user", "content": QUESTION, "id": "m-1"}]
    history += [(message := reply()).model_dump(), result_for(message.tool_calls[0])]
    assert reply().content == ANSWER


@pytest.mark.parametrize("streams", [False, True])
def test_litellm(shop, streams):
    import litellm

    def reply():
        made = litellm.completion(
            "openai/tiny",
            history,
            api_base=f"{shop.url}/v1",
            api_key="unused",
            tools=[tool()],
            stream=streams,
            store=True,
            top_p=0,
            max_retries=0,
        )
        return (litellm.stream_chunk_builder(list(made)) if streams else made).choices[0].message

    litellm.telemetry = False
    history = [
        {
            "role": "user",
            "content": [{"type": "text", "text": QUESTION, "cache_control": {"type": "ephemeral"}}],
        }
    ]
    history += [(message := reply()).model_dump(), result_for(message.tool_calls[0])]
    assert reply().content == ANSWER


@pytest.mark.parametrize(
    ("streams", "uses_responses"), [(False, False), (True, False), (True, True)]
)
def test_langchain(shop, streams, uses_responses):
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import StructuredTool
    from langchain_openai import ChatOpenAI

    lookup = StructuredTool.from_function(order_status)
    options = {
        "streaming": streams,
        "use_responses_api": uses_responses,
        "stream_usage": True,
        "reasoning_effort": "medium",
        "verbosity": "low",
        "store": True,
    }
    model = ChatOpenAI(
        model="tiny", base_url=f"{shop.url}/v1", api_key="unused", max_retries=0, **options
    ).bind_tools([lookup])
    history = [HumanMessage(QUESTION, id="m-1", name="customer")]
    history += [message := model.invoke(history), lookup.invoke(message.tool_calls[0])]
    assert model.invoke(history).text == ANSWER


@pytest.mark.parametrize("api", ["OpenAIChatModel", "OpenAIResponsesModel"])
@pytest.mark.parametrize("streams", [False, True])
def test_pydantic_ai(shop, streams, api):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    model = getattr(openai, api)(
        "tiny", provider=OpenAIProvider(base_url=f"{shop.url}/v1", api_key="unused")
    )
    agent = Agent(
        model,
        instructions="Be kind.",
        tools=[order_status],
        model_settings={"openai_store": True, "top_p": 0},
    )
    first = agent.run_stream_sync(QUESTION) if streams else agent.run_sync(QUESTION)
    assert (first.get_output() if streams else first.output) == ANSWER
    assert agent.run_sync("Thanks", message_history=first.all_messages()).output == ANSWER


def test_the_older_form_of_functions(shop):
    ask = {"model": "tiny", "functions": [tool()["function"]]}
    (choice,) = shop.openai.chat.completions.create(messages=HELLO, **ask).choices
    assert (choice.finish_reason, choice.message.function_call.arguments) == (
        "function_call",
        '{"number": 1042}',
    )
    history = [
        *HELLO,
        choice.message,
        {"role": "function", "name": "order_status", "content": RESULT},
    ]
    assert (
        shop.openai.chat.completions.create(messages=history, **ask).choices[0].message.content
        == ANSWER
    )


def test_allowed_tools_narrow_the_calls_and_leave_the_prompt(shop):
    tools = [tool(), tool("refund", {"type": "object", "properties": {}})]
    only = {"mode": "required", "tools": [{"type": "function", "function": {"name": "refund"}}]}
    narrow = shop.chat(
        tools=tools,
        tool_choice={"type": "allowed_tools", "allowed_tools": only},
        parallel_tool_calls=False,
    )
    assert choice_of(narrow)["message"]["tool_calls"][0]["function"]["name"] == "refund"
    assert (
        narrow.json()["usage"]["prompt_tokens"]
        == shop.chat(tools=tools).json()["usage"]["prompt_tokens"]
    )


def test_top_p_0_is_the_likeliest_token(serve, llama):
    server, _ = serve(llama)
    assert choice_of(server.chat(top_p=0, max_tokens=9)) == choice_of(
        server.chat(temperature=0, max_tokens=9)
    )


@pytest.mark.parametrize(
    "fields",
    [
        {
            "messages": [
                *HELLO,
                {
                    "role": "assistant",
                    "content": None,
                    "refusal": "No.",
                    "annotations": [{}],
                    "audio": None,
                    "provider_specific_fields": {"a": 1},
                },
                *HELLO,
            ]
        },
        {
            "messages": [
                *HELLO,
                {
                    "role": "assistant",
                    "content": [{"type": "thinking"}, {"type": "output_text", "text": "Hi"}],
                },
                *HELLO,
            ]
        },
        {
            "messages": [
                *HELLO,
                {
                    "role": "assistant",
                    "tool_calls": [
                        {"function": {"name": "f", "arguments": {"a": 1}}, "extra_content": {}}
                    ],
                },
                {"role": "tool", "content": None},
            ]
        },
        {"tools": [tool() | {"cache_control": {"type": "ephemeral"}}]},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "any"}}},
        {
            "stop": "",
            "n": 2,
            "best_of": 2,
            "length_penalty": 1.0,
            "bad_words": [],
            "vllm_xargs": {},
        },
    ],
)
def test_what_cannot_change_the_answer_is_accepted(shop, fields):
    assert shop.chat(max_tokens=2, **fields).status_code == 200


@pytest.mark.parametrize("extra", [{"audio": {"id": "a"}}, {"prefix": True}])
def test_what_would_change_the_answer_is_still_refused(shop, extra):
    assert refusal(shop.chat(messages=[{"role": "assistant", "content": "A", **extra}]))[0] == 400


def test_the_last_message_can_be_continued(shop):
    turns = [*HELLO, {"role": "assistant", "content": "Well"}]
    tokens = shop.post("/tokenize", messages=turns, continue_final_message=True).json()["tokens"]
    assert bytes(tokens[-14:]) == b"assistant\nWell"
    assert shop.chat(
        messages=turns, continue_final_message=True, add_generation_prompt=False
    ).json()["usage"]["prompt_tokens"] == len(tokens)


class Cat(BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(BaseModel):
    kind: Literal["dog"]


class Everything(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    tags: set[str]
    pair: tuple[int, str]
    counts: dict[enum.Enum("Size", {"S": "s"}), int]
    price: Decimal
    when: datetime.datetime
    link: AnyUrl
    id: uuid.UUID
    data: bytes
    step: float = Field(multiple_of=0.123457)


AWKWARD = {
    "look-ahead": {"type": "string", "pattern": r"^(?!\.)[a-z.]+@example\.org$"},
    "zod's email": {
        "type": "string",
        "format": "email",
        "pattern": r"^(?!\.)(?!.*\.\.)([\w'+\-\.]*)[\w+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
    },
    "back-reference": {"type": "string", "pattern": r"(a)\1"},
    "zod's tuple": {"type": "array", "items": [{"type": "string"}], "minItems": 1, "maxItems": 1},
    "zod's optional": {"anyOf": [{"not": {}}, {"type": "string"}]},
    "zod's record": {
        "type": "object",
        "propertyNames": {"type": "string"},
        "additionalProperties": {},
    },
    "keys by pattern": {
        "type": "object",
        "patternProperties": {"^(?!x)": {}},
        "additionalProperties": False,
    },
    "OpenAPI's bounds": {
        "type": "integer",
        "format": "int32",
        "minimum": 0,
        "exclusiveMinimum": True,
        "nullable": True,
    },
    "overlapping options": {"oneOf": [{"type": "number"}, {"type": "integer"}]},
    "conditions": {
        "type": "object",
        "if": {"required": ["a"]},
        "then": {"required": ["b"]},
        "dependentRequired": {"a": ["c"]},
    },
    "another document": {"$ref": "other.json#/a"},
    "pydantic": {"$ref": "#/$defs/Everything"},
}


@pytest.mark.parametrize("name", AWKWARD)
def test_without_strict_what_a_grammar_cannot_enforce_is_left_to_the_model(serve_script, name):
    from mercury_serve.protocol.formats import Format
    from mercury_serve.text.grammar.builder import Markup, constraint_for

    model = Everything.model_json_schema()
    definitions = (
        {"$defs": model.pop("$defs") | {"Everything": model}} if name == "pydantic" else {}
    )
    schema = NUMBER | {"properties": NUMBER["properties"] | {"other": AWKWARD[name]}} | definitions
    server, _ = serve_script([*b'{"number": "1042"}', EOS])
    reply = server.chat(
        max_tokens=12,
        temperature=0,
        response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}},
    )
    assert '"1' not in choice_of(reply)["message"]["content"]  # The integer is still enforced.
    grammar, _ = constraint_for(Format("json", schema, "p", False), None, "never", Markup())
    assert "number" in grammar.lark


@pytest.mark.parametrize(("strict", "status"), [(None, 200), (False, 200), (True, 400)])
def test_only_a_strict_tool_is_refused_for_a_schema_that_cannot_be_enforced(shop, strict, status):
    mail = tool(
        "mail", {"type": "object", "properties": {"to": AWKWARD["look-ahead"]}}, strict=strict
    )
    assert shop.chat(tools=[tool(), mail]).status_code == status


def test_a_cursor_outlives_its_file(serve_script, tmp_path):
    client = serve_script([EOS], batch_store=str(tmp_path / "store"))[0].openai
    made = [client.files.create(file=("a.jsonl", b"{}"), purpose="batch").id for _ in range(5)]
    assert [client.files.delete(file.id).id for file in client.files.list(limit=2)] == made[::-1]
    assert client.files.list().data == []
