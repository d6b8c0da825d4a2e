"""The int8 KV cache, the prefix cache, long contexts, and steps that run out of memory."""

import pytest
import torch

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.backends.base import Span
from mercury_engines.state.request import EngineRequest
from tests.support.checkpoints import greedy_answer, oracle, random_prompts, write_checkpoint
from tests.support.goldens import GOLDENS
from tests.support.pretend_tensorrt import pretend_tensorrt
from tests.support.scripted import all_pages_are_back, run_to_end

GREEDY = Sampling(max_new_tokens=10, temperature=0, ignore_eos=True)


def after_a_cached_prompt(folder, **options):
    backend = Engine.load(folder, precision="fp32", max_model_len=64, **options).loop.backend
    (tokens,) = random_prompts([23])
    kv = backend.forward([Span.causal(tokens[:20], [2, 1], 0)]).kv
    backend.kv_cache.commit(kv, [*range(32, 48), *range(16, 20)])
    hidden = backend.forward([Span.causal(tokens[20:], [2, 1], 20)]).hidden
    return hidden, backend.kv_cache.page_bytes


def check_int8_cache(folder, **options):
    exact, wide = after_a_cached_prompt(folder, **options)
    rounded, narrow = after_a_cached_prompt(folder, kv_cache_dtype="int8", **options)
    assert 1e-5 < (rounded - exact).norm() / exact.norm() < 0.03
    assert narrow / wide == (16 + 2) / (16 * 4)


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_an_int8_cache_is_small_and_nearly_exact(llama, backend):
    check_int8_cache(llama, backend=backend)


@pytest.mark.parametrize("options", [{"kernels": "triton"}, {"backend": "tensorrt"}], ids=str)
@pytest.mark.slow
def test_an_int8_cache_is_small_and_nearly_exact_in_the_gpu_back_ends(
    llama, gpu, monkeypatch, options
):
    pretend_tensorrt(monkeypatch)
    check_int8_cache(llama, **options)


@pytest.mark.parametrize("shared", [64, 300])
def test_requests_that_arrive_together_prefill_and_hold_their_prefix_once(llama, shared):
    loop = Engine.load(llama, backend="torch").loop
    prefix, *endings = random_prompts([shared, *[3] * 8])
    for number, ending in enumerate(endings):
        loop.add(EngineRequest(str(number), prefix + ending, GREEDY))
    allocator, most, cached = loop.scheduler.allocator, 0, {}
    while loop.busy:
        cached |= {output.request_id: output.cached_prompt_tokens for output in loop.step()}
        most = max(most, allocator.capacity - allocator.num_available)
    assert sorted(cached.values())[1:] == [shared // 16 * 16] * 7
    assert most <= shared // 16 + 8 * 2


@pytest.mark.parametrize(
    ("scaling", "longest"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
        ({"rope_type": "linear", "factor": 2.0}, 128),
        ({"rope_type": "dynamic", "factor": 2.0}, 64),
    ],
)
def test_declared_scaling_sets_the_longest_context(tmp_path, scaling, longest):
    rope = {"rope_theta": 10000.0, **scaling}
    folder = write_checkpoint(tmp_path, "llama", max_position_embeddings=64, rope_parameters=rope)
    (prompt,) = random_prompts([longest - 8])
    engine = Engine.load(folder, backend="torch", max_model_len=longest, chunk_size=24)
    (result,) = engine.generate([prompt], Sampling(temperature=0))
    assert result.token_ids == greedy_answer(oracle(folder), prompt, 8)
    with pytest.raises(MercuryError, match=f"trained for {longest}"):
        Engine.load(folder, max_model_len=longest + 1)


def test_chunks_narrow_as_the_context_grows_so_that_scores_stay_bounded(llama, monkeypatch):
    monkeypatch.setattr("mercury_engines.runtime.scheduler._FULL_CHUNK_KEYS", 64)
    engine, (prompt,) = Engine.load(llama, precision="fp32", chunk_size=16), random_prompts([490])
    backend, scores, rows = engine.loop.backend, [], []
    forward, head = backend.forward, backend.head
    backend.forward = lambda spans: (
        scores.extend(len(s.tokens) * s.num_cached for s in spans) or forward(spans)
    )
    backend.head = lambda hidden: rows.append(len(hidden)) or head(hidden)
    assert engine.generate([prompt], GREEDY)[0].token_ids == greedy_answer(
        oracle(llama), prompt, 10
    )
    engine.generate(random_prompts([1] * 40), GREEDY)
    assert max(scores) <= 17 * 64 + 490
    assert max(rows) == 16


def limit_memory(engine, positions, error):
    """Makes a forward pass of more than `positions` raise `error`, and the head for more than three rows."""
    backend = engine.loop.backend
    forward, head, failures = backend.forward, backend.head, []

    def within(size, most):
        if size > most:
            failures.append(size)
            raise error

    backend.forward = lambda spans: (
        within(sum(len(s.tokens) for s in spans), positions) or forward(spans)
    )
    backend.head = lambda hidden: within(len(hidden), 3) or head(hidden)
    return failures


def real_out_of_memory_error():
    try:
        torch.empty(2**60, dtype=torch.uint8)
    except RuntimeError as error:
        return error


@pytest.mark.parametrize(
    ("family", "positions", "error"),
    [
        ("sdar", 24, real_out_of_memory_error()),
        ("llada", 90, torch.OutOfMemoryError("CUDA")),
        ("converted", 12, MemoryError()),
    ],
)
def test_a_step_that_runs_out_of_memory_is_done_smaller(request, family, positions, error):
    folder = request.getfixturevalue(family) if family == "converted" else GOLDENS / family
    prompts = [[token % 90 + 5 for token in prompt] for prompt in random_prompts([70, 5, 30, 9])]
    roomy, tight = (Engine.load(folder, backend="torch") for _ in range(2))
    failures = limit_memory(tight, positions, error)
    assert [r.token_ids for r in tight.generate(prompts, GREEDY)] == [
        r.token_ids for r in roomy.generate(prompts, GREEDY)
    ]
    assert max(failures) > positions


def test_only_a_request_that_cannot_fit_alone_fails():
    engine = Engine.load(GOLDENS / "llada", backend="torch")
    limit_memory(engine, 40, MemoryError())
    for name, length in (("large", 60), ("small", 9)):
        engine.loop.add(EngineRequest(name, [7] * length, GREEDY))
    outputs = run_to_end(engine.loop)
    assert "not enough memory" in str(outputs["large"][-1].error)
    assert outputs["small"][-1].finish_reason == "length"
    assert all_pages_are_back(engine.loop)
