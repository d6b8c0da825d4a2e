"""Tensor parallelism, with one process per rank. Rank 0, the leader, also runs the step loop."""
