"""The limits of cgroups, v1 and v2, and the KV cache that fits under them."""

import os
import re
from types import SimpleNamespace

import pytest
import torch

from mercury_engines import Engine, MercuryError, machine
from mercury_engines.backends import memory
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.devices import Gpu
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from mercury_engines.options import EngineOptions
from tests.support.goldens import GOLDENS

GB = 10**9
UNLIMITED = 9223372036854771712
V1, V2 = "4:memory:/pods/a\n1:cpu,cpuacct:/pods/a\n0::/", "0::/pods/a"
MAPPED = 10**8


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Makes this a machine of 16 cores and 64 GB, with 4 GB in use, and the given cgroup files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    psutil = SimpleNamespace(
        virtual_memory=lambda: SimpleNamespace(total=64 * GB, available=60 * GB),
        swap_memory=lambda: SimpleNamespace(free=0),
        Process=lambda: SimpleNamespace(memory_info=lambda: SimpleNamespace(shared=MAPPED)),
    )
    monkeypatch.setattr(machine, "psutil", psutil)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")

    def write(membership, files):
        (tmp_path / "membership").write_text(membership)
        for name, text in files.items():
            (tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "cgroup" / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("membership", "files", "limit", "held"),
    [
        (V2, {"pods/a/memory.max": "max"}, 64, 4),
        (
            "0::/",
            {"memory.max": 8 * GB, "memory.stat": f"anon {GB}\nfile {5 * GB}\nshmem {GB}"},
            8,
            2,
        ),
        (V2, {"pods/a/memory.max": "max", "pods/a/memory.high": 8 * GB}, 8, 0),
        (V2, {"pods/a/memory.max": "max", "pods/memory.max": 8 * GB}, 8, 0),
        # A neighbour under the outer limit leaves less than the inner limit does.
        (
            V2,
            {
                "pods/a/memory.max": 8 * GB,
                "pods/memory.max": 9 * GB,
                "pods/memory.stat": f"anon {6 * GB}",
            },
            8,
            5,
        ),
        (V1, {"memory/pods/a/memory.limit_in_bytes": UNLIMITED}, 64, 4),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": 8 * GB,
                "memory/memory.stat": f"rss 1\ntotal_rss {GB}",
            },
            8,
            1,
        ),
        (
            V1,
            {
                "memory/pods/a/memory.limit_in_bytes": UNLIMITED,
                "memory/pods/memory.limit_in_bytes": 8 * GB,
            },
            8,
            0,
        ),
        (V1, {"memory/a/memory.limit_in_bytes": 8 * GB}, 8, 0),
        (V1, {"memory/memory.stat": f"hierarchical_memory_limit {8 * GB}"}, 8, 0),
    ],
)
def test_the_tightest_limit_on_memory_counts(cgroups, membership, files, limit, held):
    cgroups(membership, files)
    assert (machine.usable_memory(), machine.used_memory()) == (limit * GB, held * GB + MAPPED)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (V2, {"pods/a/cpu.max": "max 100000"}, 16),
        (V2, {"pods/a/cpu.max": "800000 100000", "pods/cpu.max": "250000 100000"}, 2),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
        (V1, {"cpu/pods/a/cpu.cfs_quota_us": 50000, "cpu/pods/a/cpu.cfs_period_us": 100000}, 1),
    ],
)
def test_the_tightest_quota_of_cores_counts(cgroups, membership, files, cores):
    cgroups(membership, files)
    assert machine.usable_cores() == cores


@pytest.fixture
def cache_bytes(llama, cgroups):
    """Loads a model under a limit of which 1 GB is held, and returns the size of its KV cache."""

    def load(limit, **options):
        stat = f"total_rss {GB - MAPPED}"
        cgroups(V1, {"memory/memory.limit_in_bytes": int(limit), "memory/memory.stat": stat})
        engine = Engine.load(llama, backend="torch", precision="fp32", **options)
        return (
            engine.loop.backend.kv_cache.num_pages - 1
        ) * engine.loop.backend.kv_cache.page_bytes

    return load


def test_the_default_kv_cache_shrinks_to_what_is_left(cache_bytes, stranger):
    whole, tight = cache_bytes(2 * GB), cache_bytes(1.02 * GB)
    assert whole == 64 * 512 * 768
    assert 0 < tight < 0.02 * GB
    assert tight - cache_bytes(1.015 * GB) == pytest.approx(0.005 * GB, rel=0.01)
    draft_bytes = 4096 * Model(locate(stranger)).config.cache_width * 4
    with_draft = cache_bytes(1.035 * GB, draft_model=stranger)
    assert tight + 0.015 * GB - with_draft == pytest.approx(draft_bytes, rel=0.01)


def test_a_start_that_does_not_fit_is_refused_with_the_memory_that_would(cache_bytes):
    with pytest.raises(MercuryError, match=r"has 1\.0 GB; use precision int8") as refusal:
        cache_bytes(1.001 * GB)
    (advised,) = re.findall(r"give it ([\d.]+) GiB", str(refusal.value))
    assert float(advised) == 1
    assert cache_bytes(float(advised) * 2**30) > 0


def test_a_kv_cache_that_does_not_fit_is_refused_with_the_tokens_that_would(cache_bytes):
    with pytest.raises(MercuryError, match="kv_cache_tokens to") as refusal:
        cache_bytes(1.02 * GB, kv_cache_tokens=30000)
    (tokens,) = map(int, re.findall(r"kv_cache_tokens to (\d+)", str(refusal.value)))
    assert cache_bytes(1.02 * GB, kv_cache_tokens=tokens) == 768 * tokens
    assert 0 < cache_bytes(1.02 * GB) - 768 * tokens < 768 * 1024


@pytest.mark.parametrize(
    ("free", "held", "budget"), [(80, 0, 36), (44, 0, 36), (20, 0, 20), (70, 10, 26)]
)
def test_gpu_memory_utilization_is_a_share_of_the_whole_gpu(monkeypatch, free, held, budget):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: held * GB)
    gpu = Gpu(torch.device("cuda"), "H100", 90, 132, 80 * GB)
    options = EngineOptions(gpu_memory_utilization=0.45, context=4096, max_sequences=10**6)
    model, choice = Model(locate(GOLDENS / "sdar")), BackendChoice("torch", "bf16", "", (gpu,))
    tokens = memory.gpu_cache_tokens(model, choice, options, free * GB)
    others = memory.weight_bytes(model, choice) + memory.step_bytes(model, choice, options)
    assert tokens == (budget * GB - others) // memory.token_bytes(model, choice, options)
