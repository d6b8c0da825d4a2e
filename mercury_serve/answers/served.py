"""The service's models, and their adapters."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field

from mercury_serve.config import Settings
from mercury_serve.protocol.generation import Fleet
from mercury_serve.protocol.replies import DUMMY_WARNING
from mercury_serve.text.content_filter import ContentFilter
from mercury_serve.text.model_text import ModelText


@dataclass
class Served:
    settings: Settings
    text: ModelText
    fleet: Fleet
    content_filter: ContentFilter | None = field(init=False)
    adapter: str | None = None

    def __post_init__(self) -> None:
        rules = self.settings.content_filter
        self.content_filter = ContentFilter(rules) if rules else None

    @property
    def marks(self) -> dict[str, str]:
        return {"warning": DUMMY_WARNING} if self.text.source.dummy else {}


class Models(dict[str, Served]):
    """By name. Adapters come and go, so they are only looked for."""

    def __init__(self, models: Iterable[Served]) -> None:
        super().__init__((model.settings.name, model) for model in models)

    def names(self) -> list[str]:
        adapters = (
            name for model in self.values() for name in model.settings.adapter_places.names()
        )
        return list(dict.fromkeys([*self, *adapters]))

    def find(self, name: str) -> Served | None:
        if name in self:
            return self[name]
        for model in self.values():
            if model.settings.adapter_places.find(name):
                adapted = copy.copy(model)
                adapted.adapter = name
                return adapted
        return None
