"""Turns a request into the token ids of its prompts, and refuses those that do not fit the context."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mercury_engines import RequestError
from mercury_serve.protocol.messages import Message
from mercury_serve.protocol.requests import ChatRequest, GenerationRequest
from mercury_serve.text.chat.formats import HERMES, ChatFormat
from mercury_serve.text.grammar.builder import ThinkingState
from mercury_serve.text.model_text import ModelText

_ROOM_TO_ANSWER = 256  # What truncation leaves for an answer that has no limit.
_VERBOSITY = {"low": "Answer briefly.", "high": "Answer in full detail."}


@dataclass(frozen=True)
class Prompt:
    """One tokenised prompt, with the limits and stop conditions that its form implies."""

    ids: list[int]
    texts: Sequence[str]
    """The caller's own text, for the content filter."""
    before: str | None = None
    """The text that the answer continues; None in a chat."""
    after: str = ""
    kept: str | None = None
    """What truncation has left of `before`, if it has cut any."""
    suffix_ids: tuple[int, ...] = ()
    """The suffix, for a model that attends to the tokens after its masks."""
    healing_prefix: str = ""
    """White space cut from the prompt's end for token healing. The answer must start with it."""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    thinking: ThinkingState = "never"
    chat_format: ChatFormat = HERMES
    dropped_messages: int = 0

    @property
    def num_tokens(self) -> int:
        return len(self.ids) + len(self.suffix_ids)


def fitted(
    prompts: list[Prompt], request: GenerationRequest, model: ModelText, param: str
) -> list[Prompt]:
    """Truncates the prompts if the request allows it, and refuses one that is still too long."""
    if request.truncate_prompt_tokens is not None:
        prompts = [_truncated(each, _budget(request, model), model) for each in prompts]
    for prompt in prompts:
        limit = request.token_limit or prompt.max_tokens
        model.limits.check([*prompt.ids, *prompt.suffix_ids], limit, param)
    return prompts


def _truncated(prompt: Prompt, budget: int, model: ModelText) -> Prompt:
    if len(prompt.ids) <= budget:
        return prompt
    ids = prompt.ids[-budget:]
    # The cut may fall inside a character, whose last bytes are then no text.
    kept = model.tokenizer.decode(ids).lstrip("\ufffd") + prompt.healing_prefix
    return replace(prompt, ids=ids, kept=kept)


def _budget(request: GenerationRequest, model: ModelText) -> int:
    """Returns the most tokens that truncation leaves in a prompt."""
    if request.truncate_prompt_tokens == 0:
        raise RequestError(
            "truncate_prompt_tokens must be 1 or more, or -1", "truncate_prompt_tokens"
        )
    context = model.limits.max_model_len
    answer = request.token_limit or min(request.token_cap or _ROOM_TO_ANSWER, context // 4)
    requested = request.truncate_prompt_tokens or -1
    return max(1, context - answer if requested < 0 else requested)


def chat_prompt(request: ChatRequest, model: ModelText) -> Prompt:
    tools, tokenizer = request.offered_tools, model.tokenizer
    form = tokenizer.chat_format
    if tools and request.format() and not form.call.open:
        form = HERMES  # Without tags, a call could not be told from structured output.

    def encode(messages: Sequence[Message]) -> list[int]:
        return tokenizer.encode_chat(
            messages,
            tools,
            request.template_options(model.template_defaults),
            add_generation_prompt=request.add_generation_prompt,
            continue_final_message=request.continue_final_message,
            max_text_tokens=model.max_text_tokens,
            chat_format=form,
        )

    messages = _with_verbosity(request)
    if request.truncation == "auto" or request.truncate_prompt_tokens is not None:
        # Cut only before a user's turn, so that no tool result loses its call.
        cuts = sorted({0, *(at for at, message in enumerate(messages) if message.role == "user")})
        budget = _budget(request, model)

        def kept(cut: int) -> list[Message]:
            system = [m for m in messages[:cut] if m.role in ("system", "developer")]
            return system + messages[cut:]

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
    may_think = form.think.open in tokenizer.tag_ids and not end.endswith(form.think.close)
    opening = form.think.open + form.think_label
    has_begun = end.endswith(opening) and not messages[-1].content.rstrip().endswith(opening)
    texts = [json.dumps(tool.model_dump(), ensure_ascii=False) for tool in tools]
    texts += map(str, request.chat_template_kwargs.values())
    texts += (text for message in messages for text in message.texts)
    return Prompt(
        ids,
        texts,
        thinking="begun" if has_begun else "optional" if may_think else "never",
        chat_format=form,
        dropped_messages=len(request.messages) - len(messages),
    )


def _with_verbosity(request: ChatRequest) -> list[Message]:
    """Appends the instruction to the last user turn, which every template shows, keeping cached prefixes."""
    messages = list(request.messages)
    user_turns = [at for at, message in enumerate(messages) if message.role == "user"]
    if request.verbosity and user_turns:
        last = user_turns[-1]
        content = f"{messages[last].content}\n\n{_VERBOSITY[request.verbosity]}"
        messages[last] = messages[last].model_copy(update={"content": content})
    return messages
