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
from mercury_serve.protocol.replica import Grammar, ThinkingLimit
from mercury_serve.text.grammar.builder import error_summary
from mercury_serve.text.grammar.sandbox import LIMITS
from mercury_serve.text.strict import StrictText
from mercury_serve.text.tokenizer import Tokenizer


class TokenTable:
    """Maps tokens to bytes for llguidance. It is built on first use, in a second and tens of megabytes."""

    def __init__(self, tokenizer: Tokenizer, limits: Limits) -> None:
        self.decode = tokenizer.decode
        self.strict = StrictText(tokenizer.decode)
        self.thought_ids = [tokenizer.tag_ids.get(tag) for tag in tokenizer.chat_format.think]
        self.size = limits.vocab_size
        self._tokenizer, self.stop_ids = tokenizer, sorted(limits.stop_token_ids)

    @cached_property
    def guidance(self) -> LLTokenizer:
        size = max(self.size, self._tokenizer.size)
        try:
            described = self._tokenizer.described(self.stop_ids)
            return LLTokenizer(described, size, self.stop_ids or None)
        except ValueError as error:
            reason = "this model's tokenizer cannot be used for formats, tools or logprobs"
            raise RequestError(f"{reason}: {error}", code="unsupported_parameter") from None

    def token_bytes(self, token: int) -> bytes:
        """Returns the token's bytes. Control tokens have none."""
        if self.guidance.is_special_token(token) or self._tokenizer.is_unused(token):
            return self.decode([token]).encode()
        return self.guidance.decode_bytes([token])

    def mask_of(self, matcher: LLMatcher) -> Tensor:
        """Returns `[vocab]` booleans, true for each token that the matcher allows next."""
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return torch.from_numpy(np.unpackbits(bits, count=self.size, bitorder="little").view(bool))

    def mask_for_prefix(self, text: bytes) -> Tensor | None:
        """Returns the `[vocab]` mask of the tokens that can begin an answer starting with `text`, if any."""
        grammar = f"start: {json.dumps(text.decode())} /(?s:.*)/"
        allowed = self.mask_of(LLMatcher(self.guidance, grammar, log_level=0))
        return allowed if allowed.any() else None


_MAX_FORCED_BYTES = 8192  # Computing a mask walks through all the text that the grammar forces.
_OPENING_TAG_WINDOW = 4  # Blank tokens may precede the tag that opens the reasoning.

Bans = Mapping[tuple[int, ...], Collection[int]]  # An answer so far -> tokens that may not follow.


class CompiledGrammar:
    """A request's compiled grammar. Compiling releases the GIL, so the engine thread can step meanwhile."""

    def __init__(self, grammar: Grammar, table: TokenTable) -> None:
        if not table.stop_ids:
            reason = "needs a model with an end-of-text token, and this one names none"
            raise RequestError(f"{grammar.param} {reason}", grammar.param, "unsupported_parameter")
        self.grammar, self.table = grammar, table
        self.matcher = LLMatcher(table.guidance, grammar.lark, log_level=0, limits=LIMITS)
        GrammarConstraint(self).mask()  # Raises now if the grammar cannot even start.


class GrammarConstraint(Constraint):
    """Holds one sequence to a grammar. Its masks are `[vocab]` booleans, true for the allowed tokens."""

    def __init__(self, compiled: CompiledGrammar) -> None:
        self._matcher = compiled.matcher.deep_copy()
        self._table, self._param = compiled.table, compiled.grammar.param

    def mask(self) -> Tensor:
        if len(self._matcher.compute_ff_bytes()) > _MAX_FORCED_BYTES:
            message = f"{self._param} dictates more than {_MAX_FORCED_BYTES} bytes in a row"
            raise RequestError(message, self._param)
        allowed = self._table.mask_of(self._matcher)
        self._check()
        return allowed

    def allows(self, token: int) -> bool:
        """This is laxer than the mask, because forced text may be tokenised in more than one way."""
        is_end = token in self._table.guidance.eos_tokens
        fits = self._matcher.is_accepting() if is_end else self._matcher.validate_tokens([token])
        # A token that the mask allows must pass, or it would be sampled and rejected for ever.
        return bool(fits or self.mask()[token])

    def forced(self, drafts: Sequence[int] = ()) -> Sequence[int]:
        with self._after_drafts(drafts) as fit:
            tokens = self._matcher.compute_ff_tokens() if fit else []
        return [token for token in tokens if token < self._table.size]

    def mask_after(self, drafts: Sequence[int]) -> Tensor | None:
        with self._after_drafts(drafts) as fit:
            return self._table.mask_of(self._matcher) if fit else None

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    @contextmanager
    def _after_drafts(self, drafts: Sequence[int]) -> Iterator[bool]:
        taken = self._matcher.try_consume_tokens(list(drafts))
        yield taken == len(drafts)
        self._matcher.rollback(taken)

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = error_summary(self._matcher.get_error())
            reason = "no text satisfies it" if cause.startswith("NoExtension") else cause
            raise RequestError(f"{self._param} cannot be followed: {reason}", self._param)


class ThinkingBudget(Constraint):
    """Forces the tag that closes the reasoning once the budget is spent. Otherwise `inner` gives the mask."""

    def __init__(self, budget: ThinkingLimit, table: TokenTable, inner: Constraint | None) -> None:
        self._budget, self._inner, self._size = budget, inner, table.size
        self._open, self._close = table.thought_ids
        self._tokens: list[int] = []

    def mask(self) -> Tensor | None:
        allowed = self._inner.mask() if self._inner else None
        if self._close is None or not self._is_spent():
            return allowed
        may_close = allowed is None or allowed[self._close]
        return torch.arange(self._size) == self._close if may_close else allowed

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
        has_begun = self._budget.has_begun or self._open in self._tokens[:_OPENING_TAG_WINDOW]
        is_over = has_begun and len(self._tokens) >= self._budget.tokens
        return is_over and self._close not in self._tokens


class AllowedTokens(Constraint):
    """Allows the same tokens at every position."""

    def __init__(self, tokens: Sequence[int], vocab_size: int) -> None:
        self._mask = torch.zeros(vocab_size, dtype=torch.bool)
        self._mask.numpy()[np.asarray(tokens)] = True

    def mask(self) -> Tensor:
        return self._mask

    def accept(self, token: int) -> None:
        pass


class HealingAndBans(Constraint):
    """Makes an answer start with its token-healing prefix, and forbids the tokens that a code review banned."""

    def __init__(self, table: TokenTable, healing_prefix: str, bans: Bans) -> None:
        self._table, self._bans = table, dict(bans)
        self._lengths = set(map(len, bans))
        self._tokens: list[int] = []
        self._healing_prefix = healing_prefix.encode()  # The part that is still to be generated.

    def mask(self) -> Tensor | None:
        prefix = self._healing_prefix
        allowed = self._table.mask_for_prefix(prefix) if prefix else None
        if len(self._tokens) not in self._lengths:
            return allowed
        size = self._table.size
        rest = torch.ones(size, dtype=torch.bool) if allowed is None else allowed.clone()
        rest[[*self._bans.get(tuple(self._tokens), ())]] = False
        return rest if rest.any() else allowed

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        if self._healing_prefix:
            self._healing_prefix = self._healing_prefix[len(self._table.token_bytes(token)) :]
