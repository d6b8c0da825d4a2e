"""Scores whether a long answer stays on its topic, judging by its words alone."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from mercury_engines import MercuryError
from mercury_serve.bench.tasks.task import Task
from mercury_serve.text.datasets import PromptRow

_PASSAGE_WORDS = 40
_STEM_LETTERS = 6
_NGRAM = 4
_MIN_ROWS = 4


def task(rows: Sequence[PromptRow]) -> Task:
    if len(rows) < _MIN_ROWS:
        raise MercuryError(f"task on-topic tells rows apart, so it needs {_MIN_ROWS} or more")
    topics = _Topics([row.question for row in rows])

    def mark(texts: Sequence[str]) -> Sequence[float]:
        return [topics.share_on_topic(index, _stems(text)) for index, text in enumerate(texts)]

    return Task("on-topic", "Passages on topic", rows, mark, 1 / len(rows), is_long=True)


class _Topics:
    def __init__(self, questions: Sequence[str]) -> None:
        sets = [set(_stems(question)) for question in questions]
        counts = Counter(stem for stems in sets for stem in stems)
        self._weights = [{s: math.log(len(sets) / counts[s]) ** 2 for s in stems} for stems in sets]

    def share_on_topic(self, own: int, stems: Sequence[str]) -> float:
        """Returns the share of an answer's passages that are closest to question `own` and mostly new."""
        seen: set[tuple[str, ...]] = set()
        passed = []
        for start in range(0, max(1, len(stems) - _PASSAGE_WORDS // 2), _PASSAGE_WORDS):
            passage = stems[start : start + _PASSAGE_WORDS]
            runs = [tuple(passage[at : at + _NGRAM]) for at in range(len(passage) - _NGRAM + 1)]
            similarity = [_similarity(weights, set(passage)) for weights in self._weights]
            is_new = 2 * len(set(runs) - seen) > len(runs)
            passed.append(is_new and similarity[own] == max(similarity) > 0)
            seen.update(runs)
        return sum(passed) / len(passed)


def _similarity(weights: dict[str, float], stems: set[str]) -> float:
    """Returns a value proportional to the cosine similarity, weighting words by their rarity in questions."""
    shared = math.fsum(weights[stem] for stem in weights.keys() & stems)
    return shared and shared / math.sqrt(math.fsum(weights.values()))


def _stems(text: str) -> list[str]:
    return [word[:_STEM_LETTERS] for word in re.findall(r"\w+", text.lower())]
