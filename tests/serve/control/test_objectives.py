"""TTFT and TPOT objectives, and the hand-over to a draft model, on simulated replicas."""

from dataclasses import replace

import pytest

from mercury_serve.bench.load import Burst, arrival_times
from mercury_serve.bench.simulation.fleet import Policy, simulate
from mercury_serve.bench.traces import Arrival
from mercury_serve.control.cascade import controller_for
from mercury_serve.control.cost import CostModel
from mercury_serve.control.deadline_state import DeadlineState
from mercury_serve.control.forecast import Forecast, ReplicaProfile
from mercury_serve.control.ladder import Ladder, Pace, PaceTracker
from mercury_serve.protocol.objectives import Objectives
from tests.serve.bench.test_simulation import SCENARIO
from tests.support.paced import LADDER, PacedReplica

# As on a CPU: the large model answers 0.9 requests a second in a full batch, and one alone in 4 seconds.
LARGE = ReplicaProfile(
    CostModel((1, 4, 104), (0.06, 0.06, 1.26), 1e-9), Ladder({"high": Pace(1, 1, 1)}), 32, 256
)
SMALL = replace(
    LARGE,
    cost=CostModel((1, 4, 104), (0.006, 0.006, 0.126), 1e-10),
    ladder=Ladder({"high": Pace(1, 1, 1)}, quality={"high": 0.0}),
)


def served(times, objectives, floor="instant", prompt=25):
    trace = [Arrival(seconds, prompt, 64) for seconds in times]
    scenario = replace(
        SCENARIO, trace=trace, profile=replace(LARGE, draft=SMALL), mean_gpus=None, max_replicas=1,
        objectives=objectives, known_lengths=True,
    )  # fmt: skip
    return simulate(scenario, Policy(min_quality=floor))


@pytest.mark.parametrize("objectives", [Objectives(24), Objectives(ttft=3, tpot=0.3)])
def test_a_burst_is_handed_over_as_far_as_it_must_be_and_no_longer(objectives):
    times = arrival_times(290, 0.3, 0, Burst(9, 60, 90))
    adaptive, pinned = served(times, objectives), served(times, objectives, "low")
    assert adaptive.on_time > 0.95 > 0.6 > pinned.on_time
    assert pinned.mean_quality == pytest.approx(1)
    # Its mean quality is the large model's share of the tokens, which cannot be much above this.
    assert adaptive.mean_quality > 0.8 * pinned.on_time
    after = [
        moment.quality
        for moment in adaptive.timeline
        if moment.seconds > 190 and moment.quality >= 0
    ]
    assert min(after) == pytest.approx(1)


def test_an_overload_refuses_nothing_that_the_draft_model_may_finish():
    controller = controller_for(replace(LARGE, draft=SMALL), lambda: 0.0)

    def state(name, floor):
        limits = {"deadline": 24, "prompt_tokens": 1, "max_tokens": 1000, "draft_cached_tokens": 0}
        return DeadlineState(id=f"{floor} {name}", arrived=0, min_quality=floor, **limits)

    for index in range(20):
        controller.enter(late := replace(state(index, "high"), deadline=-1), may_refuse=False)
        late.generated, late.has_known_length = 1, True
        controller.finish(late.id)
    for index in range(8):
        controller.enter(state(index, "high"), may_refuse=False)
    assert controller.admit(state("last", "high")) is not None
    assert controller.admit(state("last", "instant")) is None


def test_a_prompt_that_is_too_long_for_its_ttft_goes_to_the_draft_model_whole():
    tight, loose = (served([0.0], Objectives(ttft=seconds), prompt=1000) for seconds in (4, 20))
    assert (tight.on_time, tight.mean_quality) == (1, 0)
    assert (loose.on_time, loose.mean_quality) == (1, pytest.approx(1))


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(("tpot", "lowest"), [(0.013, "high"), (0.007, "medium"), (0.0035, "low")])
def test_a_request_goes_only_as_low_as_its_tpot_needs(known, tpot, lowest):
    replica = PacedReplica()
    replica.add("r", 100, known=known, tpot=tpot)
    replica.run()
    assert replica.ended["r"] - replica.states["r"].first_token_at <= 99 * tpot
    assert max(replica.used("r"), key=list(LADDER.paces).index) == lowest


def test_a_batch_grows_only_as_far_as_its_tpot_allows_and_an_impossible_tpot_is_still_served():
    replica = PacedReplica()
    for index in range(8):
        replica.add(str(index), 50, tpot=0.045, min_quality="high")
    replica.add("impossible", 50, tpot=1e-6, min_quality="high")
    assert list(replica.refused) == ["4", "5", "6", "7"]
    assert "impossible" in replica.run().ended


def test_a_near_ttft_starts_first_and_one_that_the_queue_rules_out_is_refused():
    replica = PacedReplica(max_sequences=1)
    for index in range(5):
        replica.add(str(index), 100)
    replica.step()
    replica.add("soon", 10, first_token_by=replica.now + 1.5)
    replica.add("too soon", 100, first_token_by=replica.now + 0.2, min_quality="high")
    assert list(replica.refused) == ["too soon"]
    assert list(replica.run().ended)[:2] == ["0", "soon"]


def test_a_rung_that_lengthens_answers_by_more_than_it_saves_is_not_used():
    paces = {rung: LADDER.paces[rung] for rung in ("high", "medium")}
    for length, used in ((1.0, {"high", "medium"}), (2.5, {"high"})):
        replica = PacedReplica(Ladder(paces, calibrated=True, lengths={"medium": length}))
        replica.add("r", 200, 1.7, known=False)
        assert set(replica.run().used("r")) == used


def test_each_size_of_batch_learns_its_own_pace():
    tracker = PaceTracker(Ladder({"high": Pace(3, 5, 5)}, batch_paces={"high": Pace(1, 1, 1)}))
    tracker.observe(20, "high", 400, 600, 800, 800)
    found = [tracker.paces(size)["high"].tokens for size in (1, 4, 16, 64)]
    assert found == pytest.approx([3, 2, 1.5, 1], rel=0.01)


def test_demand_is_priced_in_the_largest_batch_that_meets_the_tpot():
    work = Forecast(LARGE).work
    assert work(0, 0, 100, tpot=0.061) == pytest.approx(100 * 0.06 / 4, rel=0.01)
    assert work(0, 0, 100, tpot=0.001) == work(0, 0, 100) < 1.3


def test_lowered_tokens_and_missed_objectives_are_reported_as_loss():
    replica = PacedReplica()
    replica.add("lowered", 800, 1.05)
    replica.run().add("asked", 10, 9, quality="low")
    replica.run().add("late", 100, 0.01, min_quality="high")
    load = replica.run().controller.load()
    assert (10 * load.outcomes, 10 * load.loss) == pytest.approx((3, 0.4 + 0 + 1), abs=0.01)
