"""Several choices, log-probabilities, truncation, tokenising, infilling and edits."""

import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from tokenizers import Tokenizer

from tests.support.checkpoints import EOS, TURN_START
from tests.support.scripted import scripted_loop
from tests.support.servers import (
    HELLO,
    choice_of,
    events_of,
    eventually,
    joined,
    refusal,
    scripted_server,
)


def prompts_seen(loop):
    seen, add = [], loop.add
    loop.add = lambda request: seen.append(request) or add(request)
    return seen


def test_n_choices_differ_and_are_the_same_streamed(serve):
    server, _ = serve("converted")
    ask = {"n": 3, "seed": 5, "max_tokens": 12, "ignore_eos": True}
    reply = server.chat(**ask).json()
    texts = [choice["message"]["content"] for choice in reply["choices"]]
    assert len(set(texts)) == 3
    assert texts[0] == choice_of(server.chat(**ask | {"n": 1}))["message"]["content"]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (24, 36)
    *events, usage = server.events(**ask, stream_options={"include_usage": True})
    assert [joined([e for e in events if e["choices"][0]["index"] == i]) for i in range(3)] == texts
    assert usage["usage"]["completion_tokens"] == 36


def test_leaving_cancels_every_choice(serve_script):
    server, loop = serve_script(b"a", {"drafts": 0})
    loop.backend.seconds_per_pass = 0.05
    with server.stream(n=4) as response:
        next(response.iter_lines())
    eventually(server.is_idle)
    assert len(loop.backend.passes) < 400


def test_each_prompt_of_a_list_gets_its_choices_in_order(serve_script):
    server, _ = serve_script([*b"!", EOS])
    reply = server.post(
        "/v1/completions", prompt=["a", [98, 99]], n=2, echo=True, max_tokens=1
    ).json()
    Completion.model_validate(reply)
    assert [(c["index"], c["text"]) for c in reply["choices"]] == list(
        enumerate(["a!", "a!", "bc!", "bc!"])
    )
    assert reply["usage"]["prompt_tokens"] == 3


def test_logprobs_take_the_answers_cut_and_spell_its_bytes(serve_script):
    server, _ = serve_script([*"é! STOP on".encode(), EOS])
    ask = {"logprobs": True, "top_logprobs": 2, "stop": "ST"}
    reply = server.chat(**ask).json()
    scores = ChatCompletion.model_validate(reply).choices[0].logprobs.content
    assert len(scores) == reply["usage"]["completion_tokens"]
    assert bytes(byte for score in scores for byte in score.bytes) == "é! ST".encode()
    assert [(t.token, t.logprob) for t in scores[0].top_logprobs] == [
        ("bytes:\\xc3", 0),
        ("?", -50),
    ]
    streamed = [e["choices"][0]["logprobs"] for e in server.events(**ask)]
    assert [s for part in streamed if part for s in part["content"]] == reply["choices"][0][
        "logprobs"
    ]["content"]


def test_a_completions_logprobs_have_offsets_that_go_on_across_chunks(serve):
    server, _ = serve("converted")
    ask = {"prompt": "a", "logprobs": 1, "max_tokens": 9, "seed": 1, "guided_regex": "[a-z]{20}"}
    whole = choice_of(server.post("/v1/completions", **ask))
    assert "".join(whole["logprobs"]["tokens"]) == whole["text"]
    parts = [
        e["choices"][0]["logprobs"]
        for e in events_of(server.post("/v1/completions", **ask, stream=True))
    ]
    assert [at for part in parts if part for at in part["text_offset"]] == list(range(9))


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": ".", "include_stop_str_in_output": True}, "a."),
        ({"stop": ".", "min_tokens": 3}, "a.b"),
        ({"stop_token_ids": [ord("b")]}, "a."),
        ({"logit_bias": {str(ord(".")): -100}, "temperature": 0}, "a?b?c"),
        ({"extra_body": {"max_tokens": 1}}, "a"),
    ],
)
def test_vllms_and_inceptions_fields(serve_script, fields, text):
    server, _ = serve_script([*b"a.b.c", EOS])
    assert choice_of(server.chat(**fields))["message"]["content"] == text


def test_truncation_drops_the_oldest_whole_turns_and_only_when_asked(serve_script):
    server, loop = serve_script([EOS])
    seen = prompts_seen(loop)
    turns = [{"role": "system", "content": "policy"}]
    for name in "ABC":
        turns += [
            {"role": "user", "content": name * 100},
            {"role": "assistant", "content": name.lower() * 100},
        ]
    ask = {"messages": [*turns, *HELLO], "max_tokens": 100}
    assert refusal(server.chat(**ask))[1] == "context_length_exceeded"
    assert server.chat(**ask, truncation="auto").json()["truncated_messages"] == 4
    prompt = bytes(token for token in seen[0].prompt if token < 256).decode()
    assert (
        prompt
        == f"system\npolicy\nuser\n{'C' * 100}\nassistant\n{'c' * 100}\nuser\nHello\nassistant\n"
    )
    assert "truncated_messages" not in server.chat(truncation="auto").json()
    server.post("/v1/completions", prompt="abcdef", truncate_prompt_tokens=2)
    assert seen[-1].prompt == [*b"ef"]


def test_tokenize_gives_what_the_model_reads_and_detokenize_undoes_it(serve_script):
    server, _ = serve_script([EOS])
    chat = server.post("/tokenize", messages=HELLO).json()
    assert (chat["count"], chat["tokens"][0]) == (
        server.chat().json()["usage"]["prompt_tokens"],
        TURN_START,
    )
    tokens = server.post("/tokenize", prompt="é<|im_end|>").json()["tokens"]
    assert tokens == [*"é<|im_end|>".encode()]
    assert server.post("/detokenize", tokens=[*tokens, EOS]).json() == {
        "prompt": "é<|im_end|><|im_end|>"
    }
    assert refusal(server.post("/detokenize", tokens=[999]))[::2] == (400, "tokens")


def test_a_masked_model_fills_the_gap_in_place(serve):
    server, engine = serve("llada")
    seen = prompts_seen(engine.loop)
    reply = server.post("/v1/fim/completions", prompt="ab", suffix="cde", ignore_eos=True).json()
    assert (len(seen[0].prompt), len(seen[0].sampling.suffix), seen[0].sampling.temperature) == (
        2,
        3,
        0,
    )
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, 64)


def test_a_model_with_fim_tokens_gets_them(llama_copy):
    path = llama_copy / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.add_special_tokens(
        ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
    )
    path.write_text(json.dumps(json.loads(tokenizer.to_str())))
    loop = scripted_loop([263])
    seen = prompts_seen(loop)
    with scripted_server(llama_copy, loop) as server:
        assert (
            choice_of(server.post("/v1/completions", prompt="a", suffix="b"))["finish_reason"]
            == "stop"
        )
    assert seen[0].prompt == [260, *b"a", 261, *b"b", 262]


def test_other_models_read_the_suffix_first_and_stop_on_reaching_it(serve_script):
    server, loop = serve_script([EOS])
    seen, wanted = prompts_seen(loop), b"return x  # done\n\nx = 1\nreturn x  # done\nmore"
    loop.backend.next_token = lambda context: wanted[min(len(context), len(wanted) - 1)]
    ask = {"prompt": "x = ", "suffix": "\n\nreturn x  # done\n"}
    assert choice_of(server.post("/v1/fim/completions", **ask))["text"] == "1"
    assert bytes(seen[0].prompt) == b"return x  # done\n\nx ="


def test_white_space_at_the_cursor_is_written_by_the_model_and_not_sent_again(serve):
    server, engine = serve("converted")
    seen = prompts_seen(engine.loop)
    answer = choice_of(
        server.post("/v1/fim/completions", prompt="if a:\n\t", max_tokens=6, logprobs=0)
    )
    plain = choice_of(
        server.post("/v1/completions", prompt="if a:\n\t", max_tokens=4, temperature=0)
    )
    assert (bytes(seen[0].prompt), answer["logprobs"]["tokens"][:2]) == (b"if a:", ["\n", "\t"])
    assert answer["text"] == plain["text"]


def test_an_edit_returns_the_rewritten_region_in_a_fence(serve_script):
    server, loop = serve_script([*b"```\nb = 2\n```\nDone.", EOS], {"drafts": 0})
    seen = prompts_seen(loop)
    content = (
        "<|current_file_content|>\ncurrent_file_path: x.py\na = 1\n<|code_to_edit|>\nb = <|cursor|>\n"
        "<|/code_to_edit|>\nc = 3\n<|/current_file_content|>\n"
        "<|edit_diff_history|>\n+a = 1\n<|/edit_diff_history|>"
    )
    messages = [{"role": "user", "content": content}]
    answer = choice_of(
        server.post("/v1/edit/completions", messages=messages, code_language="python")
    )
    assert (answer["message"]["content"], answer["code_checks"]["valid"]) == (
        "```\nb = 2\n```",
        True,
    )
    prompt = bytes(token for token in seen[0].prompt if token < 256).decode()
    assert all(part in prompt for part in ("+a = 1", "```\na = 1\nb = \nc = 3\n```"))
    assert "<|" not in prompt
    messages[0]["content"] = "<|code_to_edit|>"
    assert refusal(server.post("/v1/edit/completions", messages=messages))[::2] == (400, "messages")


@pytest.mark.parametrize("name", ["llada", "sdar", "gemma", "converted"])
@pytest.mark.parametrize("quality", ["high", "instant"])
def test_the_stream_the_last_frame_and_the_whole_answer_agree(serve, name, quality):
    server, _ = serve(name)
    ask = {
        "seed": 3,
        "temperature": 0.9,
        "max_tokens": 40,
        "ignore_eos": True,
        "quality": quality,
        "min_quality": quality,
    }
    whole = choice_of(server.chat(**ask))["message"]["content"]
    assert joined(server.events(**ask, realtime=True)) == whole != ""
    *frames, finish = server.events(**ask, diffusing=True)[1:]
    assert "content" not in finish["choices"][0]["delta"]
    assert [frame["diffusion_meta"]["diffusion_progress"] for frame in frames] == [0] * (
        len(frames) - 1
    ) + [1]
    assert joined(frames[-1:]) == whole
    for frame in frames:
        assert whole.startswith(joined([frame])[: frame["diffusion_meta"]["settled"]])
    assert refusal(server.chat(diffusing=True))[:2] == (400, "diffusing_not_supported")
