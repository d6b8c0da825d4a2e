"""Each family is prompted and parsed in the form that it was trained on."""

import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from mercury_engines import MercuryError, RequestError
from mercury_serve.protocol.formats import Format
from mercury_serve.protocol.messages import Message, Tool
from mercury_serve.text.chat.formats import GEMMA, HERMES, LLAMA3, SMOLLM2
from mercury_serve.text.grammar.gemma_arguments import arguments_rule
from mercury_serve.text.output_parser import OutputParser
from mercury_serve.text.tokenizer import Tokenizer
from tests.support.checkpoints import EOS, TEMPLATE
from tests.support.scripted import scripted_loop
from tests.support.servers import choice_of, joined, scripted_server

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CLOCK = {"type": "function", "function": {"name": "clock", "parameters": CITY}}
OSLO = [("clock", {"city": "Oslo"})]
Q = GEMMA.quote


def template_with(call):
    return (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}"
        + call
        + "{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant\n\n"
    )


TEMPLATES = {
    LLAMA3: template_with(
        '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
    ),
    GEMMA: template_with(
        "<|tool_call>call:{{ c.function.name }}{{ '{' }}{% for k, v in c.function.arguments.items() %}"
        "{{ k }}:{{ v }}{% endfor %}}<tool_call|>"
    ),
    HERMES: template_with("<tool_call>\n{{ c.function | tojson }}\n</tool_call>"),
    SMOLLM2: "{% if messages[0].role != 'system' %}I am SmolLM{% endif %}" + TEMPLATE,
}


@pytest.fixture
def answer(llama_copy, servers):
    """Serves a model of a format that says `text`. Only four ids are spare, for the tags that it uses."""

    def ask(form, text, tags=(), **fields):
        path = str(llama_copy / "tokenizer.json")
        tokenizer = tokenizers.Tokenizer.from_file(path)
        tokenizer.add_special_tokens(list(tags))
        tokenizer.save(path)
        loop = scripted_loop([*tokenizer.encode(text).ids, EOS], max_model_len=2048, num_pages=1024)
        server = servers.enter_context(
            scripted_server(llama_copy, loop, chat_template=TEMPLATES[form])
        )
        fields = {"temperature": 0, "max_tokens": len(text) + 1} | fields
        choice = choice_of(server.chat(**fields))
        message = choice["message"]
        assert joined(server.events(**fields)) == (message["content"] or "")
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        assert (choice["finish_reason"] == "tool_calls") == bool(functions)
        return message, [(each["name"], json.loads(each["arguments"])) for each in functions]

    return ask


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("form", "text", "tags", "count"),
    [
        (LLAMA3, '{"name": "clock", "parameters": {"city": "Oslo"}}', (), 1),
        (
            LLAMA3,
            '<|python_tag|>{"name": "clock", "parameters": {"city": "Oslo"}}',
            ["<|python_tag|>"],
            1,
        ),
        (GEMMA, f"<|tool_call>call:clock{{city:{Q}Oslo{Q}}}<tool_call|>" * 2, [*GEMMA.call, Q], 2),
        (
            SMOLLM2,
            SMOLLM2.calls_text([{"name": "clock", "arguments": {"city": "Oslo"}}] * 2),
            (),
            2,
        ),
        (HERMES, HERMES.calls_text([{"name": "clock", "arguments": {"city": "Oslo"}}] * 2), (), 2),
    ],
    ids=["llama3", "llama3-tagged", "gemma", "smollm2", "hermes-without-tokens"],
)
def test_calls_pass_the_grammar_and_are_parsed(answer, form, text, tags, count, choice):
    message, calls = answer(form, text, tags, tools=[CLOCK], tool_choice=choice)
    assert (message["content"], calls) == (None, OSLO * count)


@pytest.mark.parametrize("text", ["It is late.", '{"name": "Ada", "age": 36}'])
def test_llama_3_may_answer_in_text_or_in_json_that_is_no_call(answer, text):
    message, calls = answer(LLAMA3, text, tools=[CLOCK])
    assert (message["content"], calls) == (text, [])


def test_llama_3_tags_its_calls_if_the_answer_may_be_json_too(answer):
    text = '{"name": "clock", "parameters": {"city": "Oslo"}}'
    message, calls = answer(LLAMA3, text, tools=[CLOCK], response_format={"type": "json_object"})
    assert (message["content"], calls) == (text, [])


@pytest.mark.parametrize("fields", [{}, {"guided_choice": ["Late.", "Early."]}])
def test_gemmas_reasoning_is_not_content(answer, fields):
    message, _ = answer(
        GEMMA, "<|channel>thought\nHmm.\n<channel|>Late.", [*GEMMA.think, Q], **fields
    )
    assert (message["reasoning"], message["content"]) == ("Hmm.", "Late.")


def test_smollm2_is_offered_tools_and_shown_its_calls_as_a_list(llama):
    tokenizer = Tokenizer(llama, chat_template=TEMPLATES[SMOLLM2])
    made = {"id": "1", "function": {"name": "clock", "arguments": '{"city": "Oslo"}'}}
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [made]}]
    text = tokenizer.decode(
        tokenizer.encode_chat(list(map(Message.parse, turns)), [Tool.parse(CLOCK)])
    )
    assert f"<tools>{json.dumps([CLOCK])}</tools>" in text
    assert '<tool_call>[{"name": "clock", "arguments": {"city": "Oslo"}}]</tool_call>' in text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_replaces_the_models(llama, tmp_path, encoding):
    (path := tmp_path / "own.jinja").write_text(
        "É\r\n{{ messages[0].content }}", encoding, newline=""
    )
    tokenizer = Tokenizer(llama, chat_template=str(path))
    assert tokenizer.decode(tokenizer.encode_chat([Message(role="user", content="Hi")])) == "É\nHi"


@pytest.mark.parametrize(
    ("given", "cause"),
    [("none.jinja", "cannot read"), ("{{ x }}", "reads `messages`"), ("{{ messages", "not valid")],
)
def test_a_template_that_cannot_work_is_refused(llama, given, cause):
    with pytest.raises(MercuryError, match=cause):
        Tokenizer(llama, chat_template=given)


def in_gemmas_syntax(value, quote):
    if isinstance(value, str):
        return quote + value + quote
    if isinstance(value, list):
        return "[" + ",".join(in_gemmas_syntax(item, quote) for item in value) + "]"
    if isinstance(value, dict):
        return (
            "{" + ",".join(f"{k}:{in_gemmas_syntax(value[k], quote)}" for k in sorted(value)) + "}"
        )
    return json.dumps(value)


KEYS = st.sampled_from(["a", "b_1", "city"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a"\\{}[],:<|\né'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@settings(max_examples=150)
@given(st.dictionaries(KEYS, VALUES), st.integers(1, 9))
def test_gemmas_arguments_become_the_same_json_however_they_arrive(arguments, size):
    text = f"<|tool_call>call:f{in_gemmas_syntax(arguments, Q)}<tool_call|>"
    parser = OutputParser("start", ["f"], form=GEMMA)
    parts = [part for at in range(0, len(text), size) for part in parser.push(text[at : at + size])]
    assert (
        json.loads("".join(part.text for part in parts if part.channel == "arguments")) == arguments
    )
    assert parser.state == "head"


TRIP = {
    "type": "object",
    "properties": {
        "to": {"type": "string", "pattern": "^[A-Z]{3}$"},
        "seats": {"type": "integer", "minimum": 1, "maximum": 9},
        "class": {"enum": ["first", 2]},
        "bags": {
            "type": "array",
            "items": {"type": ["number", "null"]},
            "minItems": 1,
            "maxItems": 2,
        },
        "then": {"anyOf": [{"$ref": "#"}, {"type": "boolean"}]},
        "extra": {"type": "object"},
    },
    "required": ["to"],
}


@pytest.mark.parametrize(
    ("arguments", "is_valid"),
    [
        ({"to": "OSL"}, True),
        ({"to": "OSL", "seats": 9, "class": "first", "bags": [1.5, None]}, True),
        ({"to": "OSL", "then": {"to": "AMS", "then": False}, "class": 2}, True),
        ({"to": "OSL", "extra": {"a": [1, {"b": ""}], "c": None}}, True),
        ({}, False),
        ({"to": "Oslo"}, False),
        ({"to": "OSL", "seats": 10}, False),
        ({"to": "OSL", "class": "third"}, False),
        ({"to": "OSL", "bags": []}, False),
        ({"to": "OSL", "bags": [1, 2, 3]}, False),
        ({"to": "OSL", "then": {}}, False),
        ({"to": "OSL", "pets": 1}, False),
    ],
)
def test_gemmas_grammar_holds_the_arguments_to_their_schema(arguments, is_valid):
    rule = arguments_rule(Format("json", TRIP, "p"), "a0", "~", '"~"')
    matcher = LLMatcher(LLTokenizer("byte"), f"start: {rule}", log_level=0)
    written = list(in_gemmas_syntax(arguments, "~").encode())
    assert (
        matcher.try_consume_tokens(written) == len(written) and matcher.is_accepting()
    ) == is_valid


def test_a_keyword_that_gemmas_grammar_lacks_is_refused_only_for_a_strict_tool():
    schema = {"type": "object", "properties": {"day": {"type": "string", "format": "date"}}}
    assert arguments_rule(Format("json", schema, "p", False), "a0", Q, '"~"')
    with pytest.raises(RequestError, match="format cannot be enforced"):
        arguments_rule(Format("json", schema, "p"), "a0", Q, '"~"')
