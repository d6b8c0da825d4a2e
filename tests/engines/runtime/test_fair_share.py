"""No tenant keeps another from starting."""

import pytest

from mercury_engines import Sampling
from mercury_engines.state.request import EngineRequest
from tests.support.scripted import START, all_pages_are_back, run_to_end, scripted_loop, tokens_of

SCRIPT = b"abcdefghij" * 10


def request(name, tenant, length=20, answer=100, **fields):
    prompt = [*name.encode(), *[46] * length][: length - len(START)] + START
    sampling = Sampling(max_new_tokens=answer, temperature=0)
    return EngineRequest(name, prompt, sampling, tenant=tenant, **fields)


@pytest.mark.parametrize(
    ("count", "length", "options"),
    [
        (12, 20, {"max_sequences": 4}),
        (12, 64, {"num_pages": 52}),
        (3, 400, {"num_pages": 105, "chunk_size": 32, "max_model_len": 416}),
    ],
    ids=["slots", "pages", "one long prompt"],
)
def test_a_tenant_that_fills_the_replica_gives_way_and_loses_nothing(count, length, options):
    answer = min(100, options.get("max_model_len", 512) - length)
    loop = scripted_loop(SCRIPT, drafts=0, **options)
    for number in range(count):
        loop.add(request(str(number), "busy", length, answer))
    updates = loop.step() + loop.step()
    loop.add(request("short", "other", answer=2))
    updates += loop.step() + loop.step()
    assert any(update.request_id == "short" and update.tokens for update in updates)
    updates += [update for each in run_to_end(loop).values() for update in each]
    for number in range(count):
        own = [update for update in updates if update.request_id == str(number)]
        assert bytes(tokens_of(own)) == SCRIPT[:answer]
    assert all_pages_are_back(loop)


@pytest.mark.parametrize(
    ("tenants", "newcomer"),
    [("aa", {"tenant": "a"}), ("aa", {"tenant": "b", "priority": 1}), ("ab", {"tenant": "c"})],
    ids=["its own tenant", "less urgent", "no tenant has more"],
)
def test_otherwise_a_request_waits_its_turn(tenants, newcomer):
    loop = scripted_loop(SCRIPT, drafts=0, max_sequences=2)
    for number, tenant in enumerate(tenants):
        loop.add(request(str(number), tenant))
    loop.step()
    loop.add(request("new", **newcomer))
    assert not any(update.request_id == "new" for _ in range(20) for update in loop.step())
    assert loop.scheduler.num_preemptions == 0
