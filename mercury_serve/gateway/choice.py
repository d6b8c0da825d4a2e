"""One choice's way from a worker's text to its caller: split, rewritten and filtered."""

import uuid
from copy import copy

from mercury_serve.protocol.replica import RequestOutput, TokenLogprob
from mercury_serve.protocol.responses import CallPart, ChoiceDelta
from mercury_serve.text.content_filter import ContentFilter, Place, StreamFilter
from mercury_serve.text.glossary import Rewriter
from mercury_serve.text.json_glossary import JsonRewriter
from mercury_serve.text.parts import Channel, Part, Splitter


class ChoiceProcessor:
    """Tokens are taken one by one, so the outcome does not depend on how deltas grouped them."""

    def __init__(
        self,
        index: int,
        splitter: Splitter,
        rewriter: Rewriter | JsonRewriter | None,
        rules: ContentFilter | None,
        around: tuple[str, str],
    ) -> None:
        """`around` is what to put before and after the content."""
        self.index = index
        self._splitter, self._rewriter = splitter, rewriter
        self._sieve = StreamFilter(rules) if rules else None
        self._lead, self._tail = around
        self._channel: Channel = "content"
        self._tokens = self._reasoning_tokens = self._calls = 0
        self._logprobs: list[TokenLogprob] = []

    @property
    def is_slow(self) -> bool:
        """The filter runs the operator's patterns and code."""
        return self._sieve is not None

    def take(self, delta: RequestOutput) -> ChoiceDelta:
        change = ChoiceDelta(self.index, delta.stats, content=self._lead)
        self._lead = ""
        for at, piece in enumerate(delta.pieces):
            was_reasoning = self._splitter.state == "reasoning"
            self._push(piece, change)
            self._tokens += 1
            if was_reasoning or self._splitter.state == "reasoning":
                self._reasoning_tokens = self._tokens
            self._logprobs += delta.logprobs[at : at + 1]
            if self._is_filtered:
                break
            self._release_logprobs(change)
        if delta.finish_reason and not self._is_filtered:
            self._push("", change, final=True)
            self._release_logprobs(change)
        if self._is_filtered:
            change.finish_reason = "content_filter"
        elif delta.finish_reason:
            has_called = (
                self._calls and self._splitter.state == "head" and delta.finish_reason == "stop"
            )
            change.finish_reason = "tool_calls" if has_called else delta.finish_reason
            change.content, change.code = change.content + self._tail, delta.code
        elif delta.unsettled:
            change.draft = self._preview(delta.unsettled)
        change.completion_tokens, change.reasoning_tokens = self._tokens, self._reasoning_tokens
        return change

    @property
    def _is_filtered(self) -> bool:
        return self._sieve is not None and self._sieve.tripped

    def _release_logprobs(self, change: ChoiceDelta) -> None:
        """They spell the text, so they wait while any of it may yet be filtered."""
        stages = (self._splitter, self._rewriter, self._sieve) if self._sieve else ()
        if not self._is_filtered and not any(stage and stage.held for stage in stages):
            change.logprobs += self._logprobs
            self._logprobs = []

    def _preview(self, draft: str) -> str:
        """The content that `draft` would add, as far as the filter allows."""
        twin, change = copy(self), ChoiceDelta(self.index)
        twin._splitter = copy(self._splitter)
        twin._rewriter = copy(self._rewriter)
        twin._sieve = copy(self._sieve)
        twin._push(draft, change, place="draft")
        return change.content

    def _push(
        self, text: str, change: ChoiceDelta, final: bool = False, place: Place = "output"
    ) -> None:
        for part in self._splitter.push(text, final):
            if part.channel != self._channel:
                self._write(Part(self._channel, ""), change, True, place)
                self._channel = part.channel
                if self._sieve and not self._is_filtered:
                    self._sieve = StreamFilter(self._sieve.rules)
            self._write(part, change, False, place)
        if final:
            self._splitter.held = ""
            self._write(Part(self._channel, ""), change, True, place)

    def _write(self, part: Part, change: ChoiceDelta, final: bool, place: Place) -> None:
        channel, text = part
        if self._is_filtered:
            return
        if channel == "name":
            if text:
                change.add_call(CallPart(self._calls, "", f"call_{uuid.uuid4().hex[:24]}", text))
                self._calls += 1
            return
        if self._rewriter and channel == "content":
            text = self._rewriter.push(text, final)
        if self._sieve:
            text = self._sieve.push(text, final, place)
        if channel == "content":
            change.content += text
        elif channel == "reasoning":
            change.reasoning += text
        elif text:
            change.add_call(CallPart(self._calls - 1, text))
