"""The interface of an API. Its module has a `Handler`, which `apis/table.py` gives a path."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from mercury_serve.gateway.core.models import ModelFront
from mercury_serve.gateway.core.post import Post
from mercury_serve.gateway.core.reply import Reply
from mercury_serve.gateway.core.request_group import OutputReader, RequestGroup
from mercury_serve.protocol.access import Key, digest, tenant_of
from mercury_serve.protocol.body import Json
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.field_names import FieldNames, naming_fields
from mercury_serve.protocol.objectives import Objectives, objectives_of
from mercury_serve.protocol.replica import ReplicaRequest
from mercury_serve.protocol.requests import GenerationRequest, ModelRequest
from mercury_serve.text.model_text import ModelText

B = TypeVar("B", bound=ModelRequest | GenerationRequest)


class Origin(NamedTuple):
    """The fields of a `ReplicaRequest` that say whose it is and how urgent."""

    tenant: str
    cache_salt: str
    priority: int
    objectives: Objectives
    arrived: float


class Work(NamedTuple):
    """What a handler makes of its request."""

    reply: Reply
    choices: list[tuple[ReplicaRequest, OutputReader]]
    texts: Iterable[str]
    """The caller's own, for the content filter."""
    answer_tokens: int = 0
    """What to charge up front, beside the prompts."""


@dataclass(frozen=True)
class Handler(ABC, Generic[B]):
    """One parsed request. A subclass gives `body_type` and `work`, and overrides what else sets it apart."""

    body: B

    body_type: ClassVar[type[Any]]
    """The body as it is sent, for /openapi.json."""
    needs_template: ClassVar[bool] = True

    @classmethod
    def parse(cls, raw: Any) -> Self:
        return cls(cls.body_type.parse(raw))

    @classmethod
    async def receive(cls, post: Post) -> tuple[Self, int]:
        """Parses a live request. It also returns how many bytes of text that comes to."""
        return await post.read(cls.parse), len(post.data)

    @abstractmethod
    def work(self, model: ModelFront, key: Key | None, origin: Origin) -> Work:
        """Checks, templates and tokenises the body."""

    @staticmethod
    def error_body(error: ApiError) -> Json:
        return error.body()

    @staticmethod
    def read_usage(usage: Json) -> Json | None:
        """Gives a batch row's recorded usage the chats' names, if it has other names that are this API's."""
        return None

    @property
    def streams(self) -> bool:
        return False

    @property
    def has_grammar(self) -> bool:
        return False

    @property
    def answers_in_json(self) -> bool:
        return False

    @property
    def num_readings(self) -> int:
        """How many times the body's text is tokenised, at most."""
        return 1

    @property
    def field_names(self) -> FieldNames:
        return self.body.field_names

    def fewest_tokens(self, model: ModelText) -> int:
        """Returns a cheap lower bound on the prompts' tokens, by which a rate limit can refuse them unread."""
        return 0

    def with_body(self, body: B) -> Self:
        return replace(self, body=body)

    def in_job(self, rung: str, best: str, seed: int | None) -> Self:
        """Returns it as a row of a job, with that job's default rung and seed, and at no rung above `best`."""
        return self

    def group(
        self,
        model: ModelFront,
        key: Key | None,
        arrived: float,
        headers: Mapping[str, str] | None = None,
    ) -> RequestGroup:
        """Returns the work, ready to run. Call it off the event loop. `arrived` is wall-clock time.

        Only a live request has `headers`, and only it takes its key's and its model's objectives.
        """
        body, priority, tenant = self.body, self.body.priority, tenant_of(key)
        # A body may lower its key's priority, but not raise it.
        if key and key.priority is not None:
            asked = priority if "priority" in body.model_fields_set else key.priority
            priority = max(asked, key.priority)
        salt = digest(f"{tenant}/{body.cache_salt}".encode())
        defaults = () if headers is None else (key, model.settings)
        with naming_fields(names := self.field_names):
            objectives = objectives_of(body, headers or {}, *defaults)
            work = self.work(model, key, Origin(tenant, salt, priority, objectives, arrived))
        return RequestGroup(
            reply=work.reply,
            requests=[request for request, _ in work.choices],
            readers=[reader for _, reader in work.choices],
            is_refused=bool(model.content_filter and model.content_filter.refuses(work.texts)),
            stated_tokens=sum(work.reply.prompt_lengths) + work.answer_tokens,
            slots=model.settings.max_sequences,
            field_names=names,
        )
