"""The fleet simulator, its baseline of stock Ray Serve, and `mercury simulate`."""

import json
import random
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from mercury_serve.bench.load import Burst, arrival_times
from mercury_serve.bench.simulation.fleet import Policy, simulate
from mercury_serve.bench.simulation.scenario import ASSUMED_PROFILE, Scenario
from mercury_serve.bench.simulation.stock import StockAutoscaler, StockTuning
from mercury_serve.bench.traces import Arrival
from mercury_serve.cli.main import app
from mercury_serve.control.controller import Controller
from mercury_serve.control.ladder import ASSUMED_QUALITY
from mercury_serve.control.routing import Router
from mercury_serve.control.scaling import Autoscaler, FleetSnapshot
from mercury_serve.protocol.objectives import Objectives

# A minute of calm, half a minute at three times that, and calm again.
RNG = random.Random(0)
TRACE = [
    Arrival(t, RNG.randint(50, 500), RNG.randint(50, 300))
    for t in arrival_times(400, 2, 0, Burst(3, 60, 30))
]
SCENARIO = Scenario(
    trace=TRACE,
    profile=ASSUMED_PROFILE,
    mean_gpus=4,
    objectives=Objectives(3),
    min_quality="instant",
    known_lengths=False,
    min_replicas=1,
    max_replicas=40,
    max_queue=512,
    startup_seconds=40,
    scale_down_seconds=600,
    target_utilization=0.8,
    sample_replicas=2,
    seed=0,
)
ADAPTIVE = Policy(min_quality="instant")


def test_a_request_alone_takes_what_the_profile_says():
    # This is 100 steps of 6.63 ms plus KV cache reads, and 5 ms of prefill. Arrivals wait for the
    # next tick, which is a sixteenth of the deadline.
    def on_time(seconds):
        scenario = replace(
            SCENARIO, trace=[Arrival(0, 300, 200)], mean_gpus=None, objectives=Objectives(seconds)
        )
        return simulate(scenario, Policy()).on_time

    assert (on_time(0.70), on_time(0.73)) == (0, 1)


def test_in_a_burst_quality_dips_until_the_fleet_has_grown_and_more_requests_are_on_time():
    adaptive, pinned = simulate(SCENARIO, ADAPTIVE), simulate(SCENARIO, Policy())
    assert adaptive.on_time > 0.98 > 0.9 > pinned.on_time
    assert pinned.mean_quality == pytest.approx(1)
    calm, burst, after = (
        adaptive.timeline[seconds * len(adaptive.timeline) // 150] for seconds in (50, 85, 130)
    )
    assert burst.quality < 0.97 < 0.99 < min(calm.quality, after.quality)
    assert after.gpus > 1.5 * calm.gpus
    demand = [moment.demand for moment in adaptive.timeline]
    assert sum(demand) / len(demand) == pytest.approx(4, rel=0.03)


def test_a_sample_of_replicas_predicts_the_whole_fleet():
    sampled, whole = (simulate(replace(SCENARIO, sample_replicas=n), Policy()) for n in (2, 99))
    assert sampled.on_time == pytest.approx(whole.on_time, abs=0.08)
    assert sampled.gpu_seconds == pytest.approx(whole.gpu_seconds, rel=0.1)
    assert sampled.tokens == pytest.approx(whole.tokens, rel=0.06)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Controller, "decide"), (Controller, "admit"), (Router, "rank"), (Autoscaler, "decide")],
)
def test_it_calls_the_production_code(monkeypatch, owner, name):
    def called(*_):
        raise NotImplementedError(name)

    monkeypatch.setattr(owner, name, called)
    with pytest.raises(NotImplementedError, match=name):
        simulate(SCENARIO, ADAPTIVE)


@pytest.mark.parametrize("factors", [(1, 1), (0.1, 0.3)])
def test_the_baseline_scales_as_rays_default_policy_does(monkeypatch, factors):
    from ray.serve import autoscaling_policy as ray_policy
    from ray.serve.config import AutoscalingConfig

    tuning = StockTuning(4, 6, *factors, upscale_delay_s=2, look_back_period_s=0.5)
    config = AutoscalingConfig(max_replicas=999, **asdict(tuning) | {"look_back_period_s": 30})
    theirs = ray_policy._apply_autoscaling_config(
        ray_policy.replica_queue_length_autoscaling_policy
    )
    ours, rng, state, target, seen = StockAutoscaler(tuning), random.Random(0), {}, 5, set()
    for now, requests in enumerate(
        n for _ in range(60) for n in [rng.randint(1, 90)] * rng.randint(1, 12)
    ):
        monkeypatch.setattr(ray_policy, "time", SimpleNamespace(time=lambda now=now: now))
        running = max(1, target - now % 2)
        context = SimpleNamespace(
            current_num_replicas=running,
            target_num_replicas=target,
            total_num_requests=requests,
            policy_state=state,
            config=config,
        )
        found = ours.decide(FleetSnapshot(now, running, target, [], requests))
        target, state = theirs(context)
        assert found == target
        seen.add(target)
    assert len(seen) > 5


def test_the_command_reports_every_policy_its_assumptions_and_a_plot(tmp_path):
    rows = [f"{seconds};{prompt};{answer}" for seconds, prompt, answer in TRACE[100:220]]
    (tmp_path / "t.csv").write_text("\n".join(["time;prompt tokens;output tokens", *rows]))
    flags = [
        "--trace",
        tmp_path / "t.csv",
        "--mean-gpus",
        1000,
        "--gpu-price",
        3.6,
        "--plot",
        tmp_path / "p.png",
    ]
    report = json.loads(
        CliRunner()
        .invoke(app, ["simulate", *map(str, flags), "--json"], catch_exceptions=False)
        .stdout
    )
    policies = report["policies"]
    assert list(policies) == [
        "adaptive",
        "stock",
        "fixed-high",
        "fixed-medium",
        "fixed-low",
        "fixed-instant",
    ]
    assert [policies[f"fixed-{rung}"]["mean_quality"] for rung in ASSUMED_QUALITY] == list(
        ASSUMED_QUALITY.values()
    )
    assert report["rung_quality_source"] == "assumed, not measured"
    affordable = [
        t
        for t in report["stock_trials"]
        if t["gpu_seconds"] <= 1.1 * policies["adaptive"]["gpu_seconds"]
    ]
    assert policies["stock"]["on_time"] == max(trial["on_time"] for trial in affordable)

    fastest = policies["fixed-instant"]
    tokens = report["requests"] * sum(arrival.answer_tokens for arrival in TRACE[100:220]) / 120
    assert fastest["cost_per_million_tokens"] == pytest.approx(
        1000 * fastest["gpu_seconds"] / tokens, rel=0.1
    )
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
