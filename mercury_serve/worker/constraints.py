"""The constraints that a worker plugs into the engine: a grammar, or the tokens that broke some code."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from mercury_engines import RequestError
from mercury_engines.hooks import Constraint
from mercury_engines.runtime.request import Limits
from mercury_serve.text.grammar import LIMITS, first_line
from mercury_serve.text.tokenizer import Tokenizer

_MOST_FORCED_BYTES = 8192  # Every mask goes through all the text that is forced.
_PUNCTUATION = re.compile(rb"[\n!-/:-@\[-^`{-~]")


class TokenTable:
    """Each token's bytes. Made on first use, which takes a second and some tens of megabytes."""

    def __init__(self, tokenizer: Tokenizer, limits: Limits) -> None:
        self.decode = tokenizer.decode
        self.size = limits.vocab_size
        self._tokenizer, self._stop_ids = tokenizer, sorted(limits.stop_token_ids)

    @cached_property
    def guidance(self) -> LLTokenizer:
        size = max(self.size, self._tokenizer.size)
        try:
            return LLTokenizer(self._tokenizer.described(), size, self._stop_ids or None)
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

    def compile(self, grammar: str) -> LLMatcher:
        """It releases the interpreter lock, so another thread can do it while the engine steps."""
        matcher = LLMatcher(self.guidance, grammar, log_level=0, limits=LIMITS)
        GrammarConstraint(matcher, self).mask()
        return matcher


class GrammarConstraint(Constraint):
    def __init__(self, compiled: LLMatcher, table: TokenTable) -> None:
        self._matcher, self._table = compiled.deep_copy(), table

    def mask(self) -> Tensor:
        if len(self._matcher.compute_ff_bytes()) > _MOST_FORCED_BYTES:
            raise RequestError(f"the format dictates more than {_MOST_FORCED_BYTES} bytes in a row")
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return torch.from_numpy(
            np.unpackbits(bits, count=self._table.size, bitorder="little").view(bool)
        )

    def allows(self, token: int) -> bool:
        """Forced text may be cut into other tokens than the mask's."""
        if token in self._table.guidance.eos_tokens:
            return self._matcher.is_accepting()
        return self._matcher.validate_tokens([token]) == 1

    def forced(self) -> Sequence[int]:
        return [token for token in self._matcher.compute_ff_tokens() if token < self._table.size]

    def insists(self, token: int) -> bool:
        """Values end at punctuation. If drafts overruled the model there, they would run on for ever."""
        return _PUNCTUATION.search(self._table.guidance.decode_bytes([token])) is not None

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = first_line(self._matcher.get_error())
            reason = "no text satisfies it" if cause.startswith("NoExtension") else cause
            raise RequestError(f"the request's format or tools cannot be followed: {reason}")


class Bans(Constraint):
    """Forbids some tokens after exactly some others."""

    def __init__(self, bans: Mapping[tuple[int, ...], Collection[int]], vocab_size: int) -> None:
        self._bans, self._size = dict(bans), vocab_size
        self._lengths = set(map(len, bans))
        self._tokens: list[int] = []

    def mask(self) -> Tensor | None:
        if len(self._tokens) in self._lengths and (banned := self._bans.get(tuple(self._tokens))):
            return torch.ones(self._size, dtype=torch.bool).index_fill_(
                0, torch.tensor([*banned]), False
            )
        return None

    def accept(self, token: int) -> None:
        self._tokens.append(token)

    def rollback(self, count: int) -> None:
        del self._tokens[-count:]
