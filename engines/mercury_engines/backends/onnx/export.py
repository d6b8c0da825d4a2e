"""Writes a model's ONNX graphs, one for each call of the back-end contract that it needs."""

from pathlib import Path

import torch

from mercury_engines.backends.memory import float_type
from mercury_engines.backends.onnx.attention import PagedAttention, SplitAttention
from mercury_engines.backends.onnx.ops import OnnxOps
from mercury_engines.backends.onnx.packed_ops import IntegerOps, PackedOps
from mercury_engines.backends.onnx.writer import GraphWriter, TensorStore
from mercury_engines.models.decoder import decode, head
from mercury_engines.models.denoiser import Block, Slot, denoise, read_out
from mercury_engines.models.gemma import Conditioning
from mercury_engines.models.model import Model
from mercury_engines.options import USUAL, Variant
from mercury_engines.progress import Progress, by_name, silent


def export(
    model: Model,
    precision: str,
    folder: Path,
    progress: Progress = silent,
    *,
    fused_attention: bool = False,
    variant: Variant = USUAL,
    dtype: torch.dtype | None = None,
) -> None:
    """`fused_attention` is for a GPU compiler: it gets ONNX's Attention operator, and Q/DQ nodes."""
    is_float = precision in ("fp32", "bf16")
    operations = OnnxOps if is_float else PackedOps if fused_attention else IntegerOps
    attention = PagedAttention if fused_attention else SplitAttention
    config, floats = model.config, dtype or float_type(precision, on_gpu=fused_attention)
    rows = ("tokens", config.hidden_size)
    note = by_name(progress, f"Building {precision} graphs", len(model.shapes))

    with (folder / "weights.bin").open("wb") as file:
        store = TensorStore(file)

        def begin() -> tuple[GraphWriter, OnnxOps]:
            graph = GraphWriter(store)
            return graph, operations(graph, model, precision, floats, note, attention, variant)

        def save(graph: GraphWriter, name: str, **outputs: tuple[str, int]) -> None:
            """Each output is a value and its width."""
            typed = {
                key: (value, floats, ("tokens", width)) for key, (value, width) in outputs.items()
            }
            graph.save(folder / f"{name}.onnx", typed)

        def inputs(graph: GraphWriter, names: tuple[str, ...]) -> list[str]:
            """A matrix of hidden states, and then vectors of ids."""
            ids = [graph.input(name, torch.int64, ("tokens",)) for name in names[1:]]
            return [graph.input(names[0], floats, rows), *ids]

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
            logits=(head(ops, config, graph.input("hidden", floats, rows)), config.vocab_size),
        )

        if conditioning:
            graph, ops = begin()
            probabilities = graph.input("probabilities", floats, ("tokens", config.vocab_size))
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
