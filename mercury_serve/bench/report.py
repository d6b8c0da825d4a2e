"""Reduces timed requests to the figures that `mercury bench` prints."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from mercury_serve.bench.load import RequestTiming
from mercury_serve.protocol.objectives import Objectives

_LOOP_WORDS = 4
_LOOP_SHARE = 0.25


def is_looping(text: str) -> bool:
    """Returns whether over a quarter of the text's four-word runs repeat an earlier run.

    Such answers are easy to draft, so they would inflate the tokens per step.
    """
    words = text.split()
    runs = [tuple(words[i : i + _LOOP_WORDS]) for i in range(len(words) - _LOOP_WORDS + 1)]
    return len(runs) - len(set(runs)) > _LOOP_SHARE * len(runs)


def tokens_per_step(timings: Sequence[RequestTiming]) -> dict[str, Any] | None:
    """Returns the tokens per step with and without looping answers, or None if the server gives no steps."""
    counted = [(t.tokens, t.steps, is_looping(t.text)) for t in timings if t.tokens and t.steps]

    def ratio(*looping: bool) -> float | None:
        steps = sum(steps for _, steps, loops in counted if loops in looping)
        tokens = sum(tokens for tokens, _, loops in counted if loops in looping)
        return round(tokens / steps, 3) if steps else None

    if not counted:
        return None
    return {
        "all": ratio(False, True),
        "not_looping": ratio(False),
        "looping": ratio(True),
        "looping_answers": sum(loops for _, _, loops in counted),
    }


def summarise(
    timings: Sequence[RequestTiming], seconds: float, objectives: Objectives | None = None
) -> dict[str, Any]:
    """Returns the report of a run that took `seconds`. Latencies cover only the requests that succeeded."""
    answered = [timing for timing in timings if timing.error is None]
    # A chunk may hold several tokens, so throughput is reported only from the server's own counts.
    tokens = sum(t.tokens or 0 for t in answered) if all(t.tokens for t in answered) else None
    ttfts = [t.first_token for t in answered if t.first_token is not None]
    steps_by_quality = sum((Counter(t.steps_by_quality) for t in answered), Counter[str]())
    by_quality = sum((Counter(t.tokens_by_quality) for t in answered), Counter[str]())
    objectives = objectives or Objectives()
    deadline = objectives.stated.get("deadline")
    return {
        "requests": len(timings),
        "succeeded": len(answered),
        "failed": dict(Counter(timing.error.kind for timing in timings if timing.error)),
        "seconds": round(seconds, 3),
        "requests_per_second": round(len(answered) / seconds, 3),
        "completion_tokens": tokens,
        "tokens_per_second": None if tokens is None else round(tokens / seconds, 1),
        "first_token_ms": _percentiles(ttfts),
        "inter_token_ms": _percentiles([gap for timing in answered for gap in timing.gaps]),
        "time_per_token_ms": _percentiles([t.taken.tpot for t in answered if t.taken.tpot]),
        "whole_answer_ms": _percentiles([timing.whole for timing in answered]),
        "tokens_per_step": tokens_per_step(answered),
        "steps_by_quality": dict(steps_by_quality),
        "tokens_by_quality": dict(by_quality),
        "deadlines": _deadlines(timings, round(1000 * deadline, 6)) if deadline else None,
        "objectives": _goodput(timings, seconds, objectives) if objectives.stated else None,
    }


def _goodput(
    timings: Sequence[RequestTiming], seconds: float, objectives: Objectives
) -> dict[str, Any]:
    """Counts the requests that met every objective by this client's clock, and those that missed each."""
    verdicts = [objectives.verdicts(timing.taken) for timing in timings if timing.error is None]
    met = sum(all(each.values()) for each in verdicts)
    return {
        "goodput": round(met / seconds, 3),
        "share_met": round(met / len(timings), 4),
        **{
            f"missed_{name}": sum(not each[name] for each in verdicts) for name in objectives.stated
        },
    }


def _deadlines(timings: Sequence[RequestTiming], deadline_ms: float) -> dict[str, float]:
    """Counts the deadlines met by this client's clock. A refused or failed request is not on time."""
    met = sum(t.error is None and 1000 * t.whole <= deadline_ms for t in timings)
    return {
        "deadline_ms": deadline_ms,
        "met": met,
        "late": sum(t.error is None for t in timings) - met,
        "refused": sum(t.error is not None and t.error.kind == "429" for t in timings),
        "on_time": round(met / len(timings), 4),
    }


def _percentiles(seconds: Sequence[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    return {f"p{p}": round(1000 * float(np.percentile(seconds, p)), 1) for p in (50, 90, 99)}
