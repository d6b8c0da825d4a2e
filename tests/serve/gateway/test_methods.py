"""Each method over HTTP, with real weights behind the routes."""

import json
import time

import pytest

from mercury_engines import Sampling
from tests.support.goldens import GOLDENS, MASK
from tests.support.servers import events_of, eventually


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("llada", "masked"),
        ("sdar", "block"),
        ("gemma", "uniform"),
        ("converted", "verify"),
        ("nemotron_labs_diffusion", "verify"),
        ("converted", "autoregressive"),
    ],
)
@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {"preset": "chat"}, {"reasoning_effort": "instant"}]
)
def test_streamed_and_unstreamed_text_are_the_same(serve, name, method, fields):
    server, _ = serve(name, method=method)
    ask = {"max_tokens": 32, "seed": 1, "ignore_eos": True, **fields}
    whole = server.chat(**ask).json()
    with server.stream(**ask) as response:
        events = events_of(response)
    text = "".join(event["choices"][0]["delta"].get("content", "") for event in events)
    assert text == whole["choices"][0]["message"]["content"]
    assert whole["usage"]["completion_tokens"] == 32
    rung = (
        "custom"
        if "preset" in fields and method != "verify"
        else fields.get("reasoning_effort", "high")
    )
    rung = "low" if (method, rung) == ("verify", "instant") else rung
    for reply in (whole, events[-1]):
        first, *others = reply["denoising"]["steps_by_quality"]
        assert first == ("high" if method == "autoregressive" else rung)
        assert not others or (method, others) == ("uniform", ["high"])  # Its canvas has a digit.


def test_settings_reach_the_sampler(serve):
    server, _ = serve("llada")

    def ask(**fields):
        reply = server.chat(max_tokens=32, temperature=0, ignore_eos=True, **fields).json()
        return reply["denoising"]["steps"], reply["choices"][0]["message"]["content"]

    assert [ask(**fields)[0] for fields in ({}, {"threshold": 0}, {"denoising_steps": 5})] == [
        32,
        1,
        5,
    ]
    variants = [
        {},
        {"order": "left_to_right"},
        {"schedule": "cosine"},
        {"refine_steps": 3},
        {"cache": "dual"},
    ]
    assert len({ask(denoising_steps=5, **variant)[1] for variant in variants}) == len(variants)


@pytest.mark.parametrize(("grow", "width"), [(True, 5 + 128), (False, 5 + 900)])
def test_the_service_grows_the_canvas_unless_told_not_to(serve, grow, width):
    server, engine = serve("llada", grow_canvas=grow)
    widths, forward = [], engine.loop.backend.forward
    engine.loop.backend.forward = lambda spans: (
        widths.append(len(spans[0].tokens)) or forward(spans)
    )
    assert server.chat(max_tokens=900, denoising_steps=1, seed=0).status_code == 200
    assert widths[0] == width


def test_the_masks_text_stays_text_and_its_id_is_refused(serve):
    server, _ = serve("llada")

    def complete(prompt):
        return server.http.post(
            "/v1/completions", json={"model": "tiny", "prompt": prompt, "max_tokens": 2}
        )

    assert complete("<mask>").json()["usage"]["prompt_tokens"] == 6
    assert (
        server.chat(messages=[{"role": "user", "content": "<mask>"}], max_tokens=2).json()["usage"][
            "prompt_tokens"
        ]
        == 6
    )
    assert (complete([1, MASK]).status_code, complete([1, MASK]).json()["error"]["param"]) == (
        400,
        "prompt",
    )


def test_impossible_settings_get_a_400_that_names_them(serve):
    server, _ = serve("sdar")
    for fields in (
        {"denoising_steps": 4},
        {"denoising_steps": 0},
        {"cache": "dual"},
        {"threshold": 1.5},
        {"order": "upward"},
        {"preset": "poem"},
        {"quality": "best"},
        {"reasoning_effort": "instant", "quality": "high"},
        {"min_quality": "high", "quality": "low"},
        {"refine_steps": 8, "denoising_steps": 8},
    ):
        for stream in (False, True):
            response = server.chat(stream=stream, **fields)
            assert (response.status_code, response.json()["error"]["param"]) == (
                400,
                next(iter(fields)),
            )


def test_dummy_weights_serve_from_a_config_alone_and_say_so(serve, tmp_path):
    config = json.loads((GOLDENS / "sdar" / "config.json").read_text()) | {
        "vocab_size": 2000,
        "mask_token_id": 70,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    server, _ = serve(tmp_path, load_format="dummy")
    reply = server.chat(
        messages=[{"role": "user", "content": "abcdefghij é"}], max_tokens=16, ignore_eos=True
    ).json()
    assert reply["choices"][0]["message"]["content"]
    with server.stream(max_tokens=4) as response:
        marked = [reply, *events_of(response), *server.http.get("/v1/models").json()["data"]]
    assert all("random" in each["warning"] for each in marked)


@pytest.mark.parametrize("name", ["llada", "dream", "sdar", "fast_dllm_v2", "gemma", "converted"])
def test_every_method_can_go_back_and_write_a_span_again(serve, name):
    server, _ = serve(name)
    ask = {
        "prompt": "x = 1\n",
        "code_language": "python",
        "quality": "instant",
        "seed": 2,
        "max_tokens": 48,
    }
    (newline,) = server.post("/tokenize", prompt="\n").json()["tokens"]
    ask |= {"ignore_eos": True, "logit_bias": {str(newline): 2 if name == "gemma" else 4}}
    for ask["seed"] in range(2, 8):  # A random model may write nothing but empty lines.
        reply = server.post("/v1/completions", **ask).json()
        if reply["choices"][0]["code_checks"]["reopened"]:
            break
    events = events_of(server.post("/v1/completions", **ask, stream=True))
    assert reply["choices"][0]["code_checks"]["reopened"] > 0
    assert reply["denoising"]["steps_by_quality"]["high"] > 0
    assert "".join(event["choices"][0]["text"] for event in events) == reply["choices"][0]["text"]
    eventually(server.is_idle)


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_a_masked_model_at_high_gives_the_references_answer_without_a_token_limit(serve, family):
    server, engine = serve(family, max_model_len=165)
    prompt = server.post("/tokenize", prompt="Hello").json()["tokens"]
    (expected,) = engine.generate([prompt], Sampling(max_new_tokens=160, temperature=0, logprobs=0))
    reply = server.chat(
        messages=[{"role": "user", "content": "Hello"}], temperature=0, logprobs=True
    )
    (choice,) = reply.json()["choices"]
    found = [each["logprob"] for each in choice["logprobs"]["content"]]
    assert found == pytest.approx([each.value for each in expected.logprobs], abs=1e-4)


def test_a_diffusing_stream_says_which_of_its_text_is_still_masks(serve, diffusion):
    server, engine = serve(diffusion)
    forward = engine.loop.backend.forward
    engine.loop.backend.forward = lambda spans: time.sleep(0.03) or forward(spans)
    letters = dict.fromkeys(range(ord("a"), ord("z") + 1), 100)
    asked = {
        "order": "random",
        "threshold": 1,
        "temperature": 0,
        "max_tokens": 12,
        "logit_bias": letters,
    }
    frames = [each for each in server.events(diffusing=True, **asked) if "diffusion_meta" in each]
    final, filled_ahead = frames[-1]["choices"][0]["delta"]["content"], 0
    for frame in frames:
        text, meta = frame["choices"][0]["delta"]["content"], frame["diffusion_meta"]
        masked = {at for start, end in meta["masks"] for at in range(start, end)}
        filled = set(range(meta["settled"], len(text))) - masked
        assert all(text[at] == final[at] for at in filled)
        assert min(masked, default=meta["settled"]) == meta["settled"]
        filled_ahead += len(filled)
    assert filled_ahead > 0 == len(frames[-1]["diffusion_meta"]["masks"])


def test_a_converted_decoder_decides_and_scores_as_its_causal_self_does(serve, diffusion):
    question = {"type": "choice", "instructions": "?", "choices": [{"value": "ab"}, {"value": "c"}]}
    found = []
    for method in "block", "autoregressive":
        server, _ = serve(diffusion, method=method, max_model_len=400)
        (answer,) = server.post("/v1/decisions", input="a", questions=[question]).json()["answers"]
        scored = server.post("/v1/completions", prompt="abc", echo=True, logprobs=0, max_tokens=0)
        logprobs = scored.json()["choices"][0]["logprobs"]["token_logprobs"]
        found.append([answer["confidence"], *logprobs[1:]])
    assert found[0] == pytest.approx(found[1], abs=1e-4)
