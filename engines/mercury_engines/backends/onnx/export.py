"""Writes a model's ONNX graphs: `decoder` and `head`, and `denoiser` and `readout` if converted."""

from pathlib import Path

import torch
from torch import Tensor

from mercury_engines.backends.onnx.attention import PagedAttention, SplitAttention
from mercury_engines.backends.onnx.ops import Int8Ops, OnnxOps
from mercury_engines.backends.onnx.writer import GraphWriter, TensorStore
from mercury_engines.models.decoder import decode
from mercury_engines.models.denoiser import Block, Slot, denoise, read_out
from mercury_engines.models.model import Model
from mercury_engines.progress import Progress, silent

_ACTIVATIONS = {"fp32": torch.float32, "int8": torch.float32, "bf16": torch.bfloat16}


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
    config, dtype = model.config, _ACTIVATIONS[precision]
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

        def inputs(graph: GraphWriter, names: tuple[str, ...]) -> list[str]:
            """A matrix of hidden states, and then vectors of ids."""
            ids = [graph.input(name, torch.int64, ("tokens",)) for name in names[1:]]
            return [graph.input(names[0], dtype, rows), *ids]

        graph, ops = begin()
        hidden = decode(ops, config, graph.input("tokens", torch.int64, ("tokens",)))
        kv = (ops.concat(ops.kv), ("tokens", 2 * config.num_layers * config.kv_width))
        graph.save(folder / "decoder.onnx", {"hidden": (hidden, rows), "kv": kv}, dtype)

        graph, ops = begin()
        logits = ops.linear("head", graph.input("hidden", dtype, rows))
        graph.save(folder / "head.onnx", {"logits": (logits, ("tokens", config.vocab_size))}, dtype)

        if model.denoiser is None:
            return
        graph, ops = begin()
        state = denoise(ops, config, model.denoiser, Block(*inputs(graph, Block._fields)))
        graph.save(folder / "denoiser.onnx", {"state": (state, rows)}, dtype)

        graph, ops = begin()
        logits, correction = read_out(ops, model.denoiser, Slot(*inputs(graph, Slot._fields)))
        outputs = {
            "logits": (logits, ("tokens", model.denoiser.vocab_size + 1)),
            "correction": (correction, ("tokens", 1)),
        }
        graph.save(folder / "readout.onnx", outputs, dtype)
