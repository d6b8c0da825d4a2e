"""Writes a model's native build: one program for each `Backend` method that it needs, and the weights."""

from pathlib import Path

from mercury_engines.backends.native.ops import NativeOps
from mercury_engines.backends.native.program import Program, Value
from mercury_engines.backends.native.weights import WeightFiles
from mercury_engines.files import write_json
from mercury_engines.models import dflash
from mercury_engines.models.decoder import decode, head
from mercury_engines.models.denoiser import Block, Slot, denoise, read_out
from mercury_engines.models.model import Model
from mercury_engines.progress import Progress, by_name

PROGRAMS_FILE, WEIGHTS_FILE, TABLES_FILE = "programs.json", "weights.bin", "tables.bin"


def export(model: Model, precision: str, folder: Path, progress: Progress, adapters: bool) -> None:
    config, programs = model.config, {}
    on_read = by_name(progress, f"Packing {precision} weights", len(model.shapes))

    def inputs(program: Program, count: int) -> list[Value]:
        """Declares hidden states `[rows, hidden]`, followed by `count - 1` id vectors `[rows]`."""
        return [program.input(config.hidden_size), *(program.input() for _ in range(count - 1))]

    with (folder / WEIGHTS_FILE).open("wb") as weights, (folder / TABLES_FILE).open("wb") as tables:
        files = WeightFiles(model, precision, weights, tables, on_read)

        tokens = (program := Program()).input()
        lora = program.input() if adapters else None
        rotation = program.input(config.cache_layers[-1].head_size) if config.dflash else None
        ops = NativeOps(program, files, config.cache_width, lora, rotation)
        hidden = decode(ops, config, tokens, None)
        programs["decoder"] = program.finish(hidden, ops.kv)

        ops = NativeOps(program := Program(), files)
        programs["head"] = program.finish(head(ops, config, program.input(config.hidden_size)))

        if model.denoiser:
            ops = NativeOps(program := Program(), files)
            block = Block(*inputs(program, len(Block._fields)))
            programs["denoiser"] = program.finish(denoise(ops, config, model.denoiser, block))

            ops = NativeOps(program := Program(), files)
            slot = Slot(*inputs(program, len(Slot._fields)))
            programs["readout"] = program.finish(*read_out(ops, model.denoiser, slot))

        if drafter := config.dflash:
            ops = NativeOps(program := Program(), files)
            states = dflash.denoise_block(ops, config, drafter, program.input())
            programs["drafter"] = program.finish(states)

            ops = NativeOps(program := Program(), files)
            logits = dflash.draft_head(ops, drafter, program.input(config.hidden_size))
            programs["draft_head"] = program.finish(logits)

            ops = NativeOps(program := Program(), files)
            outputs = dflash.sequential_heads(ops, drafter, *inputs(program, 2))
            programs["sequential_heads"] = program.finish(*outputs.values())
    write_json(folder / PROGRAMS_FILE, programs)
