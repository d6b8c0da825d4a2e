"""Denoising schedules, fill orders and the open block, tested without a model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mercury_engines.methods.open_block import BlockPlan, OpenBlock
from mercury_engines.methods.orders import Proposal, choose
from mercury_engines.methods.pace import steps_between
from mercury_engines.methods.schedules import quotas

MASK = -1


@given(
    st.sampled_from(["linear", "cosine", "rounded", "timed"]),
    st.integers(1, 70),
    st.integers(1, 70),
)
def test_a_schedule_fills_every_mask_within_its_steps(schedule, masks, steps):
    counts = quotas(schedule, masks, steps)
    assert (sum(counts), min(counts) > 0, len(counts) <= steps) == (masks, True, True)


def test_the_shapes_of_the_schedules():
    assert quotas("linear", 8, 3) == [3, 3, 2]
    assert quotas("cosine", 32, 5) == [1, 5, 7, 9, 10]
    assert quotas("rounded", 10, 4) == [2, 3, 2, 3]


@given(st.integers(2, 40), st.integers(0, 31), st.integers(32, 200))
def test_blocks_of_32_share_a_cap_without_exceeding_it(cap, fixed, total):
    edges = [0, *range(32 - fixed, total, 32), total]
    spent = sum(steps_between(cap, edges[i], edges[i + 1], total) for i in range(len(edges) - 1))
    assert spent <= -(-cap * total // 32)


def proposals(*confidences):
    return {offset: Proposal(offset, c, c) for offset, c in enumerate(confidences)}


@pytest.mark.parametrize(
    ("order", "quota", "threshold", "expected"),
    [
        ("confidence", 2, 1, [1, 2]),
        ("confidence", 1, 0.55, [1, 2, 0, 6]),
        ("left_to_right", 2, 1, [0, 1]),
        ("left_to_right", 1, 0.55, [0, 1, 2]),
        ("plan_first", 2, 1, [1, 6]),
        ("plan_first", 1, 0.55, [1, 6]),
        ("plan_first", 3, 1, [1, 6, 2]),
    ],
)
def test_what_each_order_fills_first(order, quota, threshold, expected):
    offered = proposals(0.7, 0.9, 0.8, 0.1, 0.2, 0.3, 0.6, 0.4)
    assert choose(order, offered, set(offered), quota, lambda c: c > threshold) == expected


def open_block(size, **plan):
    return OpenBlock(0, [MASK] * size, 0, MASK, BlockPlan(rung="high", order="confidence", **plan))


def test_a_token_to_the_right_of_a_mask_is_not_final():
    block = open_block(3, quotas=(1, 1, 1))
    finals = []
    for _ in range(3):
        block.advance(proposals(0.5, 0.1, 0.9))
        finals.append(block.num_final)
    assert finals == [0, 1, 3]


def test_refinement_sweeps_left_to_right_over_the_unsure_half_of_each_segment():
    block, reopened = open_block(12, quotas=(12,), refine_steps=3), []
    while block.masked:
        assert block.num_final == 0
        block.advance(proposals(0.5, 0.1, 0.6, 0.2, 0.99, 0.99, 0.99, 0.99, 0.99, 0.95, 0.99, 0.3))
        reopened.append(sorted(block.masked))
    assert (reopened, block.num_final) == ([[1, 3], [11], []], 12)


@pytest.mark.parametrize(("cap", "steps"), [(None, 5), (3, 3)])
def test_editing_that_never_settles_stops_at_its_limits(cap, steps):
    block = open_block(1, quotas=(1,), editing_threshold=0.5, max_post_steps=4, max_steps=cap)
    while not block.num_final:
        block.advance({0: Proposal(block.step, 0.9, 0.9)})
    assert block.step == steps
