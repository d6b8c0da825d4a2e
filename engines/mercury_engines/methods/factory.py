"""Builds a decoding method from its name."""

from mercury_engines.backends.base import Backend
from mercury_engines.drafters.denoiser import DenoiserDrafter
from mercury_engines.drafters.self_drafting import SelfDrafter
from mercury_engines.methods.block import BlockDiffusion
from mercury_engines.methods.indel import IndelFiller
from mercury_engines.methods.mask_filler import MaskFiller
from mercury_engines.methods.masked import MaskedDiffusion
from mercury_engines.methods.method import Method
from mercury_engines.methods.speculative import Drafter, SpeculativeDecoding
from mercury_engines.methods.uniform import UniformDiffusion
from mercury_engines.models.model import Model
from mercury_engines.state.request import Limits


def make_method(
    name: str,
    model: Model,
    backend: Backend,
    limits: Limits,
    drafter: Drafter | None = None,
    edits: bool = False,
) -> Method:
    decoding, mask_id = model.config.decoding, limits.mask_token_id
    if name == "uniform":
        return UniformDiffusion(backend, model.config)
    if name == "autoregressive":
        return SpeculativeDecoding(drafter, mask_id)
    if model.denoiser:
        return SpeculativeDecoding(DenoiserDrafter(backend, model))
    assert mask_id is not None
    if name == "verify":
        return SpeculativeDecoding(SelfDrafter(backend, decoding.block_size or 1, mask_id), mask_id)
    kind = IndelFiller if decoding.indel_ids else MaskFiller
    filler = kind(decoding, mask_id, edits, limits.max_model_len)
    return (
        MaskedDiffusion(filler)
        if name == "masked"
        else BlockDiffusion(filler, model.config.routing_block)
    )
