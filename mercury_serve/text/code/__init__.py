"""Checks the code in an answer while it is being written. None of it is ever run."""
