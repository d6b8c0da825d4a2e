"""The handler of every API that generates text: it makes a `ReplicaRequest` for each choice of each prompt."""

import json
from abc import abstractmethod
from array import array
from dataclasses import replace
from typing import Self, TypeVar

from mercury_engines import RequestError, Sampling
from mercury_engines.sampling import RUNGS, clamp_rung
from mercury_engines.state.request import Probe
from mercury_serve.gateway.core.handler import Handler, Origin, Work
from mercury_serve.gateway.core.models import ModelFront
from mercury_serve.gateway.core.reply import Reply
from mercury_serve.gateway.core.request_group import OutputReader
from mercury_serve.gateway.generation.choice import ChoiceProcessor
from mercury_serve.gateway.generation.pace import with_floors
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.formats import Format
from mercury_serve.protocol.replica import ReplicaRequest
from mercury_serve.protocol.requests import GenerationRequest
from mercury_serve.text.code.context import code_task
from mercury_serve.text.defaults import for_masked_model
from mercury_serve.text.grammar.builder import AnswerConstraint, Markup, constraint_for
from mercury_serve.text.infill import FENCE
from mercury_serve.text.model_text import ModelText
from mercury_serve.text.output_parser import OutputParser
from mercury_serve.text.prompts import Prompt
from mercury_serve.text.terms.glossary import GlossaryRewriter, Spellings
from mercury_serve.text.terms.json_glossary import JsonRewriter
from mercury_serve.text.tokenizer import Tokenizer

G = TypeVar("G", bound=GenerationRequest)

# Each choice indexes the prediction anew, so more choices than this get less of it.
_WHOLE_PREDICTIONS = 8


class GenerationHandler(Handler[G]):
    """A subclass gives `prompts` and `reply`. Every field of `GenerationRequest` then works in its API."""

    @abstractmethod
    def prompts(self, model: ModelText) -> list[Prompt]: ...

    @abstractmethod
    def reply(self, model: ModelFront, prompts: list[Prompt]) -> Reply: ...

    @property
    def writes_code(self) -> bool:
        return bool(self.body.code_language)

    @property
    def grammar_param(self) -> str | None:
        """The field that puts the answer under a grammar, if any does."""
        return form.param if (form := self.body.format()) else None

    def refuse_conflicts(self) -> None:
        body, form, grammar_param = self.body, self.body.format(), self.grammar_param
        conflicts = {
            "ignore_eos": body.ignore_eos and grammar_param,
            "glossary": body.glossary and form and form.kind != "json" and form.param,
            "allowed_token_ids": body.allowed_token_ids
            and (grammar_param or (self.writes_code and "infilling or code checks")),
            "code_language": body.code_language
            and (grammar_param or (body.num_logprobs is not None and "logprobs")),
        }
        for name, other in conflicts.items():
            if other:
                message = f"{name} cannot be combined with {other}"
                raise RequestError(message, name, "unsupported_parameter")

    def constraint(self, prompt: Prompt, markup: Markup, salt: str) -> AnswerConstraint:
        return constraint_for(self.body.format(), None, prompt.thinking, markup, salt)

    def adapted(self, request: ReplicaRequest, prompt: Prompt) -> ReplicaRequest:
        """Adds to a prompt's request what only this API asks of a replica."""
        return request

    def parser(self, prompt: Prompt) -> OutputParser:
        return OutputParser("content")

    def around(self, prompt: Prompt) -> tuple[str, str]:
        """Returns the text to put before and after a choice's content."""
        return "", ""

    @property
    def streams(self) -> bool:
        return self.body.stream

    @property
    def has_grammar(self) -> bool:
        return self.body.has_grammar

    @property
    def answers_in_json(self) -> bool:
        return (form := self.body.format()) is not None and form.kind == "json"

    def in_job(self, rung: str, best: str, seed: int | None) -> Self:
        body, effort = self.body, self.body.reasoning_effort
        body.sampling()  # This refuses `min_quality` above `quality`, before either is replaced.
        update = {
            "quality": clamp_rung(body.asked_quality or rung, best, body.min_quality or RUNGS[-1]),
            "reasoning_effort": "none" if effort == "instant" else effort,
            "seed": seed if body.seed is None else body.seed,
        }
        return self.with_body(body.model_copy(update=update))

    def work(self, model: ModelFront, key: Key | None, origin: Origin) -> Work:
        defaults, limit = model.text.sampling_defaults, model.settings.max_output_tokens
        return _work(self.with_body(self.body.with_defaults(defaults, limit)), model, key, origin)


def _work(
    handler: GenerationHandler[G], model: ModelFront, key: Key | None, origin: Origin
) -> Work:
    body, tokenizer = handler.body, model.text.tokenizer
    sampling = _checked_sampling(handler, model)
    prompts = handler.prompts(model.text)
    reply, chat_format = handler.reply(model, prompts), prompts[0].chat_format
    markup = Markup(chat_format, tokenizer.added_ids, tokenizer.is_native(chat_format))
    grammar, check = handler.constraint(prompts[0], markup, origin.cache_salt)
    is_exact = bool(grammar) or handler.writes_code
    sampling, floor = with_floors(sampling, body, key, model.settings, is_exact)
    shared = ReplicaRequest(
        id=reply.id,
        group=reply.id,
        prompt=[],
        sampling=_for_model(sampling, body, len(prompts), model),
        hidden_stop_tokens=_hidden_stop_tokens(body, tokenizer),
        keeps_stop=body.include_stop_str_in_output,
        grammar=grammar,
        allowed_token_ids=array("i", set(body.allowed_token_ids)),
        shows_special_tokens=not body.skip_special_tokens,
        min_quality=floor,
        stream=body.stream or _is_watched(model, key, origin),
        realtime=body.realtime,
        **origin._asdict(),
    )
    glossary, form, rules = _glossary(body, key), body.format(), model.content_filter
    choices: list[tuple[ReplicaRequest, OutputReader]] = []
    for prompt in prompts:
        request = handler.adapted(_request_for_prompt(body, shared, prompt, model), prompt)
        for draw in range(body.n):
            index, parser, around = len(choices), handler.parser(prompt), handler.around(prompt)
            rewriter = _rewriter(glossary, form)
            reader = ChoiceProcessor(index, parser, rewriter, rules, around, check, body.generates)
            choices.append((_request_for_choice(request, index, draw), reader))
    texts = (text for prompt in prompts for text in prompt.texts)
    limits = (request.sampling.max_new_tokens or 0 for request, _ in choices)
    return Work(reply, choices, texts, sum(limits))


def _checked_sampling(handler: GenerationHandler[G], model: ModelFront) -> Sampling:
    body, text = handler.body, model.text
    sampling = replace(body.sampling(), adapter=model.adapter)
    handler.refuse_conflicts()
    text.limits.check_ids(sampling.logit_bias or (), "logit_bias")
    text.limits.check_ids(body.stop_token_ids, "stop_token_ids")
    text.limits.check_ids(body.allowed_token_ids, "allowed_token_ids")
    if body.num_prompt_logprobs is None:
        return sampling
    param = "echo" if body.prompt_logprobs is None else "prompt_logprobs"
    obstacles = {
        f"method {text.method}, which gives a prompt no probability": not text.is_causal,
        "n above 1": body.n > 1,
        "infilling or code checks": handler.writes_code,
        "stream": body.stream and body.prompt_logprobs is not None,
    }
    for obstacle in filter(obstacles.get, obstacles):
        message = f"a prompt cannot be scored with {obstacle}"
        raise RequestError(message, param, "unsupported_parameter")
    return replace(sampling, logprobs=sampling.logprobs or 0)


def _for_model(
    sampling: Sampling, body: GenerationRequest, num_prompts: int, model: ModelFront
) -> Sampling:
    if model.text.fills_in_place:
        sampling = for_masked_model(sampling, model.settings)
    if body.prediction:  # It is only a hint, so what could never fit in an answer is cut off.
        context = model.text.limits.max_model_len
        predicted = model.text.tokenizer.encode_text(body.prediction.text[: 8 * context], False)
        share = context * _WHOLE_PREDICTIONS // max(_WHOLE_PREDICTIONS, body.n * num_prompts)
        sampling = replace(sampling, prediction=predicted[:share])
    return sampling


def _is_watched(model: ModelFront, key: Key | None, origin: Origin) -> bool:
    # The filter must be able to end an answer early, a key pays for an answer that it abandons, and
    # the gateway must see a first token to time it.
    is_timed = origin.objectives.stated.keys() - {"deadline"}
    return bool(model.content_filter or (key and key.tokens_per_minute) or is_timed)


def _hidden_stop_tokens(body: GenerationRequest, tokenizer: Tokenizer) -> dict[int, str]:
    if not (body.stop and body.skip_special_tokens):
        return {}
    stops = "\0".join(body.stop)
    named = ((token, text) for text, token in tokenizer.added_ids.items() if text in stops)
    return {token: text for token, text in named if not tokenizer.decode([token])}


def _glossary(body: GenerationRequest, key: Key | None) -> Spellings | None:
    spellings = key.glossary.spellings() if key and key.glossary else {}
    spellings |= body.glossary.spellings() if body.glossary else {}
    return Spellings(spellings) if spellings else None


def _rewriter(
    glossary: Spellings | None, form: Format | None
) -> GlossaryRewriter | JsonRewriter | None:
    """Returns what applies the glossary. A regex or a choice leaves no free text to apply it to."""
    if glossary is None or form is None:
        return GlossaryRewriter(glossary) if glossary else None
    if form.kind != "json":
        return None
    schema = json.loads(form.value) if isinstance(form.value, str) else form.value
    return JsonRewriter(glossary, schema)


def _default_token_limit(body: GenerationRequest, prompt: Prompt, model: ModelFront) -> int | None:
    """Returns the token limit for a body that sets none, cut to the room that the prompt leaves."""
    default = body.token_cap or prompt.max_tokens or model.text.sampling_defaults.get("max_tokens")
    limits = (default and max(int(default), body.min_tokens), model.settings.max_output_tokens)
    room = model.text.limits.max_model_len - prompt.num_tokens
    return min(room, *map(int, filter(None, limits))) if any(limits) else None


def _request_for_prompt(
    body: GenerationRequest, shared: ReplicaRequest, prompt: Prompt, model: ModelFront
) -> ReplicaRequest:
    sampling, code, stop = shared.sampling, None, (*body.stop, *prompt.stop)
    if body.code_language:
        code = code_task(body.code_language, prompt.before, prompt.after)
        if prompt.before is not None and FENCE not in prompt.before:
            stop += (f"\n{FENCE}",)  # A fence means that the model mistook the file for Markdown.
    top = body.num_prompt_logprobs
    probe = None if top is None else Probe([(at, [t]) for at, t in enumerate(prompt.ids)], top)
    limit = sampling.max_new_tokens or _default_token_limit(body, prompt, model)
    request = replace(
        shared,
        prompt=prompt.ids,
        sampling=replace(sampling, max_new_tokens=limit, suffix=prompt.suffix_ids or None),
        stop=stop,
        stop_token_ids=prompt.stop_token_ids.union(body.stop_token_ids),
        continues_prompt=prompt.before is not None,
        healing_prefix=prompt.healing_prefix,
        code=code,
        probe=probe,
    )
    if sampling.seed is None and model.settings.seed is not None and sampling.temperature:
        seed = model.seeds.next_for(request, model.settings.seed)
        return replace(request, sampling=replace(request.sampling, seed=seed))
    return request


def _request_for_choice(request: ReplicaRequest, index: int, draw: int) -> ReplicaRequest:
    """A prompt's choices differ only in their ids and seeds."""
    sampling = request.sampling
    seed = None if sampling.seed is None else sampling.seed + draw
    return replace(request, id=f"{request.id}-{index}", sampling=replace(sampling, seed=seed))
