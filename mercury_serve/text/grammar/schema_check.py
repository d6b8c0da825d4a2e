"""Finds where a finished answer breaks its JSON schema: because it was cut, or in what no grammar enforces."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from mercury_serve.text.grammar.sandbox import schema_violation
from mercury_serve.text.grammar.schemas import Schema, with_dialect


@dataclass(frozen=True)
class SchemaCheck:
    """The schemas that a grammar enforces only in part. None stands for one that it enforces whole."""

    is_json: bool
    """Whether the content has a schema."""
    content: Schema | None
    arguments: Mapping[str, Schema | None]

    @property
    def is_slow(self) -> bool:
        """Whether `fault` waits for another process."""
        return any((self.content, *self.arguments.values()))

    def fault(
        self, content: str, calls: Iterable[tuple[str, str]], was_cut: bool = False
    ) -> str | None:
        """Says what is wrong with an answer, whose `calls` are pairs of a name and its arguments."""
        parts = [(f"the call of {name}", text, self.arguments.get(name)) for name, text in calls]
        if self.is_json and not parts:
            parts = [("the answer", content, self.content)]
        for subject, text, schema in parts:
            # A number that was cut still parses.
            if not _parses(text) or (was_cut and text[-1].isdigit()):
                return f"{subject} was cut before its JSON ended"
            if schema and (violation := schema_violation(with_dialect(schema), text)):
                return f"{subject} {violation}"
        return None


def _parses(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True
