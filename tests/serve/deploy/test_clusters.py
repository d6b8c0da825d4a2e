"""What goes wrong only on a cluster: clocks that differ, and frozen processes."""

import signal
import subprocess
import sys
import time

import pytest

from mercury_engines import Sampling
from mercury_serve.protocol.replica import BatchShare, ReplicaRequest
from tests.support.servers import eventually


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_request_keeps_its_age_and_its_time_left_on_another_clock(skew):
    sent = time.time() + skew
    times = {"arrived": sent - 5, "sent": sent, "background": BatchShare(1, sent + 100)}
    moved = ReplicaRequest(id="", prompt=[], sampling=Sampling(), **times).on_this_clock()
    assert (time.time() - moved.arrived, moved.background.due - time.time()) == pytest.approx(
        (5, 100), abs=2
    )


def test_the_watchdog_kills_a_frozen_process_and_no_other():
    script = (
        "from mercury_serve.deploy.deployments.watchdog import *; die_if_frozen(0.03); "
        "time.sleep(2); print(flush=True); time.sleep(99)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"\n"
        process.send_signal(signal.SIGSTOP)
        assert process.wait(60) == -signal.SIGKILL


def test_a_pod_exports_the_inference_gateways_gauges(serve_script):
    server, loop = serve_script([97] * 99, {"max_sequences": 1}, lite=True)
    loop.backend.seconds_per_pass = 0.2
    with server.abandonable(), server.abandonable():
        eventually(
            lambda: (
                server.metric("vllm:num_requests_waiting")
                == server.metric("vllm:num_requests_running")
                == 1
            )
        )
        assert 0 < server.metric("vllm:kv_cache_usage_perc") < 1
        assert server.metric("vllm:cache_config_info", block_size="4") == 1
        assert server.metric("vllm:lora_requests_info", max_lora="8", running_lora_adapters="") > 0
