"""One of the service's models."""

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

    def __post_init__(self) -> None:
        rules = self.settings.content_filter
        self.content_filter = ContentFilter(rules) if rules else None

    @property
    def marks(self) -> dict[str, str]:
        return {"warning": DUMMY_WARNING} if self.text.source.dummy else {}
