"""The constraints that a replica plugs into the engine: grammars, thinking budgets and token healing."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from mercury_engines import RequestError
from mercury_engines.hooks import Constraint
from mercury_engines.state.request import Limits
from mercury_serve.protocol.replica import Grammar, Thinking
from mercury_serve.text.compiling import LIMITS
from mercury_serve.text.grammar import first_line
from mercury_serve.text.special_tokens import THOUGHT
from mercury_serve.text.strict import StrictText
from mercury_serve.text.tokenizer import Tokenizer


class TokenTable:
    """Each token's bytes. Made on first use, which takes a second and some tens of megabytes."""

    def __init__(self, tokenizer: Tokenizer, limits: Limits) -> None:
        self.decode = tokenizer.decode
        self.strict = StrictText(tokenizer.decode)
        self.thought_ids = [tokenizer.tag_ids.get(tag) for tag in THOUGHT]
        self.size = limits.vocab_size
        self._tokenizer, self.stop_ids = tokenizer, sorted(limits.stop_token_ids)

    @cached_property
    def guidance(self) -> LLTokenizer:
        size = max(self.size, self._tokenizer.size)
        try:
            return LLTokenizer(
                self._tokenizer.described(self.stop_ids), size, self.stop_ids or None
            )
        except ValueError as error:
            message = (
                f"this model's tokenizer cannot be used for formats, tools or logprobs: {error}"
            )
            raise RequestError(message, code="unsupported_parameter") from None

    def spell(self, token: int) -> bytes:
        """Control tokens have no text."""
        if self.guidance.is_special_token(token):
            return self.decode([token]).encode()
        return self.guidance.decode_bytes([token])

    def mask_of(self, matcher: LLMatcher) -> Tensor:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return torch.from_numpy(np.unpackbits(bits, count=self.size, bitorder="little").view(bool))

    def starting(self, text: bytes) -> Tensor | None:
        """The tokens with which an answer that starts with `text` can start, if there are any."""
        grammar = f"start: {json.dumps(text.decode())} /(?s:.*)/"
        allowed = self.mask_of(LLMatcher(self.guidance, grammar, log_level=0))
        return allowed if allowed.any() else None


_MOST_FORCED_BYTES = 8192  # Every mask goes through all the text that is forced.
_BLANKS_BEFORE_THOUGHT = 4

Bans = Mapping[tuple[int, ...], Collection[int]]


class CompiledGrammar:
    """A compiled grammar. Making one releases the interpreter lock, so the engine can step meanwhile."""

    def __init__(self, grammar: Grammar, table: TokenTable) -> None:
        if not table.stop_ids:
            message = (
                f"{grammar.param} needs a model with an end-of-text token, and this one names none"
            )
            raise RequestError(message, grammar.param, "unsupported_parameter")
        self.grammar, self.table = grammar, table
        self.matcher = LLMatcher(table.guidance, grammar.lark, log_level=0, limits=LIMITS)
        GrammarConstraint(self).mask()


class GrammarConstraint(Constraint):
    def __init__(self, guide: CompiledGrammar) -> None:
        self._matcher = guide.matcher.deep_copy()
        self._table, self._param = guide.table, guide.grammar.param

    def mask(self) -> Tensor:
        if len(self._matcher.compute_ff_bytes()) > _MOST_FORCED_BYTES:
            raise RequestError(
                f"{self._param} dictates more than {_MOST_FORCED_BYTES} bytes in a row", self._param
            )
        allowed = self._table.mask_of(self._matcher)
        self._check()
        return allowed

    def allows(self, token: int) -> bool:
        """Forced text may be cut into other tokens than the mask's."""
        is_end = token in self._table.guidance.eos_tokens
        fits = self._matcher.is_accepting() if is_end else self._matcher.validate_tokens([token])
        # Refusing what the mask offers would have the same token drawn for ever.
        return bool(fits or self.mask()[token])

    def forced(self, drafts: Sequence[int] = ()) -> Sequence[int]:
        with self._supposing(drafts) as fit:
            tokens = self._matcher.compute_ff_tokens() if fit else []
        return [token for token in tokens if token < self._table.size]

    def mask_after(self, drafts: Sequence[int]) -> Tensor | None:
        with self._supposing(drafts) as fit:
            return self._table.mask_of(self._matcher) if fit else None

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    @contextmanager
    def _supposing(self, drafts: Sequence[int]) -> Iterator[bool]:
        taken = self._matcher.try_consume_tokens(list(drafts))
        yield taken == len(drafts)
        self._matcher.rollback(taken)

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = first_line(self._matcher.get_error())
            reason = "no text satisfies it" if cause.startswith("NoExtension") else cause
            raise RequestError(f"{self._param} cannot be followed: {reason}", self._param)


class ThinkingBudget(Constraint):
    """Ends the reasoning after so many tokens. All else is left to `inner`."""

    def __init__(self, budget: Thinking, table: TokenTable, inner: Constraint | None) -> None:
        self._budget, self._inner, self._size = budget, inner, table.size
        self._open, self._close = table.thought_ids
        self._tokens: list[int] = []

    def mask(self) -> Tensor | None:
        allowed = self._inner.mask() if self._inner else None
        if (
            self._close is not None
            and self._is_spent()
            and (allowed is None or allowed[self._close])
        ):
            return torch.arange(self._size) == self._close
        return allowed

    def allows(self, token: int) -> bool:
        if self._is_spent():
            return super().allows(token)
        return self._inner is None or self._inner.allows(token)

    def forced(self, drafts: Sequence[int] = ()) -> Sequence[int]:
        return self._inner.forced(drafts) if self._inner else ()

    def mask_after(self, drafts: Sequence[int]) -> Tensor | None:
        return self._inner.mask_after(drafts) if self._inner else None

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        if self._inner:
            self._inner.accept(token)

    def _is_spent(self) -> bool:
        has_begun = self._budget.has_begun or self._open in self._tokens[:_BLANKS_BEFORE_THOUGHT]
        return (
            has_begun
            and len(self._tokens) >= self._budget.tokens
            and self._close not in self._tokens
        )


class CodeConstraint(Constraint):
    """Makes an answer start with the text that it owes, and forbids some tokens after exactly some others."""

    def __init__(self, table: TokenTable, healing_prefix: str, bans: Bans) -> None:
        self._table, self._bans = table, dict(bans)
        self._lengths = set(map(len, bans))
        self._tokens: list[int] = []
        self._healing_prefix = healing_prefix.encode()  # What is left of it.

    def mask(self) -> Tensor | None:
        allowed = self._table.starting(self._healing_prefix) if self._healing_prefix else None
        if len(self._tokens) not in self._lengths:
            return allowed
        rest = (
            torch.ones(self._table.size, dtype=torch.bool) if allowed is None else allowed.clone()
        )
        rest[[*self._bans.get(tuple(self._tokens), ())]] = False
        return rest if rest.any() else allowed

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        self._healing_prefix = (
            self._healing_prefix and self._healing_prefix[len(self._table.spell(token)) :]
        )
