"""The HTTP routes, with their errors, keys and metrics."""
