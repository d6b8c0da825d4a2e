"""What `mercury eval` asks of a model, and how it marks the answers. docs/quality.md has the formats."""
