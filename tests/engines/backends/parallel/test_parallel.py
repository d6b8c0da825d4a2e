"""Tensor parallelism over real processes, with gloo where GPUs would have NCCL."""

import subprocess
import sys
from contextlib import closing

import psutil
import pytest
import torch

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.backends.base import Span
from mercury_engines.backends.parallel.shard import Shard
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from tests.support.checkpoints import oracle, random_prompts, write_checkpoint
from tests.support.goldens import GOLDENS, check_generations, check_logits, load_golden
from tests.support.servers import eventually

TWO = {"tensor_parallel_size": 2, "threads": 1}
GREEDY = Sampling(max_new_tokens=12, temperature=0, seed=0, ignore_eos=True)


@pytest.mark.parametrize("family", ["sdar", "dream", "llada2_moe"])
def test_two_processes_give_the_goldens(family):
    with closing(load_golden(family, self_check=True, **TWO)) as engine:
        check_logits(engine, family)
        check_generations(engine, family)


@pytest.mark.parametrize("name", ["converted", "gemma"])
def test_a_denoiser_and_self_conditioning_are_sharded_too(request, name):
    folder = request.getfixturevalue(name)
    folder, prompts = folder[0] if name == "gemma" else folder, random_prompts([5, 20])
    prompts = [[token % 240 for token in prompt] for prompt in prompts]
    with closing(Engine.load(folder, **TWO)) as engine:
        assert engine.generate(prompts, GREEDY) == Engine.load(folder, backend="torch").generate(
            prompts, GREEDY
        )


def test_biases_an_odd_vocabulary_and_one_key_head_equal_transformers(tmp_path):
    options = {
        "attention_bias": True,
        "mlp_bias": True,
        "num_key_value_heads": 1,
        "vocab_size": 263,
    }
    folder, (prompt,) = write_checkpoint(tmp_path, "llama", **options), random_prompts([30])
    with closing(Engine.load(folder, **TWO)) as engine:
        backend = engine.loop.backend
        found = backend.head(backend.forward([Span.causal(prompt, [], 0)]).hidden)
    torch.testing.assert_close(
        found, oracle(folder)(torch.tensor([prompt])).logits[0], atol=2e-4, rtol=0
    )


def test_a_rank_assembles_only_its_share_of_the_weights(monkeypatch):
    whole, sizes, join = Model(locate(GOLDENS / "llada2_moe")), [], torch.cat
    monkeypatch.setattr(
        torch, "cat", lambda parts: sizes.append(sum(p.numel() for p in parts)) or join(parts)
    )
    shard = Shard(whole, 1, 2)
    assert all(shard.read(name).shape == shape for name, shape in shard.shapes.items())
    assert sum(sizes) == shard.count() < 0.52 * whole.count()


def test_when_a_follower_dies_the_whole_group_is_dead_and_says_so():
    before = set(psutil.Process().children())
    engine = load_golden("sdar", **TWO)
    (follower,) = set(psutil.Process().children()) - before
    assert engine.loop.backend.is_alive
    follower.kill()
    with pytest.raises(MercuryError, match="a tensor-parallel worker has stopped"):
        engine.generate([[1, 2, 3]], GREEDY)
    assert not engine.loop.backend.is_alive


def test_followers_end_when_their_leader_is_killed_outright():
    program = (
        "import sys; from mercury_engines import Engine; "
        "engine = Engine.load(sys.argv[1], tensor_parallel_size=2, mask_token_id=250); "
        "print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", program, GOLDENS / "sdar"], **pipes) as leader:
        leader.stdout.readline()
        (follower,) = leader.children()
        leader.kill()
    eventually(lambda: not follower.is_running() or follower.status() == psutil.STATUS_ZOMBIE)
