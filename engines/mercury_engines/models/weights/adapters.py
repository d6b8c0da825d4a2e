"""Reads a LoRA adapter in PEFT's format, as low-rank factors of the decoder's weights."""

import hashlib
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json
from mercury_engines.models.config import DecoderConfig, read_config
from mercury_engines.models.decoder import decoder_shapes
from mercury_engines.models.sources.adapter_paths import ADAPTER_CONFIG
from mercury_engines.models.sources.source import BaseReference, locate
from mercury_engines.models.weights.checkpoint import Checkpoint, TensorFiles, stored_names
from mercury_engines.models.weights.packed import is_matmul

ADAPTER_WEIGHTS = "adapter_model.safetensors"
# With any of these settings, an adapter computes something other than `B @ A`, though its tensors look alike.
_UNSUPPORTED = (
    "use_dora", "use_qalora", "lora_bias", "fan_in_fan_out", "layer_replication",
    "alora_invocation_tokens", "target_parameters", "arrow_config",
)  # fmt: skip
_REWRITES_THE_BASE = ("pissa", "olora", "corda", "loftq")


class Factors(NamedTuple):
    """The low-rank update `up @ down` of one weight: `down` is `[rank, inputs]`, and `up` `[outputs, rank]`."""

    down: Tensor
    up: Tensor


@dataclass(frozen=True, eq=False)
class Adapter:
    """A loaded LoRA adapter."""

    digest: str
    """A hash that changes whenever the adapter computes something different."""
    factors: Mapping[str, Factors]
    """The fp32 factors of each adapted module."""


class _Target(NamedTuple):
    """The rows that one stored projection, such as `q_proj`, fills in a fused weight of this shape."""

    module: str
    rows: slice
    shape: tuple[int, ...]


def adaptable(config: DecoderConfig) -> dict[str, tuple[int, ...]]:
    """Returns the weight shape of each module that LoRA may adapt: the layers' dense matmuls."""
    return {
        name.removesuffix(".weight"): shape
        for name, shape in decoder_shapes(config).items()
        if name.startswith("layers.") and len(shape) == 2 and is_matmul(name, shape)
    }


class AdapterFiles:
    """An adapter on disk. Opening it checks its settings and shapes against the model, and reads no tensor."""

    def __init__(self, folder: Path, config: DecoderConfig, base: BaseReference) -> None:
        settings = read_json(folder / ADAPTER_CONFIG)
        _require_plain_lora(settings)
        _require_same_base(settings.get("base_model_name_or_path"), base)
        if not (folder / ADAPTER_WEIGHTS).exists():
            raise MercuryError(f"it has no {ADAPTER_WEIGHTS}; pickled weights are never loaded")
        self._path = folder / ADAPTER_WEIGHTS
        self._shapes = TensorFiles([self._path]).shapes
        self._targets: dict[str, tuple[_Target, float]] = {}
        targets, shapes = _find_targets(config), self._shapes
        for tensor in sorted(shapes):
            stem = re.sub(r"\.lora_[AB]\.weight$", "", tensor)
            stored = stem.removeprefix("base_model.model.")
            if stored not in targets:
                raise MercuryError(
                    f"{tensor} is not a LoRA factor of one of this model's attention or MLP "
                    "projections; it is for another base, or adapts a part that cannot be"
                )
            target = targets[stored]
            down, up = (shapes.get(f"{stem}.lora_{side}.weight", ()) for side in "AB")
            outputs, rank = target.rows.stop - target.rows.start, down[0] if down else 0
            if (down, up) != ((rank, target.shape[1]), (outputs, rank)) or not rank:
                raise MercuryError(
                    f"it is for another base: its factors of {stored} are shaped {up} and {down}, "
                    f"and this model's weight {(outputs, target.shape[1])}"
                )
            self._targets[stem] = (target, _lora_scale(settings, stored, rank))
        if not self._targets:
            raise MercuryError(f"its {ADAPTER_WEIGHTS} holds no tensor")

    def read(self) -> Adapter:
        """Loads the factors. Those of fused projections, such as `qkv`, are concatenated along the rank."""
        digest, tensors = hashlib.sha256(), self._tensors()
        parts: dict[str, list[Factors]] = {}
        for stem, (target, scale) in self._targets.items():
            down, stored_up = (tensors[f"{stem}.lora_{s}.weight"].float() for s in "AB")
            up = torch.zeros(target.shape[0], len(down))
            up[target.rows] = stored_up * scale
            if not (down.sum() + up.sum()).isfinite():
                raise MercuryError(f"its factors of {target.module} are not finite")
            if not down.any():
                raise MercuryError(
                    f"its factors of {target.module} are all zero, as in an unfinished copy"
                )
            parts.setdefault(target.module, []).append(Factors(down, up))
            digest.update(target.module.encode() + down.numpy().tobytes() + up.numpy().tobytes())
        factors = {
            module: Factors(torch.cat([f.down for f in each]), torch.cat([f.up for f in each], 1))
            for module, each in parts.items()
        }
        return Adapter(digest.hexdigest()[:32], factors)

    def _tensors(self) -> dict[str, Tensor]:
        """Reads the file without mapping it, since an operator may overwrite it while the server runs."""
        with suppress(OSError, SafetensorError):
            tensors = load(self._path.read_bytes())
            if {name: tuple(each.shape) for name, each in tensors.items()} == self._shapes:
                return tensors
        raise MercuryError("its files are still being written")


def _find_targets(config: DecoderConfig) -> dict[str, _Target]:
    """Maps the checkpoint's name for each projection to its place in the decoder's weights."""
    targets = {}
    for module, shape in adaptable(config).items():
        stored = stored_names(config, f"{module}.weight")
        sizes = [shape[0] // len(stored)] * len(stored)
        if module.endswith((".qkv", ".qk")) and len(stored) > 1:
            layer = config.attention[int(module.split(".")[1])]
            sizes = [layer.query_width, *[layer.kv_width] * (len(stored) - 1)]
        for index, name in enumerate(stored):
            rows = slice(sum(sizes[:index]), sum(sizes[: index + 1]))
            targets[name.removesuffix(".weight")] = _Target(module, rows, shape)
    return targets


def _lora_scale(settings: Mapping[str, Any], stored: str, rank: int) -> float:
    try:
        patterns = (settings.get("alpha_pattern") or {}).items()
        matches = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", stored))
        alpha = float(next(matches, settings.get("lora_alpha", 8)))
    except (AttributeError, TypeError, ValueError, re.error):
        raise MercuryError("its lora_alpha or alpha_pattern is not valid") from None
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _require_plain_lora(settings: Mapping[str, Any]) -> None:
    if settings.get("peft_type") != "LORA":
        raise MercuryError(f"its peft_type is {settings.get('peft_type')!r:.40}, and not LORA")
    for name in filter(settings.get, _UNSUPPORTED):
        raise MercuryError(f"it sets {name}, which is not supported; merge it with peft instead")
    if str(settings.get("init_lora_weights")).lower().startswith(_REWRITES_THE_BASE):
        raise MercuryError("it was trained on rewritten base weights; let peft convert it to LoRA")


def _require_same_base(declared: Any, base: BaseReference) -> None:
    """Compares the weights if the declared base model is on this machine, and otherwise the hub names."""
    if not isinstance(declared, str) or declared == base.model or base.fingerprint == "dummy":
        return
    try:
        source = locate(declared, offline=True)
        is_same = base.fingerprint == (
            source.quantised.original.fingerprint
            if source.quantised
            else Checkpoint(source.folder, read_config(source.folder)).fingerprint()
        )
    except (MercuryError, OSError):
        names = [re.fullmatch(r"\w[\w.-]*/([\w.-]+)", name) for name in (declared, base.model)]
        is_same = not all(names) or len({found[1].lower() for found in names if found}) == 1
    if not is_same:
        raise MercuryError(
            f"it is for another base, {declared}; to use it anyway, "
            f"remove base_model_name_or_path from its {ADAPTER_CONFIG}"
        )
