"""Finds the ids of the mask token and the stop tokens, which configs often leave out."""

from pathlib import Path

from mercury_engines.files import read_json, read_optional_json
from mercury_engines.models.config import DecoderConfig, id_set


def read_stop_token_ids(folder: Path, config: DecoderConfig) -> frozenset[int]:
    """Collects the stop ids, which chat models spread over two config files and the tokenizer."""
    texts = config.decoding.stop_texts
    added = read_added_tokens(folder) if texts else {}
    generation = id_set(read_optional_json(folder / "generation_config.json").get("eos_token_id"))
    return config.eos_token_ids | generation | {added[text] for text in texts if text in added}


def has_mask(config: DecoderConfig) -> bool:
    return bool({"masked", "block"} & set(config.decoding.methods))


def read_mask_token_id(folder: Path, config: DecoderConfig) -> int | None:
    """Tries the config, then the tokenizer, then the id that the family's published checkpoints use."""
    candidates = (
        read_json(folder / "config.json").get("mask_token_id"),
        read_added_tokens(folder).get(config.decoding.mask_text or ""),
        config.decoding.mask_token_id,
    )
    valid = (each for each in candidates if isinstance(each, int) and 0 <= each < config.vocab_size)
    return next(valid, None)


def read_added_tokens(folder: Path) -> dict[str, int]:
    listed = read_optional_json(folder / "tokenizer_config.json").get("added_tokens_decoder")
    if listed:
        return {token["content"]: int(index) for index, token in listed.items()}
    added = read_optional_json(folder / "tokenizer.json").get("added_tokens", [])
    ids = {token["content"]: token["id"] for token in added}
    return read_optional_json(folder / "added_tokens.json") | ids
