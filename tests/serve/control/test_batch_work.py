"""How batch rows share a replica with live requests, and the rung at which a job finishes in time."""

import pytest

from mercury_engines import Sampling
from mercury_engines.hooks import FullWidth
from mercury_engines.state.request import EngineRequest
from mercury_serve.batch.command.planner import JobGoal, JobPlanner
from mercury_serve.control.background import BackgroundBudget
from mercury_serve.control.controller import Controller
from mercury_serve.control.cost import CostModel
from mercury_serve.control.deadline_state import DeadlineState
from tests.support.scripted import (
    START,
    all_pages_are_back,
    run_to_end,
    scripted_loop,
    scripted_profile,
    tokens_of,
)

SCRIPT = b"abcdefghijklmnopqrstuvwxyz"
SPEEDS = {"high": 1.0, "medium": 1.5, "low": 2.0, "instant": 4.0}


def request(name, prompt=START, **fields):
    return EngineRequest(name, prompt, Sampling(max_new_tokens=26, temperature=0), **fields)


@pytest.mark.parametrize("scarce", [{"max_sequences": 2}, {"num_pages": 13}])
def test_a_live_request_has_the_next_step_to_itself_whatever_rows_hold(scarce):
    loop = scripted_loop(SCRIPT, drafts=0, **scarce)
    policy = FullWidth()
    policy.spare_positions = lambda taken: 0 if taken else 100
    for name in "xyz":
        loop.add(request(name, [*name.encode(), *START], background=True, priority=-9))
    early = [output for _ in range(6) for output in loop.step(policy)]
    loop.add(request("live", priority=10**18))
    assert [[output.request_id for output in loop.step(policy)] for _ in range(26)] == [
        ["live"]
    ] * 26
    rest = run_to_end(loop, policy)
    for name in "xyz":
        assert bytes(tokens_of([o for o in early if o.request_id == name] + rest[name])) == SCRIPT
    assert all_pages_are_back(loop)


def test_rows_keep_within_their_share_of_a_step_prefill_included():
    loop = scripted_loop(SCRIPT, drafts=0)
    policy = FullWidth()
    policy.spare_positions = lambda taken: 20
    for number in range(30):
        loop.add(request(str(number), [number + 1] * 50 + START, background=True))
    assert len(run_to_end(loop, policy)) == 30
    assert 10 < max(map(sum, loop.backend.passes)) <= 20


def test_a_row_wider_than_its_share_still_prefills_a_block_at_a_time():
    loop = scripted_loop(SCRIPT, drafts=14)
    policy = FullWidth()
    policy.spare_positions = lambda taken: 2
    loop.add(request("row", [1] * 160 + START, background=True))
    run_to_end(loop, policy)
    assert loop.backend.passes[:10] == [[16]] * 10


def test_rows_join_a_live_step_only_where_positions_are_nearly_free():
    costly, cheap = CostModel((1, 101), (0.01, 0.21), 0), CostModel((1, 101), (0.01, 0.012), 0)
    share = BackgroundBudget()
    quiet = share.spare_positions(costly, 0, 0, now=0, slack=9)
    assert (
        share.spare_positions(costly, 2, 0, now=1, slack=9),
        share.spare_positions(cheap, 2, 0, now=1, slack=9),
    ) == (0, 50)
    assert share.spare_positions(costly, 0, 0, now=2, slack=9) < quiet / 3
    assert share.spare_positions(costly, 0, 0, now=99, slack=9) == quiet


def test_a_job_adds_demand_by_its_window_and_is_not_part_of_the_queue():
    def demand(window):
        controller = Controller(scripted_profile(scripted_loop(SCRIPT)), lambda: 0.0)
        controller.admit_background(
            DeadlineState(id="r", arrived=0, prompt_tokens=99, max_tokens=99), 10_000, window
        )
        assert (controller.routing_stats().requests, controller.load().backlog) == (0, 0)
        return controller.load().demand

    assert demand(3600) == pytest.approx(24 * demand(86_400))
    assert demand(86_400) > 0


def play(goal, rows, workers_at):
    """Runs a job whose workers each do 10 rows a second at `high`, and returns each second's estimate."""
    finisher, seen, rung = JobPlanner(goal), [], goal.quality
    while rows > 0:
        seen.append(
            estimate := finisher.estimate(len(seen), rows, workers := workers_at(len(seen)))
        )
        rung = estimate.rung
        for _ in range(round(10 * workers * SPEEDS[rung])):
            finisher.finished(rung, SPEEDS)
            rows -= 1
    return seen


GOAL = {"finish_by": 300, "min_quality": "low", "max_workers": 4}


def test_workers_come_before_lower_rungs():
    seen = play(JobGoal(**GOAL), 8000, lambda now: 1 if now < 40 else 4)
    assert ({estimate.rung for estimate in seen}, len(seen) <= 300) == ({"high"}, True)


def test_where_no_worker_comes_rungs_fall_as_far_as_needed():
    seen = play(JobGoal(**GOAL), 3600, lambda now: 1)
    assert ({estimate.rung for estimate in seen} - {"high"}, len(seen) <= 300) == ({"medium"}, True)
    assert not any(estimate.is_late for estimate in seen)


def test_a_time_that_cannot_be_met_is_reported_early_and_the_floor_holds():
    seen = play(JobGoal(**GOAL), 50_000, lambda now: 4)
    assert seen[5].is_late
    assert {estimate.rung for estimate in seen[5:]} == {"low"}
    assert seen[20].seconds_left == pytest.approx(len(seen) - 20, abs=2)
