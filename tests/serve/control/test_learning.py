"""The cost model, the rungs' paces and the answers' lengths, as traffic corrects them."""

import random
from dataclasses import replace

import pytest

from mercury_serve.control.cost import CostModel, CostTracker, StepSize
from mercury_serve.control.ladder import Ladder, PaceTracker
from mercury_serve.control.lengths import AnswerLengths

PROFILE = CostModel((1, 16, 256), (0.01, 0.02, 0.26), 1e-6, 1e-4, 1e-4)


def test_each_term_is_corrected_by_noisy_steps_and_one_stall_changes_little():
    truth = replace(PROFILE, seconds=(0.02, 0.025, 0.145), seconds_per_key=6e-6)
    tracker, rng = CostTracker(PROFILE), random.Random(0)
    batches = [
        StepSize(1, 1, 1, 50),
        StepSize(1, 256, 1, 0),
        StepSize(8, 8, 8, 40000),
        StepSize(16, 64, 64, 3000),
    ]
    for batch in batches * 150:
        tracker.observe(batch, truth.step_seconds(batch) * rng.uniform(0.9, 1.1))
    tracker.observe(batches[0], 60.0)
    for batch in batches:
        assert tracker.model.step_seconds(batch) == pytest.approx(
            truth.step_seconds(batch), rel=0.15
        )


def test_an_assumed_ladder_is_marked_and_soon_outweighed():
    ladder = Ladder.assumed("block", 32)
    assert not ladder.calibrated
    assert [pace.tokens for pace in ladder.paces.values()] == [1, 1.1, 2, 4]
    tracker = PaceTracker(ladder)
    tracker.observe(1, "low", 40, 200, 1320, 640)
    assert tracker.paces()["low"] == pytest.approx((5, 33, 16), rel=0.1)


def test_the_narrow_blocks_of_a_full_batch_leave_the_pace_of_a_lone_request_as_it_was():
    tracker = PaceTracker(Ladder.assumed("block", 6))
    tracker.observe(1, "high", 200, 400, 1400, 1200)
    tracker.observe(32, "high", 2000, 2000, 2000, 2000)
    assert tracker.paces(1)["high"] == pytest.approx((2, 7, 6), rel=0.05)
    assert tracker.paces(32)["high"] == pytest.approx((1, 1, 1), rel=0.05)


def test_lengths_follow_the_traffic_and_what_an_answer_has_reached():
    lengths = AnswerLengths()
    for index in range(400):
        lengths.observe(1000 if index % 4 == 0 else 30, ended=True)
    assert lengths.quantile(0, 0.5) == pytest.approx(30, rel=0.15)
    assert lengths.quantile(50, 0.5) == pytest.approx(1000, rel=0.15)
    assert lengths.mean(10**5) == pytest.approx(272, rel=0.15)
    assert lengths.mean(20) == pytest.approx(20, rel=0.01)
    for _ in range(3000):
        lengths.observe(100, ended=True)
    assert lengths.quantile(0, 0.5) == pytest.approx(100, rel=0.15)


def test_answers_that_were_cut_off_do_not_pass_for_short_ones():
    lengths = AnswerLengths()
    for index in range(400):
        lengths.observe(*((200, True) if index % 10 == 0 else (16, False)))
    assert lengths.quantile(0, 0.3) == pytest.approx(200, rel=0.15)
