"""The served models and their LoRA adapters, and which of them each key may see."""

import asyncio
import copy
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from mercury_serve.config import Settings
from mercury_serve.gateway.core.seeds import Seeds
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.errors import unknown_model
from mercury_serve.protocol.replica import ReplicaClient
from mercury_serve.protocol.requests import DetokenizeRequest, TokenizeRequest
from mercury_serve.text.model_text import ModelText
from mercury_serve.text.terms.content_filter import ContentFilter
from mercury_serve.text.tokenizer import too_long

DUMMY_WARNING = "the weights are random (load_format is dummy), so answers mean nothing"


@dataclass
class ModelFront:
    """All of a model that turning a body into replica requests takes. It needs no replica."""

    settings: Settings
    text: ModelText
    _: KW_ONLY
    content_filter: ContentFilter | None = field(init=False)
    adapter: str | None = None
    seeds: Seeds = field(default_factory=Seeds)

    def __post_init__(self) -> None:
        rules = self.settings.content_filter
        self.content_filter = ContentFilter(rules) if rules else None

    @property
    def name(self) -> str:
        """The name in replies and metrics, whichever alias a request has used."""
        return self.adapter or self.settings.name

    def is_open_to(self, key: Key | None) -> bool:
        names = (self.adapter,) if self.adapter else self.settings.names
        return key is None or any(map(key.may_use, names))

    @property
    def extra_fields(self) -> dict[str, Any]:
        return {"warning": DUMMY_WARNING} if self.text.source.dummy else {}

    def named(self, name: str) -> Self | None:
        """Returns the model if `name` is one of its own, or else its adapter of that name."""
        if name in self.settings.names:
            return self
        if not self.settings.adapter_paths.find(name):
            return None
        adapted = copy.copy(self)
        adapted.adapter = name
        return adapted


@dataclass
class ServedModel(ModelFront):
    client: ReplicaClient


class Models(dict[str, ServedModel]):
    """The served models by name. Adapters come and go on disk, so they are looked up on each use."""

    def __init__(self, models: Iterable[ServedModel]) -> None:
        super().__init__((model.settings.name, model) for model in models)

    def names(self) -> list[str]:
        adapters = (name for each in self.values() for name in each.settings.adapter_paths.names())
        aliases = (name for each in self.values() for name in each.settings.served_model_aliases)
        return list(dict.fromkeys([*self, *aliases, *adapters]))

    def find(self, name: str) -> ServedModel | None:
        if name in self:
            return self[name]
        return next(filter(None, (model.named(name) for model in self.values())), None)


_FEATURES = ("tools", "json_mode", "structured_outputs", "logprobs", "diffusing", "code_checks")
_SAMPLING = (
    "temperature", "top_p", "top_k", "min_p", "seed", "stop", "max_tokens", "logit_bias",
    "frequency_penalty", "presence_penalty", "repetition_penalty",
)  # fmt: skip


class Catalogue:
    """Looks up models for a caller, and answers `/v1/models`, `/tokenize` and `/detokenize`."""

    def __init__(self, models: Sequence[ServedModel], routes: Mapping[str, bool]) -> None:
        """`routes` says of each API's path whether it needs a chat template."""
        self.models, self._routes = Models(models), routes
        self._created = int(time.time())

    @property
    def settings(self) -> Settings:
        """The first model's settings, for reading those that apply to the whole service."""
        return next(iter(self.models.values())).settings

    def visible(self, key: Key | None) -> list[str]:
        found = ((name, self.models.find(name)) for name in self.models.names())
        return [name for name, model in found if model and model.is_open_to(key)]

    def require(self, name: str | None, key: Key | None) -> ServedModel:
        """Returns the named model, or the first for None. One that the key may not use gets the usual 404."""
        name = next(iter(self.visible(key)), "") if name is None else name
        if (model := self.models.find(name)) and model.is_open_to(key):
            return model
        raise unknown_model(name, self.visible(key))

    async def listing(self, key: Key | None, route: str | None) -> dict[str, Any]:
        """Lists the models that the key may use, and with `route` only those that support that route."""
        cards = await asyncio.gather(*(self.card(name, key) for name in self.visible(key)))
        data = [card for card in cards if route is None or route in card["supported_endpoints"]]
        return {"object": "list", "data": data}

    async def card(self, name: str, key: Key | None) -> dict[str, Any]:
        """Describes one model, with OpenAI's, vLLM's and Inception's fields together."""
        model = self.require(name, key)
        context = model.text.limits.max_model_len
        replicas = await model.client.stats()
        ladders = ({"calibrated": stats.calibrated, "rungs": stats.rungs} for stats in replicas)
        has_template = model.text.tokenizer.has_template
        routes = [path for path, needs in self._routes.items() if has_template or not needs]
        return {
            "id": name,
            "object": "model",
            "name": name,
            "created": self._created,
            "owned_by": "mercury-serve",
            "parent": model.settings.name if model.adapter else None,
            "max_model_len": context,
            "context_length": context,
            "max_output_length": min(context - 1, model.settings.max_output_tokens or context),
            "input_modalities": ["text"],
            "output_modalities": ["text"],
            "pricing": {"prompt": "0", "completion": "0"},
            "supported_endpoints": routes,
            "supported_features": _FEATURES,
            "supported_sampling_parameters": _SAMPLING,
            "ladder": next(ladders, None),
            **model.extra_fields,
        }

    def tokenize(self, raw: Any, key: Key | None) -> dict[str, Any]:
        body = TokenizeRequest.parse(raw)
        text = self.require(body.model, key).text
        if body.messages:
            ids = text.tokenizer.encode_chat(
                body.messages,
                body.tools,
                {**text.template_defaults, **body.chat_template_kwargs},
                add_generation_prompt=body.add_generation_prompt,
                continue_final_message=body.continue_final_message,
                max_text_tokens=text.max_text_tokens,
            )
        else:
            text.tokenizer.require_within(body.prompt or "", text.max_text_tokens, "prompt")
            ids = text.tokenizer.encode_text(body.prompt or "", body.add_special_tokens)
        return {
            "count": len(ids),
            "max_model_len": text.limits.max_model_len,
            "tokens": ids,
            "token_strs": text.tokenizer.names(ids) if body.return_token_strs else None,
        }

    def detokenize(self, raw: Any, key: Key | None) -> dict[str, Any]:
        body = DetokenizeRequest.parse(raw)
        text = self.require(body.model, key).text
        if len(body.tokens) > text.max_text_tokens:
            raise too_long(text.max_text_tokens, "tokens")
        text.limits.check_ids(body.tokens, "tokens")
        return {"prompt": text.tokenizer.decode(body.tokens, with_control=True)}
