"""One shape's whole report."""

import gc
import json
import resource
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from mercury_engines import devices
from mercury_engines.backends.kv_cache import CPU
from mercury_engines.backends.memory import float_type
from mercury_engines.backends.registry import BACKENDS
from mercury_engines.benchmark import measure
from mercury_engines.benchmark.shapes import SHAPES, ResidentDummy
from mercury_engines.engine import Engine
from mercury_engines.machine import usable_cores
from mercury_engines.models.model import Model
from mercury_engines.models.source import ModelSource
from mercury_engines.sampling import STEP_WINDOW, Sampling

Row = dict[str, Any]
Show = Callable[[Row], None]
"""Called with each figure as it is measured, so that an error or a timeout loses none."""


@dataclass(frozen=True)
class Cases:
    backend: str
    precision: str
    kernels: str
    batches: Sequence[int]
    widths: Sequence[int]
    new_tokens: Sequence[int]
    steps: Sequence[int]
    prompt_tokens: int
    sampling: Sampling
    with_peer: bool


def run(shape: str, cases: Cases, show: Show) -> Row:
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
        _ours(model, device, cases, report, show)
    gc.collect()
    torch.cuda.empty_cache()
    peer = (
        measure.load_peer(
            SHAPES[shape], float_type(report["precision"], device.type == "cuda"), device
        )
        if cases.with_peer
        else None
    )
    if peer is None:
        _note(report, show, transformers="not installed" if cases.with_peer else "not run")
        return report
    version = metadata.version("transformers")
    _note(report, show, transformers=f"{version}, greedy generate in {peer.dtype}")
    for batch, length in product(cases.batches, cases.new_tokens):
        given = measure.prompts(batch, cases.prompt_tokens, SHAPES[shape]["vocab_size"])
        measure.peer_generation(peer, given, 2)
        rate = measure.peer_generation(peer, given, length)
        for row in report["generation"]:
            if (row["batch"], row["new_tokens"]) == (batch, length):
                row.update(
                    transformers_tokens_per_s=round(rate, 1),
                    ratio=round(row["tokens_per_s"] / rate, 2),
                )
                show(row)
    return report


def _note(report: Row, show: Show, **facts: Any) -> None:
    report.update(facts)
    show(facts)


def _ours(model: Model, device: torch.device, cases: Cases, report: Row, show: Show) -> None:
    most, vocab = max(cases.batches), model.config.vocab_size
    # The first sequences take steps while the later prompts are still being read.
    context = cases.prompt_tokens + max([*cases.new_tokens, 2 * max(cases.widths) + 64 + 4 * most])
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
        kv_cache_tokens=most * (context + 512),
        max_sequences=most,
        chunk_size=max(256, cases.prompt_tokens),  # So that no sequence is far ahead of the last.
        self_check=device != CPU,
    )
    _note(
        report,
        show,
        backend=str(engine.choice),
        precision=engine.precision,
        load_seconds=round(time.perf_counter() - started, 1),
        reason=engine.reason,
    )
    report.update(steps=[], generation=[])

    def add(table: str, **row: Any) -> None:
        if graph_runner := getattr(engine.loop.backend, "graph_runner", None):
            row |= {f"graph_{name}": count for name, count in asdict(graph_runner.counts).items()}
        report[table].append(row)
        show(row)

    for batch, width in product(cases.batches, cases.widths):
        given = measure.prompts(batch, cases.prompt_tokens, vocab)
        sampling = replace(cases.sampling, block_size=width)
        seconds = measure.step_seconds(engine, given, sampling, device)
        least = measure.least_bytes(model, engine, batch, width, cases.prompt_tokens)
        share = least / seconds / (report["bandwidth_gb_per_s"] * 1e9)
        ms = round(1000 * seconds, 2)
        add("steps", batch=batch, width=width, ms=ms, bandwidth_share=round(share, 3))
    for batch, length, steps in product(cases.batches, cases.new_tokens, cases.steps):
        sampling = replace(
            cases.sampling, max_new_tokens=length, block_size=STEP_WINDOW, denoising_steps=steps
        )
        warm = replace(sampling, max_new_tokens=min(length, 3 * STEP_WINDOW))
        engine.generate(measure.prompts(batch, cases.prompt_tokens, vocab), warm)
        rate = measure.generation(
            engine, measure.prompts(batch, cases.prompt_tokens, vocab), sampling, device
        )
        case = {"batch": batch, "new_tokens": length, "steps_per_32_tokens": steps}
        add("generation", **case, tokens_per_s=round(rate, 1))
    _note(report, show, peak_memory_gb=round(_peak_bytes(device) / 1e9, 2))


def _peak_bytes(device: torch.device) -> int:
    if device == CPU:
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    free, total = torch.cuda.mem_get_info(device)
    outside_torch = total - free - torch.cuda.memory_reserved(device)  # Plans and CUDA's own.
    return torch.cuda.max_memory_reserved(device) + outside_torch
