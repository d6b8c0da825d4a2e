"""Post-processes one choice's text: parses reasoning and tool calls, applies the glossary, and filters it."""

import uuid
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from copy import copy
from dataclasses import replace
from functools import partial

from mercury_engines.hooks import HIGH
from mercury_engines.state.request import Probe
from mercury_serve.gateway.core.reply import CallPart, ChoiceDelta
from mercury_serve.gateway.core.request_group import Generate, OutputReader, probe_sampling
from mercury_serve.gateway.core.threads import FILTERS, GRAMMARS
from mercury_serve.protocol.replica import ReplicaOutput, ReplicaRequest, TokenLogprob
from mercury_serve.text.grammar.schema_check import SchemaCheck
from mercury_serve.text.output_parser import Channel, OutputParser, Part
from mercury_serve.text.terms.content_filter import ContentFilter, Place, StreamFilter
from mercury_serve.text.terms.glossary import GlossaryRewriter
from mercury_serve.text.terms.json_glossary import JsonRewriter


class ChoiceProcessor(OutputReader):
    """Turns `ReplicaOutput`s into `ChoiceDelta`s, token by token, so that their grouping changes nothing."""

    def __init__(
        self,
        index: int,
        splitter: OutputParser,
        rewriter: GlossaryRewriter | JsonRewriter | None,
        rules: ContentFilter | None,
        around: tuple[str, str],
        check: SchemaCheck | None,
        generates: bool,
    ) -> None:
        """`around` holds the text to put before and after the content. Unless it `generates`, it only reads."""
        super().__init__(index)
        self._generates = generates
        self._splitter, self._rewriter = splitter, rewriter
        self._filter = StreamFilter(rules) if rules else None
        self._prefix, self._suffix = around
        self._check, self._written = check if generates else None, ChoiceDelta(index)
        self._channel: Channel = "content"
        self._num_tokens = self._reasoning_tokens = self._num_calls = 0
        self._logprobs: list[TokenLogprob] = []
        self._rungs: Counter[str] = Counter()
        self._rung = HIGH

    def outputs(
        self, generate: Generate, request: ReplicaRequest
    ) -> AsyncGenerator[ReplicaOutput, None]:
        if request.probe:
            return _probing(generate, request, request.probe, self._generates)
        return generate(request) if self._generates else _only_reading(generate, request)

    async def read(self, output: ReplicaOutput, tenant: str) -> ChoiceDelta:
        # A filter runs the operator's patterns and code, which must stay off the event loop.
        if self._filter:
            delta = await FILTERS.run(tenant, self._process, output)
        else:
            delta = self._process(output)
        if delta.finish_reason and (check := self._check) and not self._is_filtered:
            calls = ((call.name or "", call.arguments) for call in self._written.calls)
            was_cut = delta.finish_reason == "length" or bool(delta.stop_string)
            fault = partial(check.fault, self._written.content, calls, was_cut)
            delta.schema_error = await GRAMMARS.run(tenant, fault) if check.is_slow else fault()
        return delta

    def _process(self, output: ReplicaOutput) -> ChoiceDelta:
        delta = ChoiceDelta(self.index, output.stats, content=self._prefix)
        self._prefix = ""
        delta.readings, delta.spellings = output.readings, output.spellings
        for at, piece in enumerate(output.pieces):
            was_reasoning = self._splitter.state == "reasoning"
            self._rung = output.rungs[at] if at < len(output.rungs) else self._rung
            self._push(piece, delta)
            self._num_tokens += 1
            self._rungs.update(output.rungs[at : at + 1])
            if was_reasoning or self._splitter.state == "reasoning":
                self._reasoning_tokens = self._num_tokens
            self._logprobs += output.logprobs[at : at + 1]
            if self._is_filtered:
                break
            self._release_logprobs(delta)
        if output.finish_reason and not self._is_filtered:
            self._push("", delta, final=True)
            self._release_logprobs(delta)
        if self._is_filtered:
            delta.finish_reason = "content_filter"
        elif output.finish_reason:
            ends_after_call = self._num_calls and self._splitter.state == "head"
            has_called = ends_after_call and output.finish_reason == "stop"
            delta.finish_reason = "tool_calls" if has_called else output.finish_reason
            delta.stop_string = output.stop_string
            delta.content, delta.code = delta.content + self._suffix, output.code
        elif output.unsettled:
            delta.draft = self._preview(output.unsettled)
            # Where parsing or a glossary has changed the text, the places of its masks are not known.
            if output.unsettled.startswith(delta.draft):
                size = len(delta.draft)
                delta.masks = [
                    (start, min(end, size)) for start, end in output.masks if start < size
                ]
        delta.completion_tokens, delta.reasoning_tokens = self._num_tokens, self._reasoning_tokens
        delta.tokens_by_quality = dict(self._rungs)
        if self._check:
            self._written.merge(delta)
        return delta

    @property
    def _is_filtered(self) -> bool:
        return self._filter is not None and self._filter.tripped

    def _release_logprobs(self, delta: ChoiceDelta) -> None:
        """Logprobs reveal their tokens, so they are held back while any text may still be filtered."""
        stages = (self._splitter, self._rewriter, self._filter) if self._filter else ()
        if not self._is_filtered and not any(stage and stage.held for stage in stages):
            delta.logprobs += self._logprobs
            self._logprobs = []

    def _preview(self, draft: str) -> str:
        """Returns the content that `draft` would add, as far as the filter allows. It changes no state."""
        scratch, delta = copy(self), ChoiceDelta(self.index)
        scratch._splitter = copy(self._splitter)
        scratch._rewriter = copy(self._rewriter)
        scratch._filter = copy(self._filter)
        scratch._push(draft, delta, place="draft")
        return delta.content

    def _push(
        self, text: str, delta: ChoiceDelta, final: bool = False, place: Place = "output"
    ) -> None:
        for part in self._splitter.push(text, final):
            if part.channel != self._channel:
                self._write(Part(self._channel, ""), delta, True, place)
                self._channel = part.channel
                if self._filter and not self._is_filtered:
                    self._filter = StreamFilter(self._filter.rules)
            self._write(part, delta, False, place)
        if final:
            self._splitter.held = ""
            self._write(Part(self._channel, ""), delta, True, place)

    def _write(self, part: Part, delta: ChoiceDelta, final: bool, place: Place) -> None:
        channel, text = part
        if self._is_filtered:
            return
        if channel == "name":
            if text:
                delta.add_call(CallPart(self._num_calls, "", f"call_{uuid.uuid4().hex[:24]}", text))
                self._num_calls += 1
            return
        if self._rewriter and channel == "content":
            text = self._rewriter.push(text, final)
        if self._filter:
            text = self._filter.push(text, final, place)
        if channel == "content":
            delta.content += text
            delta.add_run(self._rung, len(text))
        elif channel == "reasoning":
            delta.reasoning += text
        elif text:
            delta.add_call(CallPart(self._num_calls - 1, text))


async def _only_reading(
    generate: Generate, request: ReplicaRequest
) -> AsyncGenerator[ReplicaOutput, None]:
    """Runs a request of one token, which leaves its prompt in the prefix cache, and drops that token."""
    async with aclosing(generate(request)) as outputs:
        async for output in outputs:
            if output.finish_reason:
                yield ReplicaOutput((), output.stats, "length")


async def _probing(
    generate: Generate, request: ReplicaRequest, probe: Probe, generates: bool
) -> AsyncGenerator[ReplicaOutput, None]:
    """Runs a request's probe, and then its generation, which finds the prompt in the prefix cache."""
    sampling = probe_sampling(probe, request.sampling.adapter, request.sampling.logprobs)
    probing = replace(request, id=f"{request.id}-probe", sampling=sampling, grammar=None)
    async with aclosing(generate(replace(probing, min_quality=HIGH))) as outputs:
        async for output in outputs:
            # With nothing to generate, the choice has reached its token limit of 0.
            yield replace(output, finish_reason=None if generates else "length")
    if generates:
        async with aclosing(generate(replace(request, probe=None))) as outputs:
            async for output in outputs:
                yield output
