"""Drafts for a model with no denoiser: from a draft model, a prediction and earlier text."""

from dataclasses import replace

import pytest
import torch

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.drafters import lookup
from mercury_engines.drafters.acceptance import AcceptanceRates
from mercury_engines.drafters.base import Draft, Drafter
from mercury_engines.drafters.registry import DRAFTERS
from mercury_engines.hooks import Constraint, Decision, FullWidth
from mercury_engines.state.request import EngineRequest
from tests.support.checkpoints import VOCAB_SIZE, random_prompts
from tests.support.goldens import GOLDENS
from tests.support.scripted import all_pages_are_back, run_to_end, tokens_of

GREEDY = Sampling(max_new_tokens=48, temperature=0, ignore_eos=True)
SAMPLINGS = [
    GREEDY,
    replace(GREEDY, temperature=0.8, top_p=0.9, seed=1),
    replace(GREEDY, temperature=1.2, seed=2, frequency_penalty=0.7, logprobs=2),
]
PROMPTS = random_prompts([5, 21, 40])


def load(model, **options):
    return Engine.load(model, **{"backend": "torch", "precision": "fp32"} | options)


def answers(results):
    return [result.token_ids for result in results]


def count_passes(engine, monkeypatch):
    """Returns a list that gains the number of tokens in each forward pass of the draft model."""
    backend, passes = engine.loop.draft.backend, []
    forward = backend.forward

    def counted(spans):
        passes.append(sum(len(span.tokens) for span in spans))
        return forward(spans)

    monkeypatch.setattr(backend, "forward", counted)
    return passes


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_models_own_twin_drafts_well_and_changes_no_answer(llama, sampling):
    expected = load(llama, method="autoregressive").generate(PROMPTS, sampling)
    engine = load(llama, draft_model=llama)
    found = [engine.generate([prompt], sampling)[0] for prompt in PROMPTS]
    assert answers(found) == answers(expected)
    assert [result.steps for result in expected] == [48] * 3
    assert found[-1].steps < 16


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_an_unrelated_draft_model_changes_no_answer(llama, stranger, sampling):
    expected = load(llama, method="autoregressive").generate(PROMPTS, sampling)
    engine = load(llama, draft_model=stranger)
    assert answers(engine.generate(PROMPTS, sampling)) == answers(expected)
    allocator = engine.loop.draft.allocator
    assert allocator.num_available == allocator.capacity


def test_a_converted_draft_model_drafts_the_same_tokens_in_fewer_passes(converted, monkeypatch):
    monkeypatch.setattr("mercury_engines.drafters.draft_model._GUESS_CONFIDENCE", 0)
    base, prompts, passes, steps = converted / "base", random_prompts([6] * 4, seed=99), [], []
    expected = answers(load(base, method="autoregressive").generate(prompts, GREEDY))
    for draft_model in (base, converted):
        engine = load(base, draft_model=draft_model)
        monkeypatch.setattr("mercury_engines.drafters.lookup.look_up", lambda *_: Draft())
        counted = count_passes(engine, monkeypatch)
        results = [engine.generate([prompt], GREEDY)[0] for prompt in prompts]
        assert answers(results) == expected
        passes.append(len(counted))
        steps.append(sum(result.steps for result in results))
    assert passes[1] < 0.9 * passes[0]
    assert max(steps) < 4 * 48 / 2


def test_preemption_a_resume_an_adapter_and_a_constraint_all_hold(llama, adapters):
    class Even(Constraint):
        def mask(self):
            return torch.arange(VOCAB_SIZE) % 2 == 0

        def accept(self, token):
            assert token % 2 == 0

    def run(**options):
        loop = load(llama, adapter_dir=adapters[0], kv_cache_tokens=128, **options).loop
        requests = [
            EngineRequest("even", PROMPTS[2], SAMPLINGS[1], make_constraint=Even),
            EngineRequest("adapted", PROMPTS[1], replace(GREEDY, adapter="all")),
            EngineRequest("moved", PROMPTS[0], SAMPLINGS[2]),
        ]
        for request in requests:
            loop.add(request)
        outputs = loop.step() + loop.step() + loop.step()
        loop.add(replace(requests[2], resume=loop.abort("moved")))
        rest = run_to_end(loop)
        assert loop.scheduler.num_preemptions
        assert all_pages_are_back(loop)
        return [
            tokens_of([o for o in outputs if o.request_id == n] + rest[n]) for n in sorted(rest)
        ]

    assert run(draft_model=llama) == run(method="autoregressive")


def test_the_draft_model_shares_prefixes_within_a_tenant_only(llama, monkeypatch):
    engine, (start,) = load(llama, draft_model=llama), random_prompts([160])
    passes, largest = count_passes(engine, monkeypatch), []
    for ending, tenant in enumerate("aab"):
        passes.clear()
        engine.loop.add(EngineRequest("r", [*start, ending], GREEDY, cache_salt=tenant))
        run_to_end(engine.loop)
        largest.append(max(passes))
    assert [size >= 160 for size in largest] == [True, False, True]


@pytest.mark.parametrize(
    ("price", "tokens_per_second", "most"), [(0.9, 1.0, 0), (0.4, 1e9, 6)], ids=["full", "slow"]
)
def test_a_draft_model_that_cannot_pay_is_not_run(
    llama, monkeypatch, price, tokens_per_second, most
):
    class Priced(FullWidth):
        def decide(self, views):
            return [
                Decision(v.max_width, price, tokens_per_second=tokens_per_second) for v in views
            ]

    engine = load(llama, draft_model=llama)
    passes = count_passes(engine, monkeypatch)
    engine.generate(PROMPTS, GREEDY, policy=Priced())
    assert len(passes) <= most


def test_past_answers_speed_up_their_own_tenant_and_no_other(llama):
    loop, steps = load(llama).loop, []
    for tenant in "aab":
        loop.add(EngineRequest("r", PROMPTS[0], SAMPLINGS[1], cache_salt=tenant))
        steps.append(sum(run_to_end(loop)["r"][-1].steps_by_quality.values()))
    assert steps[1] < 12 < 40 < steps[2]


def test_a_prediction_speeds_up_an_answer_even_where_it_has_a_mistake(llama):
    (expected,) = load(llama, method="autoregressive").generate(PROMPTS[:1], SAMPLINGS[1])
    edited = [*expected.token_ids[:20], 7, 7, 7, *expected.token_ids[21:]]
    (found,) = load(llama).generate(PROMPTS[:1], replace(SAMPLINGS[1], prediction=edited))
    assert (found.token_ids, found.steps < 20) == (expected.token_ids, True)


def test_lookup_follows_the_longest_match_and_then_the_majority():
    def drafts(text, ending):
        text = text.replace("|", lookup.SEPARATOR)
        return bytes(lookup.look_up(text, ending, "", AcceptanceRates(), 4, 0).tokens)

    assert drafts("xabcd|yabce|yabce|", "zab") == b"ce"
    assert drafts("xabcd|yabce|yabce|", "xab") == b"cd"
    assert drafts("abcabc", "abcabc") == b"abc"
    assert drafts("abc", "abc") == drafts("", "a") == b""


def test_the_store_is_bounded_for_each_tenant_and_in_all(monkeypatch):
    monkeypatch.setattr(lookup, "_TENANT_TOKENS", 50)
    monkeypatch.setattr(lookup, "_TOTAL_TOKENS", 120)
    store = lookup.SuffixStore()
    for tenant in b"aaaabcad":
        store.add(bytes([tenant]), [tenant] * 29)
    assert [len(store.get(tenant)) for tenant in (b"a", b"b", b"c", b"d")] == [50, 0, 30, 30]
    assert store.num_tokens == 113


def test_a_draft_model_that_cannot_work_is_refused(llama, llama_copy, converted):
    tokenizer = llama_copy / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"a": 97', '"a": 98'))
    for model, options, cause in (
        (llama, {"draft_model": llama_copy}, "their vocabularies differ"),
        (llama, {"draft_model": GOLDENS / "sdar"}, "draft_model is a diffusion model"),
        (converted, {"draft_model": llama}, "drafts with its own denoiser"),
        (llama, {"draft_model": llama, "method": "autoregressive"}, "uses no draft model"),
    ):
        with pytest.raises(MercuryError, match=cause):
            load(model, **options)


def test_a_prediction_gives_a_denoiser_its_hints(converted):
    loop, (prompt,) = load(converted).loop, random_prompts([9])
    sequence = loop.add(EngineRequest("a", prompt, replace(GREEDY, prediction=[7, 8, 9])))
    assert sequence.ngrams.length == len(prompt)
    assert [hint.token for hint in sequence.ngrams.seed(3)] == [7, 8, 9]


def test_a_new_drafter_is_one_class_and_one_row(llama, monkeypatch):
    prompt, sampling = PROMPTS[0], SAMPLINGS[1]
    (plain,) = load(llama).generate([prompt], sampling)

    class Oracle(Drafter):
        """Knows the answer, but for its twentieth token."""

        def draft(self, works):
            drafts = [Draft() for _ in works]
            known = [*plain.token_ids[:19], plain.token_ids[19] ^ 1, *plain.token_ids[20:]]
            for draft, (sequence, decision, _) in zip(drafts, works, strict=True):
                for token in known[sequence.num_generated :][: decision.width]:
                    draft.add(token, chance=0.99)
            return drafts

    monkeypatch.setitem(DRAFTERS, "autoregressive", [*DRAFTERS["autoregressive"], Oracle])
    (drafted,) = load(llama).generate([prompt], sampling)
    assert drafted.token_ids == plain.token_ids
    assert plain.steps > 30
    assert drafted.steps == 5
