"""Continuous batching: the step loop, the scheduler and the KV cache's page allocator."""
