"""Runs the gateway and workers: on Ray Serve, or in one process."""
