"""`/v1/responses` and `/v1/messages`, through OpenAI's and Anthropic's own clients."""

import json
import sqlite3
import time

import anthropic
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from mercury_serve.gateway import http_response
from mercury_serve.protocol.access import digest
from tests.support.checkpoints import EOS
from tests.support.servers import HELLO, eventually, json_lines, refusal
from tests.support.shop import ANSWER, CALL, NUMBER, QUESTION, RESULT, shop_server

TOOL = {"type": "function", "name": "order_status", "parameters": NUMBER}
ANTHROPIC_TOOL = {
    "name": "order_status",
    "input_schema": NUMBER,
    "cache_control": {"type": "ephemeral"},
}
KEYS = [{"name": name, "sha256": digest(name.encode())} for name in ("unused", "other")]


@pytest.fixture
def start(llama_copy, servers, tmp_path):
    def start(**options):
        options = {"batch_store": str(tmp_path / "store.sqlite"), "keys": KEYS} | options
        server = servers.enter_context(shop_server(llama_copy, **options))
        server.http.headers["x-api-key"] = "unused"
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
        return server

    return start


def named_events(response):
    """Checks that each event's `event:` line names its type, on which Anthropic's client dispatches."""
    events = [each.split("\n") for each in response.text.strip().split("\n\n")]
    parsed = [json.loads(data.removeprefix("data: ")) for _, data in events]
    assert [name for name, _ in events] == [f"event: {each['type']}" for each in parsed]
    return parsed


@pytest.mark.parametrize("history", ["whole", "previous_response_id", "item_reference"])
def test_a_responses_conversation_reaches_the_model_as_the_chat_would(start, history):
    server = start()
    ask = {"model": "tiny", "tools": [TOOL], "instructions": "Be brief."}
    with server.openai.responses.stream(input=QUESTION, **ask) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("order_status", {"number": 1042})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    earlier = {"type": "item_reference", "id": call.id} if history == "item_reference" else call
    given = {"input": [{"role": "user", "content": QUESTION}, earlier, result]}
    if history == "previous_response_id":
        given = {"input": [result], "previous_response_id": first.id}
    second = start().openai.responses.create(**given, **ask)  # Another gateway shares the store.
    assert (second.output_text, second.status) == (ANSWER, "completed")

    function = {"name": "order_status", "arguments": call.arguments}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "tool_calls": [{"id": call.call_id, "function": function}]},
        {"role": "tool", "tool_call_id": call.call_id, "content": RESULT},
    ]
    chat = server.chat(messages=messages, tools=[{"type": "function", "function": TOOL}]).json()
    assert chat["usage"]["prompt_tokens"] == second.usage.input_tokens


def test_every_streamed_event_is_valid_and_the_items_are_whole_in_both_places(start):
    server = start(call=f"<think>Hm.</think>Looking.{CALL}")
    events = named_events(server.post("/v1/responses", input=QUESTION, tools=[TOOL], stream=True))
    for number, event in enumerate(events):
        assert TypeAdapter(ResponseStreamEvent).validate_python(event).sequence_number == number
    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert [item["type"] for item in done] == ["reasoning", "message", "function_call"]
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    assert events[-1]["response"]["output"] == done
    texts = [
        "".join(e["delta"] for e in events if "delta" in e and e["output_index"] == i)
        for i in range(3)
    ]
    assert texts == ["Hm.", "Looking.", done[2]["arguments"]]


def test_a_stored_response_belongs_to_its_tenant_and_can_be_deleted(start):
    server = start()
    made = server.openai.responses.create(model="tiny", input=RESULT)
    assert server.openai.responses.retrieve(made.id) == made
    other = server.openai.with_options(api_key="other").responses
    reference = [{"type": "item_reference", "id": made.output[0].id}]
    for attempt in (
        lambda: other.retrieve(made.id),
        lambda: other.delete(made.id),
        lambda: other.create(model="tiny", input="Hi", previous_response_id=made.id),
        lambda: other.create(model="tiny", input=reference),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt()
    server.openai.responses.delete(made.id)
    assert server.http.get(f"/v1/responses/{made.id}").status_code == 404


def test_a_response_expires_and_is_swept_and_store_false_keeps_nothing(start, tmp_path):
    server = start(response_store_seconds=0.2)
    assert server.post("/v1/responses", input=RESULT, store=False).json()["store"] is False
    assert not (tmp_path / "store.sqlite").exists()
    made = server.post("/v1/responses", input=RESULT).json()
    assert made["store"] is True
    time.sleep(0.2)
    assert server.http.get(f"/v1/responses/{made['id']}").status_code == 404
    database = sqlite3.connect(tmp_path / "store.sqlite")
    eventually(lambda: not database.execute("SELECT * FROM mercury_responses").fetchall())


def test_responses_are_stored_and_swept_with_batches_turned_off(start, tmp_path):
    server = start(batch_api=False)
    first = server.post("/v1/responses", input=RESULT).json()
    assert server.http.get(f"/v1/responses/{first['id']}").json() == first
    second = server.post("/v1/responses", input=RESULT, previous_response_id=first["id"]).json()
    assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"]
    assert server.http.get("/v1/batches").status_code == 404
    database = sqlite3.connect(tmp_path / "store.sqlite", isolation_level=None)
    database.execute("UPDATE mercury_responses SET expires = 0")
    start(batch_api=False)  # A gateway sweeps as it starts.
    eventually(lambda: not database.execute("SELECT * FROM mercury_responses").fetchall())


@pytest.mark.parametrize("batch_api", [True, False])
@pytest.mark.parametrize(
    "options", [{"response_store_seconds": 0}, {"batch_store": "/dev/null/store"}]
)
def test_with_no_usable_store_it_answers_and_says_that_nothing_was_kept(start, options, batch_api):
    server = start(batch_api=batch_api, **options)
    made = server.post("/v1/responses", input=RESULT).json()
    assert (made["status"], made["store"]) == ("completed", False)
    again = server.post("/v1/responses", input="Hi", previous_response_id=made["id"])
    assert "store: false" in again.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input"),
        ({"input": "Hi", "tools": [{"type": "file_search"}]}, "tools[0].type"),
        ({"input": "Hi", "background": True}, "background"),
        ({"input": "Hi", "n": 2}, "n"),
        ({"input": "Hi", "original": {}}, "original"),
        ({"input": "Hi", "temperature": 9}, "temperature"),
        ({}, "input"),
    ],
)
def test_what_responses_cannot_do_is_refused_by_name(start, fields, param):
    assert refusal(start().post("/v1/responses", **fields))[::2] == (400, param)


def test_formats_our_own_fields_and_namespaces_work_in_responses(start):
    server = start(call=CALL.replace("order_status", "shop.order_status"))
    tools = [{"type": "namespace", "name": "shop", "tools": [TOOL]}, {"type": "web_search"}]
    reply = server.post("/v1/responses", input="Hi", tools=tools, deadline_ms=60_000).json()
    assert (reply["output"][0]["namespace"], reply["output"][0]["name"]) == ("shop", "order_status")
    assert (reply["ignored_tools"], reply["denoising"]["deadline_met"]) == (["web_search"], True)
    form = {"type": "json_schema", "name": "n", "schema": {"enum": ["only"]}, "strict": True}
    assert (
        server.openai.responses.create(model="tiny", input="Hi", text={"format": form}).output_text
        == '"only"'
    )


@pytest.mark.parametrize("streams", [False, True])
def test_a_messages_conversation_with_a_tool(start, streams):
    server, history = start(), [{"role": "user", "content": QUESTION}]

    def reply():
        ask = {"model": "tiny", "max_tokens": 200, "messages": history, "tools": [ANTHROPIC_TOOL]}
        if not streams:
            return server.anthropic.messages.create(**ask)
        with server.anthropic.messages.stream(**ask) as stream:
            return stream.get_final_message()

    first = reply()
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == (
        "tool_use",
        "order_status",
        {"number": 1042},
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = reply()
    assert (second.stop_reason, second.content[0].text) == ("end_turn", ANSWER)
    count = server.anthropic.messages.count_tokens(
        model="tiny", messages=history, tools=[ANTHROPIC_TOOL]
    )
    assert second.usage.cache_read_input_tokens > 0
    assert count.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_claude_codes_billing_block_is_dropped_and_a_late_system_turn_stays_in_place(start):
    server = start()
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Rules")]
    turns = [
        *HELLO,
        {"role": "assistant", "content": "Yes"},
        {"role": "system", "content": "Reminder"},
    ]
    fields = {
        "system": system,
        "messages": turns,
        "metadata": {"user_id": "u"},
        "context_management": {},
    }
    assert server.post("/v1/messages?beta=true", **fields).status_code == 200
    assert server.prompts[-1].split() == [
        "system",
        "Rules",
        "user",
        "Hello",
        "assistant",
        "Yes",
        "system",
        "Reminder",
        "assistant",
    ]


def test_stop_sequences_and_a_prefilled_answer(start):
    ask = {"model": "tiny", "max_tokens": 50, "stop_sequences": ["ship"]}
    turns = [{"role": "user", "content": RESULT}, {"role": "assistant", "content": "It "}]
    reply = start().anthropic.messages.create(messages=turns, **ask)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        "has ",
        "stop_sequence",
        "ship",
    )


def test_a_limit_beyond_the_context_is_cut_to_the_room_left_only_on_the_new_routes(start):
    server = start(call="and so on " * 20, context=64)
    message = server.post("/v1/messages", messages=HELLO, max_tokens=32_000).json()
    assert message["stop_reason"] == "model_context_window_exceeded"
    for limit in (3, message["usage"]["output_tokens"]):
        cut = server.post("/v1/messages", messages=HELLO, max_tokens=limit).json()
        assert cut["stop_reason"] == "max_tokens"
    assert message["usage"]["input_tokens"] + message["usage"]["output_tokens"] == 64
    response = server.post("/v1/responses", input="Hello", max_output_tokens=32_000).json()
    assert (response["status"], response["usage"]["total_tokens"]) == ("incomplete", 64)
    assert (
        server.post("/v1/responses", input="Hi", max_output_tokens=3).json()["usage"][
            "output_tokens"
        ]
        == 3
    )
    assert server.chat(max_tokens=32_000).status_code == 400


def test_errors_have_anthropics_shape(start):
    server = start(context=64)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        server.anthropic.messages.create(
            model="tiny", max_tokens=1, messages=[{"role": "user", "content": "x" * 99}]
        )
    assert caught.value.body["type"] == "error"
    wrong = server.http.post("/v1/messages", headers={"x-api-key": "wrong"}, json={})
    assert (wrong.status_code, wrong.json()["error"]["type"]) == (401, "authentication_error")


@pytest.mark.parametrize(
    ("route", "fields", "kinds"),
    [
        ("/v1/messages", {"messages": HELLO}, ["message_start", "ping", "error"]),
        (
            "/v1/responses",
            {"input": "Hi"},
            ["response.created", "response.in_progress", "response.failed"],
        ),
    ],
)
def test_a_silent_stream_sends_events_and_a_failure_ends_it(
    start, monkeypatch, route, fields, kinds
):
    monkeypatch.setattr(http_response, "KEEP_ALIVE_SECONDS", 0.05)
    server = start()
    server.loop.backend.seconds_per_pass, server.loop.backend.failures = 0.5, 1
    events = named_events(server.post(route, stream=True, **fields))
    assert list(dict.fromkeys(each["type"] for each in events)) == kinds
    assert sum(each["type"] == kinds[1] for each in events) > 2


def test_the_filter_and_the_rates_apply(start):
    keys = [KEYS[0] | {"requests_per_minute": 2}]
    server = start(keys=keys, content_filter={"words": ["Hello"]})
    assert server.post("/v1/messages", messages=HELLO).json()["stop_reason"] == "refusal"
    assert server.post("/v1/responses", input="Hello").json()["incomplete_details"] == {
        "reason": "content_filter"
    }
    assert server.post("/v1/messages", messages=HELLO).json()["error"]["type"] == "rate_limit_error"


@pytest.mark.parametrize(
    ("url", "fields"),
    [
        ("/v1/responses", {"input": RESULT}),
        ("/v1/messages", {"messages": [{"role": "user", "content": RESULT}]}),
    ],
)
def test_a_batch_takes_the_new_routes(start, url, fields):
    client = start().openai
    row = {"custom_id": "a", "url": url, "body": {"model": "tiny", **fields}}
    file = client.files.create(file=json.dumps(row).encode(), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")
    done = eventually(lambda: (now := client.batches.retrieve(batch.id)).output_file_id and now)
    (line,) = json_lines(client.files.content(done.output_file_id).text)
    assert f'"text": "{ANSWER}"' in json.dumps(line["response"]["body"])
    assert done.usage.output_tokens == len([*ANSWER, EOS])
