"""Turns closed questions into probes, and the probes' logprobs into each option's probability."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from mercury_engines import RequestError
from mercury_engines.state.request import Probe, Score
from mercury_serve.protocol.decisions import DecisionRequest, Option, Question
from mercury_serve.protocol.messages import Message
from mercury_serve.text.model_text import ModelText

MAX_PROBES = 128
# The answer is begun for the model. Left to itself it starts a sentence, whose first word is no option.
_OPENING = 'The best answer is "'


class Fork(NamedTuple):
    """A position at which the options of one question part ways. It is one read of a probe."""

    question: int
    branches: list[tuple[list[int], list[int]]]
    """For each way: the tokens that take it, and the options that lie along it."""

    @property
    def tokens(self) -> list[int]:
        return [token for tokens, _ in self.branches for token in tokens]


class PlannedProbe(NamedTuple):
    prompt: list[int]
    probe: Probe
    forks: list[Fork]


def plan_probes(request: DecisionRequest, model: ModelText) -> list[PlannedProbe]:
    planned = []
    for each in (_causal_probes if model.is_causal else _canvas_probe)(request, model):
        model.limits.check(each.prompt, len(each.probe.canvas) or 1, "input")
        planned.append(each)
        if len(planned) > MAX_PROBES:
            message = "too many options begin with the same words; ask fewer questions at once"
            raise RequestError(message, "questions")
    return planned


def probabilities(
    questions: Sequence[Question], forks: Sequence[Fork], readings: Sequence[Sequence[Score]]
) -> list[list[float]]:
    """Returns each option's chance of being written, if nothing but the options could be."""
    chances = [[1.0] * len(question.options) for question in questions]
    for fork, scores in zip(forks, readings, strict=True):
        best = max(score.logprob for score in scores)
        weights = {score.token: math.exp(score.logprob - best) for score in scores}
        for tokens, options in fork.branches:
            share = sum(map(weights.__getitem__, tokens)) / sum(weights.values())
            for option in options:
                chances[fork.question][option] *= share
    return chances


def _causal_probes(request: DecisionRequest, model: ModelText) -> Iterator[PlannedProbe]:
    """The model answers in the options' own words. Those that start alike are told apart further on."""
    encode = model.tokenizer.encode_text
    for number, question in enumerate(request.questions):
        options = question.options
        listed = "\n".join(f"- {_described(option)}" for option in options)
        task = f"{question.instructions}\n\nAnswer with exactly one of these:\n{listed}"
        prompt = _prompt(request, model, task)
        labels = [option.label for option in options]
        paths = [(*encode(f'{_OPENING}{label}"', False), _end_token(model)) for label in labels]
        variants = [
            [
                encode(_OPENING + each, False)
                for each in (f'{label[0].upper()}{label[1:]}"', f'{label}".')
            ]
            for label in labels
        ]
        forks = dict(_forks(number, paths, range(len(paths)), 0))
        for stem, fork in forks.items():
            _add_variants(fork, stem, variants)
        while forks:  # One pass reads every fork on the way to the deepest that is left.
            deepest = max(forks, key=len)
            stems = [
                deepest[:length] for length in range(len(deepest) + 1) if deepest[:length] in forks
            ]
            own = [forks.pop(stem) for stem in stems]
            reads = [
                (len(prompt) + len(stem), fork.tokens)
                for stem, fork in zip(stems, own, strict=True)
            ]
            yield PlannedProbe([*prompt, *deepest], Probe(reads), own)


def _forks(
    question: int, paths: Sequence[tuple[int, ...]], options: Sequence[int], depth: int
) -> Iterator[tuple[tuple[int, ...], Fork]]:
    """Yields each fork of a trie of the options' tokens, after the tokens that lead to it."""
    if len({paths[option] for option in options}) < len(options):
        raise RequestError("two options are the same to this model's tokenizer", "questions")
    while len({paths[option][depth] for option in options}) == 1:
        depth += 1
    ways: dict[int, list[int]] = {}
    for option in options:
        ways.setdefault(paths[option][depth], []).append(option)
    yield paths[options[0]][:depth], Fork(question, [([t], along) for t, along in ways.items()])
    for along in ways.values():
        if len(along) > 1:
            yield from _forks(question, paths, along, depth + 1)


def _add_variants(fork: Fork, stem: Sequence[int], variants: Sequence[Sequence[list[int]]]) -> None:
    """Another way to write an option, as with a capital letter, counts for its branch if it fits no other."""

    def next_tokens(options: Iterable[int]) -> set[int]:
        own = (path for option in options for path in variants[option] if len(path) > len(stem))
        return {path[len(stem)] for path in own if path[: len(stem)] == list(stem)}

    found = [next_tokens(options) - {*fork.tokens} for _, options in fork.branches]
    counts = Counter(token for tokens in found for token in tokens)
    for (tokens, _), more in zip(fork.branches, found, strict=True):
        tokens += sorted(token for token in more if counts[token] == 1)


def _canvas_probe(request: DecisionRequest, model: ModelText) -> Iterator[PlannedProbe]:
    """The canvas has a line for each question, with one open slot, so options go by their letters."""
    encode = model.tokenizer.encode_text
    tasks, forks, slots = [], [], []
    canvas: list[int | None] = []
    for number, question in enumerate(request.questions):
        if len(options := question.options) > len(ascii_uppercase):
            raise RequestError("this model can choose among 26 options at most", "questions")
        letters = ascii_uppercase[: len(options)]
        listed = (f"{a}. {_described(each)}" for a, each in zip(letters, options, strict=True))
        tasks.append("\n".join([f"Question {number + 1}: {question.instructions}", *listed]))
        lead = "\n" if number else ""
        lines = [encode(f"{lead}{number + 1}: {letter}", False) for letter in letters]
        if len({tuple(line[:-1]) for line in lines}) > 1:
            raise RequestError(
                "this model's tokenizer has no single token for each letter", "questions"
            )
        canvas += [*lines[0][:-1], None]
        slots.append(len(canvas) - 1)
        forks.append(Fork(number, [([line[-1]], [option]) for option, line in enumerate(lines)]))
    tasks.append(
        "Answer each question on a line of its own, with its number, a colon and one letter."
    )
    prompt = _prompt(request, model, "\n\n".join(tasks))
    reads = [(len(prompt) + slot, fork.tokens) for slot, fork in zip(slots, forks, strict=True)]
    yield PlannedProbe(prompt, Probe(reads, canvas=[*canvas, *[_end_token(model)] * 2]), forks)


def _prompt(request: DecisionRequest, model: ModelText, task: str) -> list[int]:
    """The task comes first, so that the prefix cache has it, and only the input is left to read."""
    messages = [Message(role="system", content=task), *request.messages]
    options = {**model.template_defaults, "enable_thinking": False, **request.chat_template_kwargs}
    return model.tokenizer.encode_chat(messages, (), options, max_text_tokens=model.max_text_tokens)


def _described(option: Option) -> str:
    return f"{option.label}: {option.description}" if option.description else option.label


def _end_token(model: ModelText) -> int:
    if not model.limits.stop_token_ids:
        raise RequestError("decisions need a model with an end-of-text token", "model")
    own = model.tokenizer.eos_token_id
    return (
        own
        if own is not None and own in model.limits.stop_token_ids
        else min(model.limits.stop_token_ids)
    )
