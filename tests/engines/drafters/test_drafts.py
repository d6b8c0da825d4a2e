"""N-gram hints, and drafting with a converted model's denoiser."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from mercury_engines import Engine, Sampling
from mercury_engines.drafters.denoiser import DenoiserDrafter, _OpenDraft
from mercury_engines.drafters.device_hints import DeviceHints, pack_histories
from mercury_engines.hooks import Decision, StepPolicy
from mercury_engines.models.denoiser import Slot
from mercury_engines.state.ngrams import Hint, NgramIndex
from mercury_engines.tensors import uploaded
from tests.support.checkpoints import random_prompts


def index_of(text):
    index = NgramIndex()
    index.extend(text)
    return index


def test_the_longest_match_wins_and_then_the_latest():
    assert index_of(b"abX cbY ab").hint() == Hint(ord("X"), 2)
    assert index_of(b"bX bY.b").hint() == Hint(ord("Y"), 1)
    assert index_of(b"abc").hint() == Hint(ord("c"), 0)


def test_ngram_seeds_continue_from_their_own_guesses():
    assert index_of(b"abcd a").seed(2, drafts=b"b") == [Hint(ord("c"), 2), Hint(ord("d"), 3)]


TEXT = st.lists(st.integers(0, 2), min_size=1, max_size=30)


@given(st.lists(st.tuples(TEXT, st.integers(1, 30), TEXT, TEXT), min_size=1, max_size=3))
def test_a_device_finds_the_same_hints_even_after_a_rewind(cases):
    indices = []
    for text, length, rest, _ in cases:
        indices.append(index := index_of(text))
        index.rewind(text, length)
        index.extend(rest[1:])
    drafts = [own[3:5] for *_, own in cases]
    hints = DeviceHints(uploaded(torch.empty(0), pack_histories(indices, drafts)))
    for token in cases[0][3][:7]:
        found = list(zip(*(each.tolist() for each in hints.hint()), strict=True))
        assert found == list(map(NgramIndex.hint, indices, drafts))
        hints.append(torch.full((len(cases),), token))
        drafts = [[*own, token] for own in drafts]


class Cutting(StepPolicy):
    """A policy that stops drafting at `min_confidence`, and counts the drafted and accepted tokens."""

    def __init__(self, min_confidence):
        self.min_confidence = min_confidence
        self.drafted = self.accepted = 0

    def decide(self, sequences):
        return [Decision(99, self.min_confidence) for _ in sequences]

    def observe(self, report):
        self.drafted += report.drafted
        self.accepted += report.accepted


def test_confident_drafts_are_kept_more_often_and_cutting_changes_no_answer(converted):
    everything, confident, nothing = policies = [Cutting(0), Cutting(0.5), Cutting(1.1)]
    answers = []
    for policy in policies:
        engine = Engine.load(converted, precision="fp32")
        results = engine.generate(
            random_prompts([6] * 20), Sampling(max_new_tokens=24, temperature=0), policy=policy
        )
        answers.append([result.token_ids for result in results])
    assert answers[0] == answers[1] == answers[2]
    assert nothing.drafted == 0 < confident.drafted < everything.drafted
    assert confident.accepted / confident.drafted > 1.3 * everything.accepted / everything.drafted


def test_a_block_takes_as_many_denoising_passes_as_asked(converted):
    def passes_per_step(**options):
        engine = Engine.load(converted, backend="torch", stop_token_ids=[])
        backend, counts = engine.loop.backend, []
        forward, denoise = backend.forward, backend.denoise
        backend.forward = lambda spans: counts.append("|") or forward(spans)
        backend.denoise = lambda *inputs: counts.append("d") or denoise(*inputs)
        engine.generate([[1, 2]], Sampling(max_new_tokens=16, temperature=0, **options))
        return max(map(len, "".join(counts).split("|")))

    assert [passes_per_step(steps_per_block=steps) for steps in (None, 2, 3, 9)] == [1, 2, 3, 3]
    assert passes_per_step(steps_per_block=3, threshold=0) == 1


def test_the_greedy_shortcut_drafts_what_the_sampler_would(converted, monkeypatch):
    engine, compared = Engine.load(converted, backend="torch"), []
    shortcut = DenoiserDrafter._likeliest

    def both(self, logits, correction, ids):
        blocks = [_OpenDraft(engine.loop.scheduler.running[0], Decision(1), 1)] * len(ids)
        expected = self._drawn(blocks, logits, correction, Slot(None, *torch.tensor(ids).T))
        found = shortcut(self, logits, correction, ids)
        torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), atol=1e-4, rtol=0)
        compared.extend(match > 0 for _, _, match in ids)
        return found

    monkeypatch.setattr(DenoiserDrafter, "_likeliest", both)
    engine.generate(random_prompts([6, 30]), Sampling(max_new_tokens=30, temperature=0))
    assert set(compared) == {True, False}
