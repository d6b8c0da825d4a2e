"""What the Responses API and the Messages API share: an answer as a list of blocks, streamed one by one."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from mercury_serve.gateway.core.models import ModelFront
from mercury_serve.gateway.core.reply import CallPart, ChoiceDelta, Reply, server_sent_event
from mercury_serve.protocol.body import Json
from mercury_serve.protocol.replica import TokenLogprob

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class AnswerBlock:
    """A run of reasoning, a run of text, or one tool call with its arguments as `text`."""

    kind: BlockKind
    index: int
    call: CallPart | None
    text: str = ""
    logprobs: list[TokenLogprob] = field(default_factory=list)


class BlockReply(Reply):
    """Cuts one choice into blocks. A subclass gives the events that open, extend and close them."""

    def __init__(self, model: ModelFront, prompt_tokens: int, extra: Json) -> None:
        super().__init__(model, [prompt_tokens], extra=extra)
        self.blocks: list[AnswerBlock] = []
        self._num_sent = 0

    @property
    def answer(self) -> ChoiceDelta:
        return self.choices[0]

    def add(self, delta: ChoiceDelta) -> None:
        self.chunks(delta)

    def chunks(self, delta: ChoiceDelta) -> list[Json]:
        super().add(delta)
        events = []
        for kind, text, call in _pieces(delta):
            if not self.blocks or self.blocks[-1].kind != kind or (call and call.id):
                events += self._closed(self.blocks[-1]) if self.blocks else []
                self.blocks.append(AnswerBlock(kind, len(self.blocks), call))
                events += self._opened(self.blocks[-1])
            block, logprobs = self.blocks[-1], delta.logprobs if kind == "text" else []
            block.text += text
            block.logprobs += logprobs
            events += self._extended(block, text, logprobs) if text else []
        if delta.finish_reason and self.blocks:
            events += self._closed(self.blocks[-1])
        return events

    def encoded(self, chunks: Sequence[Json], is_last: bool = False) -> bytes:
        """Whatever is sent first, the opening event goes before it."""
        events = [*(() if self._num_sent else self._started()), *chunks]
        first, self._num_sent = self._num_sent, self._num_sent + len(events)
        numbered = map(self._numbered, events, count(first))
        return b"".join(server_sent_event(event, event["type"]) for event in numbered)

    def keep_alive(self) -> bytes:
        """These clients' idle timers count events, so a comment would not do."""
        return self.encoded([self._still_working()])

    def _numbered(self, event: Json, number: int) -> Json:
        return event

    @abstractmethod
    def _started(self) -> list[Json]: ...

    @abstractmethod
    def _still_working(self) -> Json: ...

    @abstractmethod
    def _opened(self, block: AnswerBlock) -> list[Json]: ...

    @abstractmethod
    def _extended(
        self, block: AnswerBlock, text: str, scores: Sequence[TokenLogprob]
    ) -> list[Json]: ...

    @abstractmethod
    def _closed(self, block: AnswerBlock) -> list[Json]: ...


def _pieces(delta: ChoiceDelta) -> Iterator[tuple[BlockKind, str, CallPart | None]]:
    """The rest of an open call comes first, since nothing else can be written until it ends."""
    yield from (("call", part.arguments, part) for part in delta.calls if not part.id)
    if delta.reasoning:
        yield "reasoning", delta.reasoning, None
    if delta.content:
        yield "text", delta.content, None
    yield from (("call", part.arguments, part) for part in delta.calls if part.id)
