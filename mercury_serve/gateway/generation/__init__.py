"""What the APIs that generate text share."""
