"""What every API stands on: the `Handler` interface, the served models, and running a request on replicas."""
