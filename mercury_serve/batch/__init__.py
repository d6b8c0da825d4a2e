"""Batch inference: the `mercury batch` command (`command/`) and the `/v1/batches` API (`service/`)."""
