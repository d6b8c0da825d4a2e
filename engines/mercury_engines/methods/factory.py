"""Builds a decoding method from its name."""

from mercury_engines.drafters.base import Drafter, LoadedModel
from mercury_engines.methods.block import BlockDiffusion
from mercury_engines.methods.indel import IndelFiller
from mercury_engines.methods.mask_filler import MaskFiller
from mercury_engines.methods.masked import MaskedDiffusion
from mercury_engines.methods.method import Method
from mercury_engines.methods.sliding.filler import SlidingFiller
from mercury_engines.methods.sliding.method import SlidingBlockDiffusion
from mercury_engines.methods.speculative import SpeculativeDecoding
from mercury_engines.methods.uniform import UniformDiffusion
from mercury_engines.methods.verify import Verify


def make_method(name: str, loaded: LoadedModel, drafter: Drafter, edits: bool = False) -> Method:
    config, mask_id = loaded.model.config, loaded.limits.mask_token_id
    if name == "autoregressive":
        return SpeculativeDecoding(drafter, mask_id)
    if name == "verify":
        return Verify(drafter, mask_id)
    if name == "uniform":
        return UniformDiffusion(loaded.backend, config)
    assert mask_id is not None
    if config.decoding.slides:
        return SlidingBlockDiffusion(
            SlidingFiller(config.decoding, mask_id, edits, loaded.limits.max_model_len)
        )
    kind = IndelFiller if config.decoding.indel_ids else MaskFiller
    filler = kind(config.decoding, mask_id, edits, loaded.limits.max_model_len)
    if name == "masked":
        return MaskedDiffusion(filler)
    return BlockDiffusion(filler, config.routing_block)
