"""The tables of drafters, by the method that they draft for."""

from mercury_engines.drafters.base import Drafter, LoadedModel
from mercury_engines.drafters.denoiser import DenoiserDrafter
from mercury_engines.drafters.dflash import DFlashDrafter
from mercury_engines.drafters.draft_model import DraftModelDrafter
from mercury_engines.drafters.lookup import LookupDrafter
from mercury_engines.drafters.self_drafting import SelfDrafter

DRAFTERS: dict[str, list[type[Drafter]]] = {
    # These compete in every step, the cheapest first.
    "autoregressive": [LookupDrafter, DFlashDrafter, DraftModelDrafter],
    # The first that suits the model is used. Its drafts must depend on nothing but the sequence.
    "verify": [DenoiserDrafter, SelfDrafter],
}


def drafters_for(method: str, loaded: LoadedModel) -> list[Drafter]:
    return [drafter for kind in DRAFTERS[method] if (drafter := kind.for_model(loaded))]
