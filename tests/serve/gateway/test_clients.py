"""The vendors' own clients, and a fuzzer, on every route."""

import inceptionai
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from inceptionai import types as inception
from openai import types as openai
from pydantic import BaseModel

from tests.support.checkpoints import EOS
from tests.support.scripted import scripted_loop
from tests.support.servers import HELLO, events_of, scripted_server

ASK = {"model": "tiny", "max_tokens": 40}
TOOLS = [{"type": "function", "function": {"name": "now"}}]


class Answer(BaseModel):
    sure: bool


@pytest.fixture(scope="module")
def server(llama):
    with scripted_server(llama, scripted_loop([*b'{"sure": true}', EOS])) as endpoint:
        yield endpoint


def checked(kind, raw):
    return kind.model_validate_json(raw.http_response.read(), strict=True)


def chunks(kind, raw):
    return [kind.model_validate(event) for event in events_of(raw.http_response)]


def test_inceptions_client(server):
    with inceptionai.Inception(base_url=server.url, api_key="unused", max_retries=0) as client:
        raw = client.with_raw_response
        for listing in (
            raw.models.list,
            raw.models.list_chat,
            raw.models.list_fim,
            raw.models.list_edit,
        ):
            assert checked(inception.ModelList, listing()).data[0].context_length == 512
        own = {
            "reasoning_effort": "instant",
            "realtime": True,
            "reasoning_summary": True,
            "reasoning_summary_wait": True,
        }
        chat = checked(
            inception.ChatCompletion,
            raw.chat.completions.create(**ASK, **own, messages=HELLO, extra_params={"seed": 1}),
        )
        assert (chat.choices[0].message.content, chat.reasoning_summary.status) == (
            '{"sure": true}',
            "unavailable",
        )
        frames = chunks(
            inception.ChatCompletionChunk,
            raw.chat.completions.create(**ASK, messages=HELLO, stream=True, diffusing=True),
        )
        assert frames[-2].choices[0].delta.content == '{"sure": true}'
        calling = {
            "model": "tiny",
            "messages": HELLO,
            "tools": TOOLS,
            "tool_choice": "required",
            "temperature": 0,
        }
        assert (
            checked(inception.ChatCompletion, raw.chat.completions.create(**calling))
            .choices[0]
            .message.tool_calls
        )
        assert (
            chunks(
                inception.ChatCompletionChunk, raw.chat.completions.create(**calling, stream=True)
            )[-1]
            .choices[0]
            .finish_reason
            == "tool_calls"
        )
        assert (
            client.chat.completions.parse(**ASK, messages=HELLO, response_format=Answer)
            .choices[0]
            .message.parsed.sure
        )
        with client.chat.completions.stream(**ASK, messages=HELLO) as stream:
            assert list(stream)
            assert stream.get_final_completion().choices[0].message.content == '{"sure": true}'
        fim = {**ASK, "prompt": "a", "suffix": "b", "top_k": -1, "repetition_penalty": 1.1}
        text = checked(inception.FimCompletion, raw.fim.completions.create(**fim)).choices[0].text
        parts = chunks(inception.FimCompletionChunk, raw.fim.completions.create(**fim, stream=True))
        assert "".join(part.choices[0].text for part in parts) == text != ""
        edit = checked(
            inception.EditCompletion,
            raw.edit.completions.create(**ASK, messages=HELLO, presence_penalty=1),
        )
        assert edit.choices[0].message.content.startswith("```\n")
        with pytest.raises(inceptionai.NotFoundError):
            client.fim.completions.create(model="mercury-2", prompt="a")


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # The client warns about its own message.
def test_openais_client(server):
    raw = server.openai.with_raw_response
    assert (
        checked(openai.Model, raw.models.retrieve("tiny")).id
        == server.openai.models.list().data[0].id
    )
    ask = {
        **ASK,
        "messages": HELLO,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 1,
        "reasoning_effort": "minimal",
    }
    assert len(checked(openai.chat.ChatCompletion, raw.chat.completions.create(**ask)).choices) == 2
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    assert (
        chunks(openai.chat.ChatCompletionChunk, raw.chat.completions.create(**ask, **usage))[
            -1
        ].usage.completion_tokens
        == 30
    )
    parsed = (
        server.openai.chat.completions.parse(**ASK, messages=HELLO, response_format=Answer)
        .choices[0]
        .message
    )
    assert parsed.parsed.sure
    assert server.openai.chat.completions.create(**ASK, messages=[*HELLO, parsed, *HELLO]).choices
    ask = {**ASK, "prompt": ["a", "b"], "suffix": "c", "logprobs": 2}
    whole = checked(openai.Completion, raw.completions.create(**ask))
    parts = server.openai.completions.create(**ask, stream=True)
    assert (
        "".join(c.text for part in parts for c in part.choices if c.index == 1)
        == whole.choices[1].text
    )


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_schemathesis_finds_no_server_error(server, mode, monkeypatch):
    monkeypatch.setattr(
        "tests.support.scripted.POISON", None
    )  # To a real model it is a token like any.
    described = server.http.get("/openapi.json").json()
    for body in described["components"]["schemas"].values():
        if "model" in body["properties"]:  # Otherwise every request would get a 404.
            body["properties"]["model"] = {"const": "tiny"}
    statuses = set()
    for operation in schemathesis.openapi.from_dict(described).get_all_operations():
        if mode.is_negative and not operation.ok().body:
            continue

        @settings(max_examples=15, suppress_health_check=list(HealthCheck))
        @given(st.data(), st.just(operation.ok()))
        def fuzz(data, route):
            case = data.draw(route.as_strategy(generation_mode=mode))
            statuses.add(status := case.call(base_url=server.url).status_code)
            assert status < 500, (case.path, case.body)

        fuzz()
    assert 400 in statuses if mode.is_negative else 200 in statuses
