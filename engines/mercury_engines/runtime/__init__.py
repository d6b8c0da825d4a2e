"""Sequences, the paged cache and the step loop."""
