"""Writes a model's ONNX graphs, one for each call of the back-end contract that it needs."""

from pathlib import Path

import torch
from torch import Tensor

from mercury_engines.backends.memory import DTYPES
from mercury_engines.backends.onnx.attention import PagedAttention, SplitAttention
from mercury_engines.backends.onnx.ops import Int8Ops, OnnxOps
from mercury_engines.backends.onnx.writer import GraphWriter, TensorStore
from mercury_engines.models.decoder import decode, head
from mercury_engines.models.denoiser import Block, Slot, denoise, read_out
from mercury_engines.models.gemma import Conditioning
from mercury_engines.models.model import Model
from mercury_engines.progress import Progress, silent


def export(
    model: Model,
    precision: str,
    folder: Path,
    progress: Progress = silent,
    *,
    fused_attention: bool = False,
) -> None:
    """`fused_attention` uses ONNX's Attention operator, which a GPU compiler turns into one kernel."""
    operations = Int8Ops if precision == "int8" else OnnxOps
    attention = PagedAttention if fused_attention else SplitAttention
    config, dtype = model.config, DTYPES[precision]
    rows = ("tokens", config.hidden_size)
    done: set[str] = set()

    def read(name: str) -> Tensor:
        done.add(name)
        progress(f"Building {precision} graphs", len(done), len(model.shapes))
        return model.read(name)

    with (folder / "weights.bin").open("wb") as file:
        store = TensorStore(file)

        def begin() -> tuple[GraphWriter, OnnxOps]:
            graph = GraphWriter(store)
            return graph, operations(graph, model, dtype, read, attention)

        def save(graph: GraphWriter, name: str, **outputs: tuple[str, int]) -> None:
            """Each output is a value and its width."""
            typed = {
                key: (value, dtype, ("tokens", width)) for key, (value, width) in outputs.items()
            }
            graph.save(folder / f"{name}.onnx", typed)

        def inputs(graph: GraphWriter, names: tuple[str, ...]) -> list[str]:
            """A matrix of hidden states, and then vectors of ids."""
            ids = [graph.input(name, torch.int64, ("tokens",)) for name in names[1:]]
            return [graph.input(names[0], dtype, rows), *ids]

        graph, ops = begin()
        conditioning = (
            Conditioning(*inputs(graph, Conditioning._fields)) if config.family.gemma else None
        )
        hidden = decode(ops, config, graph.input("tokens", torch.int64, ("tokens",)), conditioning)
        save(
            graph,
            "decoder",
            hidden=(hidden, config.hidden_size),
            kv=(ops.concat(ops.kv), config.cache_width),
        )

        graph, ops = begin()
        save(
            graph,
            "head",
            logits=(head(ops, config, graph.input("hidden", dtype, rows)), config.vocab_size),
        )

        if conditioning:
            graph, ops = begin()
            probabilities = graph.input("probabilities", dtype, ("tokens", config.vocab_size))
            save(
                graph,
                "embedding",
                added=(ops.expected_embedding(probabilities), config.hidden_size),
            )

        if model.denoiser:
            graph, ops = begin()
            state = denoise(ops, config, model.denoiser, Block(*inputs(graph, Block._fields)))
            save(graph, "denoiser", state=(state, config.hidden_size))

            graph, ops = begin()
            logits, correction = read_out(ops, model.denoiser, Slot(*inputs(graph, Slot._fields)))
            save(
                graph,
                "readout",
                logits=(logits, model.denoiser.vocab_size + 1),
                correction=(correction, 1),
            )
