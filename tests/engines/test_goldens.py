"""Every published family gives its reference implementation's logits and tokens."""

import pytest

from tests.support.goldens import (
    BACKENDS,
    FAMILIES,
    check_generations,
    check_logits,
    generations,
    load_golden,
    median_error,
)
from tests.support.scripted import all_pages_are_back

pytestmark = [
    pytest.mark.parametrize("family", FAMILIES),
    pytest.mark.parametrize("backend", BACKENDS),
]


def test_logits_alone_and_batched(family, backend):
    check_logits(load_golden(family, backend), family)


def test_generations_alone_and_batched(family, backend):
    check_generations(load_golden(family, backend), family)


def test_generations_when_every_request_is_preempted_along_the_way(family, backend):
    engine = load_golden(family, backend, chunk_size=3)
    prompts, settings, expected = generations(family)
    scheduler, step, preempted = engine.loop.scheduler, engine.loop.step, set()

    def step_then_preempt(*policy):
        outputs = step(*policy)
        for sequence in list(scheduler.running):
            if (sequence.request.id, sequence.num_generated) not in preempted:
                preempted.add((sequence.request.id, sequence.num_generated))
                scheduler._preempt(sequence)
        return outputs

    engine.loop.step = step_then_preempt
    assert [result.token_ids for result in engine.generate(prompts, settings)] == expected
    assert scheduler.num_preemptions > len(prompts)
    assert all_pages_are_back(engine.loop)


def test_the_smaller_precision_stays_close(family, backend):
    precision = "bf16" if backend == "torch" else "int8"
    assert 0 < median_error(load_golden(family, backend, precision=precision), family) < 0.15
