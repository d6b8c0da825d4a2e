"""Writes a model's ONNX graphs, one for each `Backend` method that it needs."""

from pathlib import Path

import torch

from mercury_engines.backends.memory import activation_dtype
from mercury_engines.backends.onnx.attention import PagedAttention, SplitAttention
from mercury_engines.backends.onnx.format import WEIGHTS_FILE
from mercury_engines.backends.onnx.ops import MakeAttention, OnnxOps
from mercury_engines.backends.onnx.packed_ops import IntegerOps, QdqOps
from mercury_engines.backends.onnx.sharded_ops import ShardedOps
from mercury_engines.backends.onnx.writer import GraphWriter, TensorStore
from mercury_engines.backends.parallel.shard import Shard
from mercury_engines.models.decoder import decode, head
from mercury_engines.models.denoiser import Block, Slot, denoise, read_out
from mercury_engines.models.gemma import Conditioning
from mercury_engines.models.model import Model
from mercury_engines.options import DEFAULT_VARIANT, Variant
from mercury_engines.progress import Progress, by_name, silent


def export(
    model: Model,
    precision: str,
    folder: Path,
    progress: Progress = silent,
    *,
    fused_attention: bool = False,
    variant: Variant = DEFAULT_VARIANT,
    dtype: torch.dtype | None = None,
    attention: MakeAttention | None = None,
) -> None:
    """Set `fused_attention` for a GPU compiler, to get ONNX's Attention operator and Q/DQ nodes.

    `attention` records attention in another way, such as our TensorRT plugin.
    """
    is_float = precision in ("fp32", "bf16")
    floating = ShardedOps if isinstance(model, Shard) else OnnxOps
    operations = floating if is_float else QdqOps if fused_attention else IntegerOps
    attention = attention or (PagedAttention if fused_attention else SplitAttention)
    config, floats = model.config, dtype or activation_dtype(precision, on_gpu=fused_attention)
    hidden_size, vocab_size = config.hidden_size, model.shapes["head.weight"][0]
    rows = ("tokens", hidden_size)
    on_read = by_name(progress, f"Building {precision} graphs", len(model.shapes))

    with (folder / WEIGHTS_FILE).open("wb") as file:
        store = TensorStore(file)

        def begin() -> tuple[GraphWriter, OnnxOps]:
            graph = GraphWriter(store)
            return graph, operations(graph, model, precision, floats, on_read, attention, variant)

        def save(graph: GraphWriter, name: str, **outputs: tuple[str, int]) -> None:
            """Saves a graph. Each output is given as a value and its width."""
            typed = {key: (x, floats, ("tokens", width)) for key, (x, width) in outputs.items()}
            graph.save(folder / f"{name}.onnx", typed)

        def inputs(graph: GraphWriter, names: tuple[str, ...]) -> list[str]:
            """Declares hidden states `[tokens, hidden]`, followed by id vectors `[tokens]`."""
            ids = [graph.input(name, torch.int64, ("tokens",)) for name in names[1:]]
            return [graph.input(names[0], floats, rows), *ids]

        graph, ops = begin()
        conditioning = None
        if config.family.gemma:
            conditioning = Conditioning(*inputs(graph, Conditioning._fields))
        hidden = decode(ops, config, graph.input("tokens", torch.int64, ("tokens",)), conditioning)
        kv = ops.concat(ops.kv)
        save(graph, "decoder", hidden=(hidden, hidden_size), kv=(kv, config.cache_width))

        graph, ops = begin()
        logits = head(ops, config, graph.input("hidden", floats, rows))
        save(graph, "head", logits=(logits, vocab_size))

        if conditioning:
            graph, ops = begin()
            probabilities = graph.input("probabilities", floats, ("tokens", vocab_size))
            save(graph, "embedding", added=(ops.expected_embedding(probabilities), hidden_size))

        if model.denoiser:
            graph, ops = begin()
            state = denoise(ops, config, model.denoiser, Block(*inputs(graph, Block._fields)))
            save(graph, "denoiser", state=(state, hidden_size))

            graph, ops = begin()
            logits, correction = read_out(ops, model.denoiser, Slot(*inputs(graph, Slot._fields)))
            columns = model.denoiser.vocab_size + 1
            save(graph, "readout", logits=(logits, columns), correction=(correction, 1))
