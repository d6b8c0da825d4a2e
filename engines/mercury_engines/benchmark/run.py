"""Runs every case for one model shape, first on this engine and then on transformers as a baseline."""

import gc
import json
import resource
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from importlib import metadata
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from mercury_engines import devices
from mercury_engines.backends.kv_cache import CPU
from mercury_engines.backends.memory import activation_dtype
from mercury_engines.backends.registry import BACKENDS
from mercury_engines.benchmark import measure
from mercury_engines.benchmark.shapes import SHAPES, ResidentDummy
from mercury_engines.engine import Engine
from mercury_engines.machine import usable_cores
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import ModelSource
from mercury_engines.sampling import STEP_WINDOW, Sampling

Row = dict[str, Any]
Show = Callable[[Row], None]
"""Receives each result as soon as it is measured, so that a later error or timeout does not lose it."""


class Cases(Namespace):
    """What to measure, as the command line gives it. Every combination of the listed sizes is one case."""

    backend: str
    precision: str
    kernels: str
    batch: Sequence[int]
    width: Sequence[int]
    new_tokens: Sequence[int]
    steps: Sequence[int]
    prompt_tokens: int
    no_transformers: bool


def run(shape: str, cases: Cases, sampling: Sampling, show: Show) -> Row:
    gpu = next(iter(devices.visible_gpus()), None)
    device = gpu.device if gpu and "cuda" in BACKENDS[cases.backend].devices else CPU
    report: Row = {
        "shape": shape,
        "weights": "dummy",
        "device": gpu.name if gpu and device != CPU else f"CPU, {usable_cores()} cores",
        "torch": torch.__version__,
        "prompt_tokens": cases.prompt_tokens,
        "bandwidth_gb_per_s": round(measure.bandwidth(device) / 1e9, 1),
    }
    show(report)
    with TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(SHAPES[shape]))
        source = ModelSource(Path(folder), dummy=True)
        is_resident = device != CPU and cases.backend == "torch"  # Exports are made on the host.
        model = ResidentDummy(source, device) if is_resident else Model(source)
        _time_engine(model, device, cases, sampling, report, show)
    gc.collect()
    torch.cuda.empty_cache()
    dtype = activation_dtype(report["precision"], device.type == "cuda")
    baseline = (
        None if cases.no_transformers else measure.load_baseline(SHAPES[shape], dtype, device)
    )
    if baseline is None:
        _record(report, show, transformers="not run" if cases.no_transformers else "not installed")
        return report
    version = metadata.version("transformers")
    _record(report, show, transformers=f"{version}, greedy generate in {baseline.dtype}")
    for batch, length in product(cases.batch, cases.new_tokens):
        prompts = measure.random_prompts(batch, cases.prompt_tokens, SHAPES[shape]["vocab_size"])
        measure.baseline_throughput(baseline, prompts, 2)  # Warms up.
        rate = measure.baseline_throughput(baseline, prompts, length)
        for row in report["generation"]:
            if (row["batch"], row["new_tokens"]) == (batch, length):
                row["transformers_tokens_per_s"] = round(rate, 1)
                row["ratio"] = round(row["tokens_per_s"] / rate, 2)
                show(row)
    return report


def _record(report: Row, show: Show, **facts: Any) -> None:
    report.update(facts)
    show(facts)


def _time_engine(
    model: Model, device: torch.device, cases: Cases, base: Sampling, report: Row, show: Show
) -> None:
    max_batch, vocab = max(cases.batch), model.config.vocab_size
    # Leave room for the first sequences to decode while the later ones are still in prefill.
    head_start = 2 * max(cases.width) + 64 + 4 * max_batch
    context = cases.prompt_tokens + max([*cases.new_tokens, head_start])
    if device != CPU:
        torch.cuda.reset_peak_memory_stats(device)
    started = time.perf_counter()
    engine = Engine.load(
        model,
        backend=cases.backend,
        precision=cases.precision,
        kernels=cases.kernels,
        method="block",
        max_model_len=context,
        kv_cache_tokens=max_batch * (context + 512),
        max_sequences=max_batch,
        chunk_size=max(256, cases.prompt_tokens),  # Keeps the sequences close together.
        self_check=device != CPU,
    )
    load_seconds = round(time.perf_counter() - started, 1)
    choice = {"backend": str(engine.choice), "precision": engine.precision}
    _record(report, show, **choice, load_seconds=load_seconds, reason=engine.reason)
    report.update(steps=[], generation=[])

    def add(table: str, **row: Any) -> None:
        if graph_runner := getattr(engine.loop.backend, "graph_runner", None):
            row |= {f"graph_{name}": count for name, count in asdict(graph_runner.counts).items()}
        report[table].append(row)
        show(row)

    for batch, width in product(cases.batch, cases.width):
        prompts = measure.random_prompts(batch, cases.prompt_tokens, vocab)
        sampling = replace(base, block_size=width)
        seconds = measure.step_seconds(engine, prompts, sampling, device)
        min_bytes = measure.min_step_bytes(model, engine, batch, width, cases.prompt_tokens)
        share = min_bytes / seconds / (report["bandwidth_gb_per_s"] * 1e9)
        ms = round(1000 * seconds, 2)
        add("steps", batch=batch, width=width, ms=ms, bandwidth_share=round(share, 3))
    for batch, length, steps in product(cases.batch, cases.new_tokens, cases.steps):
        sampling = replace(
            base, max_new_tokens=length, block_size=STEP_WINDOW, denoising_steps=steps
        )
        warm = replace(sampling, max_new_tokens=min(length, 3 * STEP_WINDOW))
        engine.generate(measure.random_prompts(batch, cases.prompt_tokens, vocab), warm)
        prompts = measure.random_prompts(batch, cases.prompt_tokens, vocab)
        rate = measure.throughput(engine, prompts, sampling, device)
        case = {"batch": batch, "new_tokens": length, "steps_per_32_tokens": steps}
        add("generation", **case, tokens_per_s=round(rate, 1))
    _record(report, show, peak_memory_gb=round(_peak_bytes(device) / 1e9, 2))


def _peak_bytes(device: torch.device) -> int:
    if device == CPU:
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    free, total = torch.cuda.mem_get_info(device)
    outside_torch = total - free - torch.cuda.memory_reserved(device)  # TensorRT and CUDA itself.
    return torch.cuda.max_memory_reserved(device) + outside_torch
