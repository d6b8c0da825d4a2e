"""Answers in the shape of OpenAI's `/v1/decisions`. Each "choice" of this builder is one probe."""

from collections.abc import Sequence
from dataclasses import dataclass

from mercury_serve.gateway.core.reply import Json, ResponseBuilder
from mercury_serve.protocol.decisions import Question
from mercury_serve.text.decisions import Fork, probabilities


@dataclass(kw_only=True)
class DecisionsBuilder(ResponseBuilder):
    questions: Sequence[Question]
    forks: Sequence[Fork]
    """Those of all the probes, in order."""

    def whole(self) -> Json:
        readings = [each for _, probe in sorted(self.choices.items()) for each in probe.readings]
        if readings:
            chances = probabilities(self.questions, self.forks, readings)
            answers = list(map(_answer, self.questions, chances))
        else:  # The content filter refused the input.
            answers = [{"type": "refusal", "name": question.name} for question in self.questions]
        head = {"id": self.id, "object": self.kind, "model": self.model}
        return head | {"answers": answers, "usage": self.input_output_usage()} | self.own_fields()


def _answer(question: Question, chances: Sequence[float]) -> Json:
    head = {"type": question.type, "name": question.name}
    if question.type == "predicate":
        return head | {"probability": chances[0]}
    if question.type == "score":
        listed: list[Json] = [
            {"label": each.label, "value": at} for at, each in enumerate(question.levels)
        ]
        result: Json = {"score": sum(level * chance for level, chance in enumerate(chances))}
    else:
        listed = [{"value": each.value} for each in question.choices]
        result = {"choice": question.choices[chances.index(max(chances))].value}
    listed = [each | {"probability": chance} for each, chance in zip(listed, chances, strict=True)]
    return head | result | {"confidence": max(chances), "probabilities": listed}
