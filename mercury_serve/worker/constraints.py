"""The constraints that a worker plugs into the engine: for a grammar, and for code."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from llguidance import LLMatcher
from torch import Tensor

from mercury_engines import RequestError
from mercury_engines.hooks import Constraint
from mercury_serve.protocol.generation import Grammar
from mercury_serve.text.grammar import LIMITS, first_line
from mercury_serve.text.runaways import Runaways
from mercury_serve.worker.token_table import TokenTable

_MOST_FORCED_BYTES = 8192  # Every mask goes through all the text that is forced.
_PUNCTUATION = re.compile(rb"[\n!-/:-@\[-^`{-~]")


class Guide:
    """A compiled grammar. Making one releases the interpreter lock, so the engine can step meanwhile."""

    def __init__(self, grammar: Grammar, table: TokenTable, max_tokens: int | None) -> None:
        """With `max_tokens`, values that run away are closed."""
        if not table.stop_ids:
            message = (
                f"{grammar.param} needs a model with an end-of-text token, and this one names none"
            )
            raise RequestError(message, grammar.param, "unsupported_parameter")
        self.grammar, self.table, self.max_tokens = grammar, table, max_tokens
        self.matcher = LLMatcher(table.guidance, grammar.lark, log_level=0, limits=LIMITS)
        self.has_cut = False
        """The answer was closed early, to fit its limit."""
        GrammarConstraint(self).mask()

    def make_constraint(self) -> Constraint:
        return GrammarConstraint(self) if self.max_tokens is None else ClosingConstraint(self)


class GrammarConstraint(Constraint):
    def __init__(self, guide: Guide) -> None:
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

    def insists(self, token: int) -> bool:
        """Values end at punctuation. If drafts overruled the model there, they would run on for ever."""
        return _PUNCTUATION.search(self._table.guidance.decode_bytes([token])) is not None

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)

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


class ClosingConstraint(GrammarConstraint):
    def __init__(self, guide: Guide) -> None:
        super().__init__(guide)
        self._guide = guide
        self._follow([])

    def mask(self) -> Tensor:
        allowed = super().mask()
        guidance = self._table.guidance
        wanted = [guidance.greedy_tokenize(text)[0] for text in self._runaways.closers]
        for closer in wanted + (guidance.eos_tokens[:1] if self._runaways.is_out_of_room else []):
            if allowed[closer]:
                return torch.arange(self._table.size) == closer
        if self._runaways.is_out_of_room and (terse := allowed & ~self._table.blanks).any():
            return terse
        return allowed

    def allows(self, token: int) -> bool:
        return bool(self.mask()[token]) if self._runaways.closers else super().allows(token)

    def accept(self, token: int) -> None:
        super().accept(token)
        self._note(token)

    def rollback(self, count: int) -> None:
        super().rollback(count)
        self._follow(self._tokens[:-count])

    def _follow(self, tokens: Sequence[int]) -> None:
        self._runaways = Runaways(self._guide.grammar, self._guide.max_tokens or 0)
        self._tokens: list[int] = []
        for token in tokens:
            self._note(token)

    def _note(self, token: int) -> None:
        self._tokens.append(token)
        self._runaways.push(token, self._table.spell(token).decode(errors="replace"))
        self._guide.has_cut = self._runaways.is_out_of_room


class CodeConstraint(Constraint):
    """Makes an answer start with the text that it owes, and forbids some tokens after exactly some others."""

    def __init__(
        self, table: TokenTable, owed: str, bans: Mapping[tuple[int, ...], Collection[int]]
    ) -> None:
        self._table, self._bans = table, dict(bans)
        self._lengths = set(map(len, bans))
        self._tokens: list[int] = []
        self._owed = [owed.encode()]  # What is left of it after each token.

    def mask(self) -> Tensor | None:
        allowed = self._table.starting(self._owed[-1]) if self._owed[-1] else None
        if len(self._tokens) not in self._lengths:
            return allowed
        rest = (
            torch.ones(self._table.size, dtype=torch.bool) if allowed is None else allowed.clone()
        )
        rest[[*self._bans.get(tuple(self._tokens), ())]] = False
        return rest if rest.any() else allowed

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        owed = self._owed[-1]
        self._owed.append(owed and owed[len(self._table.spell(token)) :])

    def rollback(self, count: int) -> None:
        del self._tokens[-count:], self._owed[-count:]
