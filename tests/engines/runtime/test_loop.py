"""The step loop on a scripted model: scheduling, policies, constraints and resuming."""

import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mercury_engines import RequestError, Sampling
from mercury_engines.backends.memory import CPU_LOGIT_ROWS
from mercury_engines.hooks import Constraint, Decision, FullWidth
from mercury_engines.state.request import EngineRequest, ResumeRecord
from tests.support.checkpoints import EOS, VOCAB_SIZE
from tests.support.scripted import (
    POISON,
    START,
    all_pages_are_back,
    run_to_end,
    scripted_loop,
    tokens_of,
)

ALPHABET = b"abcdefghijklmnopqrstuvwxyz"


def request(name="r", limit=26, filler=b"", **options):
    return EngineRequest(
        name, [*filler, *START], Sampling(max_new_tokens=limit, temperature=0), **options
    )


def answer(loop, one):
    loop.add(one)
    return run_to_end(loop)[one.id]


@pytest.mark.parametrize("limit", [1, 2, 7, 8, 9, 10])
def test_an_answer_never_passes_its_limit(limit):
    outputs = answer(scripted_loop(ALPHABET), request(limit=limit))
    assert (bytes(tokens_of(outputs)), outputs[-1].finish_reason) == (ALPHABET[:limit], "length")


def test_a_stop_token_before_the_length_limit_in_one_step_ends_the_answer():
    outputs = answer(scripted_loop([*b"xab", EOS, *b"cde"]), request(limit=6))
    assert [output.tokens for output in outputs] == [[*b"x"], [*b"ab", EOS]]
    assert outputs[-1].finish_reason == "stop"


def test_a_long_prompt_is_prefilled_in_chunks_while_others_keep_decoding():
    loop = scripted_loop(ALPHABET, drafts=0, chunk_size=16)
    loop.add(request("short"))
    loop.step()
    loop.add(request("long", filler=b"." * 30))
    run_to_end(loop)
    assert loop.backend.passes[1:5] == [[1, 16], [1, 16], [1, 9], [1, 1]]


def test_prompts_that_arrive_together_share_their_prefix():
    loop = scripted_loop(ALPHABET, chunk_size=32)
    for name in "ab":
        loop.add(request(name, filler=b"." * 40 + name.encode()))
    outputs = run_to_end(loop)
    assert [outputs[name][-1].cached_prompt_tokens for name in "ab"] == [0, 40]


def test_lower_priority_numbers_go_first_and_ties_keep_their_order():
    loop = scripted_loop(ALPHABET, max_sequences=1)
    for name, priority in [("a", 0), ("b", 5), ("c", -1), ("d", 0)]:
        loop.add(request(name, priority=priority))
    assert "".join(run_to_end(loop)) == "cadb"


def test_with_every_slot_at_full_width_and_the_cache_nearly_full_work_waits():
    loop = scripted_loop(ALPHABET, num_pages=200, max_model_len=64, chunk_size=1024)
    for index in range(64):
        loop.add(request(str(index), filler=bytes([index + 1])))
    outputs = run_to_end(loop)
    assert [bytes(tokens_of(each)) for each in outputs.values()] == [ALPHABET] * 64
    assert max(loop.backend.head_rows) <= CPU_LOGIT_ROWS < max(map(sum, loop.backend.passes[1:]))
    assert loop.scheduler.num_preemptions > 0
    assert all_pages_are_back(loop)


@given(
    st.lists(
        st.tuples(
            st.integers(0, 20),
            st.integers(1, 26),
            st.integers(-1, 1),
            st.none() | st.integers(0, 12),
        ),
        min_size=1,
        max_size=8,
    ),
    st.integers(16, 30),
    st.integers(1, 20),
)
def test_any_mix_of_requests_and_aborts_ends_with_right_answers_and_no_page_lost(mix, pages, chunk):
    loop = scripted_loop(ALPHABET, drafts=3, num_pages=pages, max_model_len=60, chunk_size=chunk)
    generated = {str(index): [] for index in range(len(mix))}
    for name, (filler, limit, priority, _) in zip(generated, mix, strict=True):
        loop.add(request(name, limit, b"." * filler, priority=priority))
    for step in range(3000):
        for name, (*_, abort_at) in zip(generated, mix, strict=True):
            if abort_at == step:
                loop.abort(name)
        for output in loop.step():
            generated[output.request_id] += output.tokens
        if not loop.busy:
            break
    assert not loop.busy
    assert all_pages_are_back(loop)
    for tokens, (_, limit, _, abort_at) in zip(generated.values(), mix, strict=True):
        assert bytes(tokens) == ALPHABET[: limit if abort_at is None else len(tokens)]


def test_a_nan_fails_its_own_request_and_never_reaches_the_kv_cache():
    loop = scripted_loop(ALPHABET)
    loop.add(request("bad", filler=[POISON]))
    loop.add(request("good"))
    outputs = run_to_end(loop)
    assert "not finite" in str(outputs["bad"][-1].error)
    assert bytes(tokens_of(outputs["good"])) == ALPHABET
    assert loop.backend.kv_cache.layers[0][0].isfinite().all()
    assert all_pages_are_back(loop)


def test_the_policy_sets_width_and_rung_and_gets_a_report_of_each_step():
    class Narrow(FullWidth):
        def __init__(self):
            self.reports = []
            self.observe = self.reports.append

        def decide(self, sequences):
            return [Decision(2, rung="low" if s.num_generated else "high") for s in sequences]

    loop, policy = scripted_loop(ALPHABET), Narrow()
    loop.add(request(limit=7))
    outputs = run_to_end(loop, policy)["r"]
    assert [len(output.tokens) for output in outputs] == [1, 3, 3]
    assert outputs[-1].steps_by_quality == {"high": 1, "low": 2}
    assert [(r.drafted, r.accepted, r.prefill_tokens) for r in policy.reports] == [
        (0, 0, 10),
        (2, 2, 0),
        (2, 2, 0),
    ]


class Following(Constraint):
    """A constraint that forbids nothing."""

    def __init__(self):
        self.tokens = []

    def mask(self):
        return None

    def accept(self, token):
        self.tokens.append(token)


class NoVowelsAfterTen(Following):
    def mask(self):
        if len(self.tokens) >= 10:
            return torch.ones(VOCAB_SIZE, dtype=torch.bool).index_fill(
                0, torch.tensor([*b"aeiou"]), False
            )
        return None


def test_a_constraint_masks_each_position_of_a_block():
    outputs = answer(scripted_loop(ALPHABET), request(make_constraint=NoVowelsAfterTen))
    assert bytes(tokens_of(outputs)) == b"abcdefghijklmn?pqrst?vwxyz"


def test_a_constraint_that_allows_nothing_fails_its_request():
    class Impossible(Following):
        def mask(self):
            return torch.zeros(VOCAB_SIZE, dtype=torch.bool)

    assert isinstance(
        answer(scripted_loop(ALPHABET), request(make_constraint=Impossible))[-1].error, RequestError
    )


class NoVowelsAfterTenNorPoison(NoVowelsAfterTen):
    def mask(self):
        is_safe = torch.arange(VOCAB_SIZE) != POISON
        allowed = super().mask()
        return is_safe if allowed is None else is_safe & allowed


def test_a_resume_record_continues_elsewhere_with_its_seed_and_its_constraint():
    hot = replace(
        request(make_constraint=NoVowelsAfterTenNorPoison),
        sampling=Sampling(max_new_tokens=26, temperature=30, ignore_eos=True),
    )
    first = scripted_loop(ALPHABET)
    first.add(hot)
    before = tokens_of(first.step() + first.step() + first.step())
    record = pickle.loads(pickle.dumps(first.abort("r")))
    assert list(record.tokens) == before

    after = answer(scripted_loop(ALPHABET), replace(hot, resume=record))
    unbroken = answer(
        scripted_loop(ALPHABET), replace(hot, sampling=replace(hot.sampling, seed=record.seed))
    )
    assert before + tokens_of(after) == tokens_of(unbroken)
    assert len(tokens_of(unbroken)) == 26
    assert next(output for output in after if output.tokens).steps_by_quality == {"high": 4}


def test_a_resumed_constraint_has_seen_the_earlier_tokens():
    record = ResumeRecord(
        model_fingerprint="scripted", prompt_length=len(START), tokens=tuple(ALPHABET[:12]), seed=0
    )
    outputs = answer(
        scripted_loop(ALPHABET), request(make_constraint=NoVowelsAfterTen, resume=record)
    )
    assert bytes(tokens_of(outputs)) == b"mn?pqrst?vwxyz"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_fingerprint": "other"}, "another model"),
        ({"prompt_length": 3}, "another prompt"),
        ({"tokens": (EOS,)}, "already ended"),
        ({"tokens": (9999,)}, "token id 9999"),
    ],
)
def test_a_record_that_does_not_fit_is_refused(change, cause):
    record = ResumeRecord(model_fingerprint="scripted", prompt_length=len(START), tokens=(), seed=0)
    with pytest.raises(RequestError, match=cause):
        scripted_loop(ALPHABET).add(request(resume=replace(record, **change)))


def test_an_idle_loop_reports_pages_that_no_request_holds(caplog):
    loop = scripted_loop(ALPHABET)
    loop.add(request())
    loop.step()
    loop.audit()
    run_to_end(loop)
    loop.audit()
    assert not caplog.records
    loop.allocator.grow([], 9)
    loop.audit()
    assert caplog.messages == ["3 pages of the KV cache are held by no request"]
