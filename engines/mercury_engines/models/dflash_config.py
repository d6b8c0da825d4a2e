"""The settings of a published DFlash or DSpark drafter, from any of its three layouts of `config.json`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json
from mercury_engines.models.config import DecoderConfig, DFlashConfig, naming_faults, parse_config

_Z_LAB, _DEEPSPEC = "DFlashDraftModel", "Qwen3DSparkModel"
_SPECULATORS_DEFAULTS = {
    "dflash": {"block_size": 8},
    "dspark": {
        "block_size": 8,
        "sample_from_anchor": True,
        "markov_rank": 256,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}
# A config that gives one of these another value is of a variant with parts that are not implemented.
_REQUIRED = {
    "conv_kernel_size": None,
    "selector_rank": None,
    "markov_head_type": "vanilla",
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "quantization_config": None,
}


def read_dflash_config(folder: Path, target: DecoderConfig) -> DFlashConfig:
    """Raises if the drafter is of an unknown variant, or was made for a target of other sizes."""
    path = folder / "config.json"
    with naming_faults(path):
        sizes, raw = _standard_keys(read_json(path), target.num_layers)
        for key, value in _REQUIRED.items():
            if raw.get(key, value) != value and (
                key != "markov_head_type" or raw.get("markov_rank")
            ):
                raise ValueError(f"a drafter with {key} {raw[key]!r:.60} is not supported")
        config = DFlashConfig(
            layers=_layers(sizes, raw.get("is_causal")),
            target_states=tuple(raw["target_states"]),
            mask_token_id=int(raw["mask_token_id"]),
            block_size=int(raw["block_size"]),
            shifted=bool(raw.get("sample_from_anchor")),
            vocab_size=int(raw.get("draft_vocab_size", sizes["vocab_size"])),
            markov_rank=int(raw.get("markov_rank", 0)),
            has_confidence=bool(raw.get("enable_confidence_head")),
            confidence_reads_markov=bool(raw.get("confidence_head_with_markov")),
        )
        if config.num_drafts < 1 or not 0 <= config.mask_token_id < config.layers.vocab_size:
            raise ValueError("block_size or mask_token_id is out of range")
    expected = {
        "hidden_size": (
            raw.get("target_hidden_size", config.layers.hidden_size),
            target.hidden_size,
        ),
        "vocab_size": (config.layers.vocab_size, target.vocab_size),
        "num_target_layers": (raw.get("num_target_layers", target.num_layers), target.num_layers),
    }
    for key, (own, served) in expected.items():
        if own != served:
            raise MercuryError(
                f"{path} is a drafter for another model: its {key} is {own}, and the served model's "
                f"is {served}"
            )
    if not all(0 <= state <= target.num_layers + 1 for state in config.target_states):
        raise MercuryError(
            f"{path} is a drafter for another model: it reads a layer beyond the {target.num_layers} "
            "of the served model"
        )
    return config


def _standard_keys(
    stored: Mapping[str, Any], num_layers: int
) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """Returns the Qwen3 config of the drafter's layers, and its other keys under one set of names."""
    nested = stored.get("dflash_config") or {}
    raw = {key: value for key, value in {**stored, **nested}.items() if value is not None}
    kind = raw.get("speculators_model_type") or raw["architectures"][0]
    if kind in _SPECULATORS_DEFAULTS:
        is_causal = False if raw.get("sliding_window_non_causal") else None
        own = {"target_states": raw["aux_hidden_state_layer_ids"], "is_causal": is_causal}
        return raw["transformer_layer_config"], _SPECULATORS_DEFAULTS[kind] | raw | own
    if kind not in (_Z_LAB, _DEEPSPEC):
        raise ValueError(
            f"a drafter of type {kind!r:.60} is not supported; use DFlash or DSpark, as "
            f"{_Z_LAB}, {_DEEPSPEC} or in the speculators format"
        )
    layers = raw.get("target_layer_ids") or _spread(
        raw["num_hidden_layers"], raw["num_target_layers"]
    )
    # These layouts index transformers' `hidden_states`, whose last entry is after the final norm.
    states = [layer + 2 if layer + 1 >= num_layers else layer + 1 for layer in layers]
    defaults = {"block_size": 16, "sample_from_anchor": kind == _DEEPSPEC}
    return stored, defaults | raw | {"target_states": states}


def _spread(count: int, num_layers: int) -> list[int]:
    """Returns the layers that z-lab's drafters read if their config names none."""
    if count == 1:
        return [num_layers // 2]
    return [round(1 + index * (num_layers - 4) / (count - 1)) for index in range(count)]


def _layers(sizes: Mapping[str, Any], is_causal: bool | None) -> DecoderConfig:
    """Sliding layers are causal unless the config says otherwise, and full ones are not."""
    dense = {
        "architectures": ["Qwen3ForCausalLM"],
        "use_sliding_window": False,
        "num_experts": None,
    }
    config = parse_config({**sizes, **dense})
    window = sizes.get("sliding_window") if sizes.get("use_sliding_window", True) else None
    kinds = sizes.get("layer_types") or ["full_attention"] * config.num_layers
    attention = []
    for layer, kind in zip(config.attention, kinds, strict=True):
        slides = kind == "sliding_attention"
        attention.append(
            replace(
                layer,
                window=window if slides else None,
                window_from_query=slides,
                is_causal=slides if is_causal is None else is_causal,
            )
        )
    return replace(config, attention=tuple(attention))
