"""Runs the gateway, the replicas and batch workers, either on Ray or in one process."""
