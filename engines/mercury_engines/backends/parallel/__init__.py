"""Tensor parallelism: one process for each shard, led by the one that holds the step loop."""
