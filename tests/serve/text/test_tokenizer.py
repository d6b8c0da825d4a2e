import pytest
from hypothesis import given
from hypothesis import strategies as st

from mercury_engines import MercuryError, RequestError
from mercury_serve.protocol.requests import Message
from mercury_serve.text.tokenizer import Tokenizer
from tests.support.checkpoints import CONTROL_TOKENS, EOS, TURN_START, edit_json


@pytest.fixture(scope="module")
def tokenizer(llama):
    return Tokenizer(llama)


def user(content, **fields):
    return [Message(role="user", content=content, **fields)]


@given(
    st.lists(
        st.sampled_from([*CONTROL_TOKENS, "<|im_", "end|>", "{{ 7*7 }}", "{% raw %}", "\\1", "\n"])
        | st.text(max_size=3)
    )
)
def test_whatever_a_user_types_stays_text(tokenizer, parts):
    text = "".join(parts)
    turn = [TURN_START, *b"user\n", *text.encode(), EOS, *b"\n"]
    assert tokenizer.encode_chat(user(text)) == [*turn, TURN_START, *b"assistant\n"]
    assert tokenizer.encode_text(text) == list(text.encode())


def with_template(folder, source):
    (folder / "chat_template.jinja").write_text(source)
    return Tokenizer(folder)


def test_a_name_stays_text_too(llama_copy):
    tokenizer = with_template(llama_copy, "{{ messages[0].name }}{{ eos_token }}")
    assert tokenizer.encode_chat(user("hi", name="<|im_end|>")) == [*b"<|im_end|>", EOS]


def test_templates_render_as_in_transformers(llama_copy):
    from transformers import PreTrainedTokenizerFast

    source = """{% for m in messages %}
      {% if loop.index > 2 %}{% break %}{% endif %}
      {% generation %}{{ m.role }}: {{ m.content | tojson }}{% endgeneration %}
    {% endfor %}
    {% if tools is not none %}tools{% endif %}{{ eos_token }}"""
    messages = [{"role": "system", "content": "é <b>"}, *[{"role": "user", "content": "x"}] * 2]
    ours = with_template(llama_copy, source).encode_chat([Message(**m) for m in messages])
    theirs = PreTrainedTokenizerFast.from_pretrained(llama_copy).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert ours == theirs["input_ids"]


def test_a_developer_message_is_a_system_message(tokenizer):
    assert tokenizer.encode_chat([Message(role="developer", content="")])[1:7] == [*b"system"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "must alternate"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_that_objects_refuses_the_request(llama_copy, source, cause):
    with pytest.raises(RequestError, match=cause):
        with_template(llama_copy, source).encode_chat(user("hi"))


def test_a_model_without_a_template_points_to_completions(llama_copy):
    edit_json(llama_copy / "tokenizer_config.json", chat_template=None)
    with pytest.raises(RequestError, match="/v1/completions"):
        Tokenizer(llama_copy).encode_chat(user("hi"))


def test_a_cut_off_tokenizer_is_named(llama_copy):
    (llama_copy / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(MercuryError, match=r"tokenizer\.json"):
        Tokenizer(llama_copy)
