"""Writes a model's programs, one for each call of the back-end contract, and their weights."""

from pathlib import Path

from mercury_engines.backends.native.ops import NativeOps, WeightFiles
from mercury_engines.backends.native.program import Program, Value
from mercury_engines.files import write_json
from mercury_engines.models.decoder import decode, head
from mercury_engines.models.denoiser import Block, Slot, denoise, read_out
from mercury_engines.models.model import Model
from mercury_engines.progress import Progress

PROGRAMS_FILE, WEIGHTS_FILE, TABLES_FILE = "programs.json", "weights.bin", "tables.bin"


def export(model: Model, folder: Path, progress: Progress) -> None:
    config, programs = model.config, {}
    done: set[str] = set()

    def note(name: str) -> None:
        done.add(name)
        progress("Packing int8 weights", len(done), len(model.shapes))

    def inputs(program: Program, names: tuple[str, ...]) -> list[Value]:
        """A matrix of hidden states, and then vectors of ids."""
        return [program.input(names[0], config.hidden_size), *map(program.input, names[1:])]

    with (folder / WEIGHTS_FILE).open("wb") as weights, (folder / TABLES_FILE).open("wb") as tables:
        files = WeightFiles(model, weights, tables, note)

        ops = NativeOps(program := Program(), files, config.cache_width)
        hidden = decode(ops, config, program.input("tokens"), None)
        programs["decoder"] = program.finish({"hidden": hidden, "kv": ops.kv})

        ops = NativeOps(program := Program(), files)
        logits = head(ops, config, *inputs(program, ("hidden",)))
        programs["head"] = program.finish({"logits": logits})

        if model.denoiser:
            ops = NativeOps(program := Program(), files)
            state = denoise(ops, config, model.denoiser, Block(*inputs(program, Block._fields)))
            programs["denoiser"] = program.finish({"state": state})

            ops = NativeOps(program := Program(), files)
            logits, correction = read_out(ops, model.denoiser, Slot(*inputs(program, Slot._fields)))
            programs["readout"] = program.finish({"logits": logits, "correction": correction})
    write_json(folder / PROGRAMS_FILE, programs)
