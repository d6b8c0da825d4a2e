"""Short prompts keep a low TTFT while a long prompt is being prefilled."""

import pytest

from mercury_engines import Sampling
from mercury_engines.hooks import FullWidth
from mercury_engines.state.request import EngineRequest
from tests.support.scripted import START, all_pages_are_back, run_to_end, scripted_loop, tokens_of

ROOMY = {"num_pages": 4096, "page_size": 16, "max_model_len": 8192}


def request(name, length, **fields):
    prompt = [ord(name[0])] * (length - len(START)) + START
    return EngineRequest(name, prompt, Sampling(max_new_tokens=3, temperature=0), **fields)


def steps_to_first_token(loop, name):
    return next(
        n for n in range(1, 999) if any(u.request_id == name and u.tokens for u in loop.step())
    )


@pytest.mark.parametrize("num_long", [1, 4])
@pytest.mark.parametrize(("length", "steps"), [(20, 1), (250, 2), (380, 3)])
@pytest.mark.parametrize("fields", [{}, {"priority": -1}, {"due": -1.0}])
def test_a_short_prompt_beside_8000_tokens_is_answered_within_three_steps(
    num_long, length, steps, fields
):
    loop = scripted_loop(b"abc", **ROOMY)
    for name in "wxyz"[:num_long]:
        loop.add(request(name, 8000))
    loop.step()
    loop.add(request("short", length, **fields))
    assert steps_to_first_token(loop, "short") <= steps
    assert max(map(sum, loop.backend.passes)) <= 256 + 1


def test_a_stream_of_short_prompts_leaves_the_long_one_half_of_each_step():
    loop = scripted_loop(b"abc", **ROOMY)
    loop.add(request("long", 2000))
    for number in range(60):
        loop.add(request(chr(33 + number), 100))
    assert steps_to_first_token(loop, "long") <= 2000 / 128 + 1
    assert all(bytes(tokens_of(each)) in (b"abc", b"bc") for each in run_to_end(loop).values())
    assert all_pages_are_back(loop)


def test_a_short_prompt_of_worse_priority_gets_no_share_of_prefill():
    loop = scripted_loop(b"abc", **ROOMY)
    loop.add(request("long", 2000))
    loop.add(request("short", 20, priority=1))
    assert steps_to_first_token(loop, "short") == 8


def test_the_prefill_limit_holds_back_only_long_prompts():
    loop = scripted_loop(b"abc", **ROOMY)
    policy = FullWidth()
    policy.prefill_limit = lambda request_id: 5
    loop.add(request("long", 2000))
    loop.add(request("short", 100))
    loop.step(policy)
    assert loop.backend.passes == [[100, 5]]
