"""The APIs that run a model. A row gives one keys, rates, deadlines, failover, metrics and batches."""

from collections.abc import Awaitable, Callable
from typing import Any

from mercury_serve.gateway.apis import chat, completions, decisions, edits, messages, responses
from mercury_serve.gateway.core.handler import Handler
from mercury_serve.gateway.core.post import Post
from mercury_serve.protocol.body import Body, Json

APIS: dict[str, type[Handler[Any]]] = {
    "/v1/chat/completions": chat.ChatHandler,
    "/v1/completions": completions.CompletionHandler,
    "/v1/fim/completions": completions.FimHandler,
    "/v1/edit/completions": edits.EditHandler,
    "/v1/responses": responses.ResponsesHandler,
    "/v1/messages": messages.MessagesHandler,
    "/v1/decisions": decisions.DecisionsHandler,
}

# The routes that only count a request's tokens. The functions' names appear in /openapi.json.
TOKEN_COUNTS: dict[str, tuple[type[Body], Callable[[Post], Awaitable[Json]]]] = {
    "/v1/messages/count_tokens": (messages.MessagesBody, messages.count_tokens),
    "/v1/responses/input_tokens": (responses.ResponsesBody, responses.count_input_tokens),
}
