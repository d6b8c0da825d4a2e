"""Reduces timed requests to the figures that `mercury bench` prints."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from mercury_serve.bench.load import RequestTiming

_LOOP_WORDS = 4
_LOOP_SHARE = 0.25


def is_looping(text: str) -> bool:
    """True if over a quarter of the text's runs of four words repeat an earlier run.

    Such answers are easy to draft, so they would flatter tokens a step.
    """
    words = text.split()
    runs = [tuple(words[i : i + _LOOP_WORDS]) for i in range(len(words) - _LOOP_WORDS + 1)]
    return len(runs) - len(set(runs)) > _LOOP_SHARE * len(runs)


def tokens_per_step(samples: Sequence[RequestTiming]) -> dict[str, Any] | None:
    """None for a server that does not report its steps."""
    counted = [(s.tokens, s.steps, is_looping(s.text)) for s in samples if s.tokens and s.steps]

    def ratio(*looping: bool) -> float | None:
        steps = sum(steps for _, steps, loops in counted if loops in looping)
        return (
            round(sum(tokens for tokens, _, loops in counted if loops in looping) / steps, 3)
            if steps
            else None
        )

    if not counted:
        return None
    return {
        "all": ratio(False, True),
        "not_looping": ratio(False),
        "looping": ratio(True),
        "looping_answers": sum(loops for _, _, loops in counted),
    }


def summarise(
    samples: Sequence[RequestTiming], seconds: float, deadline_ms: float | None = None
) -> dict[str, Any]:
    answered = [sample for sample in samples if sample.error is None]
    # Chunks are not tokens, so without the server's own count there is no honest figure.
    tokens = sum(s.tokens or 0 for s in answered) if all(s.tokens for s in answered) else None
    return {
        "requests": len(samples),
        "succeeded": len(answered),
        "failed": dict(Counter(sample.error.kind for sample in samples if sample.error)),
        "seconds": round(seconds, 3),
        "requests_per_second": round(len(answered) / seconds, 3),
        "completion_tokens": tokens,
        "tokens_per_second": None if tokens is None else round(tokens / seconds, 1),
        "first_token_ms": _percentiles(
            [s.first_token for s in answered if s.first_token is not None]
        ),
        "whole_answer_ms": _percentiles([sample.whole for sample in answered]),
        "tokens_per_step": tokens_per_step(answered),
        "steps_by_quality": dict(
            sum((Counter(s.steps_by_quality) for s in answered), Counter[str]())
        ),
        "deadlines": _deadlines(samples, deadline_ms) if deadline_ms else None,
    }


def _deadlines(samples: Sequence[RequestTiming], deadline_ms: float) -> dict[str, float]:
    """By this client's clock. A request that was refused or failed is not on time."""
    met = sum(s.error is None and 1000 * s.whole <= deadline_ms for s in samples)
    return {
        "deadline_ms": deadline_ms,
        "met": met,
        "late": sum(s.error is None for s in samples) - met,
        "refused": sum(s.error is not None and s.error.kind == "429" for s in samples),
        "on_time": round(met / len(samples), 4),
    }


def _percentiles(seconds: Sequence[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    return {
        f"p{rank}": round(1000 * float(np.percentile(seconds, rank)), 1) for rank in (50, 90, 99)
    }
