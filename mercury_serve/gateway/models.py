"""The served models and their adapters, as each caller sees them."""

import asyncio
import copy
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from mercury_serve.config import Settings
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.errors import unknown_model
from mercury_serve.protocol.replica import ReplicaClient
from mercury_serve.protocol.requests import DetokenizeRequest, TokenizeRequest
from mercury_serve.protocol.responses import DUMMY_WARNING
from mercury_serve.text.content_filter import ContentFilter
from mercury_serve.text.model_text import ModelText
from mercury_serve.text.tokenizer import too_long


@dataclass
class ServedModel:
    settings: Settings
    text: ModelText
    client: ReplicaClient
    content_filter: ContentFilter | None = field(init=False)
    adapter: str | None = None

    def __post_init__(self) -> None:
        rules = self.settings.content_filter
        self.content_filter = ContentFilter(rules) if rules else None

    @property
    def marks(self) -> dict[str, str]:
        return {"warning": DUMMY_WARNING} if self.text.source.dummy else {}


class Models(dict[str, ServedModel]):
    """By name. Adapters come and go, so they are only looked for."""

    def __init__(self, models: Iterable[ServedModel]) -> None:
        super().__init__((model.settings.name, model) for model in models)

    def names(self) -> list[str]:
        adapters = (
            name for model in self.values() for name in model.settings.adapter_paths.names()
        )
        return list(dict.fromkeys([*self, *adapters]))

    def find(self, name: str) -> ServedModel | None:
        if name in self:
            return self[name]
        for model in self.values():
            if model.settings.adapter_paths.find(name):
                adapted = copy.copy(model)
                adapted.adapter = name
                return adapted
        return None


_FEATURES = ("tools", "json_mode", "structured_outputs", "logprobs", "diffusing", "code_checks")
_SAMPLING = (
    "temperature", "top_p", "top_k", "min_p", "seed", "stop", "max_tokens", "logit_bias",
    "frequency_penalty", "presence_penalty", "repetition_penalty",
)  # fmt: skip


class Catalogue:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.models = Models(models)
        self._created = int(time.time())

    @property
    def settings(self) -> Settings:
        """For what all the models share."""
        return next(iter(self.models.values())).settings

    def visible(self, key: Key | None) -> list[str]:
        return [name for name in self.models.names() if key is None or key.may_use(name)]

    def require(self, name: str | None, key: Key | None) -> ServedModel:
        """With no name, the first. A model that a key may not use does not exist for it."""
        name = next(iter(self.visible(key)), "") if name is None else name
        if (key is None or key.may_use(name)) and (model := self.models.find(name)):
            return model
        raise unknown_model(name, self.visible(key))

    async def listing(self, key: Key | None, route: str | None) -> dict[str, Any]:
        """With `route`, only those that answer on it."""
        cards = await asyncio.gather(*(self.card(name, key) for name in self.visible(key)))
        data = [card for card in cards if route is None or route in card["supported_endpoints"]]
        return {"object": "list", "data": data}

    async def card(self, name: str, key: Key | None) -> dict[str, Any]:
        """OpenAI's fields, vLLM's and Inception's together."""
        model = self.require(name, key)
        context = model.text.limits.max_model_len
        ladders = (
            {"calibrated": s.calibrated, "rungs": s.rungs} for s in await model.client.stats()
        )
        routes = ["chat/"] * model.text.tokenizer.has_template + ["", "fim/", "edit/"]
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
            "supported_endpoints": [f"/v1/{route}completions" for route in routes],
            "supported_features": _FEATURES,
            "supported_sampling_parameters": _SAMPLING,
            "ladder": next(ladders, None),
            **model.marks,
        }

    def tokenize(self, request: TokenizeRequest, key: Key | None) -> dict[str, Any]:
        text = self.require(request.model, key).text
        if request.messages:
            ids = text.tokenizer.encode_chat(
                request.messages,
                request.tools,
                request.chat_template_kwargs,
                add_generation_prompt=request.add_generation_prompt,
                continue_final_message=request.continue_final_message,
                most_tokens=text.most_tokens,
            )
        else:
            text.tokenizer.require_within(request.prompt or "", text.most_tokens, "prompt")
            ids = text.tokenizer.encode_text(request.prompt or "", request.add_special_tokens)
        return {
            "count": len(ids),
            "max_model_len": text.limits.max_model_len,
            "tokens": ids,
            "token_strs": text.tokenizer.names(ids) if request.return_token_strs else None,
        }

    def detokenize(self, request: DetokenizeRequest, key: Key | None) -> dict[str, Any]:
        text = self.require(request.model, key).text
        if len(request.tokens) > text.most_tokens:
            raise too_long(text.most_tokens, "tokens")
        text.limits.check_ids(request.tokens, "tokens")
        return {"prompt": text.tokenizer.decode(request.tokens, with_control=True)}
