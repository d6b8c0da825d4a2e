"""Reads checkpoints and defines the networks. One decoder serves all families, which differ by settings."""
