"""Builds a model's tokenizer from whichever files it has."""

import json
from collections.abc import Collection
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from mercury_engines import MercuryError
from mercury_engines.files import read_json, read_text
from mercury_engines.models.tokens import read_added_tokens

# The pre-tokeniser pattern of Qwen2, which Dream's tokenizer copies.
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or (folder / "vocab.json").exists()


def read_vocabulary(folder: Path, control_ids: Collection[int]) -> Tokenizer:
    """Marks `control_ids` as special even if the files do not, so that a user's text cannot produce them."""
    path = folder / "tokenizer.json"
    try:
        from_parts = not path.exists() and (folder / "vocab.json").exists()
        tokenizer: Tokenizer = (
            _from_merges(folder) if from_parts else Tokenizer.from_str(read_text(path))
        )
        added = tokenizer.get_added_tokens_decoder()
        if all(added[token].special for token in control_ids if token in added):
            return tokenizer
        described = json.loads(tokenizer.to_str())
        for token in described.get("added_tokens", []):
            token["special"] |= token["id"] in control_ids
        return Tokenizer.from_str(json.dumps(described))
    except Exception as error:  # The library raises nothing more specific.
        raise MercuryError(f"cannot load the tokenizer {path}: {error}") from error


def stand_in_vocabulary(vocab_size: int, control_ids: Collection[int]) -> Tokenizer:
    """Makes up a tokenizer for dummy weights that have only a config: a token per byte, and filler words."""
    free = [index for index in range(vocab_size) if index not in control_ids]
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    # The words have no digits: numbers are always decoded exactly, so no rung would be faster.
    letters = str.maketrans("0123456789", "abcdefghij")
    words = (f"Ġt{index}".translate(letters) for index in free[len(symbols) :])
    vocabulary = dict(zip([*symbols, *words], free, strict=False))
    return _byte_level(models.BPE(vocabulary, []))


def _from_merges(folder: Path) -> Tokenizer:
    model = models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    tokenizer = _byte_level(model)
    tokenizer.normalizer = normalizers.NFC()
    path = folder / "tokenizer_config.json"
    listed = read_json(path).get("added_tokens_decoder", {}) if path.exists() else {}
    for text, index in sorted(read_added_tokens(folder).items(), key=lambda item: item[1]):
        is_control = listed.get(str(index), {}).get("special", text.startswith("<|"))
        tokenizer.add_tokens([AddedToken(text, special=is_control, normalized=False)])
        if tokenizer.token_to_id(text) != index:
            raise ValueError(f"the added token {text} cannot be given its id, {index}")
    return tokenizer


def _byte_level(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
