"""An optimize job: calibrates a model on prompts, and atomically writes the quantised folder."""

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
from mercury_engines.models.sources.hub import METADATA
from mercury_engines.models.sources.source import (
    DENOISER_WEIGHTS,
    MANIFEST,
    BaseReference,
    BlockConversion,
    ModelSource,
    Quantisation,
    write_manifest,
    write_quantisation,
)
from mercury_engines.models.weights.packed import (
    GROUP,
    Packed,
    can_quantise,
    is_matmul,
    packed_bytes,
)
from mercury_engines.models.weights.quantised import save_weights
from mercury_engines.optimize import budget, fidelity, sweep
from mercury_engines.optimize.budget import ModuleOptions, PrecisionOption
from mercury_engines.optimize.gradients import measure_sensitivity
from mercury_engines.optimize.output import atomic_output
from mercury_engines.optimize.samples import BATCH, Sample, generate_samples
from mercury_engines.progress import Progress, silent
from mercury_engines.sampling import Sampling

REPORT = "report.json"
_LADDERS = {"int4": ("int4", "int8", "bf16"), "int8": ("int8", "bf16"), "fp8": ("fp8", "bf16")}
_INT4_EXTRA = 0.05  # The extra share of an int4 model's size for the layers that 4 bits hurt most.
_HELD_OUT = 4  # Every fourth prompt is held out to check the result.
_TEMPERATURE = 0.8  # Sampled answers are more varied than greedy ones.
_RISE_PER_DIVERGENCE = 3.0  # A first guess at perplexity rise per unit of KL. Each try corrects it.
_BUDGET_SHARE = 0.8  # Aim for this share of the loss budget, since other text will differ.
_MAX_TRIES = 4
_SAMPLING_CACHE_BYTES = 2 * 2**30
_MIN_PROMPTS, _MAX_PROMPTS = 32, 128
# The weights times the prompts that two cores calibrate in about 25 minutes.
_CPU_WEIGHT_PROMPTS = 50 * 10**9
_RESIDUAL_SHARE = 0.005  # The share of a size limit that is reserved for low-rank residuals.
_COPIED = (*METADATA, "LICENSE*", "NOTICE*")

Report = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class QuantTarget:
    """The quality or size that an optimize job must meet."""

    precision: str = "int4"
    """The lowest precision to use. If neither limit is set, the model is quantised to this one."""
    max_rise: float | None = None
    """How far perplexity may rise: 0.01 allows 1.01 times fp32's."""
    max_bytes: int | None = None
    answer_tokens: int = 96
    group_size: int = GROUP
    """How many int4 weights share a scale."""


def default_prompt_count(model: Model, device: str = "auto") -> int:
    """A large model on a CPU gets fewer prompts, since each one costs time in proportion to its size."""
    on_gpu = device != "cpu" and devices.visible_gpus()
    affordable = _MAX_PROMPTS if on_gpu else _CPU_WEIGHT_PROMPTS // model.count()
    return min(max(affordable, _MIN_PROMPTS), _MAX_PROMPTS)


def optimize(
    model: Model,
    prompts: Sequence[Sequence[int]],
    output: Path,
    target: QuantTarget,
    *,
    options: Mapping[str, Any] | None = None,
    finish: Callable[[Path, Report], None] = lambda folder, report: None,
    progress: Progress = silent,
) -> Report:
    """Runs the job. `options` go to `Engine.load`, and `finish` may add files before `output` appears."""
    if model.source.is_quantised or model.source.dummy:
        raise MercuryError("only real weights that are not yet quantised can be optimized")
    if len(prompts) < 2:
        raise MercuryError("at least two prompts are needed: one to calibrate and one to check")
    options = {**(options or {}), "max_model_len": max(map(len, prompts)) + target.answer_tokens}
    if model.denoiser:  # The denoiser is copied unchanged, and its draft tokens change no answer.
        options["method"] = "autoregressive"
    job = _Job(model, target, options, progress)
    with atomic_output(output) as folder:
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
        if source.block_conversion:
            training = read_json(model.source.trained_files[0])["training"]
            write_manifest(source.block_conversion, training)
        assert source.quantised is not None
        write_quantisation(folder, source.quantised)
    return report


class _Job:
    def __init__(
        self, model: Model, target: QuantTarget, options: Mapping[str, Any], progress: Progress
    ) -> None:
        self._model, self._target, self._options, self._progress = model, target, options, progress
        gpus = [] if options.get("device") == "cpu" else devices.visible_gpus()
        self._device = gpus[0].device if gpus else CPU
        self._candidates = _candidates(model, target.precision)
        chosen = {f"{module}.weight" for module in (*self._candidates, "embed")}
        rest = set(model.canonical_names) - chosen
        self._fixed_bytes = _denoiser_bytes(model) + sum(model.read(name).nbytes for name in rest)
        smallest = sum(options[0].nbytes for options in self._candidates.values())
        self._min_bytes = self._fixed_bytes + smallest
        if target.max_bytes is not None and target.max_bytes < self._min_bytes:
            raise MercuryError(
                f"{target.max_bytes / 1e6:.4g} MB is impossible: with every layer in {target.precision}, "
                f"the weights take {self._min_bytes / 1e6:.4g} MB"
            )

    def run(self, prompts: Sequence[Sequence[int]], folder: Path) -> tuple[ModelSource, Report]:
        """Quantises into `folder`, and tries again with a tighter loss limit while perplexity is too high."""
        model, target, device, progress = self._model, self._target, self._device, self._progress
        samples, held_out = self._samples(prompts)
        reference = fidelity.predictions(fidelity.exact_logits(model, held_out, device), held_out)
        if not reference.loss.isfinite().all():
            raise MercuryError(
                "the model's output is not finite even in fp32; its weights are damaged"
            )
        stats = measure_sensitivity(model, samples, device, progress)
        losses = sweep.estimate_losses(model, samples, stats, device, progress)
        candidates = {
            module: [o._replace(loss=losses.get(module, {}).get(o.precision, 0.0)) for o in options]
            for module, options in self._candidates.items()
        }
        extra, residuals = (_INT4_EXTRA, _RESIDUAL_SHARE) if target.precision == "int4" else (0, 0)
        default_bytes = self._min_bytes * (1 + extra)
        max_bytes = target.max_bytes or (math.inf if target.max_rise else default_bytes)
        room = max_bytes * (1 - residuals) - self._fixed_bytes
        max_loss = _BUDGET_SHARE * (target.max_rise or 0) / _RISE_PER_DIVERGENCE
        tries = []
        for _ in range(_MAX_TRIES):
            chosen = budget.choose(candidates, room, max_loss)
            precisions = {module: option.precision for module, option in chosen.items()}
            spare = max_bytes - self._fixed_bytes - sum(option.nbytes for option in chosen.values())
            weights = sweep.round_all(
                model, samples, stats, precisions, spare, device, progress, self._target.group_size
            )
            save_weights(folder, weights)
            layers = _layer_report(candidates, chosen, weights)
            nbytes = _denoiser_bytes(model) + sum(weight.nbytes for weight in weights.values())
            del weights
            source = self._source(folder, precisions)
            estimate = sum(option.loss for option in chosen.values())
            figures = self._measure(source, held_out, reference)
            tries.append({"bytes": nbytes, "estimated_divergence": round(estimate, 5), **figures})
            rise = max(figures["perplexity_ratio_interval"] or [figures["perplexity_ratio"]]) - 1
            if target.max_rise is None or rise <= target.max_rise:
                return source, self._report(source, samples, tries, layers)
            max_loss = min(max_loss, estimate) * _BUDGET_SHARE * target.max_rise / rise
            if budget.choose(candidates, room, max_loss) == chosen:
                break
        raise MercuryError(
            f"a perplexity within {target.max_rise:.2%} was not reached: the last try, of "
            f"{nbytes / 1e6:.4g} MB, may be {rise:.2%} above fp32's; allow more loss or more memory"
        )

    def _samples(self, prompts: Sequence[Sequence[int]]) -> tuple[list[Sample], list[Sample]]:
        """Answers the prompts, and returns the calibration samples and the held-out samples."""
        model, progress = self._model, self._progress
        options = dict(self._options)
        if self._device == CPU:
            # The default KV cache would hold only a few of a large model's answers.
            context = options["max_model_len"]
            affordable = _SAMPLING_CACHE_BYTES // (4 * model.config.cache_width)
            options["kv_cache_tokens"] = max(context, min(affordable, BATCH * context))
        engine = Engine.load(
            model, backend="torch", max_sequences=BATCH, progress=progress, **options
        )
        greedy = Sampling(max_new_tokens=self._target.answer_tokens, temperature=0)
        temperatures = (_TEMPERATURE if number % _HELD_OUT else 0 for number in range(len(prompts)))
        samplings = [replace(greedy, temperature=value) for value in temperatures]
        samples = generate_samples(
            engine, model.config, prompts, samplings, progress, "Answering prompts"
        )
        return [s for number, s in enumerate(samples) if number % _HELD_OUT], samples[::_HELD_OUT]

    def _source(self, folder: Path, precisions: Mapping[str, str]) -> ModelSource:
        """The trained weights of a block conversion were quantised with the rest, so it is its own base."""
        source = ModelSource(folder, quantised=self._description(precisions))
        if (trained := self._model.source.block_conversion) is None:
            return source
        base = BaseReference(".", None, Model(source).base_fingerprint)
        merged = BlockConversion(folder, base, replace(trained.diffusion, is_merged=True))
        return replace(source, block_conversion=merged)

    def _description(self, precisions: Mapping[str, str]) -> Quantisation:
        has_budget = self._target.max_rise or self._target.max_bytes
        label = "mixed" if has_budget else self._target.precision
        kinds = tuple(sorted(set(precisions.values())))
        merged = self._model.source.merged
        adapter = str(merged.resolve()) if merged else None
        digest = self._model.merged.digest if self._model.merged else None
        name, original = self._model.source.hub_id, self._model.original
        return Quantisation(name, label, kinds, original, adapter, digest)

    def _measure(
        self, source: ModelSource, held_out: Sequence[Sample], reference: fidelity.Predictions
    ) -> Report:
        """Scores the result on the CPU back end that would serve it.

        On a GPU it uses torch instead, and for fp8 too, which torch rounds as a GPU would.
        """
        gc.collect()
        scratch = source.folder / ".graphs"
        needs_torch = self._device.type != "cpu" or self._target.precision == "fp8"
        options = {**self._options, "cache_dir": scratch, "progress": self._progress}
        engine = Engine.load(source, backend="torch" if needs_torch else "auto", **options)
        self._progress("Checking on held-out answers", 0, 1)
        own = fidelity.predictions(fidelity.served_logits(engine, held_out), held_out, reference)
        self._progress("Checking on held-out answers", 1, 1)
        shutil.rmtree(scratch, ignore_errors=True)
        return {**fidelity.compare(reference, own, held_out), "backend": engine.backend}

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


def _candidates(model: Model, lowest: str) -> ModuleOptions:
    """Lists each matmul's options. The embedding follows the head, and int8 replaces an unusable `lowest`."""
    candidates = {}
    for name, shape in model.shapes.items():
        if is_matmul(name, shape) and not name.startswith("denoiser."):
            ladder = _LADDERS[lowest if can_quantise(lowest, name, shape) else "int8"]
            copies = 2 if name == "head.weight" and not model.config.tied_head else 1
            sizes = {p: packed_bytes(p, shape) + (4 if p == "fp8" else 0) for p in ladder}
            options = [PrecisionOption(p, copies * size, 0.0) for p, size in sizes.items()]
            candidates[name.removesuffix(".weight")] = options
    return candidates


def _layer_report(
    candidates: ModuleOptions,
    chosen: Mapping[str, PrecisionOption],
    weights: Mapping[str, torch.Tensor | Packed],
) -> Report:
    layers = {}
    for module, options in candidates.items():
        down = getattr(weights.get(f"{module}.weight"), "down", None)
        layers[module] = {
            "precision": chosen[module].precision,
            "residual_rank": 0 if down is None else len(down),
            "sensitivity": {o.precision: float(f"{o.loss:.3g}") for o in options[:-1]},
        }
    return layers
