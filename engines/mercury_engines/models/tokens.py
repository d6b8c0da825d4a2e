"""Finds the ids that mask a position and end an answer, which configs often leave out."""

from pathlib import Path
from typing import Any

from mercury_engines.files import read_json
from mercury_engines.models.config import DecoderConfig, id_set


def read_stop_token_ids(folder: Path, config: DecoderConfig) -> frozenset[int]:
    """Chat models split them among two config files and the tokenizer."""
    texts = config.decoding.stop_texts
    added = read_added_tokens(folder) if texts else {}
    in_generation_config = id_set(_optional(folder / "generation_config.json").get("eos_token_id"))
    return (
        config.eos_token_ids
        | in_generation_config
        | {added[text] for text in texts if text in added}
    )


def has_mask(config: DecoderConfig) -> bool:
    return bool({"masked", "block"} & set(config.decoding.methods))


def read_mask_token_id(folder: Path, config: DecoderConfig) -> int | None:
    """From the config, else the tokenizer, else what the family's published checkpoints use."""
    candidates = (
        read_json(folder / "config.json").get("mask_token_id"),
        read_added_tokens(folder).get(config.decoding.mask_text or ""),
        config.decoding.mask_token_id,
    )
    return next(
        (
            found
            for found in candidates
            if isinstance(found, int) and 0 <= found < config.vocab_size
        ),
        None,
    )


def read_added_tokens(folder: Path) -> dict[str, int]:
    listed = _optional(folder / "tokenizer_config.json").get("added_tokens_decoder")
    if listed:
        return {token["content"]: int(index) for index, token in listed.items()}
    added = _optional(folder / "tokenizer.json").get("added_tokens", [])
    return _optional(folder / "added_tokens.json") | {
        token["content"]: token["id"] for token in added
    }


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
