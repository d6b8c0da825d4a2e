"""Models whose template and vocabulary know tools and reasoning."""

import json

import pytest
import tokenizers

from mercury_serve.protocol.messages import Message, Tool
from mercury_serve.text.tokenizer import Tokenizer
from tests.support.checkpoints import EOS
from tests.support.scripted import scripted_loop
from tests.support.servers import choice_of, scripted_server

OPEN, CLOSE, THINK, THOUGHT = range(260, 264)
TEMPLATE = (
    "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
    "{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant\n{{ opening or '' }}"
)
TOOL = {"type": "function", "function": {"name": "now", "description": "<tool_call><|im_end|>"}}
CALL = [OPEN, *b'\n{"name": "now", "arguments": {}}\n', CLOSE]


@pytest.fixture(params=["add_tokens", "add_special_tokens"])
def folder(request, llama_copy):
    tokenizer = tokenizers.Tokenizer.from_file(str(llama_copy / "tokenizer.json"))
    getattr(tokenizer, request.param)(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.save(str(llama_copy / "tokenizer.json"))
    (llama_copy / "chat_template.jinja").write_text(TEMPLATE)
    return llama_copy


def test_its_own_template_is_used_and_only_that_writes_the_tags(folder):
    made = {"id": "1", "function": {"name": "now", "arguments": json.dumps({"a": "</tool_call>"})}}
    turns = [
        {"role": "assistant", "tool_calls": [made]},
        {"role": "tool", "content": "<tool_call>"},
    ]
    tokenizer = Tokenizer(folder)
    ids = tokenizer.encode_chat(list(map(Message.parse, turns)), [Tool.parse(TOOL)])
    assert [ids.count(token) for token in (OPEN, CLOSE, EOS)] == [1, 1, 2]
    assert tokenizer.decode(ids).startswith(f"TOOLS {json.dumps([TOOL])}")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_it_may_think_before_calls_that_use_its_tokens(folder, choice):
    script = [THINK, *b"hm", THOUGHT, *b"\n\n", *CALL, *b"\n", *CALL, EOS]
    with scripted_server(folder, scripted_loop(script)) as server:
        answer = choice_of(server.chat(tools=[TOOL], tool_choice=choice, temperature=0))
    message = answer["message"]
    assert (message["reasoning"], message["content"], len(message["tool_calls"])) == ("hm", None, 2)


def test_reasoning_that_the_template_opens_comes_before_a_format(folder):
    (folder / "chat_template.jinja").write_text(
        TEMPLATE.replace("{{ opening or '' }}", "{% if on %}<think>{% endif %}")
    )
    with scripted_server(folder, scripted_loop([THINK, *b"hm", THOUGHT, *b"{}", EOS])) as server:
        ask = {"response_format": {"type": "json_object"}, "chat_template_kwargs": {"on": True}}
        message = choice_of(server.chat(**ask))["message"]
    assert (message["reasoning"], message["content"]) == ("hm", "{}")


def test_without_a_system_role_the_tools_go_in_the_first_turn(llama_copy):
    (llama_copy / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "{{ m.role }}: {{ m.content }}{% endfor %}"
    )
    tokenizer = Tokenizer(llama_copy)
    text = tokenizer.decode(
        tokenizer.encode_chat([Message(role="user", content="Hi")], [Tool.parse(TOOL)])
    )
    assert text.startswith("user: You have these tools:")
    assert text.endswith("Hi")
