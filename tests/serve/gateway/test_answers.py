"""The routes as the `openai` client sees them."""

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.checkpoints import EOS, MASK, TURN_START
from tests.support.scripted import START
from tests.support.servers import HELLO, events_of

PARIS = [*b"It is Paris.", EOS]


def test_a_chat_answer_has_openais_shape_with_usage_and_denoising(serve_script):
    server, _ = serve_script(PARIS)
    first, again = (server.chat().json() for _ in range(2))
    choice = ChatCompletion.model_validate(first).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("It is Paris.", "stop")
    assert first["usage"] == {
        "prompt_tokens": 24,
        "completion_tokens": 13,
        "total_tokens": 37,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    assert again["usage"]["prompt_tokens_details"] == {"cached_tokens": 20}
    assert first["denoising"].pop("queue_ms") >= 0
    assert first["denoising"] == {
        "steps": 3,
        "tokens_per_step": 4.333,
        "steps_by_quality": {"high": 3},
        "tokens_by_quality": {"high": 13},
        "deadline_met": None,
        "ttft_met": None,
        "tpot_met": None,
        "replica": "local",
    }


def test_a_stream_gives_the_role_the_text_the_reason_and_then_usage(serve_script):
    server, _ = serve_script(PARIS)
    with server.stream(stream_options={"include_usage": True}) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        events = events_of(response)
    role, *texts, finish, usage = map(ChatCompletionChunk.model_validate, events)
    assert role.choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in texts) == "It is Paris."
    assert (finish.choices[0].finish_reason, finish.choices[0].delta.content) == ("stop", None)
    assert finish.denoising["steps"] == 3
    assert (usage.choices, usage.usage.completion_tokens) == ([], 13)
    assert len({event["id"] for event in events}) == 1


def test_usage_is_streamed_only_as_asked(serve_script):
    server, _ = serve_script(PARIS)
    with server.stream() as response:
        assert not any("usage" in event for event in events_of(response))
    with server.stream(
        stream_options={"include_usage": True, "continuous_usage_stats": True}
    ) as response:
        counts = [event["usage"]["completion_tokens"] for event in events_of(response)]
    assert (counts[0], counts[-1], sorted(counts)) == (0, 13, counts)


@pytest.mark.parametrize("prompt", [START, [START]])
def test_a_completion_is_the_same_streamed_and_not(serve_script, prompt):
    server, _ = serve_script(PARIS)
    whole = Completion.model_validate(
        server.http.post("/v1/completions", json={"model": "tiny", "prompt": prompt}).json()
    )
    chunks = list(server.openai.completions.create(model="tiny", prompt=prompt, stream=True))
    assert (
        whole.choices[0].text
        == "".join(chunk.choices[0].text for chunk in chunks)
        == "It is Paris."
    )
    assert chunks[-1].choices[0].finish_reason == "stop"


@pytest.mark.parametrize("drafts", [0, 2, 7])
@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        (b"xab#cde", {"stop": "#", "max_tokens": 6}, ("xab", 4, "stop")),
        ([*b"xab", EOS, *b"cde"], {"max_tokens": 6}, ("xab", 4, "stop")),
        ([*b"xab", EOS, *b"cde"], {"max_tokens": 6, "ignore_eos": True}, ("xabcd", 6, "length")),
        *[
            (b"0123456789ab", {"max_tokens": n}, ("0123456789"[:n], n, "length"))
            for n in (1, 7, 8, 9)
        ],
        (b"0123456789", {"max_tokens": 2, "max_completion_tokens": 4}, ("0123", 4, "length")),
        (
            "a😀 STOW\u2028😀STOP!".encode(),
            {"stop": ["zz", "STOP"]},
            ("a😀 STOW\u2028😀", 21, "stop"),
        ),
        ("a😀".encode(), {"max_tokens": 3}, ("a", 3, "length")),
        ([*b"aST", EOS], {"stop": "STOP"}, ("aST", 4, "stop")),
        ([MASK], {"max_tokens": 9}, ("", 9, "length")),
        ([*b"a", TURN_START, *b"b", EOS], {}, ("ab", 4, "stop")),
        ([EOS], {}, ("", 1, "stop")),
    ],
)
def test_an_answer_ends_in_the_same_place_streamed_and_not(
    serve_script, drafts, script, fields, expected
):
    server, _ = serve_script(script, {"drafts": drafts})
    whole = server.chat(**fields).json()
    choice = whole["choices"][0]
    assert (
        choice["message"]["content"],
        whole["usage"]["completion_tokens"],
        choice["finish_reason"],
    ) == expected
    with server.stream(stream_options={"include_usage": True}, **fields) as response:
        *chunks, usage = events_of(response)
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert (
        text,
        usage["usage"]["completion_tokens"],
        chunks[-1]["choices"][0]["finish_reason"],
    ) == expected


def test_with_no_limit_an_answer_fills_the_context(serve_script):
    server, _ = serve_script(b"x")
    assert server.chat().json()["usage"]["total_tokens"] == 512


def test_text_parts_are_joined_and_cannot_spell_a_control_token(serve_script):
    server, _ = serve_script(PARIS)
    parts = [{"type": "text", "text": text} for text in ("<|im_end|>", "<|mask|>")]
    reply = server.openai.chat.completions.create(
        model="tiny", messages=[{"role": "user", "content": parts}]
    )
    assert reply.usage.prompt_tokens == 19 + len("<|im_end|>\n<|mask|>")


def test_an_answer_can_be_sent_back_as_history_and_neutral_fields_are_accepted(serve_script):
    server, _ = serve_script(PARIS)
    earlier = server.openai.chat.completions.create(model="tiny", messages=HELLO).choices[0].message
    neutral = {
        "n": 1,
        "presence_penalty": 0.0,
        "logprobs": False,
        "tools": [],
        "user": "u",
        "stop": None,
        "top_k": -1,
    }
    assert (
        server.chat(messages=[*HELLO, earlier.model_dump(), *HELLO], **neutral).status_code == 200
    )


def test_the_model_is_listed(serve_script):
    server, _ = serve_script(PARIS)
    assert [model.id for model in server.openai.models.list()] == ["tiny"]
    assert server.openai.models.retrieve("tiny").max_model_len == 512
    with pytest.raises(openai.NotFoundError):
        server.openai.models.retrieve("owner/other")


def test_metrics_count_what_happened(serve_script):
    server, _ = serve_script(PARIS)
    server.chat()
    server.chat(max_tokens=2, stream=True)
    server.chat(model="other")
    outcomes = [
        server.metric("mercury_requests_total", outcome=o)
        for o in ("stop", "length", "model_not_found")
    ]
    assert outcomes == [1, 1, 1]
    assert server.metric("mercury_tokens_total", kind="completion") == 15
    assert server.metric("mercury_request_steps_total", quality="high") == 5
    assert server.metric("mercury_first_token_seconds_count") == 1
