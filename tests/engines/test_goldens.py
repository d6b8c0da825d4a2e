"""Every published family gives its reference implementation's logits and tokens."""

import pytest
import torch
from safetensors.torch import load_file

from mercury_engines import Sampling
from mercury_engines.backends.base import Span
from tests.support.goldens import BACKENDS, FAMILIES, GOLDENS, cases_of, load_golden
from tests.support.scripted import all_pages_are_back

pytestmark = [
    pytest.mark.parametrize("family", FAMILIES),
    pytest.mark.parametrize("backend", BACKENDS),
]


def spans_of(family):
    cases = cases_of(family)["forward"]
    return {
        c["name"]: Span(c["input_ids"], c["position_ids"], c["visible_until"], [], 0) for c in cases
    }


def generations(family):
    cases = cases_of(family)["generate"]
    return (
        [c["prompt_ids"] for c in cases],
        [Sampling(**c["sampler"]) for c in cases],
        [c["output_ids"] for c in cases],
    )


def test_logits_alone_and_batched(family, backend):
    runner, spans = load_golden(family, backend).loop.backend, spans_of(family)
    stored = load_file(GOLDENS / family / "logits.safetensors")
    expected = torch.cat([stored[name] for name in spans])
    alone = torch.cat([runner.forward([span]).hidden for span in spans.values()])
    for hidden in (alone, runner.forward(list(spans.values())).hidden):
        torch.testing.assert_close(
            runner.head(hidden), expected, atol=cases_of(family)["logits_atol"], rtol=0
        )


def test_generations_alone_and_batched(family, backend):
    engine, (prompts, settings, expected) = load_golden(family, backend), generations(family)
    alone = [
        engine.generate([prompt], sampling)[0]
        for prompt, sampling in zip(prompts, settings, strict=True)
    ]
    assert [result.token_ids for result in alone] == expected
    assert [result.token_ids for result in engine.generate(prompts, settings)] == expected


def test_generations_when_every_request_is_preempted_along_the_way(family, backend):
    engine, (prompts, settings, expected) = (
        load_golden(family, backend, chunk_size=3),
        generations(family),
    )
    scheduler, step, preempted = engine.loop.scheduler, engine.loop.step, set()

    def step_then_preempt():
        updates = step()
        for sequence in list(scheduler.running):
            if (sequence.request.id, sequence.num_generated) not in preempted:
                preempted.add((sequence.request.id, sequence.num_generated))
                scheduler._preempt(sequence)
        return updates

    engine.loop.step = step_then_preempt
    assert [result.token_ids for result in engine.generate(prompts, settings)] == expected
    assert scheduler.num_preemptions > len(prompts)
    assert all_pages_are_back(engine.loop)


def test_the_smaller_precision_stays_close(family, backend):
    runner = load_golden(
        family, backend, precision="bf16" if backend == "torch" else "int8"
    ).loop.backend
    name, span = list(spans_of(family).items())[-1]
    expected = load_file(GOLDENS / family / "logits.safetensors")[name]
    errors = (runner.head(runner.forward([span]).hidden) - expected).norm(dim=1) / expected.norm(
        dim=1
    )
    assert (
        0 < errors.median() < 0.15
    )  # The median, since rounding may send a row to another expert.
