"""How the router weighs load, speed, cached prefixes and adapters."""

import random
from collections import Counter

import pytest

from mercury_serve.control.routing import Router, RoutingKey, RoutingStats

USUAL = RoutingStats(0, 0, 1e-3, 0.02, 0.005, 50, 8192)
SHORT = RoutingKey.of([1, 2, 3], None)


def router_of(**reports):
    router = Router(random.Random(0))
    router.keep(list(reports))
    for name, stats in reports.items():
        router.report(name, stats, 0)
    return router


def send(router, routing_key, now=0):
    chosen = router.rank(routing_key, now)[0]
    router.sent(chosen, routing_key, now)
    return chosen


def test_a_burst_between_two_reports_is_shared_by_speed():
    slow = USUAL._replace(token_seconds=0.06, token_seconds_per_request=0.015)
    router = router_of(slow=slow, fast=USUAL)
    shares = Counter(send(router, SHORT) for _ in range(200))
    assert shares["fast"] == pytest.approx(150, abs=4)
    for _ in range(shares["slow"]):
        router.ended("slow")
    assert send(router, SHORT) == "slow"


def test_other_gateways_requests_and_pending_prefill_count():
    assert send(router_of(a=USUAL._replace(requests=3), b=USUAL), SHORT) == "b"
    router = router_of(a=USUAL._replace(prefill_tokens=5000), b=USUAL._replace(requests=3))
    assert [router.rank(SHORT, now)[0] for now in (0, 6)] == ["b", "a"]


@pytest.mark.parametrize("size", [2, 200])
def test_a_cached_prefix_draws_requests_until_waiting_costs_more_than_its_prefill(size):
    router = router_of(**{str(index): USUAL for index in range(size)})
    chosen = [
        send(router, RoutingKey.of([*range(1025), turn], None), now=10 * turn) for turn in range(8)
    ]
    assert chosen[:5] == chosen[:1] * 5
    assert chosen[5] != chosen[0]


@pytest.mark.parametrize("cache_tokens", [0, 1024])
def test_a_prefix_that_the_replica_cannot_still_hold_draws_nothing(cache_tokens):
    router = router_of(
        a=USUAL._replace(cache_tokens=cache_tokens), b=USUAL._replace(token_seconds=0.019)
    )
    first, second = (RoutingKey.of([token] * 1025, None) for token in (1, 2))
    for routing_key in (first, second):
        router.sent("a", routing_key, 0)
        router.ended("a")
    assert router.rank(first, 9)[0] == "b"
    assert router.rank(second, 9)[0] == ("a" if cache_tokens else "b")


def test_a_replica_that_has_not_reported_is_taken_for_idle_and_one_that_left_is_forgotten():
    router = router_of(old=USUAL._replace(requests=5), gone=USUAL)
    router.keep(["old", "new"])
    router.ended("gone")
    assert router.rank(SHORT, 0) == ["new", "old"]


def test_a_replica_that_holds_the_adapter_is_preferred_until_it_is_busy_or_has_dropped_it():
    router, prompt = Router(), list(range(200))
    router.keep(["a", "b"])
    for replica in "ab":
        router.report(replica, RoutingStats(cache_tokens=4096, max_adapters=1), 0)
    short = RoutingKey.of([1], 100, "legal")
    router.sent("b", short, 0)
    assert router.rank(short, 9)[0] == "b"
    assert router.rank(RoutingKey.of([1], 100, "sales"), 9)[0] == "a"
    for _ in range(8):
        router.sent("b", short, 9)
    assert router.rank(short, 99)[0] == "a"
    for _ in range(9):
        router.ended("b")
    router.sent("b", RoutingKey.of([1], 100, "sales"), 99)
    assert router.rank(short, 999)[0] == "a"
    assert not set(RoutingKey.of(prompt, 1, "legal").prefixes) & set(
        RoutingKey.of(prompt, 1).prefixes
    )


def test_a_replica_that_would_meet_the_objectives_comes_before_one_that_would_finish_first():
    router = router_of(
        prefilling=USUAL._replace(prefill_tokens=600), crowded=USUAL._replace(requests=8)
    )
    assert router.rank(SHORT, 0)[0] == router.rank(SHORT._replace(tpot=0.03), 0)[0] == "prefilling"
    assert router.rank(SHORT._replace(ttft=0.3), 0)[0] == "crowded"
