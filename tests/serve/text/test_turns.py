"""Chats that a template would refuse, or would render without some of their turns."""

import pytest

from mercury_engines import RequestError
from mercury_serve.protocol.messages import Message, Tool
from mercury_serve.text.tokenizer import Tokenizer
from tests.support.checkpoints import TEMPLATE
from tests.support.scripted import scripted_loop
from tests.support.servers import scripted_server

TURN = "[{{ m.role }} {{ m.content }}]"
EVERY_TURN = "{% for m in messages %}" + TURN + "{% endfor %}"
OTHER_TURNS = "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}"
SYSTEMS = "(messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list)"
LAST_SYSTEM = "{{ " + SYSTEMS + "[-1:] | join }}" + OTHER_TURNS
FIRST_SYSTEM = "{{ " + SYSTEMS + "[:1] | join }}" + OTHER_TURNS
ALL_SYSTEMS_FIRST = "{{ " + SYSTEMS + " | join }}" + OTHER_TURNS
REFUSES_SYSTEM = (
    "{% if " + SYSTEMS + " %}{{ raise_exception('no system') }}{% endif %}" + EVERY_TURN
)
SYSTEM_IF_USER_IS_LAST = (
    "{% if messages[-1].role == 'user' %}{{ " + SYSTEMS + "[:1] | join }}{% endif %}" + OTHER_TURNS
)
ALTERNATING = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('alternate') }}{% endif %}"
    "{% endfor %}"
)
WITH_CALLS = (
    "{{ tools[0].function.description if tools }}{% for m in messages %}[{{ m.role }} {{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}]"
    "{% endfor %}"
)
ONE_CALL = (
    "{% for m in messages if (m.tool_calls or []) | length > 1 %}{{ raise_exception('one call') }}"
    "{% endfor %}"
)
TOOL = {"type": "function", "function": {"name": "a", "description": "Tools"}}


def turn(role):
    return lambda content, **fields: {"role": role, "content": content, **fields}


system, developer, user, assistant = map(turn, ("system", "developer", "user", "assistant"))


def calling(*names, content=""):
    return assistant(content, tool_calls=[{"id": n, "function": {"name": n}} for n in names])


def result(name, content):
    return {"role": "tool", "tool_call_id": name, "content": content}


def call(name):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call>'


@pytest.fixture
def prompt(llama):
    def render(template, *turns, tools=(), **options):
        tokenizer = Tokenizer(llama, chat_template=template)
        messages, offered = list(map(Message.parse, turns)), list(map(Tool.parse, tools))
        return tokenizer.decode(tokenizer.encode_chat(messages, offered, **options))

    return render


@pytest.mark.parametrize("template", [LAST_SYSTEM, FIRST_SYSTEM, ALL_SYSTEMS_FIRST])
def test_every_system_message_is_shown_in_its_place(prompt, template):
    turns = [
        system("Rules"),
        developer("Task"),
        user("1"),
        assistant("2"),
        system("Note"),
        user("3"),
    ]
    assert prompt(template, *turns) == "Rules\n\nTask[user 1][assistant 2][user Note\n\n3]"


@pytest.mark.parametrize("template", [OTHER_TURNS, REFUSES_SYSTEM])
def test_without_a_system_turn_the_user_gives_the_system_prompt(prompt, template):
    assert prompt(template, system("Rules"), developer("Task"), user("1")) == (
        "[user Rules\n\nTask\n\n1]"
    )
    assert prompt(template, system("Rules"), assistant("Hello"), user("1")) == (
        "[user Rules][assistant Hello][user 1]"
    )
    assert prompt(template, system("Rules"), user("1"), tools=[TOOL]).startswith(
        "[user Rules\n\nYou have these tools:"
    )


def test_a_prefilled_answer_keeps_the_system_prompt(prompt):
    turns = [system("Rules"), user("1")]
    assert prompt(SYSTEM_IF_USER_IS_LAST, *turns) == "Rules[user 1]"
    assert prompt(SYSTEM_IF_USER_IS_LAST, *turns, assistant("2"), continue_final_message=True) == (
        "[user Rules\n\n1][assistant 2"
    )
    assert prompt(SYSTEM_IF_USER_IS_LAST, system("Rules")) == "[user Rules]"


def test_tools_do_not_displace_the_system_prompt(prompt):
    template = "{% if tools %}{% set messages = messages | rejectattr('role', 'eq', 'system') %}"
    template += "{% endif %}" + WITH_CALLS
    assert prompt(template, system("Rules"), user("1"), tools=[TOOL]) == "Tools[user Rules\n\n1]"


REPEATED = [system("Rules"), user("1"), user("2"), assistant("3"), assistant("4"), user("5")]
RESULT_THEN_TEXT = [user("1"), calling("a"), result("a", "2"), user("3")]


def test_turns_of_one_role_are_joined_for_a_template_that_wants_strict_turns(prompt):
    assert prompt(ALTERNATING + EVERY_TURN, *REPEATED) == (
        "[system Rules][user 1\n\n2][assistant 3\n\n4][user 5]"
    )


def test_a_template_that_takes_any_order_gets_every_turn_as_it_came(prompt):
    assert prompt(WITH_CALLS, *REPEATED, system("Note")) == (
        "[system Rules][user 1][user 2][assistant 3][assistant 4][user 5][system Note]"
    )
    turns = [user("1"), calling("a", "b"), result("b", "2"), result("a", "3"), user("4")]
    assert prompt(WITH_CALLS, *turns, tools=[TOOL]) == (
        f"Tools[user 1][assistant {call('a')}{call('b')}][tool 2][tool 3][user 4]"
    )
    assert prompt(EVERY_TURN, *RESULT_THEN_TEXT, tools=[TOOL]).endswith(
        "[user a returned: 2][user 3]"
    )


@pytest.mark.parametrize(
    ("template", "tools", "end"),
    [
        (EVERY_TURN, [TOOL], f"[user 1][assistant {call('a')}][user a returned: 2\n\n3]"),
        (EVERY_TURN, [], "[user 1\n\na({}) returned: 2\n\n3]"),
        (WITH_CALLS, [TOOL], f"[user 1][assistant {call('a')}][tool 2\n\n3]"),
    ],
    ids=["plain-turns", "no-tools-on-offer", "its-own-calls"],
)
def test_a_result_is_joined_with_the_text_after_it(prompt, template, tools, end):
    assert prompt(ALTERNATING + template, *RESULT_THEN_TEXT, tools=tools).endswith(end)


def test_joined_answers_keep_their_reasoning_and_their_calls(prompt):
    template = ALTERNATING + WITH_CALLS.replace("m.content", "m.reasoning_content ~ m.content")
    turns = [user("1"), assistant("2", reasoning_content="Hm"), calling("a"), calling("b")]
    assert prompt(template, *turns, tools=[TOOL]) == (
        f"Tools[user 1][assistant Hm2{call('a')}{call('b')}]"
    )


def test_parallel_calls_are_shown_in_turn_to_a_template_that_takes_one(prompt):
    turns = [user("1"), calling("a", "b", content="So"), result("b", "2"), result("a", "3")]
    assert prompt(ONE_CALL + WITH_CALLS, *turns, tools=[TOOL]) == (
        f"Tools[user 1][assistant So{call('b')}][tool 2][assistant {call('a')}][tool 3]"
    )


def test_a_chat_with_nothing_to_show_is_refused(prompt):
    with pytest.raises(RequestError, match="only tool calls"):
        prompt(EVERY_TURN, calling("a"), continue_final_message=True)


def test_anthropics_turn_of_a_result_and_text_is_answered_on_a_strict_template(llama):
    use = {"type": "tool_use", "id": "1", "name": "a", "input": {}}
    blocks = [
        {"type": "tool_result", "tool_use_id": "1", "content": "2"},
        {"type": "text", "text": "3"},
    ]
    turns = [user("0"), user("1"), assistant([use]), user(blocks)]
    template = ALTERNATING + TEMPLATE
    with scripted_server(llama, scripted_loop([*b"Yes"]), chat_template=template) as server:
        reply = server.post("/v1/messages", messages=turns, max_tokens=3, temperature=0)
    assert reply.json()["content"] == [{"type": "text", "text": "Yes"}]
