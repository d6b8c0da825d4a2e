"""Deploys a model on a Ray cluster of two nodes with declared GPUs, and prints what it saw.

A process of its own, because Ray reads its settings from the environment when it is imported.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

from mercury_serve.config import Settings
from mercury_serve.deploy.environment import configure_private_ray
from mercury_serve.deploy.process import free_port
from mercury_serve.deploy.reaper import reaper
from tests.support.servers import Endpoint, descendants_titled, eventually


def replicas():
    return descendants_titled("mercury:Replica")


def ranks_of(leader):
    followers = (p for p in leader.children() if "watchdog" not in " ".join(p.cmdline()))
    return [leader, *followers]


def observe(model):
    import ray
    from ray import serve

    from mercury_serve.deploy.application import build_application

    server, seen = Endpoint(free_port()), {"answers": []}
    serve.start(proxy_location="HeadOnly", http_options={"port": server.port})
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes()}

    def answer():
        eventually(lambda: time.sleep(0.5) or server.chat(max_tokens=1).status_code == 200, 180)
        reply = server.chat(max_tokens=12, temperature=0).json()
        seen["answers"].append(reply["choices"][0]["message"]["content"])

    def deploy(**options):
        settings = Settings(
            model=model,
            served_model_name="tiny",
            backend="torch",
            threads=1,
            require_gpu=False,
            **options,
        )
        serve.run(build_application([settings], list(nodes.values())), name="mercury")
        answer()
        actors = [
            a for a in ray.util.list_named_actors(all_namespaces=True) if "#Replica#" in a["name"]
        ]
        places = ray.get([ray.get_actor(**actor).__ray_call__.remote(where) for actor in actors])
        return [["large" if nodes[node]["GPU"] == 2 else "small", gpus] for node, gpus in places]

    def where(actor):
        return ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"]

    def route(prompt):
        reply = server.chat(messages=[{"role": "user", "content": prompt}], max_tokens=1).json()
        cached_tokens = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["denoising"]["replica"], cached_tokens

    seen["single"] = deploy()
    time.sleep(3)  # For every replica's first report to reach the router.
    seen["routes"] = [[route(topic * 400) for _ in range(8)] for topic in "abc"]
    seen["grouped"] = deploy(tensor_parallel_size=2)
    groups = [g for g in ray.util.placement_group_table().values() if g["state"] == "CREATED"]
    seen["placement_groups"] = [
        [g["strategy"], [b["GPU"] for b in g["bundles"].values()]] for g in groups
    ]

    (leader,) = eventually(lambda: len(found := replicas()) == 1 and found)
    ranks = ranks_of(leader)
    ranks[-1].kill()
    eventually(lambda: set(replicas()) - {leader}, 180)
    answer()
    (leader,) = eventually(lambda: len(found := replicas()) == 1 and found)
    seen["ranks_before"], seen["ranks_after"] = (
        [p.pid for p in each] for each in (ranks, ranks_of(leader))
    )
    seen["survivors"] = [
        p.pid for p in ranks if p.is_running() and p.status() != psutil.STATUS_ZOMBIE
    ]
    return seen


def main():
    private = tempfile.TemporaryDirectory(prefix="mercury-", dir="/tmp", ignore_cleanup_errors=True)
    with private as folder, reaper(folder):
        configure_private_ray(Path(folder))
        # Ray would refuse to declare more than it lists.
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        import ray
        from ray.cluster_utils import Cluster

        try:
            cluster = Cluster()
            for gpus in (1, 2):
                cluster.add_node(
                    num_cpus=2,
                    num_gpus=gpus,
                    object_store_memory=80 * 2**20,
                    include_dashboard=False,
                )
            ray.init(cluster.address)
            seen = observe(sys.argv[1])
        finally:
            ray.shutdown()
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
