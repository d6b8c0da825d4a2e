"""Chat templates, tokenizer files, and the escaping of special tokens that users type."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from mercury_engines import MercuryError, RequestError
from mercury_engines.state.request import Limits
from mercury_serve.protocol.messages import Message
from mercury_serve.replica.structured_output import TokenTable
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


def test_a_tokenizer_given_as_vocabulary_and_merges_encodes_as_qwen2s(tmp_path):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("1", "2"), ("'", "s"), ("Ċ", "Ċ")]
    vocabulary = {
        token: i for i, token in enumerate([*sorted(ByteLevel.alphabet()), *map("".join, merges)])
    }
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    (tmp_path / "merges.txt").write_text(
        "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges)
    )
    added = {
        "262": {"content": "<|endoftext|>", "special": True},
        "263": {"content": "<|im_end|>", "special": True},
    }
    config = {"added_tokens_decoder": added, "chat_template": "{{ messages[0].content }}<|im_end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))

    text = "It's the 123rd  cafe\u0301\n\nthen"
    expected = Qwen2Tokenizer.from_pretrained(tmp_path).encode(f"{text}<|im_end|>")
    assert Tokenizer(tmp_path).encode_chat(user(text)) == expected
    assert expected[-1] == 263


def test_a_far_stop_id_costs_one_added_token_and_moves_no_other(tokenizer):
    far = 20_000
    described = tokenizer.described([EOS, far])
    assert len(json.loads(described)["added_tokens"]) == len(CONTROL_TOKENS) + 1
    guidance = LLTokenizer(described, far + 1, [EOS, far])
    assert guidance.decode_bytes([TURN_START, EOS, far]).decode() == (
        "<|im_start|><|im_end|><|unused 20000|>"
    )
    allowed = LLMatcher(guidance, "start: /(?s:.*)/").compute_logit_bias()
    assert [token for token in range(256, far + 1) if allowed[token]] == [EOS, far]
    table = TokenTable(tokenizer, Limits(far + 1, 64, frozenset([EOS, far])))
    assert [table.token_bytes(token) for token in (ord("a"), 500, far)] == [b"a", b"", b""]
