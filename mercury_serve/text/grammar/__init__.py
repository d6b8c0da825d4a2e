"""Structured output: the grammars of schemas and tool calls, and the checks of finished answers."""
