"""The routes that run a model, and the body of each. Batch rows may name any of them."""

from mercury_serve.protocol.decisions import DecisionsBody
from mercury_serve.protocol.messages_api import MessagesBody
from mercury_serve.protocol.requests import (
    ChatRequest,
    CompletionRequest,
    EditRequest,
    FimRequest,
    GenerationRequest,
)
from mercury_serve.protocol.responses_api import ResponsesBody

RouteBody = GenerationRequest | ResponsesBody | MessagesBody | DecisionsBody
"""Its `as_request` gives the `GenerationRequest` that the one request path takes."""

ROUTES: dict[str, type[RouteBody]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/fim/completions": FimRequest,
    "/v1/edit/completions": EditRequest,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/decisions": DecisionsBody,
}
