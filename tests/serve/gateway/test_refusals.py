"""Bad input gets an OpenAI-shaped 4xx that names its cause."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mercury_serve.protocol.requests import ChatRequest
from tests.support.checkpoints import EOS
from tests.support.scripted import scripted_loop
from tests.support.servers import HELLO, eventually, refusal, saying, scripted_server


@pytest.fixture(scope="module")
def server(llama):
    with scripted_server(llama, scripted_loop([*b"ok", EOS]), max_body_bytes=100_000) as endpoint:
        yield endpoint


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-0.1, 2.1, "1", True)],
        *[("max_tokens", value) for value in (0, -1, 1.5, True)],
        ("top_p", -0.1),
        ("top_p", 1.1),
        ("top_k", -2),
        ("seed", 2**64),
        ("stop", ["x"] * 17),
        ("stream", "yes"),
        ("messages", []),
        ("messages", "hi"),
        *[("n", value) for value in (0, 129)],
        ("logprobs", 0),
        ("top_logprobs", 2),
        ("frequency_penalty", 2.5),
        ("logit_bias", {"264": 1}),
        ("stop_token_ids", [-1]),
        ("truncate_prompt_tokens", 0),
        ("code_language", "cobol"),
        ("tool_choice", "required"),
        ("chat_template_kwargs", {"messages": []}),
    ],
)
def test_a_value_out_of_range(server, name, value):
    response = server.chat(**{name: value})
    assert refusal(response) == (400, "invalid_value", name)
    assert name in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("name", "value"), [("best_of", 2), ("suffix", "."), ("bad_words", ["no"]), ("temprature", 0)]
)
def test_a_field_that_is_not_supported(server, name, value):
    assert refusal(server.chat(**{name: value})) == (400, "unsupported_parameter", name)


@pytest.mark.parametrize("kind", ["image_url", "input_audio"])
def test_images_and_audio(server, kind):
    response = server.chat(messages=saying([{"type": kind, kind: {}}]))
    assert refusal(response) == (400, "invalid_value", "messages[0].content")
    assert kind in response.text


def test_an_unknown_model_and_a_missing_field(server):
    assert refusal(server.chat(model="gpt")) == (404, "model_not_found", "model")
    assert refusal(server.chat(messages=None)) == (400, "missing_required_parameter", "messages")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("length", "limit"), [(493, None), (400, 94), (90_000, 1), (1, 10**30)])
def test_a_prompt_or_answer_beyond_the_context(server, stream, length, limit):
    response = server.chat(messages=saying("x" * length), max_tokens=limit, stream=stream)
    assert refusal(response) == (400, "context_length_exceeded", "messages")


def test_a_prompt_and_answer_that_just_fit(server):
    assert server.chat(messages=saying("x" * 400), max_tokens=93).status_code == 200


@pytest.mark.parametrize("prompt", ["", [], [264], [-1], [True], ["a", 5], 5])
def test_a_bad_completion_prompt(server, prompt):
    response = server.http.post("/v1/completions", json={"model": "tiny", "prompt": prompt})
    assert refusal(response) == (400, "invalid_value", "prompt")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"", (400, "invalid_json")),
        (b'{"model": ', (400, "invalid_json")),
        (b'{"model": "\xff"}', (400, "invalid_json")),
        (b'{"model": "\\ud83d"}', (400, "invalid_json")),
        (b'{"temperature": NaN}', (400, "invalid_json")),
        (b'{"seed": ' + b"9" * 9000 + b"}", (400, "invalid_json")),
        (b"[" * 32 + b"]" * 32, (400, "invalid_value")),
        (b"[" * 33 + b"]" * 33, (400, "request_too_deep")),
        (b"[" * 90_000, (400, "request_too_deep")),
        (b" " * 100_001, (413, "request_too_large")),
    ],
    ids=range(10),
)
def test_a_malformed_deep_or_large_body(server, body, expected):
    assert refusal(server.http.post("/v1/chat/completions", content=body))[:2] == expected


def test_a_large_body_that_does_not_declare_its_size(server):
    assert (
        server.http.post("/v1/chat/completions", content=iter([b" " * 60_000] * 2)).status_code
        == 413
    )


def test_an_unknown_route_or_method(server):
    assert refusal(server.http.get("/v2/anything"))[0] == 404
    assert refusal(server.http.get("/v1/chat/completions"))[0] == 405


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "text"]), inner)
    ),
    max_leaves=4,
)


@given(st.sampled_from([*ChatRequest.model_fields, *ChatRequest.neutral]), JSON)
def test_no_value_of_any_field_makes_the_server_fail(server, name, value):
    body = json.dumps({"model": "tiny", "messages": HELLO, name: value})
    assert server.http.post("/v1/chat/completions", content=body).status_code in (200, 400, 404)


def test_refusals_do_not_disturb_a_request_in_progress(serve_script):
    server, loop = serve_script([*b"undisturbed", EOS])
    loop.backend.running.clear()
    with ThreadPoolExecutor() as pool:
        good = pool.submit(server.chat)
        eventually(lambda: server.metric("mercury_requests_in_flight"))
        assert [server.chat(**bad).status_code for bad in ({"top_p": 7}, {"max_tokens": 999})] == [
            400,
            400,
        ]
        loop.backend.running.set()
        assert good.result().json()["choices"][0]["message"]["content"] == "undisturbed"


def test_a_key_guards_the_api_but_not_the_probes(serve_script):
    server, _ = serve_script([EOS], api_key="sesame")
    for header in (b"Bearer wrong", b"sesame", b"Basic sesame", b"Bearer \xe9"):
        assert refusal(server.http.get("/v1/models", headers={b"authorization": header}))[:2] == (
            401,
            "invalid_api_key",
        )
    assert server.chat().status_code == 401
    assert server.http.post("/v1/completions", content=b"{").status_code == 401
    assert (server.health(), server.http.get("/metrics").status_code) == (200, 200)
    assert (
        server.openai.with_options(api_key="sesame")
        .chat.completions.create(model="tiny", messages=HELLO)
        .choices
    )
