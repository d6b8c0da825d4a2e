"""The autoscaler, and its adapter for Ray Serve."""

import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mercury_serve.control.scaling import Autoscaler, FleetSnapshot, Load, ScalingRules
from mercury_serve.deploy.policy import FullQualityPolicy

RULES = {
    "target_utilization": 0.8,
    "startup_seconds": 60,
    "scale_down_seconds": 100,
    "max_sequences": 8,
}


def follow(demands, replicas=1, backlog=0.0, **rules):
    """The targets, second by second, of a fleet whose replicas start at once."""
    autoscaler, targets = Autoscaler(ScalingRules(**RULES | rules)), []
    for now, demand in enumerate(demands):
        loads = [Load(demand / replicas, backlog / replicas, bool(demand)) for _ in range(replicas)]
        replicas = autoscaler.decide(FleetSnapshot(now, replicas, replicas, loads, bool(demand)))
        targets.append(replicas)
    return targets


def test_it_grows_at_once_shrinks_late_and_goes_to_zero():
    targets = follow([7.9] * 10 + [1.5] * 600 + [0] * 110)
    assert targets[0] == targets[109] == 10
    assert targets == sorted(targets, reverse=True)
    assert (targets[609], targets[-12], targets[-1]) == (2, 2, 0)


def test_a_spike_shorter_than_a_start_up_buys_less_than_a_lasting_rise():
    spike, lasting = (max(follow([4] * 100 + [12] * seconds + [4] * 50)) for seconds in (3, 60))
    assert spike <= 8 < 15 <= lasting


def test_it_allows_for_the_trend_and_the_backlog():
    assert follow([100 + now / 4 for now in range(400)])[-1] > 200 / 0.8
    assert follow([4.0], backlog=240) == [10]


def test_a_fleet_that_a_request_woke_is_not_put_straight_back_to_sleep():
    autoscaler = Autoscaler(ScalingRules(**RULES))
    assert autoscaler.decide(FleetSnapshot(0, 0, 0, [], 0)) == 0
    idle = [
        autoscaler.decide(FleetSnapshot(now, 1, 1, [Load(0, 0, 0)], 0)) for now in (500, 599, 601)
    ]
    assert idle == [1, 1, 0]


@given(
    st.lists(
        st.tuples(st.integers(1, 9), st.integers(0, 9), st.floats(0, 3), st.integers(0, 99)),
        max_size=30,
    )
)
def test_missing_reports_never_shrink_a_fleet_and_work_never_empties_it(moments):
    autoscaler = Autoscaler(ScalingRules(**RULES | {"scale_down_seconds": 0}))
    for now, (running, reporting, demand, requests) in enumerate(moments):
        loads = [Load(demand, 0, requests)] * min(running, reporting)
        target = autoscaler.decide(FleetSnapshot(now, running, running, loads, requests))
        assert target >= (running if reporting < running else int(demand > 0 or requests > 0))


@pytest.mark.parametrize(
    ("stamps", "value", "names", "target"),
    [
        ((999, 1999), 0.0, Load._fields, 0),
        ((1, 1001), 0.0, Load._fields, 0),  # The replica's clock is behind.
        ((5000, 5000), 0.0, Load._fields, 3),  # It is ahead, and the replica has stopped reporting.
        ((999, 1999), math.nan, Load._fields, 3),
        ((999, 1999), 0.0, ["demand"], 3),
    ],
)
def test_the_ray_policy_takes_stale_partial_or_broken_metrics_for_missing(
    stamps, value, names, target
):
    policy = FullQualityPolicy(**RULES)
    for now, stamp in zip((1000, 2000), stamps, strict=True):
        series = [SimpleNamespace(timestamp=stamp, value=value)]
        context = SimpleNamespace(
            current_time=now,
            raw_metrics={name: dict.fromkeys("abc", series) for name in names},
            running_replicas=list("abc"),
            current_num_replicas=3,
            target_num_replicas=3,
            total_num_requests=0,
        )
        decided, _ = policy(context)
    assert decided == target


@pytest.mark.parametrize(("budget", "settled"), [(None, 50), (0.97, 37), (0.9, 33)])
def test_a_quality_budget_shrinks_the_fleet_until_it_is_spent(budget, settled):
    autoscaler, replicas = Autoscaler(ScalingRules(**RULES, quality_budget=budget)), 50
    for now in range(0, 7200, 10):
        utilization = 40 / replicas
        loss = max(0.0, 0.5 * (utilization - 1.02))  # Each request's, as an overload lowers it.
        loads = [Load(utilization, 0, 1, 100 / replicas, 100 * loss / replicas)] * replicas
        replicas = autoscaler.decide(FleetSnapshot(now, replicas, replicas, loads, 1))
    assert replicas == pytest.approx(settled, abs=1)
