"""Admission, pausing and the choice of rungs, on a replica whose steps are only arithmetic."""

import math
from itertools import cycle, groupby, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mercury_engines.sampling import RUNGS
from mercury_serve.control.deadline_state import PATIENCE_SECONDS
from mercury_serve.control.ladder import Ladder
from mercury_serve.control.rung_planner import PAUSED_STEPS, STEPS_BEFORE_RISING
from tests.support.paced import LADDER, PacedReplica


def alone(tokens, seconds, replica=None, **options):
    replica = replica or PacedReplica()
    replica.add("r", tokens, seconds, **options)
    return replica.run()


@pytest.mark.parametrize(
    ("seconds", "lowest"), [(1.3, "high"), (0.85, "medium"), (0.4, "low"), (0.2, "instant")]
)
def test_a_request_goes_only_as_low_as_its_deadline_needs(seconds, lowest):
    replica = alone(100, seconds)
    assert replica.on_time("r")
    assert max(replica.used("r"), key=RUNGS.index) == lowest


@pytest.mark.parametrize("tokens", [20, 60, 300, 2000])
def test_with_an_unknown_length_a_tight_deadline_is_met_and_a_loose_one_lowers_nothing(tokens):
    assert alone(tokens, 0.85 * tokens / 100, known=False).on_time("r")
    assert alone(tokens, 3.05 * tokens / 100, known=False).used("r") == {"high": tokens}


@pytest.mark.parametrize("tokens", [10, 12, 14])
def test_a_short_deadline_is_met_by_a_rung_that_is_only_twice_as_fast(tokens):
    assert alone(tokens, 0.85 * tokens / 100, known=False, min_quality="medium").on_time("r")


def test_a_brief_stall_does_not_lower_a_request_whose_short_deadline_is_loose():
    replica = PacedReplica()
    replica.add("r", 5, 0.16, known=False)
    replica.now += 0.04
    assert replica.run().used("r") == {"high": 5}


def test_easy_text_stays_at_a_rung_that_hard_text_must_leave():
    easy, hard = (alone(400, 4.7, ease=ease) for ease in (1.5, 0.6))
    assert list(easy.used("r")) == ["high"] != list(hard.used("r"))
    assert easy.on_time("r")
    assert hard.on_time("r")


def test_a_machine_that_is_slower_than_its_profile_is_noticed_in_time():
    replica = alone(300, 4.0, PacedReplica(slowness=3))
    assert replica.on_time("r")
    assert replica.controller.forecast.step_seconds("high", 1, 0) == pytest.approx(0.03, rel=0.05)


def test_quality_comes_back_when_the_load_goes():
    replica = PacedReplica()
    replica.add("r", 400, 8.0)
    for index in range(7):
        replica.add(f"brief {index}", 20)
    replica.run()
    assert replica.rungs["r"][0] != replica.rungs["r"][-1] == "high"
    assert replica.on_time("r")


def test_a_hopeless_request_lowers_nobody_else_and_is_still_finished():
    replica = PacedReplica()
    replica.add("hopeless", 4000, 0.5)
    for index in range(4):
        replica.add(str(index), 50, 4.0)
    replica.run()
    assert list(replica.used("hopeless")) == ["instant"]
    assert "hopeless" in replica.ended
    assert all(replica.on_time(str(i)) and list(replica.used(str(i))) == ["high"] for i in range(4))


def test_less_important_work_is_paused_before_a_rung_is_lowered():
    def rungs(priority):
        replica = PacedReplica()
        for index in range(6):
            replica.add(f"batch {index}", 300, priority=priority)
        replica.step()
        replica.add("r", 100, 2.6)
        assert replica.run().on_time("r")
        return list(replica.used("r")), None in replica.rungs["batch 0"]

    assert rungs(priority=1) == (["high"], True)
    assert rungs(priority=0)[1] is False
    assert rungs(priority=0)[0] != ["high"]


def test_work_that_would_be_paused_is_no_reason_to_refuse():
    replica = PacedReplica(max_sequences=64)
    for index in range(60):
        replica.add(f"batch {index}", 300, priority=1)
    replica.step()
    replica.add("r", 80, 3.0)
    assert replica.run().on_time("r")


def test_dropped_rungs_are_never_chosen_and_do_not_open_the_way_below_a_floor():
    ladder = Ladder({rung: LADDER.paces[rung] for rung in ("high", "low")}, calibrated=True)
    assert set(alone(100, 0.8, PacedReplica(ladder)).used("r")) <= {"high", "low"}
    assert list(alone(100, 0.3, PacedReplica(ladder), min_quality="medium").used("r")) == ["high"]
    assert list(alone(100, 0.01, PacedReplica(ladder)).used("r")) == ["low"]


def test_a_burst_is_lowered_and_then_refused_so_that_those_admitted_are_on_time():
    replica = PacedReplica()
    for index in range(40):
        replica.add(str(index), 80, 2.0)
    assert 20 <= len(replica.refused) < 30
    assert all(retry > 0 for retry in replica.refused.values())
    replica.run()
    assert sum(map(replica.on_time, replica.ended)) >= len(replica.ended) - 1 >= 10


@pytest.mark.parametrize("load", [1.6, 3])
def test_a_lasting_overload_is_spent_on_answers_that_end_in_time(load):
    replica, lengths = PacedReplica(max_sequences=64), cycle([10, 30, 15, 25, 20, 30, 20, 10])
    for index in range(300):
        while replica.controller.states and replica.now < 1 + 0.2 * index / load:
            replica.step()
        replica.add(str(index), next(lengths), 2.0, known=False, min_quality="high")
    replica.run()
    met = sum(map(replica.on_time, replica.ended))
    assert met >= 0.85 * len(replica.ended)
    assert met >= 0.85 * 300 / load


def test_a_request_that_will_go_first_is_not_refused_for_the_queue_behind_it():
    replica = PacedReplica(max_sequences=2)
    for index in range(100):
        replica.add(str(index), 10, priority=5)
    replica.add("urgent", 10, 1.0)
    replica.add("last", 10, 1.0, priority=9)
    assert list(replica.refused) == ["last"]
    assert replica.run().on_time("urgent")


def test_demand_is_priced_at_full_quality_and_counts_what_was_refused():
    replica = PacedReplica()
    for index in range(40):
        replica.add(str(index), 80, 2.0)
    replica.run()
    assert replica.refused
    assert replica.controller.load()[:3] == pytest.approx((40 * 0.8 / 10, 0, 0), rel=0.02)
    replica.now += 11
    assert replica.controller.load() == (0, 0, 0, 0, 0)


def test_an_endless_stream_of_important_work_does_not_starve_the_rest():
    replica = PacedReplica(max_sequences=2)
    replica.add("humble", 10, priority=9)
    for index in range(4000):
        while len(replica.controller.states) < 6:
            replica.add(f"{index} {len(replica.controller.states)}", 10)
        replica.step()
    assert PATIENCE_SECONDS < replica.ended["humble"] < PATIENCE_SECONDS + 3


@st.composite
def requests(draw):
    best, floor = sorted(draw(st.tuples(*[st.integers(0, 3)] * 2)))
    return {
        "tokens": draw(st.integers(1, 150)),
        "seconds": draw(st.just(math.inf) | st.floats(1e-6, 20)),
        "known": draw(st.booleans()),
        "ease": draw(st.floats(0.5, 2)),
        "quality": RUNGS[best],
        "min_quality": RUNGS[floor],
        "priority": draw(st.integers(-1, 1)),
    }


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 20), requests()), min_size=1, max_size=16), st.floats(0.3, 3)
)
def test_whatever_arrives_floors_hold_nothing_flaps_and_nobody_starves(arrivals, slowness):
    replica = PacedReplica(max_sequences=4, slowness=slowness)
    for index, (steps_before, fields) in enumerate(arrivals):
        for _ in range(steps_before):
            replica.step()
        replica.add(str(index), **fields)
    replica.run()

    assert replica.ended.keys() | replica.refused.keys() == replica.states.keys()
    for name, state in replica.states.items():
        allowed = RUNGS[RUNGS.index(state.quality) : RUNGS.index(state.min_quality) + 1]
        assert set(replica.used(name)) <= set(allowed if state.deadline < math.inf else allowed[:1])
        assert name not in replica.refused or (state.deadline < math.inf and not replica.used(name))
        pauses = [len(list(run)) for rung, run in groupby(replica.rungs[name]) if rung is None]
        assert max(pauses, default=0) <= PAUSED_STEPS
        runs = [
            (RUNGS.index(rung), len(list(run)))
            for rung, run in groupby(filter(None, replica.rungs[name]))
        ]
        for (rung, steps), (following, _) in pairwise(runs):
            assert following > rung or steps >= STEPS_BEFORE_RISING
