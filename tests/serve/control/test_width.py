"""When speculative decoding pays, and which draft tokens are worth checking."""

import pytest

from mercury_engines.hooks import HIGH, SequenceStep, SequenceView, StepReport
from mercury_serve.control.cost import CostModel
from mercury_serve.control.width import DraftStats, WidthController, choose_width

# Memory-bound up to 4 positions, and compute-bound beyond.
CPU = CostModel((1, 4, 16), (0.012, 0.014, 0.038), 0.0)
GPU = CostModel((1, 256), (0.0050, 0.0055), 0.0)
USUAL = DraftStats(drafted=2, accepted=1, overhead=0.1)


def step(truth, drafting, accepted):
    """One sequence, with three drafts or none."""
    width = 1 + 3 * drafting
    steps = [SequenceStep("a", HIGH, 1 + accepted * drafting, width, width)]
    seconds = 0.001 * drafting, truth.pass_seconds(width, 10)
    return StepReport(drafting, 3 * drafting, accepted * drafting, 0, width, 10, *seconds, steps)


def test_cost_is_interpolated_and_extrapolated():
    cost = CostModel(CPU.positions, CPU.seconds, 1e-5)
    found = [cost.pass_seconds(positions, 100) for positions in (1, 4, 10, 28)]
    assert found == pytest.approx([0.013, 0.015, 0.027, 0.063])


def test_a_draft_needs_more_confidence_as_the_batch_fills_until_drafting_stops():
    (alone, low), (few, higher), (many, _) = (
        choose_width(CPU, USUAL, batch, 0) for batch in (1, 2, 64)
    )
    assert (alone, few, many) == (True, True, False)
    assert 0 < low < higher < 1


def test_where_positions_are_nearly_free_every_draft_is_checked():
    pays, min_confidence = choose_width(GPU, USUAL, 8, 0)
    assert pays
    assert min_confidence < 0.01


def test_long_contexts_make_drafts_cheap_by_comparison():
    assert choose_width(CostModel(CPU.positions, CPU.seconds, 1e-5), USUAL, 64, 64 * 1000)[0]


def test_the_controller_stops_drafting_for_a_useless_denoiser_and_notices_when_it_recovers():
    controller = WidthController(CPU)

    def share_drafting(accepted):
        widths = []
        for _ in range(400):
            drafting = int(controller.plan(1, 10)[0])
            widths.append(drafting)
            controller.observe(step(CPU, drafting, accepted))
        return sum(map(bool, widths[-120:])) / 120

    assert 0 < share_drafting(accepted=0) <= 0.1
    assert share_drafting(accepted=2) == 1


def test_costs_that_were_mistimed_at_the_start_are_corrected():
    controller = WidthController(CostModel((1, 4, 16), (0.012, 0.040, 0.150), 0.0))
    plans = []
    for _ in range(600):
        plans.append(controller.plan(1, 10))
        controller.observe(step(CPU, int(plans[-1][0]), accepted=1))
    drafts, min_confidences = zip(*plans, strict=True)
    assert not any(drafts[:10])
    assert sum(drafts[-50:]) > 40
    assert min_confidences[-1] < min_confidences[0] / 2


def test_drafts_are_cheap_until_arithmetic_is_the_limit_and_dear_in_a_full_batch():
    # Four positions take as long as one, and each further one takes a fifth as long again.
    controller = WidthController(CostModel((1, 4, 16), (0.05, 0.05, 0.17), 0.0))
    views = [SequenceView(str(number), 0, 1, 16, prices_drafts=True) for number in range(16)]
    (alone,), (crowded, *_) = controller.decide(views[:1], 0), controller.decide(views, 0)
    assert [alone.price(index) for index in (0, 2, 3, 15)] == pytest.approx([0, 0, 0.4, 0.4])
    assert (alone.width, crowded.price(0) > 0.9) == (16, True)
