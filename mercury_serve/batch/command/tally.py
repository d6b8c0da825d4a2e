"""Counts a run's rows and tokens."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from mercury_serve.batch.rows import Json, Outcome


@dataclass
class Tally:
    """Tokens and steps are those of the rows that this run generated."""

    rows_reused: int = 0
    rows_generated: int = 0
    rows_failed: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    steps_by_quality: Counter[str] = field(default_factory=Counter)
    first_error: str | None = None
    may_retry: bool = False

    def counting(self, outcomes: Iterable[tuple[Outcome, bool]]) -> Iterator[Outcome]:
        """Each comes with whether it is new."""
        for outcome, is_new in outcomes:
            if outcome.failed:
                self.rows_failed += 1
                self.may_retry |= outcome.may_be_retried
                self.first_error = self.first_error or outcome.body["error"]["message"]
            elif is_new:
                self.rows_generated += 1
                self.prompt_tokens += outcome.usage["prompt_tokens"]
                self.completion_tokens += outcome.usage["completion_tokens"]
                self.steps_by_quality.update(outcome.body["denoising"]["steps_by_quality"])
            else:
                self.rows_reused += 1
            yield outcome

    def afterwards(self) -> "Tally":
        """That of a later run, which has nothing to do."""
        return Tally(self.rows_reused + self.rows_generated, rows_failed=self.rows_failed)

    def counts(self) -> Json:
        own = {
            name: value
            for name, value in vars(self).items()
            if name not in ("first_error", "may_retry")
        }
        return {"rows": self.rows_reused + self.rows_generated + self.rows_failed, **own}
