"""Logprobs of given text, and `/v1/decisions`, against transformers and the models' own forward passes."""

import math

import pytest
import torch

from mercury_engines import Sampling
from mercury_engines.backends.base import Span
from mercury_engines.state.request import EngineRequest, Probe
from tests.support.checkpoints import EOS, oracle
from tests.support.goldens import MASK, load_golden
from tests.support.scripted import all_pages_are_back, run_to_end, tokens_of
from tests.support.servers import HELLO, choice_of, refusal

TEXT = "The quick brown fox jumps over the lazy dog. " * 4


def choice(*values, name=None):
    choices = [{"value": value} for value in values]
    return {"type": "choice", "name": name, "instructions": "Which?", "choices": choices}


def logprobs_of(folder, tokens):
    with torch.no_grad():
        return oracle(folder)(torch.tensor([tokens])).logits[0].log_softmax(-1)


def spied_on(engine):
    requests, add = [], engine.loop.add
    engine.loop.add = lambda request: requests.append(request) or add(request)
    return requests


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echoed_logprobs_equal_transformers_also_when_the_prompt_is_cached(
    serve, llama, max_tokens
):
    server, _ = serve(llama, backend="torch", chunk_size=32)
    tokens = list(TEXT.encode())
    expected = logprobs_of(llama, tokens)
    for _ in range(2):
        ask = {
            "prompt": tokens,
            "echo": True,
            "logprobs": 1,
            "max_tokens": max_tokens,
            "temperature": 0,
        }
        found = choice_of(server.post("/v1/completions", **ask))
        first, *values = found["logprobs"]["token_logprobs"]
        assert (first, found["logprobs"]["top_logprobs"][0], found["finish_reason"]) == (
            None,
            None,
            "length",
        )
        own = [float(expected[at, token]) for at, token in enumerate(tokens[1:])]
        assert values[: len(own)] == pytest.approx(own, abs=1e-4)
        assert len(values) == len(own) + max_tokens
        best = [max(each.values()) for each in found["logprobs"]["top_logprobs"][1 : len(tokens)]]
        assert best == pytest.approx(expected[:-1].amax(1).tolist(), abs=1e-4)
        assert found["text"].startswith(TEXT)


def test_prompt_logprobs_have_vllms_shape_and_ranks(serve, llama):
    server, _ = serve(llama, backend="torch")
    ask = {"prompt": [[97], [97, 98]], "prompt_logprobs": 2, "max_tokens": 1}
    alone, pair = server.post("/v1/completions", **ask).json()["choices"]
    assert (alone["prompt_logprobs"], pair["logprobs"]) == ([None], None)
    row, (_, found) = logprobs_of(llama, [97])[0], pair["prompt_logprobs"]
    ranks = {
        str(token): int((row > row[token]).sum()) + 1
        for token in (98, *row.topk(2).indices.tolist())
    }
    assert {token: entry["rank"] for token, entry in found.items()} == ranks
    assert found["98"]["decoded_token"] == "b"
    chat = server.chat(prompt_logprobs=0, max_tokens=1).json()
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


def test_a_diffusion_method_refuses_to_score_a_prompt(serve):
    response = serve("sdar")[0].post("/v1/completions", prompt="ab", echo=True, logprobs=0)
    assert refusal(response) == (400, "unsupported_parameter", "echo")


@pytest.mark.parametrize("name", ["converted", "sdar", "llada"])
def test_only_allowed_tokens_are_written(serve, name):
    server, _ = serve(name)
    allowed = server.post("/tokenize", prompt="ab").json()["tokens"]
    found = choice_of(server.chat(allowed_token_ids=allowed, max_tokens=12, seed=1))
    text = found["message"]["content"]
    assert (len(text), set(text) - {"a", "b"}) == (12, set())


def test_special_tokens_are_shown_on_request(serve_script):
    server, _ = serve_script([97, 256, 98, EOS])
    assert choice_of(server.chat())["message"]["content"] == "ab"
    assert (
        choice_of(server.chat(skip_special_tokens=False))["message"]["content"] == "a<|endoftext|>b"
    )


def test_a_causal_model_gives_each_option_its_chance_under_constrained_decoding(serve, llama):
    server, engine = serve(llama, backend="torch")
    requests, values = spied_on(engine), ["1a", "1b", "1", "2", True]
    reply = server.openai.decisions.create(model="tiny", input="Hi", questions=[choice(*values)])
    (request,) = requests  # The fork after "1" is read in the same pass as the first.
    root, after_one = logprobs_of(llama, list(request.prompt))[-2:].exp()
    first = torch.stack([root[ord("1")], root[ord("2")], root[ord("t")] + root[ord("T")]])
    first, second = first / first.sum(), after_one[[ord("a"), ord("b"), ord('"')]]
    expected = [*(first[0] * second / second.sum()).tolist(), *first[1:].tolist()]
    (answer,) = reply.answers
    assert [each.value for each in answer.probabilities] == values
    assert [each.probability for each in answer.probabilities] == pytest.approx(expected, abs=1e-5)
    assert (answer.choice, answer.confidence) == pytest.approx(
        (values[expected.index(max(expected))], max(expected)), abs=1e-5
    )
    assert (reply.usage.output_tokens, server.is_idle()) == (0, True)


LEVELS = {
    "type": "score",
    "instructions": "How?",
    "levels": [{"label": each} for each in ("low", "mid", "top")],
}
QUESTIONS = [choice("x", "y", name="kind"), {"type": "predicate", "instructions": "Is it?"}, LEVELS]


@pytest.mark.parametrize("name", ["llada", "dream", "sdar", "fast_dllm_v2", "llada22_moe", "gemma"])
def test_a_diffusion_model_answers_every_question_in_one_pass(serve, name):
    server, engine = serve(name, max_model_len=512)
    passes, forward = [], engine.loop.backend.forward
    engine.loop.backend.forward = lambda spans: passes.extend(spans) or forward(spans)
    questions = QUESTIONS[:1] if name == "gemma" else QUESTIONS
    first, again = (
        server.post("/v1/decisions", input="Hi", questions=questions).json() for _ in range(2)
    )
    assert "answers" in first, first
    assert [each["type"] for each in first["answers"]] == [each["type"] for each in questions]
    assert again["answers"][0]["confidence"] == pytest.approx(
        first["answers"][0]["confidence"], abs=1e-5
    )
    with_slots = [span for span in passes if span.added is not None or MASK in span.tokens]
    assert len(with_slots) == 2
    assert name == "gemma" or with_slots[0].tokens.count(MASK) == 3


@pytest.mark.parametrize(("name", "shift"), [("llada", 0), ("dream", 1)])
def test_a_slots_probabilities_are_those_of_its_row(serve, name, shift):
    server, engine = serve(name, max_model_len=512)
    requests, backend = spied_on(engine), engine.loop.backend
    _, predicate, score = server.post("/v1/decisions", input="Hi", questions=QUESTIONS).json()[
        "answers"
    ]
    (request,), letters = requests, server.post("/tokenize", prompt="ABC").json()["tokens"]
    tokens = [*request.prompt, *(MASK if each is None else each for each in request.probe.canvas)]
    span = Span(tokens, range(len(tokens)), [len(tokens)] * len(tokens), [], 0)
    rows = [at - shift for at, token in enumerate(tokens) if token == MASK]
    with torch.inference_mode():
        logits = backend.head(backend.forward([span]).hidden[rows])
    assert predicate["probability"] == pytest.approx(
        float(logits[1, letters[:2]].softmax(0)[0]), abs=1e-5
    )
    assert score["score"] == pytest.approx(
        float(logits[2, letters].softmax(0) @ torch.arange(3.0)), abs=1e-5
    )
    assert math.isclose(sum(each["probability"] for each in score["probabilities"]), 1)


def test_probes_share_a_batch_with_answers_and_change_none():
    engine, sampling = (
        load_golden("nemotron_labs_diffusion", method="verify"),
        Sampling(max_new_tokens=20, temperature=0),
    )
    (alone,) = engine.generate([[5, 6, 7]], sampling)
    engine.loop.add(EngineRequest("answer", [5, 6, 7], sampling))
    probe = Probe([(at, [9]) for at in range(100)])
    engine.loop.add(EngineRequest("probe", [9] * 100, Sampling(max_new_tokens=1), probe=probe))
    outputs = run_to_end(engine.loop)
    assert tokens_of(outputs["answer"]) == alone.token_ids
    assert len(outputs["probe"][-1].readings) == 100
    assert all_pages_are_back(engine.loop)


@pytest.mark.parametrize(
    "question",
    [
        choice("a"),
        choice("a", "a"),
        LEVELS | {"type": "choice"},
        choice("a", "b") | {"type": "predicate"},
    ],
)
def test_a_question_without_two_distinct_options_is_refused(serve_script, question):
    response = serve_script([EOS])[0].post("/v1/decisions", input="Hi", questions=[question])
    assert refusal(response) == (400, "invalid_value", "questions[0]")


def test_the_filter_reads_the_input_and_the_options(serve_script):
    server, _ = serve_script([EOS], content_filter={"words": ["Hello"]})
    for given, value in ((HELLO, "a"), ("Hi", "Hello")):
        reply = server.post(
            "/v1/decisions", input=given, questions=[choice(value, "b", name="n")]
        ).json()
        assert reply["answers"] == [{"type": "refusal", "name": "n"}]
