"""From a model and prompts to a quantised folder, which appears whole or not at all."""

import gc
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mercury_engines import devices
from mercury_engines.backends.kv_cache import CPU
from mercury_engines.engine import Engine
from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json, write_json
from mercury_engines.models.model import Model
from mercury_engines.models.packed import Packed, can_hold, is_matmul, packed_bytes
from mercury_engines.models.quantised import save_weights
from mercury_engines.models.source import (
    DENOISER_WEIGHTS,
    MANIFEST,
    ModelSource,
    Quantisation,
    write_quantisation,
)
from mercury_engines.optimize import budget, fidelity, sweep
from mercury_engines.optimize.budget import Menu, Option
from mercury_engines.optimize.gradients import measure_stakes
from mercury_engines.optimize.output import appearing
from mercury_engines.optimize.samples import BATCH, Sample, answered
from mercury_engines.progress import Progress, silent
from mercury_engines.sampling import Sampling

REPORT = "report.json"
_LADDERS = {"int4": ("int4", "int8", "bf16"), "int8": ("int8", "bf16"), "fp8": ("fp8", "bf16")}
_INT4_EXTRA = 0.05  # Of its size, for the layers that four bits would hurt most.
_HELD_OUT = 4  # One prompt in so many only checks the result.
_TEMPERATURE = 0.8  # Sampled answers cover more than greedy ones.
_RISE_PER_DIVERGENCE = 3.0  # A first guess. Each try's measurement replaces it.
_AIM = 0.8  # Of the budget, since other text will differ.
_TRIES = 4
_RESIDUAL_SHARE = 0.005  # Of a size limit, kept back for low-rank residuals.
_COPIED = ("*.json", "*.jinja", "merges.txt", "LICENSE*", "NOTICE*")

Report = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class QuantTarget:
    precision: str = "int4"
    """The lowest to use. With neither limit, it is the model's."""
    max_rise: float | None = None
    """Of perplexity: 0.01 allows a ratio of 1.01."""
    max_bytes: int | None = None
    answer_tokens: int = 96


def optimize(
    model: Model,
    prompts: Sequence[Sequence[int]],
    output: Path,
    goal: QuantTarget,
    *,
    options: Mapping[str, Any] | None = None,
    finish: Callable[[Path, Report], None] = lambda folder, report: None,
    progress: Progress = silent,
) -> Report:
    """`options` are for `Engine.load`. `finish` may add files before the folder appears."""
    if model.source.quantised or model.source.dummy:
        raise MercuryError("only real weights that are not yet quantised can be optimized")
    if len(prompts) < 2:
        raise MercuryError("at least two prompts are needed: one to calibrate and one to check")
    options = {**(options or {}), "max_model_len": max(map(len, prompts)) + goal.answer_tokens}
    if model.denoiser:  # It is copied as it is, and its drafts change no answer.
        options["method"] = "autoregressive"
    job = _Job(model, goal, options, progress)
    with appearing(output) as folder:
        for path in {path for pattern in _COPIED for path in model.source.folder.glob(pattern)}:
            if path.name not in (MANIFEST, REPORT) and not path.name.endswith(".index.json"):
                shutil.copyfile(path, folder / path.name)
        source, report = job.run(prompts, folder)
        write_json(folder / REPORT, report)
        finish(folder, report)
        if conversion := model.source.conversion:
            shutil.copyfile(conversion.folder / DENOISER_WEIGHTS, folder / DENOISER_WEIGHTS)
            base = {"model": ".", "revision": None, "fingerprint": Model(source).base_fingerprint}
            write_json(folder / MANIFEST, read_json(conversion.folder / MANIFEST) | {"base": base})
        assert source.quantised is not None
        write_quantisation(folder, source.quantised)
    return report


class _Job:
    def __init__(
        self, model: Model, goal: QuantTarget, options: Mapping[str, Any], progress: Progress
    ) -> None:
        self._model, self._goal, self._options, self._progress = model, goal, options, progress
        self._device = next((gpu.device for gpu in devices.visible_gpus()), CPU)
        self._menu = _menu(model, goal.precision)
        chosen = {*self._menu, "embed"}
        rest = (name for name in model.own_names if name.removesuffix(".weight") not in chosen)
        self._fixed = _denoiser_bytes(model) + sum(model.read(name).nbytes for name in rest)
        self._least = self._fixed + sum(options[0].nbytes for options in self._menu.values())
        if goal.max_bytes is not None and goal.max_bytes < self._least:
            raise MercuryError(
                f"{goal.max_bytes / 1e6:.4g} MB is impossible: with every layer in {goal.precision}, "
                f"the weights take {self._least / 1e6:.4g} MB"
            )

    def run(self, prompts: Sequence[Sequence[int]], folder: Path) -> tuple[ModelSource, Report]:
        model, goal, device, progress = self._model, self._goal, self._device, self._progress
        samples, checks = self._samples(prompts)
        reference = fidelity.predictions(fidelity.exact_logits(model, checks, device), checks)
        if not reference.loss.isfinite().all():
            raise MercuryError(
                "the model's output is not finite even in fp32; its weights are damaged"
            )
        stakes = measure_stakes(model, samples, device, progress)
        losses = sweep.survey(model, samples, stakes, device, progress)
        menu = {
            module: [o._replace(loss=losses.get(module, {}).get(o.precision, 0.0)) for o in options]
            for module, options in self._menu.items()
        }
        most_bytes = goal.max_bytes or (math.inf if goal.max_rise else self._usual_bytes())
        most_loss = _AIM * (goal.max_rise or 0) / _RISE_PER_DIVERGENCE
        tries = []
        for _ in range(_TRIES):
            room = most_bytes * (1 - _RESIDUAL_SHARE * (goal.precision == "int4")) - self._fixed
            chosen = budget.choose(menu, room, most_loss.__ge__)
            precisions = {module: option.precision for module, option in chosen.items()}
            spare = most_bytes - self._fixed - sum(option.nbytes for option in chosen.values())
            weights = sweep.round_all(model, samples, stakes, precisions, spare, device, progress)
            save_weights(folder, weights)
            layers = _layers(menu, chosen, weights)
            nbytes = _denoiser_bytes(model) + sum(weight.nbytes for weight in weights.values())
            del weights
            source = ModelSource(folder, quantised=self._description(precisions))
            estimate = sum(option.loss for option in chosen.values())
            figures = self._measure(source, checks, reference)
            tries.append({"bytes": nbytes, "estimated_divergence": round(estimate, 5), **figures})
            rise = max(figures["perplexity_ratio_interval"] or [figures["perplexity_ratio"]]) - 1
            if goal.max_rise is None or rise <= goal.max_rise:
                return source, self._report(source, samples, tries, layers)
            most_loss = min(most_loss, estimate) * _AIM * goal.max_rise / rise
            if budget.choose(menu, room, most_loss.__ge__) == chosen:
                break
        raise MercuryError(
            f"a perplexity within {goal.max_rise:.2%} was not reached: the last try, of "
            f"{nbytes / 1e6:.4g} MB, may be {rise:.2%} above fp32's; allow more loss or more memory"
        )

    def _usual_bytes(self) -> float:
        return self._least * (1 + _INT4_EXTRA * (self._goal.precision == "int4"))

    def _samples(self, prompts: Sequence[Sequence[int]]) -> tuple[list[Sample], list[Sample]]:
        """To calibrate on, and to check with."""
        model, progress = self._model, self._progress
        engine = Engine.load(
            model, backend="torch", max_sequences=BATCH, progress=progress, **self._options
        )
        greedy = Sampling(max_new_tokens=self._goal.answer_tokens, temperature=0)
        heats = (_TEMPERATURE if number % _HELD_OUT else 0 for number in range(len(prompts)))
        samplings = [replace(greedy, temperature=heat) for heat in heats]
        samples = answered(engine, model.config, prompts, samplings, progress, "Answering prompts")
        return [s for number, s in enumerate(samples) if number % _HELD_OUT], samples[::_HELD_OUT]

    def _description(self, precisions: Mapping[str, str]) -> Quantisation:
        is_chosen = self._goal.max_rise or self._goal.max_bytes
        label = "mixed" if is_chosen else self._goal.precision
        kinds = tuple(sorted(set(precisions.values())))
        merged = self._model.source.merged
        return Quantisation(
            self._model.name,
            label,
            kinds,
            self._model.original,
            str(merged.resolve()) if merged else None,
        )

    def _measure(
        self, source: ModelSource, checks: Sequence[Sample], reference: fidelity.Predictions
    ) -> Report:
        """On the back end that would serve it here, or for fp8 in torch, which rounds as a GPU would."""
        gc.collect()
        scratch = source.folder / ".graphs"
        is_exotic = self._device.type != "cpu" or self._goal.precision == "fp8"
        options = {**self._options, "cache_dir": scratch}
        engine = Engine.load(
            source, backend="torch" if is_exotic else "auto", progress=self._progress, **options
        )
        self._progress("Checking on held-out answers", 0, 1)
        own = fidelity.predictions(fidelity.served_logits(engine, checks), checks, reference)
        self._progress("Checking on held-out answers", 1, 1)
        shutil.rmtree(scratch, ignore_errors=True)
        return {**fidelity.compare(reference, own, checks), "backend": engine.backend}

    def _report(
        self, source: ModelSource, samples: Sequence[Sample], tries: list[Report], layers: Report
    ) -> Report:
        assert source.quantised is not None
        count = self._model.count()
        return {
            "model": self._model.original.model,
            "precision": source.quantised.precision,
            **tries[-1],
            "bits_per_weight": round(8 * tries[-1]["bytes"] / count, 3),
            "bf16_bytes": 2 * count,
            "calibration_tokens": sum(len(sample.span.tokens) for sample in samples),
            "tries": tries,
            "layers": layers,
        }


def _denoiser_bytes(model: Model) -> int:
    return model.nbytes("int8", None, "denoiser.")


def _menu(model: Model, lowest: str) -> Menu:
    """The embedding goes with the head. A weight that cannot be in `lowest` starts at int8."""
    menu = {}
    for name, shape in model.shapes.items():
        if is_matmul(name, shape) and not name.startswith("denoiser."):
            ladder = _LADDERS[lowest if can_hold(lowest, name, shape) else "int8"]
            copies = 1 + (name == "head.weight" and not model.config.tied_head)
            menu[name.removesuffix(".weight")] = [
                Option(p, copies * (packed_bytes(p, shape) + 4 * (p == "fp8")), 0.0) for p in ladder
            ]
    return menu


def _layers(
    menu: Menu, chosen: Mapping[str, Option], weights: Mapping[str, torch.Tensor | Packed]
) -> Report:
    layers = {}
    for module, options in menu.items():
        down = getattr(weights.get(f"{module}.weight"), "down", None)
        layers[module] = {
            "precision": chosen[module].precision,
            "residual_rank": 0 if down is None else len(down),
            "sensitivity": {
                option.precision: float(f"{option.loss:.3g}") for option in options[:-1]
            },
        }
    return layers
