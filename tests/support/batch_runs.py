"""`mercury batch` as a process, and a Ray cluster on which its worker, node and driver are killed.

Run as a module, it prints what it saw: Ray reads its settings from the environment when imported.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from mercury_serve.deploy.environment import configure_private_ray
from tests.support.servers import MERCURY, descendants_titled, eventually


def start_batch(*arguments):
    command = [*MERCURY, "batch", *map(str, arguments), "--served-model-name", "tiny", "--json"]
    return psutil.Popen(command, stdout=subprocess.PIPE, text=True)


def journal_of(output):
    """Each finished row's number, with the id of its answer and the worker that gave it."""
    found = []
    for segment in Path(f"{output}.mercury").glob("*/*.jsonl"):
        with suppress(FileNotFoundError):
            lines = map(json.loads, segment.read_text().splitlines())
            found += [
                (number, body["id"], body["denoising"]["replica"]) for number, (_, body) in lines
            ]
    return found


def advance(run, output, rows):
    """Wait until about so many more rows are done."""
    goal = len(journal_of(output)) + random.randint(1, rows)
    eventually(lambda: run.poll() is not None or len(journal_of(output)) >= goal, 200)
    assert run.poll() is None, "the run ended too soon"


def kill_everything_in_turn(model, source, output):
    from ray.cluster_utils import Cluster

    cluster, small = Cluster(), {"object_store_memory": 80 * 2**20, "include_dashboard": False}
    cluster.add_node(num_cpus=0, **small)
    nodes = [cluster.add_node(num_cpus=1, **small) for _ in range(2)]
    arguments = (source, output, "--model", model, "--address", cluster.address)

    def authors():
        return len({worker for _, _, worker in journal_of(output)})

    run = start_batch(*arguments)
    eventually(lambda: run.poll() is not None or authors() == 2, 200)  # The pool has grown.
    advance(run, output, 50)
    random.choice(descendants_titled("BatchActor")).kill()
    eventually(lambda: run.poll() is not None or authors() == 3, 200)  # And replaced the dead.
    advance(run, output, 50)
    cluster.remove_node(random.choice(nodes), allow_graceful=False)
    advance(run, output, 100)
    run.kill()
    eventually(lambda: not descendants_titled("BatchActor"), 120)
    before = journal_of(output)
    summary, _ = (run := start_batch(*arguments)).communicate()
    assert run.returncode == 0, run.returncode
    return {"before": before, "summary": json.loads(summary)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(
        prefix="mercury-", dir="/tmp", ignore_cleanup_errors=True
    ) as folder:
        configure_private_ray(Path(folder))
        os.environ.update(MERCURY_MAX_SEQUENCES="8", MERCURY_SELF_CHECK="false")
        try:
            print(json.dumps(kill_everything_in_turn(*sys.argv[1:])), flush=True)
        finally:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
