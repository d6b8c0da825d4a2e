"""What real clients send and expect, beyond the plainest form of each API."""

import base64
import json

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.checkpoints import EOS, TURN_START
from tests.support.servers import HELLO, choice_of, refusal, saying
from tests.support.shop import NUMBER, shop_server

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
FUNCTION = {"name": "order_status", "parameters": NUMBER}
TOOL = {"type": "function", **FUNCTION}
ANTHROPIC_TOOL = {"name": "order_status", "input_schema": NUMBER}
SHOWS_ALL = (
    "{{ enable_thinking }}{% for m in messages %}[{{ m.reasoning_content }}|{{ m.content }}]{% endfor %}"
    "<|im_start|>assistant\n"
)


@pytest.fixture
def shop(llama_copy, servers):
    return lambda **options: servers.enter_context(shop_server(llama_copy, **options))


def stream_of(response):
    lines = response.text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


@pytest.mark.parametrize("length", [600, 200_000])
def test_frameworks_recognise_a_prompt_that_is_too_long(serve_script, monkeypatch, length):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    import litellm

    url = serve_script([EOS])[0].url
    for model, base in (
        ("openai/tiny", f"{url}/v1"),
        ("hosted_vllm/tiny", f"{url}/v1"),
        ("anthropic/tiny", url),
    ):
        with pytest.raises(litellm.ContextWindowExceededError):
            litellm.completion(model, saying("x" * length), api_base=base, api_key="unused")


@pytest.mark.parametrize(
    "earlier",
    [
        {"content": "A", "reasoning": "Why"},
        {"content": "A", "reasoning_content": "Why", "reasoning": "Why"},
        {"content": [{"type": "thinking", "thinking": "Why"}, {"type": "text", "text": "A"}]},
    ],
)
def test_reasoning_that_is_sent_back_reaches_the_template(shop, earlier):
    server = shop(chat_template=SHOWS_ALL)
    server.chat(messages=[*HELLO, {"role": "assistant", **earlier}, *HELLO], max_tokens=1)
    assert "[Why|A]" in server.prompts[-1]


TEXT = {"type": "text", "text": "Body"}
DATA_URL = "data:text/plain;base64," + base64.b64encode(b"\xef\xbb\xbfBody").decode()


@pytest.mark.parametrize(
    ("route", "part", "read"),
    [
        (
            MESSAGES,
            {"type": "document", "title": "T", "source": {"type": "text", "data": "Body"}},
            "T\nBody",
        ),
        (MESSAGES, {"type": "document", "source": {"type": "content", "content": [TEXT]}}, "Body"),
        (
            MESSAGES,
            {"type": "search_result", "title": "T", "source": "S", "content": [TEXT]},
            "T\nS\nBody",
        ),
        (
            MESSAGES,
            {
                "type": "tool_result",
                "tool_use_id": "c",
                "content": [{"type": "tool_reference", "tool_name": "Body"}],
            },
            "Body",
        ),
        (
            RESPONSES,
            {"type": "input_file", "filename": "a.txt", "file_data": DATA_URL},
            "a.txt\nBody",
        ),
        (CHAT, {"type": "file", "file": {"file_data": DATA_URL}}, "Body"),
    ],
)
def test_a_part_that_holds_only_text_is_read(shop, route, part, read):
    server = shop()
    reply = server.post(route, **{"input" if route == RESPONSES else "messages": saying([part])})
    assert reply.status_code == 200, reply.text
    assert read in server.prompts[-1]


@pytest.mark.parametrize(
    "part",
    [
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="},
        },
        {"type": "document", "source": {"type": "content", "content": [{"type": "image"}]}},
        {"type": "file", "file": {"file_data": "data:application/pdf;base64,AA=="}},
        {"type": "file", "file": {"file_data": "data:text/plain;base64,/w=="}},
    ],
)
def test_a_part_that_holds_more_is_refused(serve_script, part):
    assert refusal(serve_script([EOS])[0].post(MESSAGES, messages=saying([part])))[::2] == (
        400,
        "messages",
    )


def test_a_custom_tools_call_and_result_are_read(shop):
    server, call = shop(), {"call_id": "c", "name": "patch"}
    items = [
        *HELLO,
        {"type": "custom_tool_call", "input": "the diff", **call},
        {"type": "custom_tool_call_output", "output": "applied", **call},
    ]
    assert server.post(RESPONSES, input=items).status_code == 200
    assert all(text in server.prompts[-1] for text in ("the diff", "applied"))


def test_hosted_tools_are_left_out_and_named(shop):
    server, kinds = (
        shop(),
        ["image_generation", "code_interpreter", "file_search", "web_search_2025_08_26"],
    )
    tools = [*({"type": kind} for kind in kinds), TOOL]
    reply = server.post(RESPONSES, input="Hi", tools=tools).json()
    assert (reply["ignored_tools"], reply["output"][0]["name"]) == (kinds, "order_status")
    demanding = server.post(RESPONSES, input="Hi", tools=tools, tool_choice=tools[0])
    assert refusal(demanding)[::2] == (400, "tool_choice")
    tools = [{"type": "web_search_20250305", "name": "web_search"}, ANTHROPIC_TOOL]
    reply = server.post(MESSAGES, messages=HELLO, tools=tools).json()
    assert (reply["ignored_tools"], reply["stop_reason"]) == (["web_search_20250305"], "tool_use")
    callers_own = [{"type": "bash_20250124", "name": "bash"}]
    assert refusal(server.post(MESSAGES, messages=HELLO, tools=callers_own))[2] == "tools[0].type"


@pytest.mark.parametrize("stream", [False, True])
def test_no_tokens_warm_the_cache(serve_script, stream):
    server, _ = serve_script([*b"ok", EOS])
    ask = {"messages": saying("A long policy. " * 9)}
    reply = server.post(MESSAGES, max_tokens=0, stream=stream, **ask)
    if stream:
        kinds = [event["type"] for event in stream_of(reply)]
        assert kinds == ["message_start", "message_delta", "message_stop"]
    else:
        made = reply.json()
        assert (made["content"], made["stop_reason"], made["usage"]["output_tokens"]) == (
            [],
            "max_tokens",
            0,
        )
    assert server.post(MESSAGES, **ask).json()["usage"]["cache_read_input_tokens"] > 135


def test_a_whole_number_may_have_a_decimal_point(serve_script):
    server, _ = serve_script(b"x")
    assert server.chat(max_tokens=4.0, n=2.0, seed=1.0).json()["usage"]["completion_tokens"] == 8
    assert (
        server.post(RESPONSES, input="Hi", max_output_tokens=4.0).json()["usage"]["output_tokens"]
        == 4
    )
    assert refusal(server.chat(max_tokens=4.5))[::2] == (400, "max_tokens")


def test_an_agent_may_offer_200_tools(serve, llama):
    # The tiny model's context is short, so this template cuts the list of tools.
    template = "{% for m in messages %}{{ m.content[:50] }}{% endfor %}"
    server, _ = serve(llama, backend="torch", chat_template=template)
    schema = {
        "type": "object",
        "properties": {"a": {"const": 7, "description": "x" * 600}},
        "required": ["a"],
    }
    tools = [{"name": f"t{number}", "input_schema": schema} for number in range(200)]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    reply = server.post(MESSAGES, messages=HELLO, tools=tools, tool_choice=choice, max_tokens=200)
    (call,) = reply.json()["content"]
    assert (call["name"] in [tool["name"] for tool in tools], call["input"]) == (True, {"a": 7})


def test_thinking_between_tools_is_only_after_a_result(shop):
    server = shop(chat_template=SHOWS_ALL)
    result = saying([{"type": "tool_result", "tool_use_id": "c", "content": "Done"}])
    for turns in (HELLO, result):
        server.post(MESSAGES, messages=turns, max_tokens=1, thinking={"type": "between_tools"})
    assert [prompt.startswith("False") for prompt in server.prompts] == [True, False]


@pytest.mark.parametrize("stop", ["\n", "}", "<", '"'])
def test_a_stop_string_ends_prose_but_no_tool_call(shop, stop):
    tools = [{"type": "function", "function": {"name": "now"}}]
    call = '<tool_call>\n{"name": "now", "arguments": {\n}}\n</tool_call>'
    choice = choice_of(shop(call=call).chat(tools=tools, stop=stop))
    (made,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], json.loads(made["function"]["arguments"])) == (
        "tool_calls",
        {},
    )
    prose = choice_of(shop(call=f"Wait{stop} {call}").chat(tools=tools, stop=stop))
    assert (prose["finish_reason"], prose["message"]["content"]) == ("stop", "Wait")


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<|im_start|>", "One\n"),
        ("\n<|im_start|>user", "One"),
        ("<|im_start|>system", "One\nuser two"),
    ],
)
def test_a_stop_string_may_name_a_special_token(serve_script, stop, text):
    server, _ = serve_script([*b"One\n", TURN_START, *b"user two", EOS])
    assert choice_of(server.chat(stop=stop))["message"]["content"] == text
    reply = server.post(MESSAGES, messages=HELLO, stop_sequences=[stop]).json()
    assert reply["stop_sequence"] == (None if "system" in stop else stop)


def test_a_stream_of_responses_is_valid_from_its_start_to_a_failure(serve_script):
    server, _ = serve_script(b"x")
    short = stream_of(server.post(RESPONSES, input="Hi", max_output_tokens=1, stream=True))
    assert [event["type"] for event in short[:2]] == ["response.created", "response.in_progress"]
    server, loop = serve_script(b"x", {"drafts": 0}, stall_seconds=1.0)
    loop.backend.seconds_per_pass = 0.05
    ask = {"model": "tiny", "input": "Hi", "stream": True}
    with server.http.stream("POST", RESPONSES, json=ask) as response:
        loop.backend.running.clear()
        response.read()
    error = TypeAdapter(ResponseStreamEvent).validate_python(stream_of(response)[-1]).response.error
    assert (error.code, error.type) == ("server_error", "engine_stalled")


BAD = {"type": "object", "properties": {"a": {"type": "nonsense"}}}
LONG = "x" * 200_000
QUESTION = [{"type": "predicate", "instructions": "Is it?"}]
IN_NAMESPACE = {
    "type": "namespace",
    "name": "n",
    "tools": [TOOL, TOOL | {"name": "b", "parameters": BAD}],
}


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (RESPONSES, {"input": LONG[:600]}, "input"),
        (RESPONSES, {"input": LONG}, "input"),
        (f"{RESPONSES}/input_tokens", {"input": LONG}, "input"),
        (RESPONSES, {"reasoning": {"effort": "some"}}, "reasoning.effort"),
        (RESPONSES, {"reasoning": {"effort": "instant"}, "quality": "low"}, "reasoning.effort"),
        (RESPONSES, {"text": {"verbosity": "some"}}, "text.verbosity"),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "schema": BAD}}},
            "text.format.schema",
        ),
        (RESPONSES, {"tools": [{"type": "web_search"}, TOOL | {"name": "a b"}]}, "tools[1].name"),
        (RESPONSES, {"tools": [IN_NAMESPACE]}, "tools[0].tools[1].parameters"),
        (MESSAGES, {"tools": [ANTHROPIC_TOOL | {"input_schema": BAD}]}, "tools[0].input_schema"),
        (MESSAGES, {"tools": [ANTHROPIC_TOOL] * 2}, "tools[1].name"),
        (MESSAGES, {"output_config": {"format": {"schema": BAD}}}, "output_config.format.schema"),
        (MESSAGES, {"output_config": {"effort": "some"}}, "output_config.effort"),
        (MESSAGES, {"system": [{"type": "image"}]}, "system"),
        (CHAT, {"functions": [FUNCTION | {"parameters": BAD}]}, "functions[0].parameters"),
        ("/v1/decisions", {"input": LONG, "questions": QUESTION}, "input"),
    ],
)
def test_an_error_names_the_field_that_the_caller_sent(serve_script, route, fields, param):
    usual = {"messages": HELLO} if route in (CHAT, MESSAGES) else {"input": "Hi"}
    reply = serve_script([EOS])[0].post(route, **usual | fields)
    assert refusal(reply)[::2] == (400, param)
    message = reply.json()["error"]["message"]
    assert not any(
        each in message for each in ("messages", "response_format", "_effort", ".function")
    )


@pytest.mark.parametrize("prompt", ["one two three four five", "one two thré five"])
@pytest.mark.parametrize("kept", [6, 7, 99])
def test_an_echo_and_its_offsets_agree_after_truncation(serve_script, prompt, kept):
    server, _ = serve_script(b"!")
    fields = {"echo": True, "logprobs": 1, "truncate_prompt_tokens": kept, "max_tokens": 2}
    choice = choice_of(server.post("/v1/completions", prompt=prompt, **fields))
    assert choice["text"] == prompt.encode()[-kept:].decode(errors="ignore") + "!!"
    for token, offset in zip(
        choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True
    ):
        assert token.startswith("bytes:") or choice["text"][offset:].startswith(token)


def test_a_model_answers_to_its_aliases_under_its_own_name(serve_script):
    server, _ = serve_script([EOS], served_model_aliases=["small"])
    assert [model.id for model in server.openai.models.list()] == ["tiny", "small"]
    assert server.chat(model="small").json()["model"] == "tiny"
    assert server.metric("mercury_requests_total", model="tiny") == 1


def test_the_templates_defaults_give_way_to_the_request(shop):
    server = shop(chat_template=SHOWS_ALL, default_chat_template_kwargs={"enable_thinking": False})
    for fields in (
        {},
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"reasoning_effort": "low"},
    ):
        server.chat(max_tokens=1, **fields)
    assert [prompt.partition("[")[0] for prompt in server.prompts] == ["False", "True", "True"]
    assert bytes(server.post("/tokenize", messages=HELLO).json()["tokens"][:5]) == b"False"


def test_a_servers_seed_repeats_its_answers_but_not_within_a_run(serve, llama):
    def run(seed, prompts):
        server, _ = serve(llama, seed=seed, backend="torch")
        ask = {"max_tokens": 12, "temperature": 2, "ignore_eos": True, "logprobs": 0}
        replies = (server.post("/v1/completions", prompt=each, **ask) for each in prompts)
        return [choice_of(reply)["logprobs"]["tokens"] for reply in replies]

    first, second = run(0, "aa")
    assert first != second
    assert run(0, "baa")[1:] == [first, second]
    assert run(1, "a") != [first]
