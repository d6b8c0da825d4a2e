"""The async engine's outputs: resuming, timed deliveries and stop strings."""

import asyncio

import pytest

from mercury_engines import Sampling
from mercury_engines.state.request import ResumeRecord
from mercury_serve.protocol.replica import ReplicaRequest
from mercury_serve.replica.async_engine import AsyncEngine
from mercury_serve.replica.request_state import RequestState
from mercury_serve.text.tokenizer import Tokenizer
from tests.support.scripted import START, scripted_loop, scripted_profile

SCRIPT = "héllo STOW world STOP more".encode()


def outputs_of(llama, loop, slice_seconds=0.0, **fields):
    engine = AsyncEngine(
        loop, Tokenizer(llama), scripted_profile(loop), name="w", max_requests=4, stall_seconds=60
    )
    request = ReplicaRequest(
        id="j",
        prompt=START,
        sampling=Sampling(temperature=0),
        stop=("STOP",),
        stream=True,
        **fields,
    )

    async def collect():
        return [output async for output in engine.generate(request, slice_seconds)]

    try:
        return asyncio.run(collect())
    finally:
        engine.close()


def test_a_resumed_request_sends_exactly_what_was_not_sent(llama):
    record = ResumeRecord(
        model_fingerprint="scripted",
        prompt_length=len(START),
        tokens=tuple(SCRIPT[:10]),
        seed=0,
        characters_sent=4,
    )
    rest = outputs_of(llama, scripted_loop(SCRIPT), resume=record)
    assert "héll" + "".join(output.text for output in rest) == "héllo STOW world "
    assert sum(len(output.pieces) for output in rest) == 12


def test_slices_hold_back_everything_but_the_first_text_and_the_end(llama):
    sliced = outputs_of(llama, scripted_loop(SCRIPT, drafts=0), slice_seconds=3600)
    assert len(sliced) <= 2
    assert "".join(output.text for output in sliced) == "héllo STOW world "


@pytest.mark.parametrize(
    ("fields", "num_streams", "seconds"),
    [
        ({"stream": True}, 1, 0.1),
        ({"stream": True}, 12, 0.1),
        ({"stream": True}, 24, 0.2),
        ({"stream": True}, 256, 0.25),
        ({"stream": True, "realtime": True}, 256, 0),
        ({"stream": False}, 256, 2),
    ],
)
def test_slices_lengthen_with_many_streams_up_to_a_limit(fields, num_streams, seconds):
    request = ReplicaRequest(id="j", prompt=START, sampling=Sampling(), **fields)
    assert RequestState(request, print, 0.1).delivery_interval(num_streams) == pytest.approx(
        seconds
    )


def test_a_stop_string_stops_the_engine_in_the_same_step(llama):
    loop = scripted_loop(SCRIPT, drafts=0)
    outputs_of(llama, loop)
    assert len(loop.backend.passes) == 22
