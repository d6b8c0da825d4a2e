"""An answer that breaks its schema says so."""

import socket

import pytest

from tests.support.checkpoints import EOS
from tests.support.servers import HELLO, choice_of
from tests.support.shop import call_of

UNIQUE = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}


def shaped(schema):
    return {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}


@pytest.mark.parametrize(
    ("schema", "answer", "error"),
    [
        (UNIQUE, '["card", "card"]', "non-unique"),
        (UNIQUE, '["card", "fee"]', None),
        ({"type": "string", "not": {"const": "no"}}, '"no"', "breaks its schema"),
        ({"type": "string", "pattern": "^(?!a)"}, '"ab"', "does not match"),
        ({"type": "integer", "multipleOf": 1_000_003}, "7", "multiple"),
        ({"type": "number", "multipleOf": 0.01, "not": {"const": 1}}, "19.99", None),
        ({"type": "string", "pattern": "^(?=a)(a+)+$"}, f'"{"a" * 60}!"', "could not be checked"),
    ],
)
def test_what_the_grammar_left_to_the_model_is_checked(serve_script, schema, answer, error):
    server, _ = serve_script([*answer.encode(), EOS])
    choice = choice_of(server.chat(response_format=shaped(schema)))
    assert choice["message"]["content"] == answer
    assert error in choice["schema_error"] if error else "schema_error" not in choice


def test_every_api_says_so(serve_script):
    server, _ = serve_script([*b'["a", "a"]', EOS])
    streamed = server.events(response_format=shaped(UNIQUE))[-1]["choices"][0]
    text = {"format": {"type": "json_schema", "name": "n", "schema": UNIQUE}}
    response = server.post("/v1/responses", input="Hi", text=text).json()
    assert all("non-unique" in each["schema_error"] for each in (streamed, response))

    server, _ = serve_script([*call_of("tag", tags=["a", "a"]).encode(), EOS])
    tools = [{"name": "tag", "input_schema": {"type": "object", "properties": {"tags": UNIQUE}}}]
    message = server.post("/v1/messages", messages=HELLO, tools=tools).json()
    assert message["schema_error"].startswith("the call of tag breaks its schema at $.tags")


@pytest.mark.parametrize("cut", [{"max_tokens": 3}, {"stop": "5"}])
@pytest.mark.parametrize(("kind", "answer"), [("array", b"[1, 5]"), ("integer", b"12345")])
def test_json_that_is_cut_short_breaks_its_schema(serve_script, cut, kind, answer):
    server, _ = serve_script([*answer, EOS])
    assert "was cut" in choice_of(server.chat(guided_json={"type": kind}, **cut))["schema_error"]


def test_a_schema_that_another_refers_to_is_never_fetched(serve_script):
    server, _ = serve_script([*b'"a"', EOS])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema"
        choice = choice_of(server.chat(response_format=shaped({"$ref": url})))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "could not be checked" in choice["schema_error"]
