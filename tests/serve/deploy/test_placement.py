"""Replica placement and routing. Ray's GPUs are only bookkeeping, so fake ones are declared on CPU nodes."""

import json
import subprocess
import sys

import pytest

from mercury_engines import MercuryError
from mercury_serve.config import Settings
from mercury_serve.deploy.placement import place
from tests.support.servers import loopback_only

NODES = [{"CPU": 4}, {"CPU": 32, "GPU": 8}, {"CPU": 16, "GPU": 3}]


@pytest.mark.parametrize(
    ("options", "replicas", "gpus"),
    [
        ({}, (11, 11), 1),
        ({"min_replicas": 0}, (0, 11), 1),
        ({"max_replicas": 2}, (1, 2), 1),
        ({"tensor_parallel_size": 2}, (5, 5), 2),
        ({"tensor_parallel_size": 4}, (2, 2), 4),
        ({"backend": "onnxruntime"}, (1, 1), 0),
        ({"precision": "int8"}, (11, 11), 1),
        ({"device": "cpu"}, (1, 1), 0),
    ],
)
def test_every_gpu_gets_a_replica_unless_a_bound_says_otherwise(options, replicas, gpus):
    settings, resources = place(Settings(**options), NODES)
    assert (settings.min_replicas, settings.replica_limit) == replicas
    assert resources["ray_actor_options"]["num_gpus"] == gpus


def test_what_no_node_can_hold_is_refused():
    with pytest.raises(MercuryError, match="no node has more than 8"):
        place(Settings(tensor_parallel_size=16), NODES)
    with pytest.raises(MercuryError, match="the cluster has none"):
        place(Settings(backend="tensorrt"), NODES[:1])


@pytest.mark.ray
@pytest.mark.slow
def test_on_two_nodes_replicas_take_a_gpu_each_and_a_group_is_packed_and_restarts_whole(llama):
    with loopback_only():
        command = [sys.executable, "-m", "tests.support.two_nodes", llama]
        seen = json.loads(subprocess.check_output(command).splitlines()[-1])
    assert sorted(seen["single"]) == [["large", "0"], ["large", "1"], ["small", "0"]]
    # Three prompts are each sent eight times. Ideal routing uses one replica for each, and random all three.
    assert list(map(len, seen["routes"])) == [8, 8, 8]
    assert sum(len({replica for replica, _ in repeats}) for repeats in seen["routes"]) <= 6
    for repeats in seen["routes"]:
        visited = set()
        for replica, cached_tokens in repeats:
            # A prompt has over 400 tokens, and the prefix cache holds whole pages of 16.
            assert cached_tokens >= 400 if replica in visited else cached_tokens == 0, repeats
            visited.add(replica)
    assert seen["grouped"] == [["large", "0,1"]]
    assert seen["placement_groups"] == [["STRICT_PACK", [2]]]
    assert len(set(seen["answers"])) == 1
    assert len(seen["ranks_before"]) == len(seen["ranks_after"]) == 2
    assert seen["survivors"] == []


def test_several_models_leave_room_for_each_others_max_replicas():
    small, large = Settings(), Settings(max_replicas=3)
    assert (
        place(small, [{"CPU": 8}], [large])[0].threads
        == place(large, [{"CPU": 8}], [small])[0].threads
        == 2
    )
    assert place(small, NODES, [large])[0].replica_limit == 5


def test_a_replica_that_was_granted_a_gpu_and_sees_none_does_not_serve_on_the_cpu(llama):
    from mercury_serve.replica.loading import load_engine
    from mercury_serve.text.model_text import ModelText

    assert place(Settings(), NODES[:1])[0].require_gpu is None
    settings, _ = place(Settings(model=str(llama)), NODES)
    with pytest.raises(MercuryError, match="given a GPU, but torch sees none"):
        load_engine(settings, ModelText.load(settings))
