"""A cheap lower bound on a request's prompt tokens, by which a rate limit can refuse it untokenised."""

from mercury_serve.protocol.decisions import DecisionRequest
from mercury_serve.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest
from mercury_serve.text.model_text import ModelText


def fewest_tokens(request: GenerationRequest, model: ModelText) -> int:
    """Counts words, since no token spans two. What may be truncated, or never read, counts as nothing."""
    if request.truncate_prompt_tokens is not None:
        return 0
    if isinstance(request, CompletionRequest):
        return sum(len(p.split() if isinstance(p, str) else p) for p in request.prompts)
    if isinstance(request, DecisionRequest):
        readings = request.num_readings if model.is_causal else 1
    elif isinstance(request, ChatRequest) and request.truncation == "disabled":
        readings = 1
    else:
        return 0
    return readings * sum(len(m.content.split()) for m in request.messages if m.role == "user")
