"""From a request to the token ids that the model reads, refused if they cannot fit its context."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mercury_engines import RequestError
from mercury_serve.protocol.messages import Message
from mercury_serve.protocol.requests import (
    ChatRequest,
    CompletionRequest,
    EditRequest,
    FimRequest,
    GenerationRequest,
)
from mercury_serve.text.grammar import Thinking
from mercury_serve.text.infill import FENCE, Edit, FimTokens, echo_of
from mercury_serve.text.model_text import ModelText
from mercury_serve.text.special_tokens import THOUGHT

_ROOM_TO_ANSWER = 256  # What truncation leaves for an answer that has no limit.
_MAX_HEALING_PREFIX = 64
_VERBOSITY = {"low": "Answer briefly.", "high": "Answer in full detail."}
_USUAL_GAP = 64  # Masks between a prompt and its suffix, for a request that has no limit.


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    texts: Sequence[str]
    """What the caller wrote."""
    before: str | None = None
    """The text that the answer continues; None in a chat."""
    after: str = ""
    suffix_ids: tuple[int, ...] = ()
    """For a model that sees them beyond its masks."""
    healing_prefix: str = ""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    thinking: Thinking = "never"
    dropped_messages: int = 0


def prompts_of(request: GenerationRequest, model: ModelText) -> list[Prompt]:
    limit = request.token_limit
    if isinstance(request, CompletionRequest):
        param, prompts = "prompt", [_completion(request, model, each) for each in request.prompts]
    elif isinstance(request, EditRequest):
        param, prompts = "messages", [_edit(request, model)]
    else:
        assert isinstance(request, ChatRequest)
        param, prompts = "messages", [_chat(request, model)]
    if request.truncate_prompt_tokens is not None:
        prompts = [replace(p, ids=p.ids[-_budget(request, model) :]) for p in prompts]
    for prompt in prompts:
        model.limits.check([*prompt.ids, *prompt.suffix_ids], limit or prompt.max_tokens, param)
    return prompts


def _budget(request: GenerationRequest, model: ModelText) -> int:
    """The most tokens that truncation leaves in a prompt."""
    if request.truncate_prompt_tokens == 0:
        raise RequestError(
            "truncate_prompt_tokens must be 1 or more, or -1", "truncate_prompt_tokens"
        )
    context = model.limits.max_model_len
    answer = request.token_limit or min(_ROOM_TO_ANSWER, context // 4)
    asked = request.truncate_prompt_tokens or -1
    return max(1, context - answer if asked < 0 else asked)


def _chat(request: ChatRequest, model: ModelText) -> Prompt:
    tools, tokenizer = request.offered_tools, model.tokenizer
    about_tools = [json.dumps(tool.model_dump(), ensure_ascii=False) for tool in tools]

    def texts_of(messages: Sequence[Message]) -> list[str]:
        return [
            *about_tools,
            *map(str, request.chat_template_kwargs.values()),
            *(text for message in messages for text in message.texts),
        ]

    def encode(messages: Sequence[Message]) -> list[int]:
        return tokenizer.encode_chat(
            messages,
            tools,
            request.template_options,
            add_generation_prompt=request.add_generation_prompt,
            continue_final_message=request.continue_final_message,
            most_tokens=model.most_tokens,
        )

    messages = _with_verbosity(request)
    if request.truncation == "auto" or request.truncate_prompt_tokens is not None:
        # Cuts come before a user's turn, so that no tool result loses its call.
        cuts = sorted({0, *(at for at, message in enumerate(messages) if message.role == "user")})
        budget = _budget(request, model)

        def kept(cut: int) -> list[Message]:
            return [
                m for at, m in enumerate(messages) if at >= cut or m.role in ("system", "developer")
            ]

        def fits(cut: int) -> bool:
            try:
                return len(encode(kept(cut))) <= budget
            except RequestError as error:
                if error.code != "context_length_exceeded":
                    raise
                return False

        messages = kept(0 if fits(0) else cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)])
    ids = encode(messages)
    end = tokenizer.decode(ids[-16:]).rstrip()
    may_think = THOUGHT.open in tokenizer.tag_ids and not end.endswith(THOUGHT.close)
    has_begun = end.endswith(THOUGHT.open) and not messages[-1].content.rstrip().endswith(
        THOUGHT.open
    )
    return Prompt(
        ids,
        texts_of(messages),
        thinking="begun" if has_begun else "optional" if may_think else "never",
        dropped_messages=len(request.messages) - len(messages),
    )


def _with_verbosity(request: ChatRequest) -> list[Message]:
    """The wish follows the last question, where every template shows it and no cached prefix is lost."""
    messages = list(request.messages)
    asked = [at for at, message in enumerate(messages) if message.role == "user"]
    if request.verbosity and asked:
        content = f"{messages[asked[-1]].content}\n\n{_VERBOSITY[request.verbosity]}"
        messages[asked[-1]] = messages[asked[-1]].model_copy(update={"content": content})
    return messages


def _completion(request: CompletionRequest, model: ModelText, given: str | list[int]) -> Prompt:
    tokenizer, suffix = model.tokenizer, request.suffix
    if isinstance(given, list):
        model.limits.check_ids(given, "prompt")
        if len(given) > model.most_tokens:
            model.limits.check(given, None)
    text = given if isinstance(given, str) else tokenizer.decode(given)
    tokenizer.require_within(text + suffix, model.most_tokens, "prompt")

    fim = FimTokens.among(tokenizer.added_ids) if suffix and not model.fills_in_place else None
    is_code = suffix or request.code_language or isinstance(request, FimRequest)
    heals = is_code and isinstance(given, str) and text.strip() and not (fim or request.format())
    healing_prefix = text[len(text.rstrip(" \t\r\n")) :][-_MAX_HEALING_PREFIX:] if heals else ""

    def encode(lead: str = "", special: bool = request.add_special_tokens) -> list[int]:
        if isinstance(given, str):
            return tokenizer.encode_text(lead + given.removesuffix(healing_prefix), special)
        return tokenizer.encode_text(lead, False) + given

    prompt = Prompt([], [text, suffix], before=text, after=suffix, healing_prefix=healing_prefix)
    if not suffix:
        return replace(prompt, ids=encode())
    following, echo = tokenizer.encode_text(suffix, False), tuple(filter(None, [echo_of(suffix)]))
    if fim:
        ids = [fim.prefix, *encode(special=False), fim.suffix, *following, fim.middle]
        return replace(prompt, ids=ids, stop_token_ids=fim.ends)
    if model.fills_in_place:
        ids = encode() or tokenizer.encode_text("\n")
        gap = max(1, min(_USUAL_GAP, model.limits.max_model_len - len(ids) - len(following)))
        return replace(prompt, ids=ids, suffix_ids=tuple(following), max_tokens=gap, stop=echo)
    return replace(prompt, ids=encode(f"{suffix.strip()}\n\n"), stop=echo)


def _edit(request: EditRequest, model: ModelText) -> Prompt:
    """The answer's opening fence is written for the model, which then has only code to give."""
    (message,), tokenizer = request.messages, model.tokenizer
    tokenizer.require_within(message.content, model.most_tokens, "messages")
    edit = Edit.parse(message)
    if tokenizer.has_template:
        asking = [Message(role="user", content=edit.instruction())]
        ids = tokenizer.encode_chat(asking, options={"enable_thinking": False})
    else:
        ids = tokenizer.encode_text(f"{edit.instruction()}\n\nThe new part:\n")
    ids += tokenizer.encode_text(f"{FENCE}\n", False)
    after = f"\n{edit.after}" if edit.after else ""
    return Prompt(ids, [message.content], before=edit.before, after=after, stop=(f"\n{FENCE}",))
