"""Answers rows of requests with no HTTP in between: for `LLM`, the Ray Data stage and batch jobs."""
