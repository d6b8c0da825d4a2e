"""The tasks of `mercury eval`: their prompts, and how answers are scored. docs/quality.md has the formats."""
