"""Reads the weights of a published DFlash or DSpark drafter. All three layouts name them alike."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from mercury_engines.errors import MercuryError
from mercury_engines.models.config import DecoderConfig, DFlashConfig
from mercury_engines.models.dflash import dflash_shapes
from mercury_engines.models.dflash_config import read_dflash_config
from mercury_engines.models.sources.hub import weight_files
from mercury_engines.models.weights.checkpoint import Checkpoint, TensorFiles, stored_names

_MODULES = {
    "fc": "fc",
    "hidden_norm": "hidden_norm",
    "markov_embed": "markov_head.markov_w1",
    "markov_head": "markov_head.markov_w2",
    "confidence": "confidence_head.proj",
}
_OFFSETS = "d2t"  # What to add to a column of the head to get its token id.
# The inverse of `d2t`, and copies of the target's weights that only training reads.
_NEEDLESS = {"t2d", "verifier_norm.weight", "verifier_lm_head.weight"}


class DFlashCheckpoint(Checkpoint):
    """A drafter's weights. One that is stored but would not be read is refused, since it marks a variant."""

    def __init__(self, folder: Path, target: DecoderConfig, dummy: bool) -> None:
        config = read_dflash_config(folder, target)
        is_partial = config.vocab_size != target.vocab_size
        stored = {} if dummy else TensorFiles(weight_files(folder)).shapes
        self.config = config = replace(
            config,
            has_embedding="embed_tokens.weight" in stored,
            has_head=is_partial or "lm_head.weight" in stored,
        )
        self.shapes = dflash_shapes(config)
        self.vocabulary = torch.arange(config.vocab_size) if is_partial else None
        """`[draft_vocab]`: the token id of each column of its logits, if they are not the vocabulary."""
        identity = (folder / "config.json").read_bytes()
        if not dummy:
            self._open(
                folder, self.shapes, {name: _stored_as(config, name) for name in self.shapes}
            )
            if unread := sorted(stored.keys() - {*self._all_parts(), *_NEEDLESS, _OFFSETS}):
                raise MercuryError(
                    f"the drafter in {folder} has the tensor {unread[0]}, which DFlash and DSpark do "
                    "not; it is of a variant that is not supported"
                )
            if self.vocabulary is not None:
                if stored.get(_OFFSETS) != (config.vocab_size,):
                    raise MercuryError(f"the drafter in {folder} lacks the tensor {_OFFSETS}")
                self.vocabulary += self._files.read(_OFFSETS)
            identity += self.fingerprint().encode()
        self.identity = hashlib.sha256(identity).hexdigest()[:32]


def _stored_as(config: DFlashConfig, name: str) -> list[str]:
    module, kind = name.removeprefix("drafter.").rsplit(".", 1)
    if module in _MODULES:
        return [f"{_MODULES[module]}.{kind}"]
    layer, _, last = module.rpartition(".")
    if last in ("q", "kv"):
        return [f"{layer}.self_attn.{letter}_proj.{kind}" for letter in last]
    names = stored_names(replace(config.layers, tied_head=False), f"{module}.{kind}")
    return [part.removeprefix("model.") for part in names]
