"""OpenAI's `/v1/decisions`. It generates nothing: each of its choices is one probe."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Self

from mercury_engines.hooks import HIGH
from mercury_serve.gateway.core.handler import Handler, Origin, Work
from mercury_serve.gateway.core.models import ModelFront
from mercury_serve.gateway.core.reply import Reply, read_input_output
from mercury_serve.gateway.core.request_group import OutputReader, probe_sampling
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.body import Json
from mercury_serve.protocol.decisions import DecisionRequest, DecisionsBody, Question
from mercury_serve.protocol.messages import num_user_words
from mercury_serve.protocol.replica import ReplicaRequest
from mercury_serve.text.decisions import PlannedProbe, plan_probes, probabilities
from mercury_serve.text.model_text import ModelText


class DecisionsHandler(Handler[DecisionRequest]):
    body_type = DecisionsBody
    read_usage = staticmethod(read_input_output)

    @classmethod
    def parse(cls, raw: Any) -> Self:
        return cls(DecisionsBody.parse(raw).as_request())

    @property
    def num_readings(self) -> int:
        return len(self.body.questions)

    def fewest_tokens(self, model: ModelText) -> int:
        return num_user_words(self.body.messages) * (self.num_readings if model.is_causal else 1)

    def work(self, model: ModelFront, key: Key | None, origin: Origin) -> Work:
        body, planned = self.body, plan_probes(self.body, model.text)
        reply, choices = DecisionsReply(model, body.questions, planned), []
        for index, (prompt, probe, _) in enumerate(planned):
            request = ReplicaRequest(
                id=f"{reply.id}-{index}-probe",
                group=reply.id,
                prompt=prompt,
                probe=probe,
                sampling=probe_sampling(probe, model.adapter),
                min_quality=HIGH,
                **origin._asdict(),
            )
            choices.append((request, OutputReader(index)))
        texts = [text for message in body.messages for text in message.texts]
        texts += (
            text for each in body.questions for text in chain([each.instructions], *each.options)
        )
        texts += map(str, body.chat_template_kwargs.values())
        return Work(reply, choices, texts, answer_tokens=len(planned))


class DecisionsReply(Reply):
    id_prefix = "dec-"

    def __init__(
        self, model: ModelFront, questions: Sequence[Question], planned: Sequence[PlannedProbe]
    ) -> None:
        super().__init__(model, [len(each.prompt) for each in planned])
        self._questions, self._forks = questions, [fork for each in planned for fork in each.forks]

    def whole(self) -> Json:
        readings = [each for _, probe in sorted(self.choices.items()) for each in probe.readings]
        if readings:
            chances = probabilities(self._questions, self._forks, readings)
            answers = list(map(_answer, self._questions, chances))
        else:  # The content filter refused the input.
            answers = [{"type": "refusal", "name": question.name} for question in self._questions]
        head = {"id": self.id, "object": "decision", "model": self.model}
        usage = self.usage().as_input_output()
        return head | {"answers": answers, "usage": usage} | self.own_fields()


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
