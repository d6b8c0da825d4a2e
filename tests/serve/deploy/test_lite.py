"""How `mercury serve --lite` drains and stops on a signal."""

import json
import signal

import pytest

from tests.support.servers import Endpoint, events_of, eventually, mercury_serve

ENDLESS = {"ignore_eos": True, "temperature": 1.5}


def test_sigterm_makes_the_server_unready_and_lets_a_stream_finish(converted):
    with mercury_serve(converted, "--lite") as (server, process):
        with server.stream(max_tokens=2500, **ENDLESS) as response:
            assert (connected := Endpoint(server.port)).health() == 200
            process.send_signal(signal.SIGTERM)
            eventually(lambda: server.health() == 503)
            assert server.chat().json()["error"]["code"] == "shutting_down"
            # A connection that was open may make one last request.
            assert connected.chat(max_tokens=1).status_code == 200
            assert connected.chat(max_tokens=1).status_code == 503
            assert events_of(response)[-1]["choices"][0]["finish_reason"] == "length"
        assert process.wait(60) == 0


@pytest.mark.parametrize(("number", "drain"), [(signal.SIGINT, "300"), (signal.SIGTERM, "0.1")])
def test_a_stream_that_is_cut_ends_with_an_error_event(converted, number, drain):
    with mercury_serve(converted, "--lite", MERCURY_DRAIN_SECONDS=drain) as (server, process):
        with server.stream(**ENDLESS) as response:
            process.send_signal(number)
            events = events_of(response)
        assert events[-1]["error"]["code"] == "shutting_down"
        assert '"finish_reason": "' not in json.dumps(events)
        assert process.wait(60) == 0
