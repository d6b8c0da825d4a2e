"""Many requests at once: the `mercury batch` command, and the jobs of `/v1/batches`."""
